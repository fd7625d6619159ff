"""The workflows and contracts that a tenant has published, and documents that are read from files."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from cellmesh.cell.service.errors import Invalid, NotFound
from cellmesh.coordinator.driver import clock, keys
from cellmesh.coordinator.driver.storage import Storage
from cellmesh.dsl.load import DocumentError, load_data, load_file, restore
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.encoding import digest
from cellmesh.journal.store.contract import Put, StoreError, scan
from cellmesh.placement.needs import Needs

KEPT_WORKFLOWS = 128
MAX_CONTRACT_BYTES = 256 * 1024


class Definition(Struct, frozen=True):
    """A published workflow."""

    name: str
    digest: str
    description: str
    inputs: Json
    published: int


class _Stored(Struct, frozen=True):
    format: Literal[1]
    definition: Definition
    sources: list[str] | None
    """Of the workflow and all that it includes. None if they are in the blob store."""


@dataclass
class _Fetched:
    """A `Resolver` over what has been read from the store so far."""

    workflows: dict[str, Workflow | None] = field(default_factory=dict)
    contracts: dict[str, Json] = field(default_factory=dict)

    def workflow(self, name: str) -> Workflow | None:
        return self.workflows.get(name)

    def contract(self, name: str) -> Json | None:
        return self.contracts.get(name)


class Definitions:
    def __init__(self, storage: Storage, tenant: str) -> None:
        self._storage, self._shelf = storage, keys.tag(tenant)
        self._files: OrderedDict[Path, tuple[Workflow, dict[Path, bytes]]] = OrderedDict()
        self._restored: OrderedDict[str, Workflow] = OrderedDict()
        self._reading = asyncio.Lock()

    async def from_file(self, path: Path) -> Workflow:
        """A file is parsed again only if its bytes, or those of a file that it includes, have changed."""
        path = path.absolute()
        async with self._reading:
            if (kept := self._files.get(path)) is not None and _contents(list(kept[1])) == kept[1]:
                return kept[0]
            files: list[Path] = []
            before = _contents([path, *(kept[1] if kept else ())])
            workflow, fetched = await self._load(
                lambda known: load_file(path, NODE_TYPES, known, files=files)
            )
            after = _contents([path, *files])
            # What it takes from the store may be published again, and a file may have changed as it was read.
            steady = all(before.get(file, data) == data for file, data in after.items())
            if steady and not (fetched.workflows or fetched.contracts):
                self._files[path] = workflow, after
                if len(self._files) > KEPT_WORKFLOWS:
                    self._files.popitem(last=False)
            return workflow

    async def from_data(self, document: Json) -> Workflow:
        return (await self._load(lambda known: load_data(document, NODE_TYPES, known)))[0]

    async def named(self, name: str) -> Workflow:
        workflow = await self._published(name)
        if workflow is None:
            raise NotFound(
                f"no workflow named {name!r} is published: publish it, or give the path of its file"
            )
        return workflow

    async def listed(self) -> list[Definition]:
        items = scan(self._storage.store, f"workflow/{self._shelf}/")
        found = [msgspec.json.decode(item.value, type=_Stored).definition async for item in items]
        return sorted(found, key=lambda definition: definition.name)

    async def publish(self, workflow: Workflow) -> Definition:
        """Runs that have started keep what they started with."""
        if faults := Needs(workflow, self._storage.trust.levels, published=True).faults():
            raise Invalid("; ".join(faults))
        inputs = workflow.inputs and workflow.inputs.source
        definition = Definition(
            workflow.name, workflow.digest.hex(), workflow.description, inputs, clock.now()
        )
        sources = [member.source.decode() for member in workflow.family().values()]
        large = sum(map(len, sources)) > SPILL_SIZE
        if large:
            await self._storage.blobs.put(f"workflows/{definition.digest}", msgspec.json.encode(sources))
        stored = msgspec.json.encode(_Stored(1, definition, None if large else sources))
        await self._storage.store.commit([Put(self._key("workflow", workflow.name), stored)])
        return definition

    async def publish_contract(self, name: str, terms: Json) -> None:
        """`terms` are the settings of a `contract` node. They are checked in full where they are used."""
        data = msgspec.json.encode(terms)
        if not isinstance(terms, dict) or not terms or not set(terms) <= {"clauses", "schema", "value"}:
            raise Invalid("a contract has `clauses`, or `schema` with `value`, and nothing else")
        if len(data) > MAX_CONTRACT_BYTES:
            raise Invalid(f"the contract is {len(data):,} bytes, past the limit of {MAX_CONTRACT_BYTES:,}")
        await self._storage.store.commit([Put(self._key("contract", name), data)])

    def _key(self, kind: str, name: str) -> str:
        return f"{kind}/{self._shelf}/{keys.tag(name)}"

    async def _load(self, load: Callable[[_Fetched], Workflow]) -> tuple[Workflow, _Fetched]:
        """The loader cannot wait for the store, so it says what it lacks and is run again."""
        known = _Fetched()
        while True:
            try:
                return await asyncio.to_thread(load, known), known
            except DocumentError as error:
                asked = len(known.workflows) + len(known.contracts)
                for include in error.unresolved:
                    if include.contract:
                        item = await self._storage.store.get(self._key("contract", include.name))
                        known.contracts[include.name] = item and msgspec.json.decode(item.value)
                    else:
                        known.workflows[include.name] = await self._published(include.name)
                if asked == len(known.workflows) + len(known.contracts):
                    raise

    async def _published(self, name: str) -> Workflow | None:
        if (item := await self._storage.store.get(self._key("workflow", name))) is None:
            return None
        stored = msgspec.json.decode(item.value, type=_Stored)
        pinned, texts = stored.definition.digest, stored.sources
        if (workflow := self._restored.get(pinned)) is None:
            if texts is None:
                if (data := await self._storage.blobs.get(f"workflows/{pinned}")) is None:
                    raise StoreError(f"the workflow {name!r} is not in the blob store: publish it again")
                texts = msgspec.json.decode(data, type=list[str])
            sources = {digest(text.encode()): text.encode() for text in texts}
            workflow = self._restored[pinned] = await asyncio.to_thread(
                restore, bytes.fromhex(pinned), sources, NODE_TYPES
            )
            if len(self._restored) > KEPT_WORKFLOWS:
                self._restored.popitem(last=False)
        return workflow


def _contents(files: list[Path]) -> dict[Path, bytes]:
    try:
        return {file: file.read_bytes() for file in files if file.is_file()}
    except OSError:
        return {}
