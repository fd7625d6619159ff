"""Budgets: what the models under a node or a run have used, and what the requests under way may still use.

A request reserves what it is likely to use, in every budget around it, before it becomes a step. One that
does not fit beside the others waits for them, and one that is alone may have all that is left. A child run
that may ask a model reserves its own budget, or else all that is left.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, cast

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.core.accounts import Account, AccountKey, Reservation, Spend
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
    Perform,
    Result,
)
from cellmesh.executors.replies import BYTES_PER_TOKEN, MAX_REQUEST_TOKENS
from cellmesh.executors.usage import ModelUsage, decimal
from cellmesh.journal.records import path_text

_UNLIMITED = Spend(math.inf, math.inf)


class _Limited(NamedTuple):
    key: AccountKey
    account: Account
    limit: Spend

    @property
    def left(self) -> Spend:
        return self.limit - self.account.spent

    @property
    def free(self) -> Spend:
        return self.left - self.account.reserved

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
    request: Perform | None = None
    launch: Child | None = None

    @property
    def command(self) -> Perform | Child:
        return self.request or cast(Child, self.launch)

    def stop(self, state: State) -> None:
        if _account(state, self.account).waiting.pop(self.id, False):
            state.finish(self, Result())
            state.later(_wake, self.account)


def refusal(state: State, frame: Frame) -> Result | None:
    """Of a request to a model, if a budget around the frame is used up."""
    error = next(filter(None, (each.used_up for each in _around(state, frame))), None)
    return None if error is None else Result(None, EXHAUSTED, Fault.REJECTED, error, types=(OVER_BUDGET,))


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


def is_metered(state: State, step: StepBase, command: Perform | Child) -> bool:
    """A reply that an earlier attempt of the node has had costs nothing again."""
    if isinstance(command, Child):
        return command.detail.remote is None and _asks_models(state.workflow.subgraphs[command.workflow])
    memory = state.memories.get(step.memory)
    return command.effect.kind is EffectKind.MODEL and not (
        memory and step.path_of(command) in memory.results
    )


def reserve(
    state: State, machine: Frame, command: Perform | Child
) -> tuple[Perform | Child, Reservation | None] | Unfunded:
    """Gives the command with what it may use, or else the frame in which it waits."""
    if not (budgets := list(_around(state, machine))):
        return command, None
    need = _need(state, command, budgets)
    if (full := next((each for each in budgets if not each.has_room(need)), None)) is not None:
        request, launch = (command, None) if isinstance(command, Perform) else (None, command)
        waiting = state.add(Unfunded(state.next_id(), machine.id, machine.path, full.key, request, launch))
        full.account.waiting[waiting.id] = True
        return waiting
    free = _UNLIMITED.least(*(each.free for each in budgets))
    amount = Spend(*(0.0 if math.isinf(part) else part for part in (need.tokens, need.cost)))
    for each in budgets:
        each.account.reserved += amount
        each.account.holders += 1
    reservation = Reservation(amount, tuple(each.key for each in budgets))
    if isinstance(command, Child):
        return replace(command, detail=replace(command.detail, budget=_allowance(need))), reservation
    budget: Json = {} if math.isinf(free.tokens) else {"tokens": int(free.tokens)}
    budget |= {} if math.isinf(free.cost) else {"cost": free.cost}
    return replace(command, arguments={**command.arguments, "budget": budget}), reservation


def release(state: State, reservation: Reservation) -> None:
    for key in reservation.accounts:
        account = _account(state, key)
        account.holders -= 1
        account.reserved = account.reserved - reservation.amount if account.holders else Spend()
        if account.waiting:
            state.later(_wake, key)


def _wake(state: State, key: AccountKey) -> None:
    """One at a time and in order, so that a wide fan-out is not gone through for each reply."""
    if key[0] not in state.memories or not (account := _account(state, key)).waiting:
        return
    first = state.frame(next(iter(account.waiting)), Unfunded)
    budgets = list(_around(state, first))
    need = _need(state, first.command, budgets)
    if all(each.has_room(need) for each in budgets if each.key == key):
        del account.waiting[first.id]
        state.deliver(first, Result())
        state.later(_wake, key)


def _around(state: State, frame: Frame) -> Iterator[_Limited]:
    """The innermost first. Limits are read from the document, so that a migration can change them."""
    if state.origin.format == 1:
        return
    while frame.id != ROOT:
        if isinstance(frame, StepBase) and frame.effect is None:
            budget = cast(Executor, frame.node(state).settings).spending_limit()
            if (limit := _limit(budget)) != _UNLIMITED:
                yield _Limited(key := (frame.memory or frame.id, frame.path), _account(state, key), limit)
        frame = state.frames[frame.parent]
    if (limit := _limit(state.workflow.budget).least(_limit(state.origin.budget))) != _UNLIMITED:
        yield _Limited((ROOT, ()), _account(state, (ROOT, ())), limit)


def _account(state: State, key: AccountKey) -> Account:
    return state.memories.setdefault(key[0], Memory()).accounts.setdefault(key[1], Account())


def _limit(budget: Budget | Allowance | None) -> Spend:
    if budget is None:
        return _UNLIMITED
    return Spend(*(math.inf if part is None else float(part) for part in (budget.tokens, budget.cost)))


def _allowance(amount: Spend) -> Allowance:
    tokens = None if math.isinf(amount.tokens) else int(amount.tokens)
    return Allowance(tokens, None if math.isinf(amount.cost) else decimal(amount.cost))


def _need(state: State, command: Perform | Child, budgets: list[_Limited]) -> Spend:
    """Only a cell knows a model's prices, so the first request to each has a budget of money to itself."""
    if isinstance(command, Child):
        wanted = _limit(state.workflow.subgraphs[command.workflow].budget)
    else:
        read = len(msgspec.json.encode(command.arguments)) // BYTES_PER_TOKEN + 1
        written = min(command.arguments.get("max_tokens", MAX_REQUEST_TOKENS), MAX_REQUEST_TOKENS)
        rates = state.rates.get(command.effect.name)
        wanted = Spend(read + written, math.inf if rates is None else rates.cost(read, written))
    return wanted.least(*(each.left for each in budgets))


@lru_cache(maxsize=256)
def _asks_models(workflow: Workflow) -> bool:
    nodes = (node for member in workflow.family().values() for node in member.by_address.values())
    effects = (effect for node in nodes for effect in cast(Executor, node.settings).needs())
    return any(effect.kind is EffectKind.MODEL for effect in effects)
