"""The way into every operation, for a client in this process and for one over HTTP alike."""

from functools import cache, lru_cache
from importlib import import_module
from pkgutil import walk_packages
from typing import cast

from cellmesh.cell import service
from cellmesh.cell.client.errors import Conflict, Misplaced, TooLarge
from cellmesh.cell.client.operations import A, Request
from cellmesh.cell.client.people import Proof
from cellmesh.cell.client.views import Caller
from cellmesh.cell.service import grants
from cellmesh.cell.service.calls import HANDLERS, Call, Embedded, authorize
from cellmesh.cell.service.definitions import Definitions
from cellmesh.cell.service.identity import proofs
from cellmesh.cell.service.remotes.records import RemoteGateway
from cellmesh.coordinator.ledger.changes import Unrecorded
from cellmesh.coordinator.lifecycle import admin_copies
from cellmesh.coordinator.runs.loading import Damaged, Redacted
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.values import NotJson
from cellmesh.executors.forms import Unfit
from cellmesh.executors.machine import Declined
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Locked
from cellmesh.placement.ladder import Candidate

KEPT_TENANTS = 256

# Most programs only start runs and wait for them. The other handlers are found when one is needed.
import_module(f"{service.__name__}.runs.driving")


@cache
def _find_handlers() -> None:
    for module in walk_packages(service.__path__, f"{service.__name__}."):
        import_module(module.name)


class Service:
    def __init__(
        self,
        storage: Storage,
        cell: Embedded | None = None,
        serving: Candidate | None = None,
        gateway: RemoteGateway | None = None,
    ) -> None:
        if serving is not None:  # No request is to wait for the imports of another.
            _find_handlers()
        self._storage, self._cell, self._serving = storage, cell, serving
        self._gateway = gateway if cell is None else cell.gateway
        self.definitions = lru_cache(KEPT_TENANTS)(
            lambda tenant, level=None: Definitions(storage.up_to(level), tenant)
        )

    async def perform(
        self, request: Request[A], tenant: str, caller: Caller | None, proof: Proof | None
    ) -> A:
        storage, scope = self._storage, request.operation.scope
        authorize(caller, request.operation)
        person = level = None
        if caller is not None or proof is not None:
            person = await proofs.prove(storage, tenant, caller, proof)
            level = grants.lowest(storage, *(each.clearance for each in (caller, person) if each is not None))
        above = () if level is None else storage.trust.levels[storage.keyring.rank(level) + 1 :]
        call = Call(
            storage.up_to(level),
            self._cell,
            self._serving,
            self.definitions(tenant, level) if above else self.definitions(tenant),
            scope,
            tenant,
            caller,
            person,
            self._gateway,
            level if above and storage.keyring.holds(above[0]) else None,
        )
        earlier = storage.uncopied.copy()
        try:
            return await handled(call, request)
        finally:
            if not storage.uncopied <= earlier:
                await admin_copies.copy_own(storage)


async def handled(call: Call, request: Request[A]) -> A:
    """Call its handler. The caller must have been authorized."""
    if type(request) not in HANDLERS:
        _find_handlers()
    try:
        return cast(A, await HANDLERS[type(request)](call, request))
    except Unfit as refusal:
        raise Conflict(str(refusal), "answers", refusal.misfits) from None
    except (Declined, Unrecorded) as refusal:
        raise Conflict(str(refusal)) from None
    except Redacted:
        raise Conflict("the run has ended, and its data has been erased or redacted") from None
    except (Damaged, Malformed) as error:
        raise Conflict(f"the run cannot be loaded: {error}") from None
    except Locked as error:
        raise Misplaced(str(error) if call.reach is None else call.beyond_reach) from None
    except NotJson as error:
        raise TooLarge(str(error)) from None
