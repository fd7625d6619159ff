"""What a client is told of a run that waits in a queue."""

from cellmesh.cell.client.views import Step, StepState
from cellmesh.cell.service.calls import Call
from cellmesh.coordinator.runs import admission, summaries
from cellmesh.coordinator.runs.loading import Loaded
from cellmesh.coordinator.runs.summaries import Summary

NAMED_HOLDERS = 3


async def waiting_step(call: Call, summary: Summary, place: str, projected: Loaded) -> Step:
    """No step of it has begun, so its start stands in for one."""
    store = call.storage.store
    standing = await admission.standing(store, summary, place)
    concurrency = projected.plan.workflow.concurrency
    if concurrency is None or standing.queue != summary.queues[-1]:
        rule = "its schedule runs 1 at a time"
    else:
        each = "" if concurrency.key is None else f" for each {concurrency.key.source}"
        rule = f"{summary.workflow} runs {concurrency.limit:,} at a time{each}"
    found = [await summaries.read(store, run) for run in standing.holders[:NAMED_HOLDERS]]
    named = [holder[0].id for holder in found if holder and call.sees(holder[0])]
    more = ", ..." if len(standing.holders) > len(named) else ""
    holders = f" ({', '.join(named)}{more})" if named else ""
    ahead = f"over {admission.MAX_COUNTED:,}" if standing.ahead is None else f"{standing.ahead:,}"
    why = f"waits its turn, as {rule}: {len(standing.holders):,} under way{holders}, {ahead} ahead in line"
    return Step(node="(start)", path=(), attempt=0, state=StepState.IN_LINE, why=why)
