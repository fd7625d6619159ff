"""The open approvals on which a person may vote, from the index that summaries keep."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import Unproven
from cellmesh.cell.client.views import Approval, Approvals
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.identity.proofs import Proven
from cellmesh.cell.service.runs import views
from cellmesh.cell.service.steps import answers
from cellmesh.coordinator.core.requests import WaitRequest
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.runs import approvers as asking
from cellmesh.coordinator.runs import posting, summaries
from cellmesh.coordinator.runs.loading import Damaged
from cellmesh.coordinator.runs.summaries import Summary, backwards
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
    steps = [
        step
        for step in run.requests()
        if isinstance(step, WaitRequest) and _admits(run, step, person, call.now())
    ]
    label = (await call.labels(summary)).label
    return [_view(call, summary, label, step) for step in steps[: views.MAX_STEPS]]


def _admits(run: Run, step: WaitRequest, person: Proven, now: int) -> bool:
    if not answers.is_approval(step) or (step.deadline is not None and step.deadline <= now):
        return False
    try:
        run.admit(step, answers.voter(person, step))
    except Declined:
        return False
    return True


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


def _view(call: Call, summary: Summary, label: str | None, step: WaitRequest) -> Approval:
    deadline = None if step.deadline is None else views.moment(step.deadline)
    approval = replace(_unread(call, summary), label=label, node=path_text(step.path), deadline=deadline)
    if approval.withheld:
        return approval
    texts = {key: step.shown[key] for key in ("title", "description", "show", "form")}
    return replace(approval, why=views.awaited(step), shown=answers.asked(step).shown.hex(), **texts)
