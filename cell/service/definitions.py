"""The workflows and contracts that a tenant has published, and those that come with a request."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client.documents import KEPT_WORKFLOWS, Documents, from_sources, sources_of
from cellmesh.cell.client.errors import Invalid, NotFound
from cellmesh.cell.client.requests import OfDocument
from cellmesh.cell.client.views import Definition
from cellmesh.cell.service import grants
from cellmesh.coordinator.ledger import changes
from cellmesh.coordinator.ledger.admin_log import Effects
from cellmesh.coordinator.ledger.changes import Unrecorded
from cellmesh.coordinator.plans import requirements
from cellmesh.coordinator.runs import clock, envelopes, keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.load import DocumentError
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json
from cellmesh.journal.admin import Act, Change
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.encryption import MAGIC, Envelope, Keyring, Locked
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, StoreError, Write, scan
from cellmesh.placement.ladder import Candidate, Requirements, first_failed
from cellmesh.placement.needs import Needs

MAX_CONTRACT_BYTES = 256 * 1024
MAX_VERSIONS = 20
"""That are kept of one workflow, with its latest."""
FOLDER = "workflows"
WORKFLOWS, CONTRACTS = "workflow/", "contract/"
EARLIER = "earlier-workflow/"


def level_of(keyring: Keyring, workflow: Workflow) -> str | None:
    """The highest that the `metadata` of the document, or of one that it includes, names."""
    return max((member.placement.clearance for member in workflow.family().values()), key=keyring.rank)


class Recorder(Protocol):
    def __call__(
        self,
        act: Act,
        subject: str,
        detail: object,
        *,
        level: str | None = None,
        change: Change | None = None,
        effects: Effects = ...,
    ) -> list[Write]:
        """Gives the writes of an admin record."""


class _Stored(Struct, frozen=True):
    """In an envelope at the level of the document's `metadata`, which is that of its input."""

    definition: Definition
    sources: tuple[str, ...]
    """Of the workflow and all that it includes."""


class _Gone(StoreError):
    pass


def _unpublished(name: str, advice: str = "") -> NotFound:
    return NotFound(f"no workflow named {name!r} is published{advice}", "workflow")


