"""Bodies that run side by side, or one after another, under one step."""

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.core.pace import MAX_IDLE_PASSES, Pace
from cellmesh.coordinator.core.state import STOPPED, Frame, Memory, State
from cellmesh.coordinator.core.tally import GraphProgress
from cellmesh.coordinator.core.turn import MachineBase, StepTurn
from cellmesh.executors.machine import REFUSALS, Captured, Iterate, Result, failure
from cellmesh.journal.records import Path

MAX_BURST = 1024 * 1024
"""Past this no item or pass begins until the coordinator has had its turn to cancel or hold the run."""
MAX_NAMED = 5
"""Of the earlier failures, in the error of a fan-out."""


def under(path: Path, index: int) -> Path:
    """The path of a step's pass or item."""
    return (*path[:-1], (path[-1][0], index))


class Iterations(Frame):
    """It ends with its failure. Without one, its answer is `results`."""

    command: Iterate
    scope: Captured
    results: list[Result] = []
    running: dict[int, int] = {}
    """By frame, its place in `results`."""
    tolerated: list[str] = []
    failure: Result | None = None
    over: bool = False
    gathered: int = 0
    """Bytes of the results of a fan-out."""

    @staticmethod
    def start(state: State, machine: MachineBase, command: Iterate) -> "Iterations":
        scope = Captured(machine.step(state).own_names(state))
        iterations = state.add(Iterations(state.next_id(), machine.id, machine.path, command, scope))
        if command.endless:
            state.attempts, machine.pace = 0, machine.pace or Pace()
            if not machine.pace.may_go_on():
                iterations.failure = failure(
                    f"more than {MAX_IDLE_PASSES:,} passes in a row did not wait: "
                    "make each wait for a later moment than the last, or give the climb `max_iterations`"
                )
        state.later(iterations._go_on)
        return iterations

    def stop(self, state: State) -> None:
        self._abort(state, STOPPED)
        if state.yielded.pop(self.id, None) is not None:
            state.later(self._go_on)

    def branches(self) -> int:
        command = self.command
        return max(min(command.at_once, command.count - len(self.results) + len(self.running)), 1)

    def unpause(self, state: State) -> None:
        self._go_on(state)

    def resume(self, state: State, child: Frame, result: Result) -> None:
        self.results[self.running.pop(child.id)] = result
        if isinstance(child, GraphProgress) and not result.fault and (memory := self._memory(state)):
            memory.bodies[child.path] = result
        if result.fault and (len(self.tolerated) >= self.command.tolerate or result.outcome in REFUSALS):
            self._abort(state, self._with_counts(state, result))
        elif result.fault and self.failure is None:
            self.tolerated.append(result.node)
            state.tolerated.add(result)
        elif self.command.count > 1 and self.failure is None and state.origin.format > 1:
            self._gather(state, result)
        self._go_on(state)

    def _with_counts(self, state: State, result: Result) -> Result:
        """The failure that passes a fan-out's `tolerate` says so."""
        if not self.tolerated or result.outcome in REFUSALS or state.origin.format == 1:
            return result
        if not state.frame(self.parent, MachineBase).turn(state).executor.takes_items:
            return result
        count, limit = self.command.count, self.command.tolerate
        unfinished = count - len(self.results) + len(self.running)
        stopped = f", which stopped {unfinished:,} more" if unfinished else ""
        earlier = ", ".join(self.tolerated[:MAX_NAMED]) + (", ..." if limit > MAX_NAMED else "")
        counts = f"{limit + 1:,} of {count:,} items failed, one more than `tolerate: {limit}` allows{stopped}"
        return replace(result, error=f"{result.error} ({counts}; earlier failures: {earlier})")

    def _gather(self, state: State, result: Result) -> None:
        """Stop as soon as the results cannot be kept, and not when the last item has had its effect."""
        self.gathered += len(msgspec.json.encode(result.output)) + 1
        if self.gathered > state.limit:
            state.frame(self.parent, MachineBase).step(state).oversized = True
            error = (
                f"the results of its items are past the limit of {state.limit:,} bytes together: "
                "let the body's `output` keep less, or return files"
            )
            self._abort(state, failure(error))

    def _go_on(self, state: State) -> None:
        """Start one at a time, so that a wide fan-out is many small pieces of work."""
        if self.over or len(self.running) >= self.command.at_once:
            return
        if self.failure is None and len(self.results) < self.command.count:
            self._begin_next(state)
        elif not self.running:
            self.over = True
            state.yielded.pop(self.id, None)
            state.finish(self, self.failure or Result())

    def _begin_next(self, state: State) -> None:
        machine, place = state.frame(self.parent, MachineBase), len(self.results)
        step, index = machine.step(state), self.command.first + place
        path = under(self.path, index) if self.command.numbered else self.path
        if (memory := state.memories.get(step.memory)) and path in memory.results:
            self.results.append(memory.results[path])
            state.waited(self)
        elif self.id in state.yielded or (state.burst > MAX_BURST and state.origin.format > 1):
            state.yielded[self.id] = path
            return
        else:
            turn = StepTurn(state, step)
            following = turn.executor.iteration(turn, machine.data, index)
            names = {**self.scope.names, **following.names}
            self.results.append(STOPPED)
            self.running[state.launch(state, following.body, self.id, path, names, step.memory).id] = place
        state.later(self._go_on)

    def _memory(self, state: State) -> Memory | None:
        return state.memories.get(state.frame(self.parent, MachineBase).step(state).memory)

    def _abort(self, state: State, cause: Result) -> None:
        if self.failure is None:
            self.failure = cause
            state.tolerated.withdraw(self.tolerated)
            for frame in self.running:
                state.later(State.stop, frame)
