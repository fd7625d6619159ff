"""The way into every operation, for a client in this process and for one over HTTP alike."""

from collections.abc import AsyncGenerator
from functools import lru_cache, partial
from typing import Any, cast

from cellmesh.cell.client.errors import Conflict, TooLarge
from cellmesh.cell.client.operations import A, Operation, Q, Stream
from cellmesh.cell.client.people import Proof
from cellmesh.cell.client.views import Caller
from cellmesh.cell.service import cells
from cellmesh.cell.service.calls import HANDLERS, Call, Embedded, require
from cellmesh.cell.service.definitions import Definitions
from cellmesh.cell.service.identity import admin, presence, proofs
from cellmesh.cell.service.remotes import management as remotes
from cellmesh.cell.service.remotes import partners
from cellmesh.cell.service.remotes.records import Border
from cellmesh.cell.service.runs import driving, inspection, listing, reading, reruns
from cellmesh.cell.service.schedules import management as schedules
from cellmesh.cell.service.steps import answers, approvals, handles
from cellmesh.coordinator.runs.loading import Damaged
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.values import NotJson
from cellmesh.executors.machine import Declined
from cellmesh.journal.encoding import Malformed
from cellmesh.placement.ladder import Candidate

PARTS = (
    admin,
    answers,
    approvals,
    cells,
    driving,
    handles,
    inspection,
    listing,
    presence,
    reading,
    reruns,
    schedules,
    partners,
    remotes,
)
"""Importing a part registers its handlers."""
KEPT_TENANTS = 256


class Service:
    def __init__(
        self,
        storage: Storage,
        cell: Embedded | None = None,
        serving: Candidate | None = None,
        border: Border | None = None,
    ) -> None:
        self._storage, self._cell, self._serving = storage, cell, serving
        self._border = border if cell is None else cell.gateway
        self.definitions = lru_cache(KEPT_TENANTS)(partial(Definitions, storage))

    async def perform(
        self, operation: Operation[Q, A], request: Q, tenant: str, caller: Caller | None, proof: Proof | None
    ) -> A:
        return cast(A, await self._handle(operation, request, tenant, caller, proof))

    async def stream(
        self, operation: Stream[Q, A], request: Q, tenant: str, caller: Caller | None, proof: Proof | None
    ) -> AsyncGenerator[A, None]:
        return cast(AsyncGenerator[A, None], await self._handle(operation, request, tenant, caller, proof))

    async def _handle(
        self,
        operation: Operation[Q, Any],
        request: Q,
        tenant: str,
        caller: Caller | None,
        proof: Proof | None,
    ) -> object:
        storage, scope = self._storage, operation.scope
        require(caller, scope, operation.name)
        person = await proofs.prove(storage, tenant, caller, proof)
        call = Call(
            storage,
            self._cell,
            self._serving,
            self.definitions(tenant),
            scope,
            tenant,
            caller,
            person,
            self._border,
        )
        try:
            return await HANDLERS[operation.name](call, request)
        except Declined as refusal:
            raise Conflict(str(refusal)) from None
        except (Damaged, Malformed) as error:
            raise Conflict(f"the run cannot be loaded: {error}") from None
        except NotJson as error:
            raise TooLarge(str(error)) from None
