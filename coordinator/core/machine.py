"""One attempt of a node that is not one effect: its machine, and carrying out the machine's commands."""

import math
from functools import partial
from typing import assert_never

from msgspec.structs import replace

from cellmesh.coordinator.core import budgets
from cellmesh.coordinator.core.accounts import Reservation
from cellmesh.coordinator.core.budgets import Unfunded
from cellmesh.coordinator.core.children import LocalChild
from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.groups import Group
from cellmesh.coordinator.core.iterations import Iterations
from cellmesh.coordinator.core.remote_children import RemoteChild
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.state import NO_FRAME, STOPPED, Frame, State
from cellmesh.coordinator.core.step_base import StepBase
from cellmesh.coordinator.core.substitutes import Reuse, marked
from cellmesh.coordinator.core.turn import MachineBase
from cellmesh.coordinator.core.waits import Deferred, Sleeping, Waiting
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.expr.results import TooBig, bounded
from cellmesh.dsl.model import DEFAULT, TIMEOUT
from cellmesh.dsl.values import NotJson
from cellmesh.executors.machine import (
    Answer,
    Child,
    Command,
    Fault,
    Iterate,
    Next,
    Perform,
    Result,
    Sleep,
    Together,
    Wait,
    bad_expression,
    failure,
)
from cellmesh.journal.records import Path


