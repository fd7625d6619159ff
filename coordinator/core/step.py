"""One node at one path, through its delay, attempts, timeouts and incidents."""

from collections.abc import Callable
from functools import partial
from typing import cast

from msgspec.structs import replace

from cellmesh.coordinator.core.control import Control
from cellmesh.coordinator.core.origin import Debt, Status
from cellmesh.coordinator.core.pauses import Deferred
from cellmesh.coordinator.core.reminders import Reminders
from cellmesh.coordinator.core.stand_ins import Mock, Reuse, marked
from cellmesh.coordinator.core.state import STOPPED, Alarm, Done, Frame, Settled, State
from cellmesh.coordinator.core.waits import Action, Incident, Pause
from cellmesh.coordinator.core.work import Work, closing
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.model import ERROR, TIMEOUT, Node, OnCrash, OnFailure
from cellmesh.dsl.values import Json, NotJson, encode
from cellmesh.dsl.variables import may_check
from cellmesh.executors.machine import (
    CANCELLED,
    REFUSALS,
    Arrivals,
    Effect,
    Executor,
    Fault,
    Names,
    Perform,
    Result,
    failure,
)
from cellmesh.journal.records import Kind, Path, Record, path_text

MAX_ATTEMPTS = 1_000_000
"""In one run, over all of its steps."""
MAX_LOSSES = 100
"""A step whose cell died this often is held: it may be what kills them."""

PASSED_OVER = Result(outcome="skipped")
"""An operator's `skip`: the run goes on past the node, which has no output."""