class Definitions:
    def __init__(self, storage: Storage, tenant: str) -> None:
        self._storage, self._tenant, self._tenant_tag = storage, tenant, keys.tag(tenant)
        self._kept: OrderedDict[str, Workflow] = OrderedDict()
        self._published: OrderedDict[bytes, tuple[Workflow, bytes]] = OrderedDict()
        """By their stored value, with the hash of its content."""
        self._required: dict[str, tuple[str, set[Requirements]]] = {}
        """By name, with the digest: a list must not load every workflow again."""
        self.documents = Documents(self)

    def keep(self, workflow: Workflow) -> Workflow:
        """So that it need not be built again from its sources."""
        self._kept[workflow.digest.hex()] = workflow
        if len(self._kept) > KEPT_WORKFLOWS:
            self._kept.popitem(last=False)
        return workflow

    async def given(self, request: OfDocument[Any]) -> Workflow:
        if (request.document is None) == (request.sources is None):
            raise Invalid("give exactly one of `document` and `sources`", "document")
        try:
            if request.sources is None:
                return await self.documents.from_data(request.document)
            kept = self._kept.get(digest(request.sources[0].encode()).hex())
            return kept or self.keep(await from_sources(request.sources))
        except DocumentError as error:
            raise Invalid(str(error), "document" if request.sources is None else "sources") from None

    async def named(self, name: str, *, or_file: bool = False) -> Workflow:
        """`or_file` if whoever asks could have given a file instead."""
        if (workflow := await self.workflow(name)) is None:
            other = "give the path of its file" if or_file else "correct the name"
            raise _unpublished(name, f": publish it, or {other}")
        return workflow

    async def workflow(self, name: str) -> Workflow | None:
        item = await self._storage.store.get(self._key(WORKFLOWS, name))
        found = await changes.checked(self._storage, item, self._loaded)
        return None if found is None else found.value

    async def contract(self, name: str) -> Json:
        item = await self._storage.store.get(self._key(CONTRACTS, name))
        found = await changes.checked(self._storage, item, self._decrypted)
        return found and msgspec.json.decode(found.value)

    async def listed(self, level: str | None = None) -> list[Definition]:
        """Without those that this process is not cleared for, or that are above the level."""
        storage = self._storage
        items = (
            item
            async for item in scan(storage.store, f"{WORKFLOWS}{self._tenant_tag}/")
            if level is None or Envelope.decode(item.value, item.key).rank <= storage.keyring.rank(level)
        )
        found = [each.value.definition for each in await changes.counting(storage, items, self._opened)]
        return sorted(found, key=lambda definition: definition.name)

    async def can_run(self, definition: Definition, cells: Sequence[Candidate]) -> bool:
        levels, name = self._storage.trust.levels, definition.name
        if self._required.get(name, ("",))[0] != definition.digest:
            workflow = await self.named(name)
            found = requirements(workflow, Needs(workflow, levels, published=True))
            asked = {need.asked_by(self._tenant, need.workflow) for need, _ in found}
            self._required[name] = workflow.digest.hex(), asked
        return all(
            any(first_failed(need, cell, levels) is None for cell in cells)
            for need in self._required[name][1]
        )

    async def publish(self, workflow: Workflow, record: Recorder) -> Definition:
        """Runs that have started keep what they started with."""
        needs = Needs(workflow, self._storage.trust.levels, published=True)
        if faults := needs.faults():
            raise Invalid("; ".join(faults), "document")
        storage, key = self._storage, self._key(WORKFLOWS, workflow.name)
        keyring, level = storage.keyring, level_of(storage.keyring, workflow)
        inputs = workflow.inputs and workflow.inputs.source
        fresh = Definition(
            workflow.name, workflow.digest.hex(), workflow.description, inputs, clock.now(), mcp=workflow.mcp
        )
        while True:
            item, earlier = await storage.store.get(key), await self._earlier(workflow.name)
            # A published document may declassify, and takes the input of the one that it replaces.
            replaced = Envelope.decode(item.value, key).rank if item and item.value.startswith(MAGIC) else 0
            grants.allowed(storage, keyring.names[max(keyring.rank(needs.coordinator.clearance), replaced)])
            version, writes = await self._superseding(item, earlier, fresh)
            definition = replace(fresh, version=version)
            stored = _Stored(definition, sources_of(workflow))
            dropped = earlier[MAX_VERSIONS - 2 :] if writes else []
            effects = Effects(keys=[each.key for each in writes])
            writes.append(await self._sealed(level, key, stored))
            unchanged = Modified(key, item.modified if item else 0)
            detail = {"digest": fresh.digest, "version": version}
            change, is_next = await changes.change(storage, key, msgspec.json.encode(stored))
            recorded = record(Act.PUBLISH, workflow.name, detail, level=level, change=change, effects=effects)
            if await storage.store.commit(
                [*writes, *recorded, *(Delete(each.key) for each in dropped)], [unchanged, is_next]
            ):
                await self._delete_blobs([*dropped, *([item] if item else ())])
                return definition
            await self._delete_blobs(writes)

    async def versions(self, name: str) -> list[Definition]:
        """Newest first, without the earlier ones that this process is not cleared for."""
        found = [(await self._latest(name)).definition]
        for item in await self._earlier(name):
            with suppress(Locked):
                found.append((await self._opened(item))[0].definition)
        return list({each.version: each for each in found}.values())  # One may be published meanwhile.

    async def at_version(self, name: str, version: int | None) -> Workflow:
        if version not in (None, (stored := await self._latest(name)).definition.version):
            if (item := await self._storage.store.get(f"{self._key(EARLIER, name)}/{version:010d}")) is None:
                raise NotFound(f"version {version} of {name!r} is not among those that are kept", "version")
            stored, _ = await self._opened(item)
        return self._kept.get(stored.definition.digest) or await from_sources(stored.sources)

    async def _latest(self, name: str) -> _Stored:
        item = await self._storage.store.get(self._key(WORKFLOWS, name))
        if (found := await changes.checked(self._storage, item, self._opened)) is None:
            raise _unpublished(name)
        return found.value

    async def _earlier(self, name: str) -> list[Item]:
        """Newest first."""
        return [item async for item in scan(self._storage.store, f"{self._key(EARLIER, name)}/")][::-1]

    async def _superseding(
        self, item: Item | None, earlier: list[Item], new: Definition
    ) -> tuple[int, list[Put]]:
        """The number of the new version, and the write that keeps the one in `item`, at its own level."""
        if item is None:
            return 1, []
        old = None
        with suppress(Locked, Malformed, Unrecorded, _Gone):
            if found := await changes.checked(self._storage, item, self._opened):
                old = found.value
        if old is None:  # It cannot be kept, and publishing is how a damaged one is repaired.
            return (int(earlier[0].key.rpartition("/")[2]) if earlier else 0) + 2, []
        if old.definition.digest == new.digest:
            return old.definition.version, []
        level = self._storage.keyring.names[Envelope.decode(item.value, item.key).rank]
        key = f"{self._key(EARLIER, new.name)}/{old.definition.version:010d}"
        return old.definition.version + 1, [await self._sealed(level, key, old)]

    async def _sealed(self, level: str | None, key: str, stored: _Stored) -> Put:
        return Put(key, await envelopes.write(self._storage, level, key, msgspec.json.encode(stored), FOLDER))

    async def _delete_blobs(self, records: Sequence[Item | Put]) -> None:
        for record in records:
            with suppress(StoreError, Malformed):
                if blob := envelopes.blob_of(record.key, record.value):
                    await self._storage.blobs.delete(blob)

    async def publish_contract(self, name: str, terms: Json, record: Recorder) -> None:
        """`terms` are the settings of a `contract` node. They are checked in full where they are used."""
        data = msgspec.json.encode(terms)
        if not isinstance(terms, dict) or not terms or not set(terms) <= {"clauses", "schema", "value"}:
            raise Invalid("a contract has `clauses`, or `schema` with `value`, and nothing else", "terms")
        if len(data) > MAX_CONTRACT_BYTES:
            raise Invalid(
                f"the contract is {len(data):,} bytes, past the limit of {MAX_CONTRACT_BYTES:,}", "terms"
            )
        storage, key, detail = self._storage, self._key(CONTRACTS, name), {"digest": digest(data).hex()}
        stored = Put(key, storage.keyring.encrypt(None, key, data))
        while True:
            change, is_next = await changes.change(storage, key, data)
            recorded = record(Act.PUBLISH_CONTRACT, name, detail, change=change)
            if await storage.store.commit([stored, *recorded], [is_next]):
                return

    async def _loaded(self, item: Item) -> tuple[Workflow, bytes]:
        if (found := self._published.get(item.value)) is None:
            stored, content = await self._opened(item)
            kept = self._kept.get(stored.definition.digest)
            found = self._published[item.value] = (
                kept or self.keep(await from_sources(stored.sources)),
                content,
            )
            if len(self._published) > KEPT_WORKFLOWS:
                self._published.popitem(last=False)
        return found

    async def _decrypted(self, item: Item) -> tuple[bytes, bytes]:
        return (data := self._storage.keyring.decrypt(item.key, item.value)), digest(data)

    async def _opened(self, item: Item) -> tuple[_Stored, bytes]:
        while (data := await envelopes.read(self._storage, item.key, item.value)) is None:
            if (newer := await self._storage.store.get(item.key)) is None or newer == item:
                raise _Gone("a published workflow is not in the blob store: publish it again")
            item = newer
        return msgspec.json.decode(data, type=_Stored), digest(data)

    def _key(self, prefix: str, name: str) -> str:
        return f"{prefix}{self._tenant_tag}/{keys.tag(name)}"
