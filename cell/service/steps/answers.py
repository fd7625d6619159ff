"""What is said to a step that is named by its run: votes, signals, and what to do about incidents."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import TypeVar, cast

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import Conflict, Invalid, NotFound, Unproven
from cellmesh.cell.client.people import vote_record
from cellmesh.cell.client.views import ApprovalStatus, Ballot
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.identity import proofs
from cellmesh.cell.service.identity.proofs import Proven
from cellmesh.cell.service.runs import driving
from cellmesh.cell.service.steps import past_approvals
from cellmesh.cell.service.steps.past_approvals import Asked
from cellmesh.cell.worker.members import MEMBERS
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.requests import Action, Incident, Request, WaitRequest
from cellmesh.coordinator.core.run import MovedOn, Run
from cellmesh.coordinator.runs import keys, posting, summaries
from cellmesh.coordinator.runs.posting import ProjectedRun
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.values import Json, encode
from cellmesh.executors.details import ApprovalWait, LinkWait, VoteDetail
from cellmesh.executors.human_approval import ROLE
from cellmesh.executors.machine import Declined, Executor
from cellmesh.journal.records import Kind, Record, path_text
from cellmesh.journal.store.contract import Store

T = TypeVar("T", bound=Request)

NEEDS_PERSON = "an approval needs the vote of a proven person"
CATCH_UP_SECONDS = 5
"""How long a vote waits for a cell to journal its approval."""


@handles
async def ballot(call: Call, request: q.GetBallot) -> Ballot:
    projected = await _voting(call, request.run, lambda each: _is_named(each, request.node))
    return ballot_of(projected, _step(projected, request.node, "an approval", WaitRequest, is_approval))


@handles
async def vote(call: Call, request: q.Vote) -> None:
    try:
        await _vote(call, request)
    except (NotFound, Conflict, MovedOn) as refusal:
        if (closed := await _closed(call, request)) is None:
            raise
        cause = "the approval has closed" if isinstance(refusal, NotFound) else refusal
        raise Conflict(f"{cause}: {closed.ending()}", getattr(refusal, "field", None)) from None


async def _closed(call: Call, request: q.Vote) -> Asked | None:
    """The approval that a vote came too late for, if its sender may know of it."""
    storage, person = call.storage, call.person
    found = await summaries.read(storage.store, request.run)
    if found is None or not call.may_vote_in(summary := found[0]) or call.withheld(summary):
        return None

    def fits(asked: Asked) -> bool:
        is_asked = not call.personal or (person is not None and past_approvals.asks(asked.detail, person))
        return is_asked and is_meant(asked, request)

    projected = None if summary.status.final else await posting.load_state(storage, summary.id)
    asked = await past_approvals.latest(storage, summary.id, projected, fits)
    return None if asked is None or asked.status is ApprovalStatus.OPEN else asked


async def _vote(call: Call, request: q.Vote) -> None:
    if request.signed is not None:
        record = proofs.opened(call.caller, request.signed, request.vote, call.now())
        projected = await _voting(call, request.run, lambda each: each.path == record.path)
        step = _step(
            projected,
            None,
            "this vote",
            WaitRequest,
            lambda each: is_approval(each) and each.path == record.path,
        )
        await check_signed(call, projected, step, record)
    elif call.person is None:
        raise Unproven(f"{NEEDS_PERSON}: name the person, or sign the vote", "person")
    else:
        projected = await _voting(call, request.run, lambda each: _is_named(each, request.node))
        step = _step(projected, request.node, "an approval", WaitRequest, is_approval)
        record = vote_of(
            call.person,
            ballot_of(projected, step),
            request.vote,
            request.comment,
            request.answers,
            call.now(),
        )
    if request.shown not in (None, asked(step).shown.hex()):
        raise Conflict("the approval now shows something else: look at it again", "shown")
    if request.attempt not in (None, step.attempt):
        raise Conflict("the approval has been asked anew: look at it again", "attempt")
    await posting.post(call.storage, projected, record)


@handles
async def signal(call: Call, request: q.Signal) -> None:
    projected = await _projected(call, request.run)
    named = [each for each in _waits(projected) if _is_named(each, request.node)]
    if any(map(is_approval, named)) and not any(map(is_link, named)):
        raise Conflict(f"{NEEDS_PERSON}: a signal cannot complete it")
    step = _step(projected, request.node, "a signal", WaitRequest, is_link)
    check_context(step, request.context, whole=True)
    await posting.post(call.storage, projected, message_of(call, step, request.outcome, request.message))


@handles
async def resolve(call: Call, request: q.Resolve) -> None:
    projected = await _projected(call, request.run)
    step = _step(projected, request.node, "an incident", Incident, lambda _: True)
    for field, now in (("attempt", step.attempt), ("incident", step.id)):
        if getattr(request, field) not in (None, now):
            raise Conflict(
                f"nothing was done: {path_text(step.path)} is now held after attempt {step.attempt}, "
                "which is not the incident that was meant. Look at it again",
                field,
            )
    action, given = str(request.action), request.output
    # Not in the core, which must replay whatever an operator has supplied before.
    if action == Action.SUPPLY and action in step.actions:
        try:
            given = _supplied(projected.run, step, given)
        except Declined as refusal:
            raise Invalid(
                f"{path_text(step.path)} is still held: {refusal}. Correct the output", "output"
            ) from None
    output = encode(given)
    record = Record(
        Kind.OPERATOR, call.now(), step.path, step.attempt, action, None, driving.actor(call), output
    )
    await posting.post(call.storage, projected, record)


def _supplied(run: Run, step: Incident, given: Json) -> Json:
    """Raises `Declined`."""
    node = run.node_of(step)
    executor, cases = cast(Executor, node.settings), run.workflow.cases(node)
    output = executor.supplied(given)
    if run.origin.format > 1 and executor.outcome_of(output) not in cases:
        try:
            executor.check_default(output, cases)
        except ExpressionError as error:
            raise Declined(str(error).partition("; ")[0]) from None  # The rest is advice for the author.
    return output


def is_approval(step: WaitRequest) -> bool:
    return isinstance(step.detail, ApprovalWait)


def asked(approval: WaitRequest) -> ApprovalWait:
    return cast(ApprovalWait, approval.detail)


def is_link(step: WaitRequest) -> bool:
    return isinstance(step.detail, LinkWait)


async def load_for_voting(call: Call, run: str, meant: Callable[[Run, WaitRequest], bool]) -> ProjectedRun:
    """A vote names its approval's entry. If only mail has led there, live cells get time to write it.

    The run is loaded again only when its journal has grown.
    """
    store, projected = call.storage.store, await posting.load_state(call.storage, run)

    def is_behind() -> bool:
        unwritten = (each for each in _waits(projected) if is_approval(each) and not _intent(projected, each))
        return any(meant(projected.run, each) for each in unwritten)

    if is_behind() and (await store.range(MEMBERS, limit=1)).items:
        with suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_SECONDS):
                while is_behind():
                    await _written(store, keys.segment(run, projected.head.seq + 1))
                    projected = await posting.load_state(call.storage, run)
    return projected


async def _written(store: Store, key: str) -> None:
    async with aclosing(store.watch(key)) as watch:
        async for changes in watch:
            if key in changes.items:
                return


def _waits(projected: ProjectedRun) -> list[WaitRequest]:
    return [each for each in projected.run.requests() if isinstance(each, WaitRequest)]


def _intent(projected: ProjectedRun, step: WaitRequest) -> bytes | None:
    intent = projected.head.intents.get(step.path)
    return intent.hash if intent is not None and intent.attempt == step.attempt else None


def ballot_of(projected: ProjectedRun, step: WaitRequest) -> Ballot:
    run = projected.run.id
    if (intent := _intent(projected, step)) is None:
        raise Conflict(
            f"no cell has taken the run {run} as far as {path_text(step.path)!r} yet: send this again later. "
            "If no cell is running, resume the run first"
        )
    return Ballot(run, step.path, step.attempt, intent.hex(), asked(step).shown.hex())


def voter(person: Proven, step: WaitRequest) -> VoteDetail:
    return VoteDetail(person.name, person.scheme, asked(step).shown, person.roles)


def vote_of(person: Proven, ballot: Ballot, vote: str, comment: str, answers: Json, time: int) -> Record:
    return vote_record(ballot, person.name, person.roles, person.scheme, vote, comment, answers, time)


async def check_signed(call: Call, projected: ProjectedRun, step: WaitRequest, record: Record) -> None:
    """The core and the auditor go by the certificate alone, so a role that was lost since is caught here."""
    ballot = ballot_of(projected, step)
    if (record.path, record.attempt) != (ballot.path, ballot.attempt):
        raise Declined("the vote was signed for another step or attempt")
    held = await proofs.check_vote(
        call.storage, call.tenant, call.caller, ballot.run, bytes.fromhex(ballot.intent), record
    )
    detail, approvers = details.read(record, VoteDetail), asked(step).approvers
    name, roles = detail.voter, [role for role in detail.roles if ROLE + role in approvers]
    named = name in approvers and not name.startswith(ROLE)
    if roles and not named and held.isdisjoint(roles):
        raise Declined(
            f"{name} does not have the role {quoted(roles[0])} now, although their certificate names it: "
            "an admin gives roles with `cellmesh admin people add` and `cellmesh enroll`"
        )


def message_of(call: Call, step: WaitRequest, outcome: str | None, message: Json) -> Record:
    return Record(
        Kind.MESSAGE, call.now(), step.path, step.attempt, outcome, None, driving.by(call), encode(message)
    )


def check_context(step: WaitRequest, stated: Json, *, whole: bool) -> None:
    """Every stated key must be one that the step can check. With `whole`, a link needs all of its own."""
    stated = {} if stated is None else stated
    if not isinstance(stated, dict):
        raise Invalid("context must be a map", "context")
    if is_approval(step):
        known, whole = {"shown": asked(step).shown.hex()}, False
    else:
        known = step.shown["context"] or {}
    for key, value in stated.items():
        if key not in known:
            raise Declined(f"this step cannot check the context {quoted(key)}")
        if value != known[key] or isinstance(value, bool) != isinstance(known[key], bool):
            raise Declined(f"the context {quoted(key)} is not this step's")
    if whole and (missing := [key for key in known if key not in stated]):
        raise Declined(f"the context must state {', '.join(map(quoted, missing))}")


async def _projected(call: Call, run: str) -> ProjectedRun:
    await call.summary(run)
    return await posting.load_state(call.storage, run)


async def _voting(call: Call, run: str, meant: Callable[[WaitRequest], bool]) -> ProjectedRun:
    """Without the scope, a signed-in person reaches only a run that they began or may vote in."""
    if not call.personal or (person := call.person) is None:
        await call.summary(run)
        return await load_for_voting(call, run, lambda _, each: meant(each))
    found = await summaries.read(call.storage.store, run)
    if found is not None and call.may_vote_in(found[0]):
        projected = await load_for_voting(call, run, lambda _, each: meant(each))
        if person.name in found[0].initiators or any(
            past_approvals.asks(asked(each), person) for each in _waits(projected) if is_approval(each)
        ):
            return projected
    raise q.no_such_run(run)


def is_meant(approval: Asked, request: q.Vote | q.GetApproval) -> bool:
    return (
        _is_named(approval, request.node)
        and request.shown in (None, approval.detail.shown.hex())
        and request.attempt in (None, approval.attempt)
    )


def _is_named(step: Request | Asked, node: str | None) -> bool:
    return node in (None, path_text(step.path), step.path[-1][0])


def _step(
    projected: ProjectedRun, node: str | None, what: str, kind: type[T], fits: Callable[[T], bool]
) -> T:
    run = projected.run
    steps = [each for each in run.requests() if isinstance(each, kind) and fits(each)]
    named = [each for each in steps if path_text(each.path) == node] or [
        each for each in steps if _is_named(each, node)
    ]
    if len(named) == 1:
        return named[0]
    choices = ", ".join(path_text(each.path) for each in steps[:20])
    if named:
        raise Invalid(
            f"the run {run.id} has more than one step that could be meant: name one of {choices}", "node"
        )
    where = "" if node is None else f" at {node!r}" + (f", but at {choices}" if steps else "")
    raise Conflict(f"the run {run.id} does not wait for {what}{where}")
