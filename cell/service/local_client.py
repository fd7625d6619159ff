"""The client, straight on the store."""

from contextlib import AbstractContextManager, aclosing, nullcontext
from typing import Any, cast

from cellmesh.cell.client.client import Client
from cellmesh.cell.client.documents import Document
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.operations import A, Request, Stream
from cellmesh.cell.client.people import Proof
from cellmesh.cell.client.requests import MAX_TAG
from cellmesh.cell.service.calls import Embedded
from cellmesh.cell.service.remotes.records import RemoteGateway
from cellmesh.cell.service.service import Service
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.model import Workflow


class LocalClient(Client):
    """It has every scope and sees every run of its tenant, since it holds the store."""

    def __init__(
        self,
        storage: Storage,
        cell: Embedded | None = None,
        tenant: str = DEFAULT_TENANT,
        gateway: RemoteGateway | None = None,
    ) -> None:
        if not (0 < len(tenant) <= MAX_TAG and tenant.isprintable()):
            raise Invalid(f"tenant must be 1 to {MAX_TAG} printable characters", "tenant")
        super().__init__(_InProcess(Service(storage, cell, gateway=gateway), tenant, cell))


class _InProcess:
    def __init__(self, service: Service, tenant: str, cell: Embedded | None) -> None:
        self._service, self._tenant, self._cell = service, tenant, cell

    async def call(self, request: Request[A], proof: Proof | None) -> A:
        with self._guard(request.operation.lingers):
            answer: Any = await self._service.perform(request, self._tenant, None, proof)
        if request.operation.streams and request.operation.lingers:
            answer = self._guarded(answer)
        return cast(A, answer)

    async def _guarded(self, values: Stream[A]) -> Stream[A]:
        async with aclosing(values):
            while True:
                with self._guard(lingers=True):
                    value = await anext(values, None)
                if value is None:
                    return
                yield value

    async def read(self, document: Document) -> Workflow:
        definitions = self._service.definitions(self._tenant)
        return definitions.keep(await definitions.documents.read(document))

    def _guard(self, lingers: bool) -> AbstractContextManager[object]:
        return self._cell.unless_failed() if lingers and self._cell is not None else nullcontext()
