"""The workflows and contracts that a tenant has published, and those that come with a request."""

from collections import OrderedDict
from typing import Any, Literal

import msgspec
from msgspec import Struct

from cellmesh.cell.client.documents import KEPT_WORKFLOWS, Documents, from_sources, sources_of
from cellmesh.cell.client.errors import Invalid, NotFound
from cellmesh.cell.client.requests import OfDocument
from cellmesh.cell.client.views import Definition
from cellmesh.coordinator.runs import clock, keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.load import DocumentError
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.encoding import digest
from cellmesh.journal.store.contract import Put, StoreError, scan
from cellmesh.placement.needs import Needs

MAX_CONTRACT_BYTES = 256 * 1024


class _Stored(Struct, frozen=True):
    format: Literal[1]
    definition: Definition
    sources: tuple[str, ...] | None
    """Of the workflow and all that it includes. None if they are in the blob store."""


class Definitions:
    def __init__(self, storage: Storage, tenant: str) -> None:
        self._storage, self._tenant_tag = storage, keys.tag(tenant)
        self._kept: OrderedDict[str, Workflow] = OrderedDict()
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

    async def named(self, name: str) -> Workflow:
        if (workflow := await self.workflow(name)) is None:
            raise NotFound(
                f"no workflow named {name!r} is published: publish it, or give the path of its file",
                "workflow",
            )
        return workflow

    async def workflow(self, name: str) -> Workflow | None:
        if (item := await self._storage.store.get(self._key("workflow", name))) is None:
            return None
        stored = msgspec.json.decode(item.value, type=_Stored)
        pinned, texts = stored.definition.digest, stored.sources
        if (workflow := self._kept.get(pinned)) is not None:
            return workflow
        if texts is None:
            if (data := await self._storage.blobs.get(f"workflows/{pinned}")) is None:
                raise StoreError(f"the workflow {name!r} is not in the blob store: publish it again")
            texts = msgspec.json.decode(data, type=tuple[str, ...])
        if not texts or digest(texts[0].encode()).hex() != pinned:
            raise StoreError(f"the stored workflow {name!r} is damaged: publish it again")
        return self.keep(await from_sources(texts))

    async def contract(self, name: str) -> Json:
        item = await self._storage.store.get(self._key("contract", name))
        return item and msgspec.json.decode(item.value)

    async def listed(self) -> list[Definition]:
        items = scan(self._storage.store, f"workflow/{self._tenant_tag}/")
        found = [msgspec.json.decode(item.value, type=_Stored).definition async for item in items]
        return sorted(found, key=lambda definition: definition.name)

    async def publish(self, workflow: Workflow) -> Definition:
        """Runs that have started keep what they started with."""
        if faults := Needs(workflow, self._storage.trust.levels, published=True).faults():
            raise Invalid("; ".join(faults), "document")
        inputs = workflow.inputs and workflow.inputs.source
        definition = Definition(
            workflow.name, workflow.digest.hex(), workflow.description, inputs, clock.now()
        )
        sources = sources_of(workflow)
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
            raise Invalid("a contract has `clauses`, or `schema` with `value`, and nothing else", "terms")
        if len(data) > MAX_CONTRACT_BYTES:
            raise Invalid(
                f"the contract is {len(data):,} bytes, past the limit of {MAX_CONTRACT_BYTES:,}", "terms"
            )
        await self._storage.store.commit([Put(self._key("contract", name), data)])

    def _key(self, kind: str, name: str) -> str:
        return f"{kind}/{self._tenant_tag}/{keys.tag(name)}"
