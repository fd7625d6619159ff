"""The frame of the run itself: its graph, then its compensations, then its seal."""

from msgspec.structs import replace

from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.flow import Flow
from cellmesh.coordinator.core.origin import Ending, Status
from cellmesh.coordinator.core.state import NO_FRAME, Frame, State
from cellmesh.coordinator.core.step import Step
from cellmesh.coordinator.core.substitutes import Reuse
from cellmesh.dsl.model import Graph, Node
from cellmesh.dsl.values import NotJson, encode
from cellmesh.executors.machine import REFUSALS, Captured, Names, Result
from cellmesh.journal.records import Kind, Path

MAX_ERROR = 8_000


def launch(state: State, body: Graph | Node, parent: int, path: Path, names: Names, memory: int) -> Frame:
    if isinstance(body, Graph):
        return Flow.start(state, body, parent, path, names, memory)
    step = Step(
        state.next_id(), parent, (*path, (body.id, None)), body.address, memory, scope=Captured(names)
    )
    return step.start(state)


class Root(Frame):
    flow: int = NO_FRAME
    tokens: int = 0
    ending: Ending | None = None
    """Set with the seal."""

    @staticmethod
    def start(state: State, time: int) -> None:
        root, workflow = state.add(Root(state.next_id(), NO_FRAME, ())), state.workflow
        if workflow.timeout is not None:
            state.arm(root, TimerKind.TIMEOUT, time + workflow.timeout)
        names = {"input": state.input, "run": {"id": state.run}, "nodes": {}, "errors": {}}
        root.flow = Flow.start(state, workflow.graph, root.id, (), names, NO_FRAME).id

    def stop(self, state: State) -> None:
        state.stop(self.flow)

    def fire(self, state: State, kind: TimerKind) -> None:
        seconds = (state.workflow.timeout or 0) / 1000
        state.end(Status.FAILED, f"the run did not end within its timeout of {seconds:g} s")

    def resume(self, state: State, child: Frame, result: Result) -> None:
        if child.id == self.flow:
            self._flowed(state, result)
        if self.ending is None:
            self._compensate(state)

    def _flowed(self, state: State, result: Result) -> None:
        self.tokens = result.tokens
        state.disarm((), TimerKind.TIMEOUT)
        if result.fault:
            status = Status.REFUSED if result.outcome in REFUSALS else Status.FAILED
            state.end(status, f"{result.node}: {result.error}" if result.node else result.error)
        if state.verdict is None:
            is_child = state.origin.parent is not None
            left = tuple(state.compensations.values()) if is_child else ()
            acted = is_child and isinstance(state.substitutes, Reuse) and bool(state.substitutes.acted)
            try:
                self._seal(state, Status.COMPLETED, Ending(result.output, None, self.tokens, left, acted))
            except NotJson as error:
                state.end(Status.FAILED, f"the run's output cannot be kept: {error}")

    def _compensate(self, state: State) -> None:
        """One at a time, the latest first, and then seal."""
        if not state.compensations:
            self._seal(
                state, state.verdict or Status.FAILED, Ending(None, state.error[:MAX_ERROR], self.tokens)
            )
            return
        _, due = state.compensations.popitem()
        scope = Captured({**state.current(due.names), "vars": due.names["vars"]})
        path = (*due.path, (due.address[-1], None))
        Step(state.next_id(), self.id, path, due.address, NO_FRAME, due.workflow, scope).start(state)

    def _seal(self, state: State, status: Status, ending: Ending) -> None:
        if state.origin.format > 1:
            ending = replace(
                ending, tolerated=tuple(state.tolerated.listed), tolerated_count=state.tolerated.count
            )
        state.emit(Kind.SEAL, (), outcome=status.value, payload=encode(ending))
        state.verdict, self.ending = status, ending
