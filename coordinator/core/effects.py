"""One attempt at an effect, from its intent to the report of its cell."""

from cellmesh.coordinator.core import budgets, details
from cellmesh.coordinator.core.accounts import Rates
from cellmesh.coordinator.core.details import AttemptDetail, ExecutingDetail
from cellmesh.coordinator.core.reports import closing, reported
from cellmesh.coordinator.core.requests import EffectRequest, Placed, Supervision
from cellmesh.coordinator.core.state import STOPPED, RequestFrame, State
from cellmesh.coordinator.core.step_base import StepBase
from cellmesh.dsl.model import ERROR, OK, TIMEOUT
from cellmesh.executors.machine import CANCELLED, REFUSED, Declined, Effect, EffectKind, Fault, Result
from cellmesh.executors.usage import ModelUsage, added
from cellmesh.journal.entries import ENDS_ATTEMPT
from cellmesh.journal.records import Kind, Record

_UNPLACED = Supervision()
_NOT_REPEATED = Result(
    None,
    ERROR,
    Fault.UNCERTAIN,
    "an earlier attempt may have taken effect, and the cell that got this one declares the database "
    "`default`, which cannot recognise a repeat: look whether it did, since `retry` runs the statement again",
)
_EXECUTING, _MODEL = Kind.EXECUTING, EffectKind.MODEL


class EffectAttempt(RequestFrame):
    effect: Effect
    arguments: bytes
    placed: Placed | None = None
    stopping: bool = False

    def view(self, state: State) -> EffectRequest | None:
        if not state.is_open(self):
            return None
        step = state.frame(self.parent, StepBase)
        node = step.node(state)
        return EffectRequest(
            self.id,
            self.path,
            self.attempt,
            node,
            self.effect,
            self.arguments,
            self.placed,
            self.stopping,
            _UNPLACED if self.placed is None else step.supervision(state, node),
            step.inherited_key,
        )

    def take(self, state: State, record: Record) -> None:
        if self.placed is None:
            if record.kind is not _EXECUTING or record.cell is None:
                raise Declined("the step has not been placed on a cell")
            if state.timers and (due := state.deadline(self.path)) is not None and record.time >= due:
                raise Declined("the step's deadline has passed")
            detail, step = details.read(record, ExecutingDetail), state.frame(self.parent, StepBase)
            self.placed, step.external = Placed(record.cell, detail.lease, record.time), not detail.built_in
            state.accept(record)
            state.changed.append(self)
            step.began(state, on_a_cell=True)
            if (step.may_have_acted or step.memory) and step.could_act_twice(state):
                self.cut(state, _NOT_REPEATED)
            return
        if record.kind not in ENDS_ATTEMPT or record.cell != self.placed.cell:
            raise Declined(f"the step waits for the report of cell {self.placed.cell}")
        result = reported(record)
        if result.outcome == TIMEOUT and result.fault:
            step = state.frame(self.parent, StepBase)
            given = step.supervision(state, step.node(state))
            if given.timeout is None and given.heartbeat is None:
                raise Declined("the step has no timeout")
        elif result.outcome not in ((ERROR, REFUSED, CANCELLED) if result.fault else (OK,)):
            raise Declined(f"an effect cannot end as {result.outcome!r}")
        if result.outcome == CANCELLED and not self.stopping:
            raise Declined("nobody cancelled the step")
        if self.effect.kind is _MODEL and (spent := details.read(record, AttemptDetail).usage):
            state.usage = added(state.usage, {self.effect.name: ModelUsage.of(spent)})
            budgets.charge(state, self, ModelUsage.of(spent))
            if spent.prices is not None:
                state.rates[self.effect.name] = Rates(*map(float, spent.prices[:2]))
        state.accept(record)
        state.close(self)
        state.finish(self, result)

    def stop(self, state: State) -> None:
        """An effect that has begun is asked to stop, and its cell says how far it got."""
        if self.placed is None:
            self.cut(state, STOPPED)
        elif not self.stopping:
            self.stopping = True
            state.changed.append(self)

    def cut(self, state: State, result: Result) -> None:
        """End now, without waiting for the cell."""
        if state.close(self) or state.deferred.pop(self.path, None) is not None:
            cell = None if self.placed is None else self.placed.cell
            state.records.append(
                closing(result, state.now, self.path, self.attempt, cell, unreported=bool(cell))
            )
            state.finish(self, result)

    def unpause(self, state: State) -> None:
        state.open(self)
