"""The frame of the run itself: its graph, then its compensations, its `finally` and its seal."""

from msgspec.structs import replace

from cellmesh.coordinator.core import budgets
from cellmesh.coordinator.core.accounts import Spend
from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.flow import Flow
from cellmesh.coordinator.core.origin import Ending, Queued, Status
from cellmesh.coordinator.core.state import NO_FRAME, Frame, State
from cellmesh.coordinator.core.step import Step
from cellmesh.coordinator.core.substitutes import Reuse
from cellmesh.dsl.deadlines import Deadline, deadline
from cellmesh.dsl.expr import ExpressionError, Timestamp
from cellmesh.dsl.model import FINALLY, TIMEOUT, Graph, Node, Time
from cellmesh.dsl.values import Json, NotJson, encode
from cellmesh.executors.machine import REFUSALS, Captured, Names, Result, described, failure
from cellmesh.journal.records import Kind, Path

MAX_ERROR = 8_000
_MANY = 2**63


def launch(state: State, body: Graph | Node, parent: int, path: Path, names: Names, memory: int) -> Frame:
    if isinstance(body, Graph):
        return Flow.start(state, body, parent, path, names, memory)
    step = Step(
        state.next_id(), parent, (*path, (body.id, None)), body.address, memory, scope=Captured(names)
    )
    return step.start(state)


class Root(Frame):
    flow: int = NO_FRAME
    timeout: Deadline | None = None
    tokens: int = 0
    seen: Captured | None = None
    """What `finally` reads of the graph, once that has ended."""
    results: tuple[dict[str, Json], dict[str, Json]] | None = None
    """The graph's outputs and errors once it has ended, if there are attributes to read them."""
    final: int = NO_FRAME
    pending: Ending | None = None
    """While `finally` runs, which changes nothing of it but the tolerated failures."""
    ending: Ending | None = None
    """Set with the seal."""

    @staticmethod
    def start(state: State, time: int) -> None:
        root, workflow = state.add(Root(state.next_id(), NO_FRAME, ())), state.workflow
        names = {"input": state.input, "run": {"id": state.run}, "nodes": {}, "errors": {}}
        root.flow = Flow.start(state, workflow.graph, root.id, (), names, NO_FRAME).id
        if state.origin.queued is not None:
            state.queue.clear()  # The starts of the first nodes.
            if state.origin.queued is Queued.CANCEL:
                return
            state.yielded[root.id] = ()
        if workflow.timeout is not None:
            # Before any step, but not at once: a replay has yet to read the zones that it needs.
            state.queue.appendleft((root._time, (workflow.timeout, names, time)))

    def _time(self, state: State, timeout: Time, names: Names, time: int) -> None:
        at_the_start = {**names, "now": Timestamp.from_millis(time)}
        try:
            self.timeout = deadline("metadata.timeout", timeout, time, lambda: at_the_start)
        except ExpressionError as error:
            state.end(Status.FAILED, str(error))
        else:
            state.arm(self, TimerKind.TIMEOUT, time + self.timeout.left)

    def data(self, state: State) -> dict[str, Json]:
        flow = state.frames.get(self.flow)
        nodes, errors = (flow.outputs, flow.errors) if isinstance(flow, Flow) else self.results or ({}, {})
        return {"input": state.input, "vars": state.vars, "nodes": nodes, "errors": errors}

    def unpause(self, state: State) -> None:
        state.frame(self.flow, Flow).lay(state, {})

    def stop(self, state: State) -> None:
        state.yielded.pop(self.id, None)
        state.stop(self.flow)

    def fire(self, state: State, kind: TimerKind) -> None:
        error = f"the run did not end {self.timeout}"
        state.end(Status.FAILED, error, state.typed(failure(error, TIMEOUT)))

    def resume(self, state: State, child: Frame, result: Result) -> None:
        if child.id == self.final and self.pending is not None:
            self._after_final(state, self.pending, result)
        elif child.id == self.flow:
            if state.workflow.final is not None:
                self.seen = Captured(child.names(state, state.workflow.final))
            if state.workflow.attributes and isinstance(child, Flow):
                self.results = child.outputs, child.errors
            self._flowed(state, result)
        if self.ending is None and self.pending is None:
            self._compensate(state)

    def _flowed(self, state: State, result: Result) -> None:
        self.tokens = result.tokens
        state.disarm((), TimerKind.TIMEOUT)
        if result.fault:
            status = Status.REFUSED if result.outcome in REFUSALS else Status.FAILED
            state.end(status, f"{result.node}: {result.error}" if result.node else result.error, result)
        if state.verdict is None:
            is_child = state.origin.parent is not None
            left = tuple(state.compensations.values()) if is_child else ()
            acted = is_child and isinstance(state.substitutes, Reuse) and bool(state.substitutes.acted)
            try:
                self._close(state, Status.COMPLETED, Ending(result.output, None, self.tokens, left, acted))
            except NotJson as error:
                state.end(Status.FAILED, f"the run's output cannot be kept: {error}")

    def _compensate(self, state: State) -> None:
        """One at a time, the latest first, and then seal."""
        if not state.compensations:
            types = state.cause.types if state.cause and state.origin.parent else ()
            ending = Ending(None, state.error[:MAX_ERROR], self.tokens, error_types=types)
            self._close(state, state.verdict or Status.FAILED, ending)
            return
        _, due = state.compensations.popitem()
        scope = Captured({**state.current(due.names), "vars": due.names["vars"]})
        path = (*due.path, (due.address[-1], None))
        Step(state.next_id(), self.id, path, due.address, NO_FRAME, due.workflow, scope).start(state)

    def _close(self, state: State, status: Status, ending: Ending) -> None:
        """Raises `NotJson`, and changes nothing, for an ending that is too large."""
        if (final := state.workflow.final) is None or self.seen is None:
            self._seal(state, status, ending)
            return
        counts = replace(ending, tokens=_MANY, tolerated_count=_MANY, unreported=Spend(_MANY, _MANY))
        encode(replace(counts, usage=state.usage), state.limit)
        state.verdict, self.pending = status, ending
        cause = state.cause and described(state.cause)
        run = {"id": state.run, "status": status.value, "error": ending.error, "cause": cause}
        scope, self.seen = Captured({**self.seen.names, "run": run}), None
        self.final = (
            Step(state.next_id(), self.id, ((FINALLY, None),), final.address, scope=scope).start(state).id
        )

    def _after_final(self, state: State, ending: Ending, result: Result) -> None:
        """It was told how the run ends, so its own failure shows beside that and does not replace it."""
        state.compensations = {
            path: due for path, due in state.compensations.items() if path[0][0] != FINALLY
        }
        if result.fault:
            state.tolerated.add(result, first=True)
        status, ending = state.verdict or Status.FAILED, replace(ending, tokens=ending.tokens + result.tokens)
        try:
            self._seal(state, status, ending)
        except NotJson:  # The output has left no room for their texts.
            state.tolerated.listed = []
            self._seal(state, status, ending)

    def _seal(self, state: State, status: Status, ending: Ending) -> None:
        if state.origin.format > 1:
            ending = replace(
                ending,
                tolerated=tuple(state.tolerated.listed),
                tolerated_count=state.tolerated.count,
                usage=state.usage,
                unreported=budgets.unreported(state),
            )
        state.emit(Kind.SEAL, (), outcome=status.value, payload=encode(ending, state.limit))
        state.verdict, self.ending = status, ending
