"""Running an ended run again, with the results that still stand."""

import os

from msgspec.structs import replace

from cellmesh.cell.service import driving
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.wire import operations as ops
from cellmesh.cell.wire import requests as q
from cellmesh.cell.wire.errors import Conflict, Invalid, TooLarge
from cellmesh.cell.wire.views import Run
from cellmesh.coordinator.core.ids import run_id
from cellmesh.coordinator.core.origin import Rerun
from cellmesh.coordinator.core.stand_ins import table_record
from cellmesh.coordinator.driver import clock, reruns, starts
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.dsl.values import NotJson
from cellmesh.placement.ladder import Requirements


@handles(ops.RERUN)
async def rerun(call: Call, request: q.Rerun) -> Run:
    old = await call.summary(request.run)
    _check(old)
    call.may_serve(old)
    past = await reruns.recall(call.storage, old.id)
    # The initiator stays: the input is theirs, so they must not become one of its two approvers.
    origin, workflow = replace(past.origin, rerun=Rerun(old.id, request.node)), past.plan.workflow
    if (request.workflow, request.document, request.sources) != (None, None, None):
        workflow = await driving.workflow_of(call, request)
        published = request.workflow is not None
        origin = replace(origin, workflow=workflow.name, digest=workflow.digest, published=published)
    plan = call.storage.plans.of(origin, workflow)
    if plan.faults:
        raise Invalid("; ".join(plan.faults), "workflow")
    if _looser(plan.needs.coordinator, old.need, call.storage.trust.levels):
        raise Invalid(
            f"{workflow.name} could run on cells that may not see the data of {old.id}: "
            "keep the old document's clearance and `metadata.placement`, or start a new run",
            "workflow",
        )
    given, now = driving.checked_input(workflow, past.input), clock.now()
    try:
        table = replace(table_record(past.reusable(request.node, workflow), now), detail=driving.by(call))
    except reruns.NoSuchNode as error:
        raise Invalid(str(error), "node") from None
    except NotJson as error:
        raise TooLarge(f"the results to reuse are too large: {error}. Rerun from an earlier node") from None
    new = starts.prepare(
        run_id(now, os.urandom(10)),
        plan,
        origin,
        given,
        now,
        key=request.key,
        notify_status=old.notify_status,
        notify_variables=old.notify_variables,
        stand_ins=table,
    )
    return await driving.begin(call, new, given)


def _check(old: Summary) -> None:
    if old.parent is not None:
        raise Conflict(
            f"{old.id} is a child run: rerun {old.root or old.parent}, from OUTER/INNER if need be"
        )
    if not old.status.final:
        raise Conflict(f"the run {old.id} is {old.status}: wait for its end, or cancel it, and then rerun it")
    if old.mock:
        raise Conflict(f"the run {old.id} was mocked, so it has no result to reuse: start a new run")


def _looser(new: Requirements, old: Requirements, levels: tuple[str, ...]) -> bool:
    labels = dict(new.topology)
    if any(label not in labels or not set(labels[label]) <= set(values) for label, values in old.topology):
        return True
    ranks = {level: rank for rank, level in enumerate(levels)}
    return ranks.get(new.clearance or "", 0) < ranks.get(old.clearance or "", 0)
