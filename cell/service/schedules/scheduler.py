"""Starting the runs that schedules call for.

One commit both makes the run and moves its schedule on, on the condition that the schedule has not
changed. So a due time starts one run, however many cells try and wherever one of them dies.
"""

import asyncio
import logging
from functools import lru_cache, partial

from msgspec.structs import replace

from cellmesh.cell.client.errors import ClientError
from cellmesh.cell.client.schedules import CatchUp, Firing, Overlap
from cellmesh.cell.service.definitions import Definitions
from cellmesh.cell.service.schedules import management as schedules
from cellmesh.cell.service.schedules import starting
from cellmesh.cell.service.schedules.cron import Cron
from cellmesh.cell.service.schedules.management import AGENDA, MAX_REASON, SKIPPED_TO, Stored, moment, seconds
from cellmesh.cell.service.service import KEPT_TENANTS
from cellmesh.coordinator.runs import admission, room, starts
from cellmesh.coordinator.runs.background import repeatedly, watched
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.starts import NewRun
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.values import NotJson
from cellmesh.journal.encryption import Locked

ROUND_SECONDS = 0.5
GRACE_SECONDS = 60
"""A due time that no cell has seen to for longer is missed, and `catch_up` decides."""
MAX_CATCH_UP = 100
MAX_QUEUED = 1000
"""Runs of one schedule that wait for its earlier ones."""
SCHEDULES_AT_ONCE = 64

log = logging.getLogger("cellmesh")


async def keep_scheduling(storage: Storage, session: CellSession) -> None:
    scheduler = Scheduler(storage)
    round_ = watched(storage.store, AGENDA, lambda: scheduler.fire(storage.clock.now() // 1000))
    await repeatedly("starting scheduled runs", ROUND_SECONDS, round_)


class Scheduler:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._definitions = lru_cache(KEPT_TENANTS)(partial(Definitions, storage))

    async def fire(self, now: int) -> None:
        """See to every due time up to `now`. A schedule that cannot be read holds up no other.

        One that this cell is not cleared for is left to a cell that is.
        """
        after, failure, horizon = None, None, f"{AGENDA}{now + 1:012d}"
        while True:
            page = await self._storage.store.range(AGENDA, after=after, limit=SCHEDULES_AT_ONCE)
            due = [item for item in page.items if item.key < horizon]
            rounds = (self._bring_up_to_date(item.value.decode(), now) for item in due)
            for error in await asyncio.gather(*rounds, return_exceptions=True):
                failure = failure or (None if isinstance(error, Locked) else error)
            if not page.more or len(due) < len(page.items):
                break
            after = due[-1].key
        if failure is not None:
            raise failure

    async def _bring_up_to_date(self, key: str, now: int) -> None:
        store = self._storage.store
        while True:
            old, unchanged = await schedules.read(self._storage, key)
            if old is None or old.schedule.paused or old.schedule.next is None:
                return
            if (first := seconds(old.schedule.next)) > now:
                return
            cron = Cron(old.schedule.cron, old.schedule.timezone)
            made, last, upcoming = await self._consider(old, cron, first, now)
            moved = replace(old.schedule, next=None if upcoming is None else moment(upcoming), last=last)
            writes = schedules.writes(self._storage.keyring, key, old, replace(old, schedule=moved))
            if made is not None:
                both = replace(made, writes=[*made.writes, *writes], unless=[*made.unless, unchanged])
                await room.require(store, "runs")
                await starts.submit(self._storage, both)
            elif await store.commit(writes, [unchanged]):
                # The reason may quote the input, so it is kept with the schedule and out of the log.
                log.info("schedule %s started no run for %s", moved.name, last.due.isoformat())

    async def _consider(
        self, stored: Stored, cron: Cron, due: int, now: int
    ) -> tuple[NewRun | None, Firing, int | None]:
        """The run to start, what to say of it, and the next due time."""
        schedule = stored.schedule
        if (restore := await self._storage.store.get(SKIPPED_TO)) and due <= (restored := int(restore.value)):
            last = Firing(moment(due), skipped="the store was restored from a backup")
            return None, last, cron.after(restored)
        if _is_missed(due, now):
            if schedule.catch_up is CatchUp.NONE:
                since = now - GRACE_SECONDS - 1
                latest = moment(cron.earliest_of_last(1, due, since))
                return None, Firing(latest, skipped="no cell was up at the time"), cron.after(since)
            due = cron.earliest_of_last(MAX_CATCH_UP if schedule.catch_up is CatchUp.ALL else 1, due, now)
        storage, key = self._storage, starting.key_at(stored, due)
        if (run := await starting.run_with(storage, stored, key)) is not None:
            return None, Firing(moment(due), run, starting.HAS_RUN), cron.after(due)
        if (reason := await self._overlaps(stored, _is_missed(due, now))) is None:
            after = (schedule.last and schedule.last.run) or ""
            try:
                made = await starting.prepare(
                    storage, self._definitions(stored.tenant), stored, due, key, after
                )
                return made, Firing(moment(due), run=made.summary.id), cron.after(due)
            except (ClientError, DocumentError, NotJson) as error:
                reason = str(error)
        return None, Firing(moment(due), skipped=reason[:MAX_REASON]), cron.after(due)

    async def _overlaps(self, stored: Stored, missed: bool) -> str | None:
        """Runs that are all caught up on at once could only skip each other, so they queue."""
        storage, schedule = self._storage, stored.schedule
        if schedule.overlap is Overlap.ALLOW:
            return None
        if schedule.overlap is Overlap.SKIP and not (missed and schedule.catch_up is CatchUp.ALL):
            busy = await admission.is_busy(storage.store, starting.queue(stored).name)
            return "an earlier run had not ended" if busy else None
        full = await starting.queued(storage, stored, MAX_QUEUED) >= MAX_QUEUED
        return f"{MAX_QUEUED:,} runs were queued already" if full else None


def _is_missed(due: int, now: int) -> bool:
    return now - due > GRACE_SECONDS
