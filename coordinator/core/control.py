"""One attempt of a node that decides: its machine, and the commands that the machine yields."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from cellmesh.coordinator.core.passes import Fan, under
from cellmesh.coordinator.core.pauses import Deferred
from cellmesh.coordinator.core.remote import Abroad
from cellmesh.coordinator.core.stand_ins import Reuse, marked
from cellmesh.coordinator.core.state import STOPPED, Alarm, Done, Frame, Settled, State
from cellmesh.coordinator.core.waits import Launched, Pause, Waiting
from cellmesh.coordinator.core.work import closing
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.model import Node, Workflow
from cellmesh.dsl.values import Json, NotJson, plain
from cellmesh.executors.machine import (
    Arrivals,
    Child,
    Command,
    Executor,
    Machine,
    Names,
    Passes,
    Perform,
    Result,
    Sleep,
    Stopped,
    Wait,
    failure,
)
from cellmesh.journal.records import Path


class Owner(Protocol):
    """The step that the attempt belongs to."""

    state: State
    node: Node
    path: Path
    attempt: int
    arguments: Json
    arrivals: Arrivals | None
    settled: Settled | None
    in_doubt: bool
    scope: Callable[[], Names]

    def perform(self, command: Perform, path: Path, done: Done) -> Frame: ...


class _Answered:
    """A command that a stand-in has answered. The answer is on its way, so there is nothing to stop."""

    def stop(self) -> None:
        pass


class Control:
    """Also the `Turn` that its machine sees."""

    def __init__(self, step: Owner, executor: Executor, done: Done) -> None:
        self._step, self._state, self._done = step, step.state, done
        self.arguments: Json = step.arguments
        self.arrivals = step.arrivals
        self._machine: Machine | None = None
        self._frame: Frame | None = None
        self._cut: Result | None = None
        self._performed: tuple[Path, Result] | None = None
        """The latest effect. Its result stands, even if it is a failure, once the machine goes on from it."""
        self._tokens = 0
        self._mark: dict[str, Any] | None = None
        try:
            begun = executor.run(self)
        except (ExpressionError, NotJson) as error:
            begun = failure(str(error))
        if isinstance(begun, Result):
            self._finish(begun)
        else:
            self._machine = begun
            self._answer(None)

    @property
    def names(self) -> Names:
        return self._step.scope()

    @property
    def workflow(self) -> Workflow:
        return self._state.workflow

    @property
    def initiator(self) -> str | None:
        return self._state.origin.initiator

    @property
    def rerun_by(self) -> tuple[str, ...]:
        return self._state.origin.rerun_by

    @property
    def now(self) -> int:
        return self._state.now

    def digest(self, value: Json) -> bytes:
        return self._state.digest("value", self._step.path, value)

    def stop(self) -> None:
        self.cut(STOPPED)

    def cut(self, result: Result) -> None:
        """End with this result as soon as what the machine started has stopped."""
        if self._frame is not None and self._cut is None:
            self._cut = result
            self._frame.stop()

    def _answer(self, answer: Any) -> None:
        self._step.in_doubt |= isinstance(self._frame, Launched) and self._frame.in_doubt
        machine, self._frame = self._machine, None
        if machine is None:
            return
        self._tokens += sum(
            each.tokens for each in (answer if isinstance(answer, list) else [answer]) if each
        )
        try:
            self._frame = self._obey(machine.throw(Stopped()) if self._cut else machine.send(answer))
        except StopIteration as ended:
            self._finish(ended.value if self._cut is None else replace(self._cut, output=ended.value.output))
        except Stopped:
            self._finish(self._cut or STOPPED)
        except (ExpressionError, NotJson) as error:
            self._finish(failure(str(error)))

    def _obey(self, command: Command) -> Frame:
        step, state = self._step, self._state
        step.in_doubt |= isinstance(command, Perform | Passes)
        if self._performed is not None and step.settled is not None:
            step.settled.results.setdefault(*self._performed)
        if state.paused and isinstance(command, Child):
            return Deferred(state, step.path, partial(self._launch, command))
        if state.stand_ins is not None and isinstance(command, Wait | Child):
            result = state.stand_ins.answer(step.path, command)
            if result is not None:
                self._mark = state.stand_ins.mark
                state.later(self._answer, result)
                return _Answered()
        reuse = state.stand_ins
        if isinstance(command, Sleep) and isinstance(reuse, Reuse) and reuse.skips_sleep(step.path, command):
            state.later(self._answer, None)
            return _Answered()
        match command:
            case Perform():
                path = (*under(step.path, command.index), (command.effect.kind.value, None))
                return step.perform(command, path, partial(self._heard, path))
            case Passes():
                return Fan(state, step.path, command, self.names, step.settled, self._answer)
            case Sleep():
                return Pause(state, step.path, Alarm.SLEEP, command.duration, partial(self._answer, None))
            case Wait():
                return Waiting(state, step.path, step.attempt, command, self._answer)
            case Child():
                kind = Abroad if command.workflow is None else Launched
                return kind(state, step.path, step.attempt, step.node, command, self._answer)

    def _heard(self, path: Path, result: Result) -> None:
        self._performed = path, result
        self._answer(result)

    def _launch(self, child: Child) -> None:
        if self._cut is None:
            self._frame = self._obey(child)
        else:
            self._answer(None)

    def _finish(self, result: Result) -> None:
        step, state = self._step, self._state
        self._machine = None
        try:
            plain(result.output)  # A join or a body wraps what it is given, so depth could grow without end.
            ending = closing(result, state.now, step.path, step.attempt)
        except NotJson as error:
            self._finish(failure(f"its output cannot be kept: {error}"))
        else:
            state.records.append(ending if self._mark is None else marked(ending, self._mark))
            state.later(self._done, replace(result, tokens=result.tokens or self._tokens))
