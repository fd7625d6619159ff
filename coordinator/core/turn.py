"""The state of an executor's machine, and the run as that machine sees it."""

from typing import cast

from cellmesh.coordinator.core import budgets
from cellmesh.coordinator.core.pace import Pace
from cellmesh.coordinator.core.state import Frame, State
from cellmesh.coordinator.core.step_base import StepBase
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import Executor, MachineState, Names, Result
from cellmesh.executors.registry import AnyMachineState


class StepTurn:
    """An executor's `Turn`."""

    __slots__ = (
        "_state",
        "_step",
        "arguments",
        "arrivals",
        "executor",
        "initiator",
        "now",
        "rerun_by",
        "workflow",
    )

    def __init__(self, state: State, step: StepBase) -> None:
        self._state, self._step = state, step
        self.executor = cast(Executor, step.node(state).settings)
        self.arguments, self.arrivals = step.arguments, step.arrivals
        self.workflow: Workflow = state.workflow
        self.now, self.initiator, self.rerun_by = state.now, state.origin.initiator, state.origin.rerun_by

    @property
    def names(self) -> Names:
        return self._step.own_names(self._state)

    @property
    def cost(self) -> float:
        return budgets.spent(self._state, self._step).cost

    def shortfall(self, model: str, request: Json) -> Result | None:
        return budgets.shortfall(self._state, self._step, model, request)

    def digest(self, value: Json) -> bytes:
        return self._state.digest("value", self._step.path, value)


class MachineBase(Frame):
    """What the frames that carry out a machine's commands ask of its attempt."""

    data: AnyMachineState | None = None
    pace: Pace | None = None

    def note_wait(self, moment: int | None) -> None:
        if self.pace is not None:
            self.pace.note(moment)

    def step(self, state: State) -> StepBase:
        return state.frame(self.parent, StepBase)

    def turn(self, state: State) -> StepTurn:
        return StepTurn(state, self.step(state))

    def keep(self, data: MachineState | None) -> None:
        self.data = cast(AnyMachineState | None, data)
