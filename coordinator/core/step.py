"""One node at one path, through its delay, attempts, timeouts, reminders and incidents."""

from functools import lru_cache, partial
from typing import cast

from msgspec.structs import replace

from cellmesh.coordinator.core import budgets, reruns
from cellmesh.coordinator.core.accounts import ModelCall, Reservation
from cellmesh.coordinator.core.budgets import Unfunded
from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.effects import EffectAttempt
from cellmesh.coordinator.core.machine import MachineAttempt
from cellmesh.coordinator.core.origin import Compensation, Status
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.requests import Action, Supervision
from cellmesh.coordinator.core.state import NO_FRAME, STOPPED, Frame, Memory, State
from cellmesh.coordinator.core.step_base import SKIPPED, StepBase
from cellmesh.coordinator.core.substitutes import Mocks, Moment, Reuse, marked
from cellmesh.coordinator.core.tally import PASSED_OVER
from cellmesh.coordinator.core.waits import Deferred, Held, Sleeping
from cellmesh.dsl.deadlines import deadline
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.model import ERROR, TIMEOUT, Node, OnCrash, OnFailure, Workflow
from cellmesh.dsl.values import Json, NotJson, encode
from cellmesh.dsl.variables import may_check
from cellmesh.executors.machine import (
    CANCELLED,
    FINAL,
    OVER_BUDGET,
    REFUSALS,
    Effect,
    EffectKind,
    Executor,
    Fault,
    Perform,
    Result,
    bad_expression,
    failure,
)
from cellmesh.journal.records import Kind, Record, path_text

MAX_ATTEMPTS = 1_000_000
"""In one run, over all of its steps. Each pass of an endless loop begins the count anew."""
MAX_LOSSES = 100
"""A step whose cell died this often is held: it may be what kills them."""
LOSS_BACKOFF = 250
MAX_LOSS_BACKOFF = 60_000
"""Milliseconds, doubling. The first loss has none: nearly always the step had no part in it."""
MAX_CRASHES = 3
CRASH_BACKOFF = 500
ATTEMPT_BYTES = 512
"""Roughly what its entries take besides their payloads."""
OUTAGE = 10_000
"""A timer that fires later than this had no coordinator, so the time before it was of no use to its step."""

_BEFORE_AN_ATTEMPT = (Sleeping, Deferred, Unfunded)
_UNKNOWN = (Fault.UNCERTAIN, Fault.LOST, Fault.CRASHED, Fault.STUCK)
_HOLD_ON_CRASH, _HOLD_ON_FAILURE, _INTENT = OnCrash.HOLD, OnFailure.HOLD, Kind.INTENT


