"""Viewing and resuming a waiting step by its handle."""

import hmac

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import NotFound
from cellmesh.cell.client.views import Answer, Reply, StepView
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.identity import proofs
from cellmesh.cell.service.identity.proofs import Proven
from cellmesh.cell.service.runs import views
from cellmesh.cell.service.steps import answers
from cellmesh.coordinator.core.requests import WaitRequest
from cellmesh.coordinator.core.run import MovedOn, Run
from cellmesh.coordinator.core.waits import Expired
from cellmesh.coordinator.runs import posting
from cellmesh.coordinator.runs.loading import Damaged
from cellmesh.coordinator.runs.posting import ProjectedRun
from cellmesh.executors.human_approval import APPROVED, REJECTED
from cellmesh.executors.machine import Declined
from cellmesh.journal import entries
from cellmesh.journal.records import Kind, Path, path_text

_UNKNOWN = "no step has this handle: check that all of it was copied"


@handles
async def view(call: Call, request: q.ViewStep) -> StepView:
    try:
        projected, step = await _waiting(call, request.handle)
        call.may_serve(await call.summary(projected.run.id))
        answers.check_context(step, request.context, whole=False)
    except Declined as refusal:
        return StepView(_reply(refusal), (str(refusal),))
    shown, approval = step.shown, answers.is_approval(step)
    return StepView(
        Reply.OPEN,
        (views.awaited(step),),
        node=path_text(step.path),
        title=shown.get("title"),
        description=shown.get("description"),
        show=shown.get("show"),
        form=shown.get("form"),
        outcomes=(APPROVED, REJECTED) if approval else tuple(shown["outcomes"]),
        deadline=None if step.deadline is None else views.moment(step.deadline),
        ballot=answers.ballot_of(projected, step) if approval else None,
    )


@handles
async def access(call: Call, request: q.AccessStep) -> Answer:
    try:
        projected, step = await _waiting(call, request.handle)
        answers.check_context(step, request.context, whole=True)
        if answers.is_approval(step):
            # Tried on our own copy of the run. A rejection needs no answers, so only the voter is judged.
            projected.run.apply(
                answers.vote_of(
                    _voter(call), answers.ballot_of(projected, step), REJECTED, "", None, call.now()
                )
            )
    except Declined as refusal:
        return Answer(_reply(refusal), (str(refusal),))
    return Answer(Reply.OPEN)


@handles
async def resume(call: Call, request: q.ResumeStep) -> Answer:
    signed = (
        None
        if request.signed is None
        else proofs.opened(call.caller, request.signed, request.outcome, call.now())
    )
    try:
        projected, step = await _waiting(call, request.handle)
        answers.check_context(step, request.context, whole=True)
        if not answers.is_approval(step):
            if signed is not None:
                raise Declined("this step takes a message, not a vote")
            record = answers.message_of(call, step, request.outcome, request.data)
        elif request.outcome not in (APPROVED, REJECTED):
            raise Declined(f"the outcome must be one of: {APPROVED}, {REJECTED}")
        elif signed is not None:
            record = signed
            await answers.check_signed(call, projected, step, record)
        else:
            ballot = answers.ballot_of(projected, step)
            record = answers.vote_of(
                _voter(call), ballot, request.outcome or "", request.comment, request.data, call.now()
            )
        await posting.post(call.storage, projected, record)
    except Declined as refusal:
        return Answer(_reply(refusal), (str(refusal),))
    return Answer(Reply.RESUMED)


def _reply(refusal: Declined) -> Reply:
    if isinstance(refusal, Expired):
        return Reply.EXPIRED
    return Reply.MOVED_ON if isinstance(refusal, MovedOn) else Reply.REFUSED


def _voter(call: Call) -> Proven:
    if call.person is None:
        raise Declined(answers.NEEDS_PERSON)
    return call.person


def _has(run: Run, path: Path, handle: str) -> bool:
    return hmac.compare_digest(run.handle(path).encode(), handle.encode())


async def _waiting(call: Call, handle: str) -> tuple[ProjectedRun, WaitRequest]:
    """Raises `Declined` for a step that does not wait now, and `NotFound` for any other handle."""
    try:
        summary = await call.summary(handle.partition(".")[0])
        projected = await answers.load_for_voting(
            call, summary.id, lambda run, step: _has(run, step.path, handle)
        )
    except NotFound:
        raise NotFound(_UNKNOWN, "handle") from None
    except Damaged:
        if summary.status.final:  # Redacted, so its handles can no longer be told from others.
            raise MovedOn("the run has ended") from None
        raise
    run = projected.run
    for step in run.requests():
        if isinstance(step, WaitRequest) and step.subscription is None and _has(run, step.path, handle):
            deadlines = step.deadline, run.deadline(())
            if any(deadline is not None and deadline <= call.now() for deadline in deadlines):
                raise Expired("the wait has timed out")
            return projected, step
    raise await _why_not(call, projected, handle)


async def _why_not(call: Call, projected: ProjectedRun, handle: str) -> Exception:
    run = projected.run
    last: dict[Path, entries.Body] = {}
    async for piece in call.storage.pieces(run.id):
        bodies = (entries.decode(data) for data, _ in piece.entries)
        last.update((body.path, body) for body in bodies if body.path)
    for path, body in last.items():
        if _has(run, path, handle):
            if body.outcome == "timeout" and body.kind in (Kind.COMPLETED, Kind.FAILED):
                return Expired("the wait has timed out")
            return MovedOn("the step no longer waits")
    # A link's handle is sent out by an earlier node, so it may come back before its step has begun.
    links = {node.id for node in run.workflow.by_address.values() if node.settings.has_handle()}
    graphs = {path[:-1] for path in last} | {()}
    if not any(_has(run, (*graph, (link, None)), handle) for graph in graphs for link in links):
        return NotFound(_UNKNOWN, "handle")
    if projected.run.verdict is not None:
        return MovedOn("the run has ended")
    return Declined("the step does not wait yet: try again shortly")
