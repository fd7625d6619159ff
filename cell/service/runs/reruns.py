"""Running an ended run again, with the results that still stand."""

import asyncio
from itertools import islice
from typing import cast

import msgspec
from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import Conflict, Invalid, NotFound, TooLarge
from cellmesh.cell.client.inspection import GetRerunPoint, RerunPoint
from cellmesh.cell.client.views import Run, Scope
from cellmesh.cell.service.calls import Call, handles, require
from cellmesh.cell.service.runs import driving, two_person
from cellmesh.cell.service.runs.requirements import checked_input
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.origin import Origin, Parent, Rerun
from cellmesh.coordinator.core.substitutes import table_record
from cellmesh.coordinator.reruns import history as reruns
from cellmesh.coordinator.reruns import levels, reuse
from cellmesh.coordinator.reruns.renames import Renamed
from cellmesh.coordinator.runs import posting, rerun_index, starts
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.dsl.formats import FORMAT
from cellmesh.dsl.values import Json, NotJson
from cellmesh.journal import entries
from cellmesh.journal.pieces import Journal
from cellmesh.journal.records import Kind, Path, path_text

MAX_SURVEYED = 200
"""Runs of a family in which `rerun_point` looks for a redaction. The rerun itself reads them all."""


@handles
async def rerun(call: Call, request: q.Rerun) -> Run:
    require(call.caller, Scope.DRIVE, "rerunning a run")
    old = await call.summary(request.run)
    _check(old)
    call.may_serve(old)
    if not request.again and request.key is None:  # A key may be that of the earlier rerun.
        await _refuse_second(call, old)
    past = await reruns.recall(call.storage, old.id)
    if (parent := past.origin.parent) is not None:  # A restore has parted it from its parent.
        raise Conflict(f"{old.id} is a child run: release {parent.run}, which does its work again")
    if past.origin.mock or (past.origin.moved_clock and not call.storage.has_moved_clock):
        raise Conflict(f"the run {old.id} was mocked, so it has no result to reuse: start a new run")
    # The initiator stays: the input is theirs, so they must not become one of its two approvers.
    origin = replace(
        past.origin, format=FORMAT, rerun=Rerun(old.id, request.node), rerun_by=_rerun_by(call, past.origin)
    )
    workflow = past.history.workflow
    if (request.workflow, request.document, request.sources) != (None, None, None):
        workflow = await driving.workflow_of(call, request)
        published = request.workflow is not None
        origin = replace(origin, workflow=workflow.name, digest=workflow.digest, published=published)
    await two_person.check_initiator(call, workflow, anonymous=request.anonymous)
    plan = call.storage.plans.of(origin, workflow)
    if plan.faults:
        raise Invalid("; ".join(plan.faults), "workflow")
    given, now = checked_input(workflow, past.input), call.now()
    try:
        kept = reuse.reusable(past.history, request.node, workflow)
        if request.again and await rerun_index.latest(call.storage.store, old) != old.id:
            kept = kept.without_keys()
        table = replace(table_record(kept, now), detail=driving.by(call))
    except reuse.NoSuchNode as error:
        raise Invalid(str(error), "node") from None
    except Renamed as error:
        raise Invalid(str(error), "workflow") from None
    except NotJson as error:
        raise TooLarge(f"the results to reuse are too large: {error}. Rerun from an earlier node") from None
    if how := next(levels.lowered(past.plan, plan, kept), None):
        raise Invalid(
            f"{workflow.name} could run on cells that may not see the data of {old.id}: {how}", "workflow"
        )
    new = starts.prepare(
        call.storage,
        call.storage.clock.run_id(now),
        plan,
        origin,
        given,
        now,
        key=request.key,
        first_run=old.earlier_first_run,
        notify_status=old.notify_status,
        notify_variables=old.notify_variables,
        substitutes=table,
    )
    reused = {name for each in kept.results for name, _ in each.path}
    return await _begin_as_latest(call, old, new, given, request.again, reused)


@handles
async def rerun_point(call: Call, request: GetRerunPoint) -> RerunPoint:
    top, path = await call.summary(request.run), cast(Path, ())
    while top.parent is not None:
        call.may_serve(top)
        path = (*await _step_above(call, top.id), *path)
        top = await call.summary(top.parent)
    call.may_serve(top)
    latest = await rerun_index.latest(call.storage.store, top)
    return RerunPoint(
        run=top.id,
        node=path_text(path) or None,
        latest=None if latest == top.id else latest,
        refusal=await _refusal(call, top),
    )


async def _step_above(call: Call, child: str) -> Path:
    if (piece := await call.storage.first_piece(child)) is None:
        parent = (await posting.load_state(call.storage, child)).run.origin.parent
    else:
        parent = details.read(entries.decode(piece.entries[0][0]), Origin).parent
    return cast(Parent, parent).path


async def _refusal(call: Call, top: Summary) -> str | None:
    if not top.status.final:
        return f"the run {top.id} has not ended"
    if top.mock:
        return "it was mocked, so it has no result to reuse"
    family = [top.id]
    for run in islice(family, MAX_SURVEYED):
        async for piece in call.storage.pieces(run):
            if piece.redacted:
                return f"payloads of {run} have been redacted, so its results cannot be reused"
            family += await asyncio.to_thread(_children, piece)
    return None


def _children(piece: Journal) -> list[str]:
    bodies = (entries.decode(data) for data, _ in piece.entries)
    return [body.detail["run"] for body in bodies if body.kind is Kind.CHILD and body.detail]


async def _begin_as_latest(
    call: Call, old: Summary, new: starts.NewRun, given: Json, again: bool, reused: set[str]
) -> Run:
    store = call.storage.store
    while True:
        last = await rerun_index.latest(store, old)
        follows = last if again else old.id
        writes = [*new.writes, *await rerun_index.supersede(store, follows, new.summary)]
        guarded = msgspec.structs.replace(
            new, writes=writes, unless=[*new.unless, rerun_index.never_rerun(follows)]
        )
        try:
            return await driving.begin(call, guarded, given, reused)
        except NotFound:  # The run was not made, and no key stands for one.
            if not again:
                await _refuse_second(call, old)
            if await rerun_index.latest(store, old) == last:
                raise


async def _refuse_second(call: Call, old: Summary) -> None:
    if (last := await rerun_index.latest(call.storage.store, old)) != old.id:
        raise Conflict(
            f"the work of {old.id} has been rerun already, as {last}, and this would repeat what later runs "
            "did: rerun that one, which is the latest, or give --again (`again` in a request)",
            "again",
        )


def _rerun_by(call: Call, old: Origin) -> tuple[str, ...]:
    if call.person is None or call.person.name in old.rerun_by:
        return old.rerun_by
    if len(old.rerun_by) >= q.MAX_RERUN_BY:
        raise Conflict(
            f"{q.MAX_RERUN_BY} people have rerun this run and those before it, which is the limit: "
            "have one of them rerun it, or start a new run"
        )
    return (*old.rerun_by, call.person.name)


def _check(old: Summary) -> None:
    if old.parent is not None:
        raise Conflict(
            f"{old.id} is a child run: rerun {old.root or old.parent}, from OUTER/INNER if need be"
        )
    if not old.status.final:
        raise Conflict(f"the run {old.id} is {old.status}: wait for its end, or cancel it, and then rerun it")
