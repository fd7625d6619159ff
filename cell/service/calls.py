"""One call of an operation: who makes it, which runs they may see, and the table of handlers."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol, TypeVar, get_type_hints

import msgspec
from msgspec import Struct

from cellmesh.cell.client.errors import Misplaced, MissingScope
from cellmesh.cell.client.operations import Operation, Request, answer_of
from cellmesh.cell.client.requests import no_such_run
from cellmesh.cell.client.views import Caller, Scope
from cellmesh.cell.service.definitions import Definitions
from cellmesh.cell.service.identity.directory import Visitor
from cellmesh.cell.service.identity.proofs import Proven
from cellmesh.cell.service.remotes.records import RemoteGateway
from cellmesh.cell.worker.members import Member
from cellmesh.coordinator.core.ids import RUN_ID
from cellmesh.coordinator.driver.coordinator import OwnedRun
from cellmesh.coordinator.ledger import admin_log, changes
from cellmesh.coordinator.ledger.admin_log import NO_EFFECTS, Effects
from cellmesh.coordinator.runs import data_keys, summaries
from cellmesh.coordinator.runs.data_keys import Labels
from cellmesh.coordinator.runs.starts import NewRun
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.admin import Act, Actor, Change
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Locked
from cellmesh.journal.store.contract import Delete, Modified, Put, Write
from cellmesh.placement.ladder import Candidate, first_failed


class Embedded(Protocol):
    """A cell in this process."""

    @property
    def gateway(self) -> RemoteGateway: ...

    @property
    def member(self) -> Member: ...

    async def begin(self, new: NewRun) -> bool: ...

    def unless_failed(self) -> AbstractContextManager[object]: ...

    def want(self, run: str) -> None: ...

    def owned_run(self, run: str) -> OwnedRun | None: ...


class Call(Struct, frozen=True):
    storage: Storage
    cell: Embedded | None
    serving: Candidate | None
    """The cell that answers over HTTP, as it is certified."""
    definitions: Definitions
    scope: Scope
    """Of the operation."""
    tenant: str
    caller: Caller | None
    """None for a process that holds the store itself, and so may do anything in the tenant."""
    person: Proven | None
    gateway: RemoteGateway | None
    """None in a process that has no cell's config."""
    reach: str | None = None
    """The clearance of its caller or person, if this process has more. `storage` then has no higher key."""

    @property
    def plain_hosts(self) -> Collection[str]:
        return () if self.gateway is None else self.gateway.plain_hosts

    @property
    def visitor(self) -> Visitor | None:
        return self.caller if isinstance(self.caller, Visitor) else None

    @property
    def audits(self) -> bool:
        """An auditor makes it, only to read."""
        auditor = self.caller is not None and Scope.AUDIT in self.caller.scopes
        return auditor and self.scope in (Scope.READ, Scope.AUDIT)

    @property
    def personal(self) -> bool:
        """A signed-in person makes it without its scope, so it reaches only their runs and approvals."""
        return self.visitor is not None and self.scope not in self.visitor.scopes and not self.audits

    @property
    def actor(self) -> Actor:
        person, holds_store = self.person, self.caller is None and self.serving is None
        return Actor(
            by=None if person is None else person.name,
            proof=None if person is None else person.scheme.value,
            caller=None if self.caller is None or self.visitor else self.caller.name,
            user=admin_log.this_user().user if holds_store else None,
        )

    def record(
        self,
        act: Act,
        subject: str,
        detail: object = None,
        *,
        level: str | None = None,
        change: Change | None = None,
        effects: Effects = NO_EFFECTS,
    ) -> list[Write]:
        """The writes that record an act of administration, for its own commit. `level` is its subject's."""
        signed = admin_log.signed(
            self.storage.signer(), act, subject, detail, tenant=self.tenant, actor=self.actor, change=change
        )
        return admin_log.writes(self.storage, signed, level, effects=effects)

    async def grant(
        self, act: Act, subject: str, detail: object, unchanged: Modified, value: object, *also: Write
    ) -> int | None:
        """Commit a caller, person or remote with its record. The value None removes it."""
        key, content = unchanged.key, None if value is None else msgspec.json.encode(value)
        change, is_next = await changes.change(self.storage, key, content)
        record = self.record(act, subject, detail, change=change)
        writes = [Delete(key) if content is None else Put(key, content), *record, *also]
        return await self.storage.store.commit(writes, [unchanged, is_next])

    def now(self) -> int:
        return self.storage.clock.now()

    async def summary(self, run: str) -> Summary:
        """Every operation on a run finds it here, so that another's run is absent from them all."""
        found = await summaries.read(self.storage.store, run) if RUN_ID.fullmatch(run) else None
        if found is None or not self.sees(found[0]):
            raise no_such_run(run)
        return found[0]

    def owns(self, run: Summary) -> bool:
        if self.visitor is not None:
            return run.tenant == self.tenant and not self.personal
        return run.tenant == self.tenant and (self.caller is None or run.caller in (None, self.caller.name))

    def sees(self, run: Summary) -> bool:
        initiated = self.person is not None and self.person.name in run.initiators
        reads = self.audits or (initiated and self.scope is Scope.READ)
        return self.owns(run) or (reads and run.tenant == self.tenant)

    def may_vote_in(self, run: Summary) -> bool:
        """If the call's person is among its approvers."""
        return self.owns(run) or (self.visitor is not None and run.tenant == self.tenant)

    def drives(self, run: Summary) -> bool:
        return self.owns(run) and (self.caller is None or Scope.DRIVE in self.caller.scopes)

    def told_of_initiators(self, run: Summary) -> bool:
        """A run that the mesh started for itself reports none to callers."""
        return not self.caller or self.visitor is not None or self.audits or run.caller is not None

    def people(self, run: Summary) -> tuple[str | None, tuple[str, ...]]:
        """Its initiator and who reran it, as far as this call is told."""
        return (run.initiator, run.rerun_by) if self.told_of_initiators(run) else (None, ())

    def withheld(self, run: Summary) -> str | None:
        """Why this process may not serve the run's payloads, if it may not."""
        if self.reach is not None and self.storage.keyring.rank(run.level) > self.storage.keyring.rank(
            self.reach
        ):
            return f"the run {run.id} has the level {run.level!r}, and {self.beyond_reach}"
        if self.serving is None or not (
            rung := first_failed(run.need, self.serving, self.storage.trust.levels)
        ):
            try:
                self.storage.keyring.require(run.level)
            except Locked as error:
                return f"the payloads of the run {run.id} are encrypted: {error}"
            return None
        return (
            f"the cell {self.serving.name} lacks the {rung} that the payloads of the run {run.id} need: "
            "ask a cell that fits the workflow's placement"
        )

    @property
    def beyond_reach(self) -> str:
        return (
            f"this call reaches only {self.reach!r}. That is the lowest clearance of its caller, its person "
            "and the cell that gave it its token or session: ask a cleared admin, or use a cleared cell"
        )

    async def labels(self, run: Summary) -> Labels:
        """None of a run whose payloads are withheld, or whose key is damaged."""
        if run.indexes and not self.withheld(run):
            with suppress(Locked, Malformed):
                return await data_keys.labels(self.storage.store, self.storage.keyring, run)
        return Labels()

    def may_serve(self, run: Summary) -> None:
        if reason := self.withheld(run):
            raise Misplaced(reason)


def require(caller: Caller | None, scope: Scope, what: str) -> None:
    if caller is not None and scope not in caller.scopes:
        raise MissingScope(
            f"{what} needs the scope `{scope}`, which {caller.name!r} lacks: ask an admin", scope
        )


def authorize(caller: Caller | None, operation: Operation) -> None:
    is_auditor = caller is not None and Scope.AUDIT in caller.scopes
    if not (operation.personal and isinstance(caller, Visitor)) and not (operation.audited and is_auditor):
        require(caller, operation.scope, operation.name)


Handler = TypeVar("Handler", bound=Callable[[Call, Any], Awaitable[Any]])
HANDLERS: dict[type[Request[Any]], Callable[[Call, Any], Awaitable[Any]]] = {}


def handles(handler: Handler) -> Handler:
    """Make a function the handler of the request that it takes.

    That of a stream makes its checks and then returns the generator, so a refusal comes before any value.
    """
    hints = get_type_hints(handler)
    if hints["return"] != (answer := answer_of(hints["request"])):
        raise TypeError(f"{handler.__name__} must return {answer}, as its request declares")
    HANDLERS[hints["request"]] = handler
    return handler