class Step:
    # Defaults live on the class, since most steps never change them.
    attempt = 0
    arguments: Json = None
    arrivals: Arrivals | None = None
    _payload: bytes | None = None
    _command: Perform | None = None
    _frame: Frame | None = None
    _reminders: Reminders | None = None
    _failures = 0
    _losses = 0
    _stopping = False
    _checking = False
    in_doubt = False
    """It may have taken effect, even if it does not succeed."""

    def __init__(
        self,
        state: State,
        node: Node,
        path: Path,
        scope: Callable[[], Names],
        settled: Settled | None,
        done: Done,
    ) -> None:
        self.state, self.node, self.path, self.scope, self._done = state, node, path, scope, done
        self._executor = cast(Executor, node.settings)
        self.settled = settled
        self.on_failure = node.on_failure

    def start(self) -> "Step":
        node = self.node
        if self.settled is None:
            if node.retry.attempts > 1 or self.on_failure is OnFailure.HOLD or node.on_crash is OnCrash.HOLD:
                self.settled = Settled()
        elif self.path in self.settled.results:
            self.state.later(self._done, self.settled.results[self.path])
            return self
        if (doubt := self.state.doubts.get(self.path)) is not None:
            # A node around it is being tried again, which must not be a way past the operator.
            self.attempt, cause = doubt
            self.in_doubt = True
            self._give_up(cause, hold=True)
        elif node.delay and self._command is None and not self._skips_delay():
            self._frame = Pause(self.state, self.path, Alarm.DELAY, node.delay, self._try)
        else:
            self._try()
        return self

    def stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            if self._frame is not None:
                self._frame.stop()

    def perform(self, command: Perform, path: Path, done: Done) -> Frame:
        """An effect of this node's machine, as a step of its own. Time and incidents stay with the node."""
        step = Step(self.state, self.node, path, self.scope, self.settled, done)
        step._command, step.on_failure = command, OnFailure.FAIL
        return step.start()

    def _try(self) -> None:
        state = self.state
        self._frame = None
        if self._stopping:
            state.emit(Kind.SKIPPED, self.path, self.attempt, CANCELLED)
            self._conclude(STOPPED)
            return
        if state.paused:
            self._frame = Deferred(state, self.path, self._try)
            return
        self._check(self._command is None and may_check(self.node))
        self.attempt += 1
        state.attempts += 1
        if state.attempts == MAX_ATTEMPTS + 1:
            state.later(
                state.host.end, Status.FAILED, f"the run reached the limit of {MAX_ATTEMPTS:,} attempts"
            )
        try:
            intent = Record(Kind.INTENT, state.now, self.path, self.attempt, payload=self._prepare())
        except (ExpressionError, NotJson) as error:
            result = failure(str(error))
            state.emit(Kind.INTENT, self.path, self.attempt, payload=b"null")
            state.records.append(closing(result, state.now, self.path, self.attempt))
            state.later(self._ended, result)
            return
        state.records.append(intent)
        effect = self._executor.effect() if self._command is None else self._command.effect
        if state.stand_ins is not None and self._stood_in(state.stand_ins, effect):
            return
        if effect is not None:
            self._frame = Work(state, intent, self.node, effect, self._began, self._ended)
        else:
            state.emit(Kind.EXECUTING, self.path, self.attempt)
            self._began()
            self._frame = Control(self, self._executor, self._ended)

    def _check(self, checking: bool) -> None:
        """A control holds the variables that it reads from its first attempt on, unless it fails."""
        if checking != self._checking:
            self._checking = checking
            self.state.controls[self.node.address] += 1 if checking else -1

    def _skips_delay(self) -> bool:
        reuse = self.state.stand_ins
        try:
            return isinstance(reuse, Reuse) and reuse.skips_delay(
                self.path, self._executor.effect(), self._evaluate
            )
        except (ExpressionError, NotJson):
            return False

    def _stood_in(self, stand_ins: Mock | Reuse, effect: Effect | None) -> bool:
        state, node = self.state, self.node if self._command is None else None
        if (result := stand_ins.attempt(node, self.path, effect, self.arguments)) is None:
            return False
        try:
            ending = closing(result, state.now, self.path, self.attempt)
        except NotJson as error:
            result = failure(f"the output of its stand-in cannot be kept: {error}")
            ending = closing(result, state.now, self.path, self.attempt)
        state.emit(Kind.EXECUTING, self.path, self.attempt, detail=stand_ins.mark)
        state.records.append(marked(ending, stand_ins.mark))
        state.later(self._ended, result)
        return True

    def _prepare(self) -> bytes:
        """Evaluated once: every attempt has the same effect key, so it must have the same arguments."""
        if self._payload is None:
            self.arguments = self._evaluate()
            self._payload = encode(self.arguments)
        return self._payload

    def _evaluate(self) -> Json:
        if self.settled is not None and self.path in self.settled.arguments:
            return self.settled.arguments[self.path]
        if self._command is not None:
            return self._command.arguments
        names, template = self.scope(), self.node.input
        return self._executor.arguments(None if template is None else template.render(names), names)

    def _began(self) -> None:
        state, node = self.state, self.node
        if self._command is not None:
            return
        if node.timeout is not None:
            state.timers.arm(self.path, Alarm.TIMEOUT, state.now + node.timeout, self._time_out)
        if node.remind is not None:
            self._reminders = Reminders(state, self.path, node.remind, self.scope)

    def _time_out(self) -> None:
        error = f"no result within its timeout of {(self.node.timeout or 0) / 1000:g} s"
        if isinstance(self._frame, Work):
            self._frame.cut(Result(None, TIMEOUT, Fault.UNCERTAIN, error))
        elif isinstance(self._frame, Control):
            self._frame.cut(Result(None, TIMEOUT, Fault.TRANSIENT, error))

    def _ended(self, result: Result) -> None:
        self._frame = None
        if self.node.timeout is not None:
            self.state.timers.disarm(self.path, Alarm.TIMEOUT)
        if self._reminders is not None:
            self._reminders.finish(partial(self._decide, result))
        else:
            self._decide(result)

    def _decide(self, result: Result) -> None:
        """What follows an attempt: the end of the step, another attempt, or an incident."""
        if result.fault is None:
            self._conclude(result)
            return
        result = replace(result, node=result.node or path_text(self.path))
        doubtful = result.fault in (Fault.UNCERTAIN, Fault.LOST)
        self.in_doubt |= doubtful
        acts = self.in_doubt or self._command is not None or self._executor.effect() is not None
        if acts and self.settled is not None and self._payload is not None:
            self.settled.arguments[self.path] = self.arguments
        if doubtful and self.node.on_crash is OnCrash.HOLD:
            self.state.doubts[self.path] = self.attempt, replace(result, outcome=ERROR, fault=Fault.REJECTED)
        if self._stopping or result.outcome in REFUSALS:
            self._conclude(result)
        elif doubtful and self.node.on_crash is OnCrash.HOLD:
            self._give_up(replace(result, fault=Fault.REJECTED), hold=result.outcome != TIMEOUT)
        elif result.fault is Fault.LOST:
            self._losses += 1
            if self._losses < MAX_LOSSES:
                self._try()
            else:
                self._give_up(result, hold=True)
        else:
            self._retry(result)

    def _retry(self, result: Result) -> None:
        retry = self.node.retry
        self._failures += 1
        final = result.fault is Fault.REJECTED or result.outcome not in (ERROR, TIMEOUT)
        if final or self._failures >= retry.attempts:
            self._give_up(result)
        else:
            backoff = min(retry.backoff << min(self._failures - 1, 40), max(retry.max_backoff, retry.backoff))
            wait = max(backoff, result.retry_after)
            self._frame = Pause(self.state, self.path, Alarm.BACKOFF, wait, self._try, self.attempt)

    def _give_up(self, result: Result, hold: bool = False) -> None:
        if not (hold or self.on_failure is OnFailure.HOLD):
            self._conclude(result)
            return
        if self._command is not None:
            actions: tuple[Action, ...] = (Action.RETRY, Action.FAIL)
        elif self._executor.overridable:
            actions = tuple(Action)
        else:
            actions = (Action.RETRY, Action.CANCEL_BRANCH, Action.FAIL)
        self._check(False)
        then = partial(self._resolved, result)
        self._frame = Incident(self.state, self.path, self.attempt, result, actions, then)

    def _resolved(self, cause: Result, action: Action, output: Json) -> None:
        self._frame = None
        if not self._stopping and action is not Action.FAIL:  # Giving a step up is no leave to repeat it.
            self.state.doubts.pop(self.path, None)
        if self._stopping or action is Action.RETRY:
            self._failures = self._losses = 0
            if self._executor.effect() is None and self._command is None:
                self._payload = None  # A decision is made afresh, on the variables as they are now.
            self._try()
        elif action is Action.SUPPLY:
            self._conclude(Result(output, self._executor.outcome_of(output)))
        elif action is Action.FAIL:
            self._conclude(replace(cause, fault=Fault.REJECTED))
        else:
            result = PASSED_OVER if action is Action.SKIP else STOPPED
            if self.settled is not None:
                self.settled.results[self.path] = result
            self._conclude(result)

    def _conclude(self, result: Result) -> None:
        state, undo = self.state, self.node.compensate
        succeeded = result.fault is None and result is not PASSED_OVER
        if undo is not None and self._command is None and (succeeded or self.in_doubt) and self._owes():
            output = result.output if succeeded else None
            names = {**self.scope(), "output": output}
            if succeeded:
                names["nodes"] = {**names["nodes"], self.node.id: output}
            del names["now"]
            state.debts.pop(self.path, None)
            state.debts[self.path] = Debt(state.workflow.digest.hex(), undo.address, self.path, names)
        if not succeeded:
            self._check(False)
        if succeeded and self.settled is not None:
            self.settled.results[self.path] = result
        if self._command is not None and self.in_doubt and result.fault is Fault.REJECTED:
            # Its machine would take a rejection to mean that nothing has happened.
            outcome = ERROR if result.outcome in REFUSALS else result.outcome
            result = replace(result, outcome=outcome, fault=Fault.UNCERTAIN)
        state.later(self._done, result)

    def _owes(self) -> bool:
        stand_ins = self.state.stand_ins
        return stand_ins is None or stand_ins.owes(self.path, self.arguments)
