"""Budgets: what the models under a node or a run have used, and what the requests under way may still use.

Each attempt at a request reserves a share of every budget around it, and may use no more than that. One that
does not fit beside the others waits for them. A child run that may ask a model reserves its own budget, or
else all that is left.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, cast

import msgspec
from msgspec.structs import astuple, replace

from cellmesh.coordinator.core.accounts import Account, AccountKey, ModelCall, Reservation, Spend
from cellmesh.coordinator.core.origin import Ending
from cellmesh.coordinator.core.state import ROOT, Frame, Memory, State
from cellmesh.coordinator.core.step_base import StepBase
from cellmesh.dsl.model import Budget, Workflow
from cellmesh.dsl.values import Json
from cellmesh.executors.details import Allowance
from cellmesh.executors.machine import (
    EXHAUSTED,
    OVER_BUDGET,
    Child,
    EffectKind,
    Executor,
    Fault,
    Result,
)
from cellmesh.executors.replies import COST_DIGITS, MAX_REQUEST_TOKENS, most_tokens
from cellmesh.executors.usage import ModelUsage, TurnBudget, decimal
from cellmesh.journal.records import path_text

_UNLIMITED = Spend(math.inf, math.inf)


class _Limited(NamedTuple):
    key: AccountKey
    account: Account
    limit: Spend
    branches: int
    """That may be under way inside it, with the one that asks."""

    @property
    def left(self) -> Spend:
        return self.limit - self.account.spent

    @property
    def free(self) -> Spend:
        return self.left - self.account.reserved

    @property
    def share(self) -> Spend:
        left = self.left
        tokens = left.tokens if math.isinf(left.tokens) else left.tokens // self.branches
        return Spend(tokens, round(left.cost / self.branches, COST_DIGITS))

    def has_room(self, need: Spend) -> bool:
        return not self.account.holders or need.fits(self.free)

    @property
    def used_up(self) -> str | None:
        whose = f"the budget of {path_text(self.key[1])!r}" if self.key[1] else "the run's budget"
        spent, limit = self.account.spent, self.limit
        if self.left.tokens <= 0:
            return f"{whose} is used up: {spent.tokens:,.0f} tokens of {limit.tokens:,.0f}"
        return (
            f"{whose} is used up: a cost of {spent.cost:g} of {limit.cost:g}" if self.left.cost <= 0 else None
        )


class Unfunded(Frame):
    """A request or a child that waits until the others under a budget have said what they used."""

    account: AccountKey
    request: ModelCall | None = None
    launch: Child | None = None

    def stop(self, state: State) -> None:
        if _account(state, self.account).waiting.pop(self.id, False):
            state.finish(self, Result())
            state.later(_wake, self.account)


def refusal(state: State, frame: Frame) -> Result | None:
    """Of a request to a model, if a budget around the frame is used up."""
    error = next(filter(None, (each.used_up for each in _around(state, frame))), None)
    return None if error is None else _exhausted(error)


def shortfall(state: State, frame: Frame, model: str, request: Json) -> Result | None:
    """The refusal that a request would meet, from a budget or from the cell that works out its limit."""
    if not (left := [each.left for each in _around(state, frame)]):
        return None
    read, rates = most_tokens(request), state.rates.get(model)
    if Spend(read + 1, 0.0 if rates is None else rates.cost(read, 1)).fits(_UNLIMITED.least(*left)):
        return refusal(state, frame)
    error = f"the rest of the budget does not cover up to {read:,} tokens of input to model {model!r}"
    return refusal(state, frame) or _exhausted(error)


def spent(state: State, step: StepBase) -> Spend:
    """Under the step's own budget."""
    memory = state.memories.get(step.memory or step.id)
    return memory.accounts[step.path].spent if memory and step.path in memory.accounts else Spend()


def charge(state: State, frame: Frame, *used: ModelUsage) -> None:
    for each in _around(state, frame):
        for part in used:
            each.account.spent += Spend(part.input_tokens + part.output_tokens, part.cost or 0.0)


def charge_mock(state: State, frame: Frame, reply: Json) -> None:
    """A mocked reply has no receipt, and counts by the tokens that the mock file gives it."""
    with suppress(msgspec.ValidationError):
        charge(state, frame, msgspec.convert(reply, ModelUsage))


def charge_child(state: State, frame: Frame, ending: Ending) -> None:
    charge(state, frame, *ending.usage.values())
    _charge_unreported(state, frame, ending.unreported or Spend())


def unreported(state: State) -> Spend | None:
    """What the run's budget was charged beside its usage, for a parent to be charged too."""
    account = state.memories[ROOT].accounts.get(()) if ROOT in state.memories else None
    return account.unreported if account and account.unreported != Spend() else None


def charge_lost(state: State, frame: Frame, call: ModelCall, held: Reservation) -> ModelCall:
    """Nothing says what the attempt used, so it counts as the least that it had to reserve."""
    likely = _likely(state, call)
    _charge_unreported(state, frame, likely.finite().least(_limit(held.allowance)))
    return replace(call, unpriced=call.unpriced + math.isinf(likely.cost))


def priced(state: State, frame: Frame, call: ModelCall) -> ModelCall:
    """Charge for lost attempts, if their prices have come."""
    if not call.unpriced or call.model not in state.rates:
        return call
    _charge_unreported(state, frame, Spend(0.0, call.unpriced * _likely(state, call).cost))
    return replace(call, unpriced=0)


def applies(state: State, frame: Frame) -> bool:
    return any(_around(state, frame))


def is_metered(state: State, child: Child) -> bool:
    return child.detail.remote is None and _asks_models(state.workflow.subgraphs[child.workflow])


