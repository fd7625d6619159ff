"""The runs of a schedule that an admin asks for: one now, or those of times past."""

import math
import os
from itertools import islice, takewhile

from cellmesh.cell.client import requests as q
from cellmesh.cell.client import schedules as wire
from cellmesh.cell.client.errors import ClientError, Conflict, Invalid, Overloaded
from cellmesh.cell.client.schedules import Backfilled, Firing, Overlap
from cellmesh.cell.client.views import Run
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs import listing, reading
from cellmesh.cell.service.schedules import starting
from cellmesh.cell.service.schedules.management import MAX_REASON, Stored, moment, named
from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.runs import admission_queues, queue_limit, room, starts
from cellmesh.coordinator.runs.marks import DELETED_BEFORE
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.values import NotJson
from cellmesh.journal.admin import Act

MAX_BACKFILL = 10_000
"""Due times in one range."""
TIMES_AT_ONCE = 250
MAX_BACKLOG = 900
"""Queued runs past which a trigger adds none, so that the schedule's own times still find room."""


@handles
async def trigger(call: Call, request: wire.TriggerSchedule) -> Run:
    storage, (stored, _) = call.storage, await named(call, request.name)
    key = f"{starting.label(stored)}:triggered:{request.key or os.urandom(12).hex()}"
    while (run := await starting.run_with(storage, stored, key)) is None:
        await _require_room(call, stored)
        due = storage.clock.now() // 1000
        await room.require(storage.store, "runs")
        new = await starting.prepare(storage, call.definitions, stored, due, key)
        await _submit(call, Act.TRIGGER_SCHEDULE, stored, due, new)
    return await reading.brief(call, await call.summary(run))


@handles
async def backfill(call: Call, request: wire.BackfillSchedule) -> Backfilled:
    from cellmesh.cell.service.schedules.cron import Cron

    stored, _ = await named(call, request.name)
    since, until = request.since.timestamp(), call.storage.clock.now() / 1000
    if request.until is not None:
        until = min(until, request.until.timestamp())
    if not 0 <= since < until:
        raise Invalid("since must be in the past, after 1970 and before `until`", "since")
    following = Cron(stored.schedule.cron, stored.schedule.timezone).following(math.ceil(since) - 1)
    dues = list(islice(takewhile(lambda due: due < until, following), MAX_BACKFILL + 1))
    if len(dues) > MAX_BACKFILL:
        raise Invalid(
            f"the range has more than {MAX_BACKFILL:,} due times, which is the limit: split it", "since"
        )
    if dues:
        await _require_history(call, stored, dues[0])
    firings: list[Firing] = []
    last = ""
    for due in dues[:TIMES_AT_ONCE]:
        if (run := await _run_at(call, stored, due)) is not None:
            firing = Firing(moment(due), run, starting.HAS_RUN)
        elif request.dry_run:
            firing = Firing(moment(due))
        else:
            firing = await _start(call, stored, due, last)
            last = firing.run or last
        firings.append(firing)
    return Backfilled(firings, moment(dues[TIMES_AT_ONCE]) if len(dues) > TIMES_AT_ONCE else None)


async def _start(call: Call, stored: Stored, due: int, after: str) -> Firing:
    storage, key = call.storage, starting.key_at(stored, due)
    try:
        new = await starting.prepare(storage, call.definitions, stored, due, key, after, backfill=True)
    except (ClientError, DocumentError, NotJson) as error:
        return Firing(moment(due), skipped=str(error)[:MAX_REASON])
    await room.require(storage.store, "runs")
    for queue in new.summary.queues[:1]:
        if await queue_limit.is_full(storage.store, admission_queues.waiting(queue.name), new.summary.id):
            raise Overloaded(
                f"{queue_limit.MAX_WAITING:,} runs wait in the queue, which is the limit. The times before "
                f"{starting.correlation(due)} have their runs. Repeat this once the queue has moved"
            )
    if await _submit(call, Act.BACKFILL_SCHEDULE, stored, due, new):
        return Firing(moment(due), new.summary.id)
    return Firing(moment(due), await starting.run_with(storage, stored, key), starting.HAS_RUN)


async def _submit(call: Call, act: Act, stored: Stored, due: int, new: starts.NewRun) -> bool:
    detail = {"runs": [new.summary.id], "due": due * 1000}
    new.writes.extend(call.record(act, stored.schedule.name, detail, level=stored.level))
    return await starts.submit(call.storage, new)


async def _run_at(call: Call, stored: Stored, due: int) -> str | None:
    """A run of format 1 has no key, and a recovered one is in no index by it."""
    if (run := await starting.run_with(call.storage, stored, starting.key_at(stored, due))) is not None:
        return run
    filters = q.ListRuns(label=starting.label(stored), correlation=starting.correlation(due))
    return next((run.id for run in (await listing.page(call, filters))[0] if run.caller is None), None)


async def _require_history(call: Call, stored: Stored, first: int) -> None:
    """A run starts after its due time, and after its schedule was made."""
    deleted = await call.storage.store.get(DELETED_BEFORE)
    if deleted is not None and first_id_at(max(first * 1000, stored.created)) < deleted.value.decode():
        raise Conflict(
            f"retention has deleted runs as old as {starting.correlation(first)}, so that time may have had "
            "its run: begin within the retention window, or backfill a new schedule",
            "since",
        )


async def _require_room(call: Call, stored: Stored) -> None:
    queues = stored.schedule.overlap is not Overlap.ALLOW
    if queues and await starting.queued(call.storage, stored, MAX_BACKLOG) >= MAX_BACKLOG:
        raise Overloaded(
            f"{MAX_BACKLOG:,} runs of the schedule {stored.schedule.name} are queued, which is the limit. "
            "Repeat this once the queue has moved"
        )
