"""A step's data, and what the frames of its attempts ask of it."""

from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.requests import Supervision
from cellmesh.coordinator.core.state import NO_FRAME, Frame, Memory, State
from cellmesh.dsl.deadlines import Deadline
from cellmesh.dsl.model import Address, Node
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import Arrivals, Captured, Effect, Names, Perform, Result
from cellmesh.journal.records import Path

SKIPPED = Result(outcome="skipped", skipped=True)


class StepBase(Frame):
    address: Address
    memory: int = NO_FRAME
    """The outermost step around it, or itself, that may be tried again."""
    document: str = ""
    """For a compensation, the digest in hex of the workflow that holds its node, which may be a child's."""
    scope: Captured | None = None
    """The names of an inline node. Any other step asks its parent."""
    effect: Effect | None = None
    """Set if it is only an effect that its node's machine asked for. Timeouts stay with the node."""
    arrivals: Arrivals | None = None
    attempt: int = 0
    arguments: Json = None
    timeout: Deadline | None = None
    """Of its latest attempt."""
    stopping: bool = False
    may_have_acted: bool = False
    """It may have taken effect, even if it does not succeed."""
    external: bool = False
    """Its latest attempt went to a cell that does not serve its effect from the mesh's own files."""
    cleared: bool = False
    """An operator has asked for another attempt, since the last one whose outcome is unknown."""
    inherited_key: str | None = None
    """In a rerun, the effect key of the old run's step that it goes on with."""
    oversized: bool = False
    """Its attempt failed because results that are in the journal could not be put together."""

    def node(self, state: State) -> Node:
        workflow = state.document(self.document) if self.document else state.workflow
        return workflow.by_address[self.address]

    def own_names(self, state: State, node: Node | None = None) -> Names:
        """`node` is its own, if that is at hand."""
        if self.scope is None:
            return state.frames[self.parent].names(state, node or self.node(state))
        # A compensation reads the variables as its step did, and the time at which it began.
        return self.scope.names if self.document else state.current(self.scope.names)

    def remembered(self, state: State) -> Memory:
        """For counts, which a step that is never tried again keeps by itself."""
        return state.memories.setdefault(self.memory or self.id, Memory())

    def supervision(self, state: State, node: Node) -> Supervision:
        """For an attempt at its effect."""
        raise NotImplementedError

    def began(self, state: State, on_a_cell: bool = False) -> None:
        """An attempt is executing. Since format 2, the cell that runs one times it, and ends it."""
        if (timeout := self.timeout) is not None:
            if not (on_a_cell and state.origin.format > 1):
                state.arm(self, TimerKind.TIMEOUT, state.now + timeout.left)
            elif timeout.fixed:
                state.disarm(self.path, TimerKind.TIMEOUT)
                self.timeout = Deadline(timeout.at, max(timeout.at - state.now, 1), True)
        if self.effect is None and (remind := self.node(state).remind) is not None:
            state.arm(self, TimerKind.REMIND, state.now + remind.after)

    def could_act_twice(self, state: State) -> bool:
        """Whether the attempt that has just been placed is a repeat that its cell cannot recognise."""
        if not self.external or self.cleared or not self.node(state).holds_unless_built_in:
            return False
        memory = state.memories.get(self.memory)
        return self.may_have_acted or (memory is not None and self.path in memory.acted)

    def path_of(self, command: Perform) -> Path:
        return (*self.path[:-1], (self.path[-1][0], command.index), (command.effect.kind.value, None))

    def perform(self, state: State, parent: Frame, command: Perform) -> Frame:
        """Start an effect of this node's machine, as a step of its own."""
        raise NotImplementedError
