"""A run: records from outside go in, and every record that follows from them comes out."""

from functools import partial

from msgspec.structs import replace

from cellmesh.coordinator.core import pauses, stand_ins
from cellmesh.coordinator.core.flow import Flow
from cellmesh.coordinator.core.origin import Ending, Status
from cellmesh.coordinator.core.pauses import FROM_PARENT, Switch
from cellmesh.coordinator.core.state import Alarm, Done, Frame, Settled, State
from cellmesh.coordinator.core.step import Step
from cellmesh.coordinator.core.waits import set_variables
from cellmesh.dsl.model import Graph, Node, OnFailure, Workflow
from cellmesh.dsl.values import NotJson, decode, encode
from cellmesh.executors.machine import REFUSALS, Declined, Names, Result
from cellmesh.journal.records import Kind, Path, Record

MAX_ERROR = 8_000


class MovedOn(Declined):
    """What the record is meant for is over, or never was."""


class Run:
    """After `apply`, call `advance` until it says that nothing is left; then take `state.records`.

    The same start and the same records always give the same records back. That is how a peer takes a run
    over and how an auditor checks one: there is no other way to build this state.
    """

    def __init__(self, run: str, workflow: Workflow, start: Record) -> None:
        self.state = state = State(run, workflow, start, self)
        self.verdict: Status | None = None
        """How the run is going to end, once that is known. It may still have to compensate."""
        self.ending: Ending | None = None
        """Set with the seal."""
        self._error: str | None = None
        self._start = start
        self._flow: Flow | None = None
        """None while the run waits for its stand-ins."""
        self._heard = 0
        """The number of the last switch that came from its parent."""
        state.records.append(start)
        if not (state.origin.mock or state.origin.rerun):
            self._begin()

    def _begin(self) -> None:
        state, start = self.state, self._start
        run, workflow = state.run, state.workflow
        if workflow.timeout is not None:
            error = f"the run did not end within its timeout of {workflow.timeout / 1000:g} s"
            state.timers.arm(
                (), Alarm.TIMEOUT, start.time + workflow.timeout, partial(self.end, Status.FAILED, error)
            )
        names = {"input": decode(start.payload or b"null"), "run": {"id": run}, "nodes": {}, "errors": {}}
        self._flow = Flow(state, workflow.graph, (), names, None, self._flowed)

    def advance(self, limit: int = 200) -> bool:
        """Do a bounded amount of what follows from the last record. True if there is more."""
        pending = self.state.pending
        while pending and limit:
            call, arguments = pending.popleft()
            call(*arguments)
            limit -= 1
        return bool(pending)

    def apply(self, record: Record) -> None:
        """Raises `Declined`, and changes nothing, if the run cannot take this record now."""
        state = self.state
        if self.ending is not None:
            raise MovedOn(f"the run has ended as {self.verdict}")
        if self._flow is None:
            state.stand_ins = stand_ins.read(state.origin, record)
            state.accept(record)
            self._begin()
        elif record.path and record.kind is not Kind.TIMER:
            opening = state.openings.get(record.path)
            if opening is None or opening.attempt != record.attempt:
                raise MovedOn(f"the step is not waiting for this {record.kind} entry")
            opening.take(record)
        elif record.kind is Kind.TIMER:
            self._ring(record)
        elif record.kind is Kind.VARIABLE:
            set_variables(state, record)
        elif record.kind is Kind.CANCEL:
            self._cancel(record)
        elif record.kind is Kind.OPERATOR and record.outcome in tuple(Switch):
            self._switch(record)
        else:
            raise Declined(f"a {record.kind} entry cannot come here")

    def launch(
        self, body: Graph | Node, path: Path, names: Names, settled: Settled | None, done: Done
    ) -> Frame:
        if isinstance(body, Graph):
            return Flow(self.state, body, path, names, settled, done)
        scope = partial(self.state.current, names)
        return Step(self.state, body, (*path, (body.id, None)), scope, settled, done).start()

    def end(self, status: Status, error: str) -> None:
        if self.verdict is None and self._flow is not None:
            self.verdict, self._error = status, error
            self._flow.stop()

    def _cancel(self, record: Record) -> None:
        """It ends a pause too, or the run could not compensate."""
        state = self.state
        if self.verdict is not None and not state.paused:
            raise MovedOn(f"the run is already ending as {self.verdict}")
        state.accept(record)
        if self.verdict is None:
            state.paused = False  # What was held back is about to be stopped, and must not begin first.
            self.end(Status.CANCELLED, "the run was cancelled")
        else:
            pauses.switch(state, False)

    def _switch(self, record: Record) -> None:
        state, paused = self.state, record.outcome == Switch.PAUSE
        number = (record.detail or {}).get(FROM_PARENT)
        if number is None:
            if paused == state.paused:
                raise MovedOn("the run is paused already" if paused else "the run is not paused")
        elif not isinstance(number, int) or number <= self._heard or (paused and self.verdict is not None):
            # A late pause must not stop the compensation of a child whose parent has gone on to cancel it.
            raise MovedOn("its parent has said so before, or too late")
        else:
            self._heard = number
        state.accept(record)
        pauses.switch(state, paused)

    def _ring(self, record: Record) -> None:
        timers = self.state.timers
        timer = timers.armed.get((record.path, str((record.detail or {}).get("for"))))
        if timer is None or record.time < timer.deadline:
            raise Declined("no such timer is due")
        self.state.accept(record)
        timers.disarm(timer.path, timer.alarm)
        timer.fire()

    def _flowed(self, result: Result) -> None:
        state = self.state
        state.timers.disarm((), Alarm.TIMEOUT)
        if result.fault:
            status = Status.REFUSED if result.outcome in REFUSALS else Status.FAILED
            self.end(status, f"{result.node}: {result.error}" if result.node else result.error)
        if self.verdict is None:
            debts = tuple(state.debts.values()) if state.origin.parent else ()
            reuse = state.stand_ins if state.origin.parent else None
            acted = isinstance(reuse, stand_ins.Reuse) and bool(reuse.acted)
            try:
                self._seal(Status.COMPLETED, Ending(result.output, None, result.tokens, debts, acted))
                return
            except NotJson as error:
                self.end(Status.FAILED, f"the run's output cannot be kept: {error}")
        self._compensate(result.tokens)

    def _compensate(self, tokens: int, _last: Result | None = None) -> None:
        """Pay the debts one at a time, the latest first, and then seal."""
        state = self.state
        if not state.debts:
            self._seal(self.verdict or Status.FAILED, Ending(None, (self._error or "")[:MAX_ERROR], tokens))
            return
        _, debt = state.debts.popitem()
        node = state.workflow.family()[bytes.fromhex(debt.workflow)].by_address[debt.address]
        scope = {**state.current(debt.names), "vars": debt.names["vars"]}.copy
        step = Step(
            state, node, (*debt.path, (node.id, None)), scope, None, partial(self._compensate, tokens)
        )
        step.on_failure = OnFailure.HOLD
        step.start()

    def _seal(self, status: Status, ending: Ending) -> None:
        if self.state.origin.format > 1:
            tolerated = self.state.tolerated
            ending = replace(ending, tolerated=tuple(tolerated.listed), tolerated_count=tolerated.count)
        self.state.emit(Kind.SEAL, (), outcome=status.value, payload=encode(ending))
        self.verdict, self.ending = status, ending