class Step(StepBase):
    child: int = NO_FRAME
    """What it waits for: a timer, the end of a pause, an attempt or an operator."""
    reminder: int = NO_FRAME
    ended: Result | None = None
    """The result of an attempt, until its last reminder has stopped."""
    evaluated: bool = False
    """Every attempt has the same effect key, so the arguments are evaluated once."""
    bad_delay: str = ""
    """Why its delay cannot be worked out, which is how its attempt fails."""
    revised: bool = False
    """A migration has changed what it asks for, while an attempt was running."""
    failures: int = 0
    losses: int = 0
    crashes: int = 0
    """Never reset, so that an operator's retry does not put it back beside other steps."""
    checking: bool = False
    extended: bool = False
    """Its time has begun again, which only that of `finally` does."""
    call: ModelCall | None = None
    reservation: Reservation | None = None
    """These two are of a model's turn under a budget. Each attempt has a reservation of its own."""

    def start(self, state: State) -> "Step":
        state.frames[self.id] = self
        node = self.node(state)
        if not self.memory and self.may_repeat(node):
            self.memory = self.id
            state.memories[self.id] = Memory()
        memory = state.memories.get(self.memory)
        if memory is not None and self.path in memory.results:
            state.waited(self)
            state.finish(self, memory.results[self.path])
        elif memory is not None and self.path in memory.unknown:
            # A node around it is being tried again, which must not be a way past the operator.
            self.attempt, cause = memory.unknown[self.path]
            self.may_have_acted = True
            self._give_up(state, cause, hold=True)
        elif state.substitutes is not None and reruns.passes_over(state, self):
            state.emit(Kind.SKIPPED, self.path, outcome=PASSED_OVER)
            state.waited(self)
            state.finish(self, SKIPPED)
        elif node.delay and self.effect is None:
            self._delay(state, node)
        else:
            self._try(state, node)
        return self

    def may_repeat(self, node: Node) -> bool:
        return node.retry.attempts > 1 or self._holds(node) or node.on_crash is _HOLD_ON_CRASH

    def begin_again(self, state: State) -> None:
        """In place of an attempt that no cell has had. It uses up no retry."""
        self.child = NO_FRAME
        self._release(state)
        state.later(self._try)

    def perform(self, state: State, parent: Frame, command: Perform) -> Frame:
        path = self.path_of(command)
        step = Step(state.next_id(), parent.id, path, self.address, self.memory, self.document)
        step.effect, step.arguments = command.effect, command.arguments
        return step.start(state)

    def supervision(self, state: State, node: Node) -> Supervision:
        timeout = self.timeout.left if self.timeout and state.origin.format > 1 else None
        # A neighbour's crash would make an incident of a step that asks for `hold`.
        alone = self.crashes > 0 or node.on_crash is _HOLD_ON_CRASH
        retried = self.failures + 1 < node.retry.attempts or self._holds(node)
        budget = budgets.granted(self.call, self.reservation) if self.call and self.reservation else None
        heartbeat = node.heartbeat if self.effect is None else None
        return Supervision(timeout, heartbeat, alone, retried, self._followed(state), budget)

    def stop(self, state: State) -> None:
        if not self.stopping:
            self.stopping = True
            child = state.frames.get(self.child)
            if not (isinstance(child, Held) and child.cause.fault is Fault.STUCK and self._followed(state)):
                state.stop(self.child)

    def resume(self, state: State, child: Frame, result: Result) -> None:
        if type(child) is EffectAttempt:
            self._attempt_ended(state, result)
        elif child.id == self.reminder:
            self._reminded(state)
        elif isinstance(child, _BEFORE_AN_ATTEMPT):
            self._try(state)
        elif isinstance(child, Held):
            self._resolved(state, child.cause, child.action, result.output)
        else:
            self._attempt_ended(state, result)

    def fire(self, state: State, kind: TimerKind) -> None:
        node = self.node(state)
        if kind is TimerKind.REMIND and node.remind is not None:
            sent = self.remembered(state).reminders
            sent[self.path] = sent.get(self.path, 0) + 1
            path = (*self.path, (TimerKind.REMIND.value, sent[self.path]))
            self.reminder = state.launch(
                state, node.remind.do, self.id, path, self.own_names(state), NO_FRAME
            ).id
            return
        attempt, timeout = state.frames.get(self.child), self.timeout
        if timeout is None or not isinstance(attempt, EffectAttempt | MachineAttempt):
            return
        if node is state.workflow.final and state.now > timeout.at + OUTAGE and not self.extended:
            self.extended = True
            state.arm(self, TimerKind.TIMEOUT, state.now + timeout.left)
            return
        if isinstance(attempt, EffectAttempt) and attempt.placed is not None:
            fault = Fault.UNCERTAIN
        else:  # Another attempt would be no less late than one that began after its deadline.
            fault = Fault.TRANSIENT if timeout.left > 0 else Fault.REJECTED
        if timeout.left and node.settings.pauses():
            state.waited(self, timeout.at)
        attempt.cut(state, Result(None, TIMEOUT, fault, f"no result {timeout}"))

    def _holds(self, node: Node) -> bool:
        """Whether its failure is an incident. That of a compensation always is."""
        return self.effect is None and (node.on_failure is _HOLD_ON_FAILURE or bool(self.document))

    def _followed(self, state: State) -> bool:
        retried_around = self.memory not in (NO_FRAME, self.id)
        if (final := state.workflow.final) is not None:
            return retried_around or self.path[0][0] != final.id
        return retried_around or state.origin.parent is not None or compensates(state.workflow)

    @property
    def _asks_model(self) -> bool:
        return self.effect is not None and self.effect.kind is EffectKind.MODEL

    def _own_effect(self, node: Node) -> Effect | None:
        return self.effect or cast(Executor, node.settings).effect()

    def _delay(self, state: State, node: Node) -> None:
        self.bad_delay = ""
        if node.delay is None or self._skips_delay(state, node):
            state.waited(self)
        else:
            try:
                wait = deadline("delay", node.delay, state.now, partial(self.own_names, state)).left
            except ExpressionError as error:
                self.bad_delay = str(error)
            else:
                self.child = Sleeping.start(state, self, TimerKind.DELAY, wait).id
                return
        self._try(state)

    def _try(self, state: State, node: Node | None = None) -> None:
        self.child = NO_FRAME
        if self.stopping:
            state.emit(Kind.SKIPPED, self.path, self.attempt, CANCELLED)
            self._conclude(state, STOPPED)
            return
        if state.paused:
            self.child = Deferred.start(state, self).id
            return
        if self.effect is not None and self._asks_model and not self._funded(state):
            return
        node = node or self.node(state)
        effect = self._own_effect(node)
        if state.substitutes is not None:
            reruns.carry_variables(state, self, Moment.BEFORE)
        if effect is None or self.checking:
            self._check(state, effect is None and may_check(node))
        self.attempt += 1
        state.attempts += 1
        state.burst += ATTEMPT_BYTES
        if state.attempts == MAX_ATTEMPTS + 1:
            state.later(State.end, Status.FAILED, f"the run reached the limit of {MAX_ATTEMPTS:,} attempts")
        try:
            payload = self._prepare(state, node)
        except (ExpressionError, NotJson) as error:
            state.emit(Kind.INTENT, self.path, self.attempt, payload=b"null")
            state.records.append(closing(result := bad_expression(error), state.now, self.path, self.attempt))
            state.later(self._attempt_ended, result)
            return
        state.records.append(Record(_INTENT, state.now, self.path, self.attempt, payload=payload))
        if (state.substitutes or state.on_intent) and (
            doubt := reruns.review(state, self, effect)
        ) is not None:
            state.records.append(closing(doubt.cause, state.now, self.path, self.attempt))
            self._release(state)  # Nothing was asked, and another attempt reserves anew.
            self.child = Held.start(state, self, self.attempt, doubt.cause, doubt.actions).id
            return
        if state.substitutes is not None and self._substituted(state, state.substitutes, node, effect):
            return
        self.child = state.next_id()
        if effect is not None:
            if self.timeout is not None and self.timeout.fixed:  # It may pass before a cell has the step.
                state.arm(self, TimerKind.TIMEOUT, state.now + self.timeout.left)
            state.open(
                state.add(EffectAttempt(self.child, self.id, self.path, self.attempt, effect, payload))
            )
        else:
            state.emit(Kind.EXECUTING, self.path, self.attempt)
            self.began(state)
            state.add(MachineAttempt(self.child, self.id, self.path)).start(state)

    def _funded(self, state: State) -> bool:
        """False if it waits for room in a budget, or has ended because one is used up."""
        if not budgets.applies(state, self):
            return True
        call = self.call or budgets.model_call(
            cast(Effect, self.effect).name, self._evaluate(state, self.node(state))
        )
        self.call = budgets.priced(state, self, call)
        if (refusal := budgets.refusal(state, self)) is not None:
            self._conclude(state, refusal)
            return False
        if isinstance(funds := budgets.reserve(state, self, self.call), Unfunded):
            self.child = funds.id
            return False
        self.reservation = funds
        return True

    def _release(self, state: State) -> None:
        if self.reservation is not None:
            budgets.release(state, self.reservation)
            self.reservation = None

    def _settle(self, state: State, call: ModelCall, held: Reservation, result: Result) -> bool:
        """End a reservation. Whether to ask again at once, since only its share of a budget was too small."""
        self._release(state)
        if result.fault in (Fault.LOST, Fault.CRASHED, Fault.STUCK):
            call = budgets.charge_lost(state, self, call, held)
        self.call = call = budgets.priced(state, self, call)
        again = (
            OVER_BUDGET in result.types and not call.wants_all and budgets.has_more_than(state, self, held)
        )
        if again:
            self.call = replace(call, wants_all=True)
        return again

    def _prepare(self, state: State, node: Node) -> bytes:
        """Work out an attempt's timeout, and give its arguments as they are stored."""
        if self.bad_delay:
            raise ExpressionError(self.bad_delay)
        if node.timeout is not None and self.effect is None:
            self.timeout = deadline("timeout", node.timeout, state.now, partial(self.own_names, state))
        else:
            self.timeout = None
        if not self.evaluated:
            self.arguments = self._evaluate(state, node)
        payload, self.evaluated = encode(self.arguments, state.limit), True
        state.burst += len(payload)
        return payload

    def _evaluate(self, state: State, node: Node) -> Json:
        memory = state.memories.get(self.memory)
        if memory is not None and self.path in memory.arguments:
            return memory.arguments[self.path]
        if self.effect is not None:
            return self.arguments
        names = self.own_names(state, node)
        given = None if node.input is None else node.input.render(names)
        return cast(Executor, node.settings).arguments(given, names)

    def _check(self, state: State, checking: bool) -> None:
        """A control holds the variables that it reads from its first attempt on, unless it fails."""
        if checking != self.checking:
            self.checking = checking
            state.controls[self.address] = state.controls.get(self.address, 0) + (1 if checking else -1)

    def _skips_delay(self, state: State, node: Node) -> bool:
        reuse, effect = state.substitutes, self._own_effect(node)
        reruns.carry_variables(state, self, Moment.BEFORE)
        try:
            return isinstance(reuse, Reuse) and reuse.skips_delay(
                self.path,
                effect,
                lambda asked: reruns.stands(state, self, asked, self._evaluate(state, node)),
            )
        except (ExpressionError, NotJson):
            return False

    def _substituted(
        self, state: State, substitutes: Mocks | Reuse, node: Node, effect: Effect | None
    ) -> bool:
        result = substitutes.attempt(None if self.effect else node, self.path, effect, self.arguments)
        if result is None:
            return False
        try:
            ending = closing(result, state.now, self.path, self.attempt, limit=state.limit)
        except NotJson as error:
            result = failure(f"the output of its mock cannot be kept: {error}")
            ending = closing(result, state.now, self.path, self.attempt)
        state.records.append(marked(Record(Kind.EXECUTING, state.now, self.path, self.attempt), substitutes))
        state.records.append(marked(ending, substitutes))
        if isinstance(substitutes, Mocks) and self._asks_model and result.fault is None:
            budgets.charge_mock(state, self, result.output)
        state.later(self._attempt_ended, result)
        return True

    def _attempt_ended(self, state: State, result: Result) -> None:
        self.child = NO_FRAME
        if state.timers:
            state.disarm(self.path, TimerKind.TIMEOUT)
            state.disarm(self.path, TimerKind.REMIND)
        if self.call and self.reservation and self._settle(state, self.call, self.reservation, result):
            self._try(state)
        elif self.reminder:
            self.ended = result
            state.stop(self.reminder)
        else:
            self._decide(state, result)

    def _reminded(self, state: State) -> None:
        remind, ended = self.node(state).remind, self.ended
        self.reminder, self.ended = NO_FRAME, None
        if ended is not None:
            self._decide(state, ended)
        elif remind is not None and remind.every:
            state.arm(self, TimerKind.REMIND, state.now + remind.every)

    def _decide(self, state: State, result: Result) -> None:
        """What follows an attempt: the end of the step, another attempt, or an incident."""
        if result.fault is None:
            self._conclude(state, result)
            return
        node, memory = self.node(state), state.memories.get(self.memory)
        result = replace(state.typed(result), node=result.node or path_text(self.path))
        unknown = result.fault in _UNKNOWN
        holds = node.on_crash is OnCrash.HOLD or (node.holds_unless_built_in and self.external)
        needs_operator, self.cleared = unknown and holds, self.cleared and not unknown
        self.may_have_acted |= unknown or result.fault is Fault.UNUSABLE
        self.evaluated, self.revised = self.evaluated and (self.may_have_acted or not self.revised), False
        if memory is not None and self.may_have_acted:
            memory.acted[self.path] = None
        if memory is not None and self.evaluated and (self.may_have_acted or self._own_effect(node)):
            memory.arguments[self.path] = self.arguments
        if memory is not None and needs_operator:
            memory.unknown[self.path] = self.attempt, replace(result, outcome=ERROR, fault=Fault.REJECTED)
        if result.fault is Fault.STUCK:
            self._give_up(state, result, hold=True)
        elif self.stopping or result.outcome in REFUSALS:
            self._conclude(state, result)
        elif self.oversized:  # To fail would undo the effects, and to try again would end the same way.
            self.oversized = False
            self._give_up(state, result, hold=True)
        elif needs_operator:
            self._give_up(state, replace(result, fault=Fault.REJECTED), hold=result.outcome != TIMEOUT)
        elif result.fault in (Fault.LOST, Fault.UNSTARTED):
            self._lost(state, result)
        elif result.fault is Fault.CRASHED:
            self._crashed(state, result)
        else:
            self._retry(state, node, result)

    def _lost(self, state: State, result: Result) -> None:
        self.losses += 1
        if self.losses >= MAX_LOSSES:
            self._give_up(state, result, hold=True)
        elif self.losses == 1 or state.origin.format == 1:
            self._try(state)
        else:
            self._back_off(state, min(LOSS_BACKOFF << (self.losses - 2), MAX_LOSS_BACKOFF))

    def _crashed(self, state: State, result: Result) -> None:
        self.crashes += 1
        if in_a_row := self.crashes % MAX_CRASHES:
            self._back_off(state, CRASH_BACKOFF << (in_a_row - 1))
        else:
            self._give_up(state, result, hold=True)

    def _back_off(self, state: State, wait: int) -> None:
        self.child = Sleeping.start(state, self, TimerKind.BACKOFF, wait, self.attempt).id

    def _retry(self, state: State, node: Node, result: Result) -> None:
        retry = node.retry
        self.failures += 1
        final = result.fault in FINAL or result.outcome not in (ERROR, TIMEOUT)
        if final or self.failures >= retry.attempts or not retry.covers(result.types):
            self._give_up(state, result)
        elif self._asks_model and (spent := budgets.refusal(state, self)):
            self._conclude(state, spent)
        else:
            backoff = min(retry.backoff << min(self.failures - 1, 40), max(retry.max_backoff, retry.backoff))
            if retry.jitter:  # The run's secret is in its journal, so a replay draws the same.
                chance = (
                    int.from_bytes(state.digest("jitter", self.path, self.attempt, state.now)[:4]) / 2**32
                )
                backoff -= int(backoff * retry.jitter * chance)
            self._back_off(state, max(backoff, result.retry_after))

    def _give_up(self, state: State, result: Result, hold: bool = False) -> None:
        node = self.node(state)
        if not (hold or self._holds(node)):
            self._conclude(state, result)
            return
        if self.effect is not None:
            actions: tuple[Action, ...] = (Action.RETRY, Action.FAIL)
        elif cast(Executor, node.settings).overridable:
            actions = tuple(Action)
        else:
            actions = (Action.RETRY, Action.CANCEL_BRANCH, Action.FAIL)
        self._check(state, False)
        self.child = Held.start(state, self, self.attempt, result, actions).id

    def _resolved(self, state: State, cause: Result, action: Action, output: Json) -> None:
        self.child = NO_FRAME
        node, memory = self.node(state), state.memories.get(self.memory)
        if memory is not None and not self.stopping and action is not Action.FAIL:
            memory.unknown.pop(self.path, None)  # Giving a step up is no leave to repeat it.
        if reruns.settle(state, self, action) or self.stopping or action is Action.RETRY:
            self.failures, self.losses, self.cleared = 0, 0, True
            if self._own_effect(node) is None:
                self.evaluated = False  # A decision is made afresh, on the variables as they are now.
            if self.bad_delay and not self.stopping:
                self._delay(state, node)
            else:
                self._try(state)
        elif action is Action.SUPPLY:
            self._conclude(state, Result(output, cast(Executor, node.settings).outcome_of(output)))
        elif action is Action.FAIL:
            self._conclude(state, replace(cause, fault=Fault.REJECTED))
        else:
            result = SKIPPED if action is Action.SKIP else STOPPED
            if memory is not None:
                memory.results[self.path] = result
            self._conclude(state, result)

    def _conclude(self, state: State, result: Result) -> None:
        node, succeeded = self.node(state), result.fault is None and not result.skipped
        if node.compensate is not None and self.effect is None and (succeeded or self.may_have_acted):
            self._owe(state, node, node.compensate, result if succeeded else None)
        if not succeeded:
            self._check(state, False)
        elif self.memory:
            state.memories[self.memory].results[self.path] = result
            state.memories[self.memory].children.pop(self.path, None)
        if self.effect is not None and self.may_have_acted and result.fault is Fault.REJECTED:
            # Its machine would take a rejection to mean that nothing has happened.
            outcome = ERROR if result.outcome in REFUSALS else result.outcome
            result = replace(result, outcome=outcome, fault=Fault.UNCERTAIN)
        state.finish(self, result)

    def _owe(self, state: State, node: Node, undo: Node, success: Result | None) -> None:
        if isinstance(state.substitutes, Reuse) and not state.substitutes.owes(self.path, self.arguments):
            return
        names = {**self.own_names(state), "output": None if success is None else success.output}
        if success is not None:
            names["nodes"] = {**names["nodes"], node.id: success.output}
        del names["now"]
        state.compensations.pop(self.path, None)
        digest = state.workflow.digest.hex()
        state.compensations[self.path] = Compensation(digest, undo.address, self.path, names)


@lru_cache(maxsize=64)
def compensates(workflow: Workflow) -> bool:
    family = workflow.family().values()
    return any(node.compensate is not None for each in family for node in each.by_address.values())
