"""Approvals as people see them: the open ones, from the index that summaries keep, or one of a run."""

import asyncio
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import NotFound, Unproven
from cellmesh.cell.client.views import Approval, Approvals, ApprovalStatus, CastVote
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.identity.proofs import Proven
from cellmesh.cell.service.runs import views
from cellmesh.cell.service.steps import answers, past_approvals
from cellmesh.cell.service.steps.past_approvals import Asked
from cellmesh.coordinator.core.requests import WaitRequest
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.core.substitutes import enclosing
from cellmesh.coordinator.runs import approvers as asking
from cellmesh.coordinator.runs import posting, summaries
from cellmesh.coordinator.runs.loading import Damaged
from cellmesh.coordinator.runs.summaries import Summary, backwards
from cellmesh.executors.details import Scheme
from cellmesh.executors.human_approval import ROLE
from cellmesh.executors.machine import Declined
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.records import path_text

MAX_EXAMINED = 200
"""Runs that one page looks at."""


@handles
async def approvals(call: Call, request: q.ListApprovals) -> Approvals:
    if (person := call.person) is None:
        raise Unproven("approvals are listed for a person: give the call a proof", "person")
    if request.any_proof:
        person = replace(person, scheme=Scheme.SIGNATURE)
    runs, more = await _approvers(call, person, request.cursor)
    found: list[Approval] = []
    for number, run in enumerate(runs):
        if len(found) >= request.limit:
            return Approvals(found, runs[number - 1])
        read = await summaries.read(call.storage.store, run)
        if read is not None and call.may_vote_in(read[0]):
            with suppress(Damaged, Malformed):
                found += await _open_to(call, person, read[0])
    return Approvals(found, runs[-1] if more else None)


@handles
async def approval(call: Call, request: q.GetApproval) -> Approval:
    """For whoever sees the run, and for the people whom the approval asks."""
    storage, person = call.storage, call.person
    summary = found[0] if (found := await summaries.read(storage.store, request.run)) else None
    sees = summary is not None and call.sees(summary)
    if summary is None or not (sees or (call.may_vote_in(summary) and not call.withheld(summary))):
        raise q.no_such_run(request.run)
    call.may_serve(summary)

    def fits(asked: Asked) -> bool:
        is_asked = sees or (person is not None and past_approvals.asks(asked.detail, person))
        return is_asked and answers.is_meant(asked, request)

    projected, asked = None, None
    if not summary.status.final:
        run = (projected := await posting.load_state(storage, summary.id)).run
        asked = next(filter(fits, (_open(run, step, call.now()) for step in _waits(run)[::-1])), None)
    if (asked := asked or await past_approvals.latest(storage, summary.id, projected, fits)) is None:
        if sees:
            raise NotFound(f"the run {summary.id} has had no such approval", "node")
        raise q.no_such_run(summary.id)
    return _view(call, summary, (await call.labels(summary)).label, asked)


async def _approvers(call: Call, person: Proven, cursor: str | None) -> tuple[list[str], bool]:
    """The runs that may ask this person, newest first, and whether there are more."""
    approvers = (person.name, *(ROLE + role for role in person.roles))
    tags = asking.MANY, *(asking.tag(call.storage.keyring, each) for each in approvers)
    indexes = [summaries.asked(call.tenant, tag) for tag in tags]
    position = "" if cursor is None else backwards(cursor)
    pages = await asyncio.gather(
        *(call.storage.store.range(index, after=index + position, limit=MAX_EXAMINED) for index in indexes)
    )
    names = sorted({item.key.rpartition("/")[2] for page in pages for item in page.items})
    more = len(names) > MAX_EXAMINED or any(page.more for page in pages)
    return [backwards(name) for name in names[:MAX_EXAMINED]], more


async def _open_to(call: Call, person: Proven, summary: Summary) -> list[Approval]:
    if not call.storage.keyring.holds(summary.level):  # Only the index says whom the run asks.
        return [] if asking.MANY in summary.asks else [_unread(call, summary)]
    run = (await posting.load_state(call.storage, summary.id)).run
    steps = [step for step in _waits(run) if _admits(run, step, person, call.now())]
    label = (await call.labels(summary)).label
    return [_view(call, summary, label, _open(run, step, call.now())) for step in steps[: views.MAX_STEPS]]


def _waits(run: Run) -> list[WaitRequest]:
    return [step for step in run.requests() if isinstance(step, WaitRequest) and answers.is_approval(step)]


def _deadline(run: Run, step: WaitRequest) -> int | None:
    """The run, or a step around the approval such as its agent, may time out before the approval does."""
    outer = map(run.deadline, ((), *enclosing(step.path)[:-1]))
    return min((each for each in (step.deadline, *outer) if each is not None), default=None)


def _admits(run: Run, step: WaitRequest, person: Proven, now: int) -> bool:
    if (deadline := _deadline(run, step)) is not None and deadline <= now:
        return False
    try:
        run.admit(step, answers.voter(person, step))
    except Declined:
        return False
    return True


def _open(run: Run, step: WaitRequest, now: int) -> Asked:
    """One whose deadline has passed takes no vote, even before a cell has written that down."""
    votes = msgspec.convert(run.votes(step), list[CastVote])
    asked = Asked(step.path, step.attempt, answers.asked(step), step.shown, votes)
    asked.why, asked.deadline = views.awaited(step), _deadline(run, step)
    if asked.deadline is not None and asked.deadline <= now:
        asked.status, asked.ended = ApprovalStatus.TIMED_OUT, asked.deadline
    return asked


def _unread(call: Call, summary: Summary) -> Approval:
    initiator, rerun_by = call.people(summary)
    return Approval(
        run=summary.id,
        workflow=summary.workflow,
        label=None,
        initiator=initiator,
        rerun_by=rerun_by,
        started=views.moment(summary.started),
        node="",
        deadline=None,
        withheld=call.withheld(summary),
    )


def _view(call: Call, summary: Summary, label: str | None, asked: Asked) -> Approval:
    deadline, ended = (None if each is None else views.moment(each) for each in (asked.deadline, asked.ended))
    approval = replace(_unread(call, summary), label=label, node=path_text(asked.path), deadline=deadline)
    if approval.withheld:
        return approval
    return replace(
        approval,
        why=asked.why,
        shown=asked.detail.shown.hex(),
        attempt=asked.attempt,
        needed=asked.detail.quorum,
        proof=asked.detail.proof,
        votes=tuple(asked.votes),
        status=asked.status,
        ended=ended,
        **{key: (asked.texts or {}).get(key) for key in ("title", "description", "show", "form")},
    )
