"""What the root vouches for in another's place: the items of format 1, and those of a key that it revokes."""

from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.service.definitions import CONTRACTS, WORKFLOWS
from cellmesh.cell.service.schedules.management import SCHEDULES
from cellmesh.coordinator.ledger import admin_log, changes
from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import admin
from cellmesh.journal.admin import Act, Change
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import MAGIC, Envelope, Locked
from cellmesh.journal.ledger import LeafKind, admin_leaf
from cellmesh.journal.store.contract import Item, Modified, Put, Write, scan

PREFIXES = (*keys.GRANTS, keys.REMOTE_MARKS, WORKFLOWS, CONTRACTS, SCHEDULES)
"""Each is the name of a kind, and is followed in a key by the tag of a tenant."""


class Adopted(Struct, frozen=True):
    kept: int
    lapsed: list[str]
    """Those that count no more, each as its kind and name."""


def writes(
    storage: Storage,
    change: Change,
    tenant: str | None,
    subject: str,
    detail: dict[str, object],
    level: str | None = None,
) -> list[Write]:
    """The record goes by the tag in the item's key, since format 1 did not always name the tenant."""
    kind, rest = change.key.split("/", 1)
    record = admin_log.signed(
        storage.signer(), Act.ADOPT, subject, detail | {"kind": kind}, tenant=tenant, change=change
    )
    return admin_log.writes(storage, record, level, f"{keys.ADMIN}{rest[: len(keys.tag())]}/")


async def outlast(storage: Storage, tree: Tree, after: Trust) -> Adopted:
    """Keep the items whose records were in the ledger before the revocations that `after` knows."""
    doomed: list[tuple[Item, bytes]] = []
    for prefix in PREFIXES:
        async for item in scan(storage.store, prefix):
            with suppress(Locked, Malformed, Untrusted):
                if not _counts(after, signed := await changes.last_record(storage, item.key)):
                    doomed.append((item, signed))
    places = await _places(tree) if doomed else {}
    kept, lapsed = 0, []
    for item, signed in doomed:
        record, place = admin.parse(signed), places.get(admin_leaf(admin.hash_of(signed)))
        if record.change is None or not _counts(after.for_run_sealed_at(place), signed):
            lapsed.append(f"{item.key.partition('/')[0]} {record.subject}")
            continue
        rank = Envelope.decode(item.value, item.key).rank if item.value.startswith(MAGIC) else 0
        # Right after the one that it stands for, so that it never outranks a later one that was hidden.
        change = replace(record.change, serial=record.change.serial + 1)
        lower, level = storage.up_to(record.clearance), storage.trust.levels[rank]
        again = writes(lower, change, record.tenant, record.subject, record.detail, level)
        unchanged = Modified(item.key, item.modified)
        while not await storage.store.commit([Put(item.key, item.value), *again], [unchanged]):
            # A schedule is also written when it is due.
            newer = await storage.store.get(item.key)
            if newer is None or await changes.last_record(storage, item.key) != signed:
                break
            item, unchanged = newer, Modified(item.key, newer.modified)
        else:
            kept += 1
    return Adopted(kept, sorted(lapsed))


def _counts(trust: Trust, signed: bytes) -> bool:
    with suppress(Untrusted):
        return bool(admin.signer_of(trust, signed))
    return False


async def _places(tree: Tree) -> dict[bytes, int]:
    """Of the leaves of admin records."""
    places: dict[bytes, int] = {}
    index = 0
    async for leaves in tree.leaves():
        for place, leaf in enumerate(leaves, index):
            if LeafKind.ADMIN.encode() in leaf:
                places.setdefault(leaf, place)
        index += len(leaves)
    return places
