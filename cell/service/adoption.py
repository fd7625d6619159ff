"""Grants that the root signs anew: those of format 1, and those of a key that it revokes."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from cellmesh.cell.service import grants
from cellmesh.cell.service.identity import directory
from cellmesh.cell.service.remotes import records as remotes
from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import admin
from cellmesh.journal.admin import Act, AdminRecord
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.encryption import Locked
from cellmesh.journal.ledger import LeafKind, admin_leaf
from cellmesh.journal.store.contract import Item, Modified, Write, scan

KINDS = {directory.CALLERS: "caller", directory.PEOPLE: "person", remotes.REMOTES: "remote"}


class Adopted(Struct, frozen=True):
    kept: int
    lapsed: list[str]
    """Those that count no more, each as its kind and name."""


def writes(
    storage: Storage,
    item: Item,
    content: bytes,
    tenant: str | None,
    subject: str,
    detail: dict[str, object],
    clearance: str | None = None,
) -> list[Write]:
    """A grant's key begins with the tag of its tenant, which format 1 did not always name."""
    grant = grants.write(storage, item.key, msgspec.Raw(content), clearance)
    detail = detail | {"kind": _kind(item)}
    record = admin_log.signed(storage.signer(), Act.ADOPT, subject, detail, tenant=tenant, grant=grant.value)
    folder = f"{keys.ADMIN}{item.key.split('/')[1][: len(keys.tag())]}/"
    return [grant, *admin_log.writes(storage, record, folder=folder)]


async def outlast(storage: Storage, tree: Tree, after: Trust) -> Adopted:
    """Keep the grants whose records were in the ledger before the revocations that `after` knows."""
    doomed: dict[str, Item] = {}
    for prefix in KINDS:
        async for item in scan(storage.store, prefix):
            try:
                grants.checked(after, item.key, item.value)
            except Untrusted:
                doomed[digest(item.value).hex()] = item
            except Malformed:
                continue
    kept = 0
    for record in await _records(storage, tree, after) if doomed else ():
        if (old := doomed.get(record.grant or "")) and (grant := grants.parse(old.value)).key == old.key:
            del doomed[record.grant or ""]
            level = grants.lowest(storage, grant.clearance, record.clearance)
            again = writes(storage, old, grant.content, record.tenant, record.subject, record.detail, level)
            kept += await storage.store.commit(again, [Modified(old.key, old.modified)]) is not None
    return Adopted(kept, sorted(f"{_kind(item)} {_name(item)}" for item in doomed.values()))


async def _records(storage: Storage, tree: Tree, trust: Trust) -> list[AdminRecord]:
    places: dict[bytes, int] = {}
    index = 0
    async for leaves in tree.leaves():
        for place, leaf in enumerate(leaves, index):
            if LeafKind.ADMIN.encode() in leaf:
                places.setdefault(leaf, place)
        index += len(leaves)
    found = []
    async for item in scan(storage.store, keys.ADMIN):
        with suppress(Locked, Malformed, Untrusted):
            signed = storage.keyring.decrypt(item.key, item.value)
            found.append(
                admin.checked(trust.for_run_sealed_at(places.get(admin_leaf(admin.hash_of(signed)))), signed)
            )
    return found


def _kind(item: Item) -> str:
    return KINDS[item.key.partition("/")[0] + "/"]


def _name(item: Item) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(msgspec.json.decode(grants.parse(item.value).content)[_kind(item)]["name"])
    return item.key