class MachineAttempt(MachineBase):
    child: int = NO_FRAME
    over: bool = False
    cut_by: Result | None = None
    performed: list[tuple[Path, Result]] = []
    """The latest steps. Their results stand, even failures, once the machine goes on from them."""
    reservation: Reservation | None = None
    tokens: int = 0
    substituted: bool = False

    def start(self, state: State) -> None:
        self._advance(state, None)

    def stop(self, state: State) -> None:
        self.cut(state, STOPPED)

    def cut(self, state: State, result: Result) -> None:
        """End with this result as soon as what the machine started has stopped."""
        if not self.over and self.cut_by is None:
            self.cut_by = result
            state.stop(self.child)

    def resume(self, state: State, child: Frame, result: Result) -> None:
        held_back = child.launch if isinstance(child, Deferred | Unfunded) else None
        if held_back is not None and self.cut_by is None:
            self._advance(state, Next(self.data, held_back))
            return
        answer: Answer = result
        if isinstance(child, StepBase):
            self.performed = [(child.path, result)]
        elif isinstance(child, Group):
            self.performed, answer = child.results, [each for _, each in child.results]
        elif isinstance(child, LocalChild):
            if child.may_have_acted:
                self._keep_child(state, child)
        elif isinstance(child, Iterations) and not result.fault:
            answer = child.results
        self._answer(state, answer)

    def _keep_child(self, state: State, child: LocalChild) -> None:
        """A new child has new effect keys, so none may blindly follow one whose effects may stand."""
        step = self.step(state)
        step.may_have_acted = True
        if state.origin.format == 1:
            return
        memory = state.memories.get(step.memory)
        timeout = self.cut_by if self.cut_by is not None and self.cut_by.outcome == TIMEOUT else None
        if child.completed is not None:
            if memory is not None:
                memory.children[self.path] = child.completed
            if timeout is not None:  # What follows a timeout takes the work for undone.
                self.cut_by = STOPPED if step.stopping else None
        elif memory is not None:
            doubt = f"{child} may have taken effect"
            memory.unknown[self.path] = step.attempt, failure(f"{doubt}: check it before another is started")
            if timeout is not None:
                self.cut_by = replace(timeout, fault=Fault.REJECTED, error=f"{timeout.error}, and {doubt}")

    def _answer(self, state: State, answer: Answer) -> None:
        self.child = NO_FRAME
        self._release(state)
        self.tokens += sum(each.tokens for each in (answer if isinstance(answer, list) else [answer]))
        if self.cut_by is None:
            self._advance(state, answer)
        else:
            output = self.turn(state).executor.output_so_far(self.data)
            self._finish(state, replace(self.cut_by, output=output))

    def _advance(self, state: State, event: Answer | Next | None) -> None:
        """Begin, go on with an answer, or give again a command that a pause or a budget held back."""
        turn = self.turn(state)
        try:
            if event is None:
                moved = turn.executor.start(turn)
            else:
                moved = event if isinstance(event, Next) else turn.executor.resume(turn, self.data, event)
            if isinstance(moved, Next):
                self.keep(moved.state)
                self._obey(state, moved.command)
                return
        except (ExpressionError, NotJson) as error:
            moved = bad_expression(error)
        self._finish(state, moved)

    def _obey(self, state: State, command: Command) -> None:
        step = self.step(state)
        step.may_have_acted |= isinstance(command, Perform | Together | Iterate)
        for path, result in self.performed if step.memory else ():
            state.memories[step.memory].results.setdefault(path, result)
        self.performed = []
        if self._has_slept(state, step, command):
            state.later(self._answer, Result())
        elif step.memory and self.path in (children := state.memories[step.memory].children):
            state.later(self._answer, children[self.path])
        elif state.paused and isinstance(command, Child):
            self.child = Deferred.start(state, self, command).id
        elif (substitute := self._substitute(state, command)) is not None:
            if isinstance(state.substitutes, Reuse):
                state.waited(self)
                self.note_wait(None)
            state.later(self._answer, substitute)
        elif isinstance(command, Child) and budgets.is_metered(state, command):
            self._fund(state, step, command)
        else:
            self.child = self._start(state, step, command).id

    def _fund(self, state: State, step: StepBase, child: Child) -> None:
        """A child starts even with nothing left, since it may not come to a model."""
        if isinstance(funds := budgets.reserve(state, self, child), Unfunded):
            self.child = funds.id
            return
        if funds is not None:
            child = replace(child, detail=replace(child.detail, budget=funds.allowance))
        self.reservation = funds
        self.child = self._start(state, step, child).id

    def _release(self, state: State) -> None:
        if self.reservation is not None:
            budgets.release(state, self.reservation)
            self.reservation = None

    def _has_slept(self, state: State, step: StepBase, command: Command) -> bool:
        """Whether this is a pause between two passes that an earlier attempt has waited out."""
        if not step.memory or state.origin.format == 1:
            return False
        passes = state.memories[step.memory].passes
        if isinstance(command, Iterate) and command.first > max(passes.get(self.path, 0), 1):
            passes[self.path] = command.first
        return isinstance(command, Sleep) and (command.after or math.inf) < passes.get(self.path, 0)

    def _substitute(self, state: State, command: Command) -> Result | None:
        substitutes = state.substitutes
        if isinstance(substitutes, Reuse) and isinstance(command, Sleep):
            return Result() if substitutes.skips_sleep(self.path, command) else None
        if substitutes is None or not isinstance(command, Wait | Child):
            return None
        turn = self.turn(state)
        result = substitutes.answer(self.path, command, partial(turn.executor.take, turn, self.data))
        self.substituted |= result is not None
        return result

    def _start(self, state: State, step: StepBase, command: Command) -> Frame:
        match command:
            case Perform():
                return step.perform(state, self, command)
            case Together():
                return Group.start(state, self, command)
            case Iterate():
                return Iterations.start(state, self, command)
            case Sleep():
                return Sleeping.start(state, self, TimerKind.SLEEP, command.duration)
            case Wait():
                return Waiting.start(state, self, command.detail)
            case Child():
                return (LocalChild if command.detail.remote is None else RemoteChild).start(
                    state, self, command
                )
            case _:
                assert_never(command)

    def _as_a_case(self, state: State, result: Result) -> Result:
        """An outcome outlasts redaction, so one that is computed from data must be a word of the document."""
        node = self.step(state).node(state)
        if node.settings.outcomes().good is not None:
            return result
        if result.outcome in (cases := state.workflow.cases(node)):
            return result
        try:
            self.turn(state).executor.check_default(result.output, cases)
        except ExpressionError as error:
            return bad_expression(error)
        return replace(result, outcome=DEFAULT)

    def _finish(self, state: State, result: Result) -> None:
        self.over = True
        self._release(state)
        if result.fault is None and state.origin.format > 1:
            result = self._as_a_case(state, result)
        try:
            # A join or a body wraps what it is given, so depth could grow without end.
            bounded(result.output, state.origin.format)
            ending = closing(result, state.now, self.path, self.step(state).attempt, limit=state.limit)
        except (NotJson, ExpressionError) as error:
            self.step(state).oversized |= isinstance(error, TooBig)
            self._finish(state, failure(f"its output cannot be kept: {error}"))
        else:
            state.burst += len(ending.payload or b"")
            state.records.append(marked(ending, state.substitutes) if self.substituted else ending)
            state.finish(self, replace(result, tokens=result.tokens or self.tokens))