def model_call(model: str, arguments: Json) -> ModelCall:
    most = arguments.get("max_tokens", math.inf)
    return ModelCall(model, most_tokens(arguments), most if most <= MAX_REQUEST_TOKENS else None)


def reserve(state: State, frame: Frame, asker: ModelCall | Child) -> Reservation | Unfunded | None:
    """Gives the frame in which it waits if there is no room, and None if there is no budget."""
    if not (budgets := list(_around(state, frame))):
        return None
    amount = _need(state, asker, budgets)
    if (full := next((each for each in budgets if not each.has_room(amount)), None)) is not None:
        request, launch = (asker, None) if isinstance(asker, ModelCall) else (None, asker)
        waiting = state.add(Unfunded(state.next_id(), frame.id, frame.path, full.key, request, launch))
        full.account.waiting[waiting.id] = True
        return waiting
    if isinstance(asker, ModelCall):
        share = _UNLIMITED.least(*(each.share for each in budgets))
        amount = amount if asker.most is not None else amount.most(share)
        free = _UNLIMITED.least(*(each.free for each in budgets))
        amount = Spend(*map(_limited, astuple(amount), astuple(free)))
    allowance = _allowance(amount)
    for each in budgets:
        each.account.reserved += _limit(allowance).finite()
        each.account.holders += 1
    return Reservation(allowance, tuple(each.key for each in budgets))


def granted(call: ModelCall, held: Reservation) -> TurnBudget:
    unpaid = call.unpriced * call.read, call.unpriced * call.written
    return TurnBudget(held.allowance.tokens, held.allowance.cost, unpaid if call.unpriced else None)


def has_more_than(state: State, frame: Frame, held: Reservation) -> bool:
    """Whether an attempt that waited for all that is left would get further than the one that held this."""
    left, had = _UNLIMITED.least(*(each.left for each in _around(state, frame))), _limit(held.allowance)
    return left.tokens > had.tokens or left.cost > had.cost


def release(state: State, reservation: Reservation) -> None:
    amount = _limit(reservation.allowance).finite()
    for key in reservation.accounts:
        account = _account(state, key)
        account.holders -= 1
        account.reserved = account.reserved - amount if account.holders else Spend()
        if account.waiting:
            state.later(_wake, key)


def _wake(state: State, key: AccountKey) -> None:
    """One at a time and in order, so that a wide fan-out is not gone through for each reply."""
    if key[0] not in state.memories or not (account := _account(state, key)).waiting:
        return
    first = state.frame(next(iter(account.waiting)), Unfunded)
    budgets = list(_around(state, first))
    need = _need(state, first.request or cast(Child, first.launch), budgets)
    if all(each.has_room(need) for each in budgets if each.key == key):
        del account.waiting[first.id]
        state.deliver(first, Result())
        state.later(_wake, key)


def _around(state: State, frame: Frame) -> Iterator[_Limited]:
    """The innermost first. Limits are read from the document, so that a migration can change them."""
    if state.origin.format == 1:
        return
    branches = 1
    while frame.id != ROOT:
        branches *= frame.branches()
        if isinstance(frame, StepBase) and frame.effect is None:
            budget = cast(Executor, frame.node(state).settings).spending_limit()
            if (limit := _limit(budget)) != _UNLIMITED:
                key = frame.memory or frame.id, frame.path
                yield _Limited(key, _account(state, key), limit, branches)
        frame = state.frames[frame.parent]
    if (limit := _limit(state.workflow.budget).least(_limit(state.origin.budget))) != _UNLIMITED:
        yield _Limited((ROOT, ()), _account(state, (ROOT, ())), limit, branches)


def _account(state: State, key: AccountKey) -> Account:
    return state.memories.setdefault(key[0], Memory()).accounts.setdefault(key[1], Account())


def _limit(budget: Budget | Allowance | None) -> Spend:
    if budget is None:
        return _UNLIMITED
    return Spend(*(math.inf if part is None else float(part) for part in (budget.tokens, budget.cost)))


def _allowance(amount: Spend) -> Allowance:
    tokens = None if math.isinf(amount.tokens) else int(amount.tokens)
    return Allowance(tokens, None if math.isinf(amount.cost) else decimal(amount.cost))


def _need(state: State, asker: ModelCall | Child, budgets: list[_Limited]) -> Spend:
    """Without which it does not begin."""
    if isinstance(asker, Child):
        wanted = _limit(state.workflow.subgraphs[asker.workflow].budget)
    else:
        wanted = _UNLIMITED if asker.wants_all else _likely(state, asker)
    return wanted.least(*(each.left for each in budgets))


def _likely(state: State, call: ModelCall) -> Spend:
    """Only a cell knows a model's prices, so the first request to each has a budget of money to itself."""
    rates = state.rates.get(call.model)
    cost = math.inf if rates is None else rates.cost(call.read, call.written)
    return Spend(call.read + call.written, cost)


def _exhausted(error: str) -> Result:
    return Result(None, EXHAUSTED, Fault.REJECTED, error, types=(OVER_BUDGET,))


def _limited(wanted: float, free: float) -> float:
    """What no budget limits stays unlimited."""
    return free if math.isinf(free) else min(wanted, free)


def _charge_unreported(state: State, frame: Frame, amount: Spend) -> None:
    for each in _around(state, frame):
        each.account.spent += amount
        each.account.unreported += amount


@lru_cache(maxsize=256)
def _asks_models(workflow: Workflow) -> bool:
    nodes = (node for member in workflow.family().values() for node in member.by_address.values())
    effects = (effect for node in nodes for effect in cast(Executor, node.settings).needs())
    return any(effect.kind is EffectKind.MODEL for effect in effects)
