"""Steps that a machine runs side by side, and whose results it judges itself, good or bad."""

from cellmesh.coordinator.core.iterations import under
from cellmesh.coordinator.core.state import STOPPED, Frame, State
from cellmesh.coordinator.core.step_base import SKIPPED, StepBase
from cellmesh.coordinator.core.turn import MachineBase
from cellmesh.executors.machine import REFUSALS, Inline, Perform, Result, Together
from cellmesh.journal.records import Kind, Path


class Group(Frame):
    results: list[tuple[Path, Result]] = []
    running: dict[int, int] = {}
    """By frame, its place in `results`."""

    @staticmethod
    def start(state: State, machine: MachineBase, command: Together) -> "Group":
        group, step = state.add(Group(state.next_id(), machine.id, machine.path)), machine.step(state)
        for each in command.steps:
            if isinstance(each, Perform):
                group._watch(step.perform(state, group, each))
            else:
                group._launch(state, step, each)
        if not group.running:
            state.finish(group, Result())
        return group

    def stop(self, state: State) -> None:
        for frame in self.running:
            state.later(State.stop, frame)

    def resume(self, state: State, child: Frame, result: Result) -> None:
        self.results[self.running.pop(child.id)] = child.path, result
        memory = state.memories.get(state.frame(self.parent, MachineBase).step(state).memory)
        if memory is not None and result.outcome in REFUSALS:  # A timeout of the node must not undo a no.
            memory.results[child.path] = result
        if not self.running:
            state.finish(self, Result())

    def _launch(self, state: State, step: StepBase, inline: Inline) -> None:
        """What an earlier attempt of the node has settled stands, whether or not it is wanted now."""
        around, memory = under(self.path, inline.index), state.memories.get(step.memory)
        path = (*around, (inline.node.id, None))
        if inline.wanted or (memory is not None and path in memory.results):
            names = {**step.own_names(state), **inline.names}
            self._watch(state.launch(state, inline.node, self.id, around, names, step.memory))
        else:
            state.emit(Kind.SKIPPED, path)
            self.results.append((path, SKIPPED))

    def _watch(self, step: Frame) -> None:
        self.running[step.id] = len(self.results)
        self.results.append((step.path, STOPPED))
