"""Moving a test's clock from one deadline to the next, whenever the mesh's only cell is at rest."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.service.runs.views import moment
from cellmesh.cell.service.schedules.management import AGENDA
from cellmesh.cell.service.schedules.scheduler import Scheduler
from cellmesh.coordinator.runs import admission_queues, keys
from cellmesh.coordinator.runs.backoff import backoff
from cellmesh.coordinator.runs.clock import MovedClock
from cellmesh.journal.store.contract import scan

MAX_JUMPS = 10_000
"""While one run is waited for, since it may never end."""
LAST_TIME = 253_370_764_800_000
"""The start of the year 9999."""
PATIENCE_SECONDS = 1.0
"""Once the mesh has been busy for so long, real time counts too, or nothing could time a stuck step out."""
FIRST_PAUSE = 0.0005
LONGEST_PAUSE = 0.02


class Timekeeper:
    def __init__(self, cell: Cell, clock: MovedClock, scheduler: Scheduler | None = None) -> None:
        self._cell, self._clock, self._scheduler = cell, clock, scheduler
        self._store = cell.storage.store
        self._moving = asyncio.Lock()
        self._mail: set[tuple[str, int]] = set()
        """Offered to the coordinator already. What it leaves is for a run that is held or queued."""
        self._scheduled: int | None = None
        self.stopped = False

    async def stop_cell(self) -> None:
        """It gives its runs up, and takes no more under this lease."""
        async with self._moving:
            await self._settle()
            self.stopped = True
            if self._cell.session is not None:
                await self._cell.session.drain()

    async def start_cell(self) -> None:
        async with self._moving:
            if self.stopped and (old := self._cell.session) is not None:
                old.membership.lost.set()
                with self._cell.unless_failed():
                    while self._cell.session is old:
                        await asyncio.sleep(FIRST_PAUSE)
            self.stopped, self._mail = False, set()
            await self._settle()

    async def advance(self, to: int) -> None:
        """Stop at every deadline on the way. It begins and ends with the mesh at rest."""
        self._check(to)
        async with self._moving:
            await self._settle()
            while self._clock.time < to:
                self._move(to if self.stopped else min(self._next_due() or to, to))
                await self._settle()

    async def skip_until(self, reached: Callable[[], Awaitable[bool]]) -> bool:
        """False if nothing is due, or if a step has no cell: its timeout would only hide that."""
        for _ in range(MAX_JUMPS):
            async with self._moving:
                await self._settle()
                if await reached():
                    return True
                session, due = self._cell.session, self._next_due()
                if due is None or self.stopped or (session is not None and session.dispatcher.waiting()[1]):
                    return False
                self._move(due)
        raise Invalid(
            f"the clock has jumped {MAX_JUMPS:,} times, which is the limit, to {_text(self._clock.time)}, "
            "and the run has not ended"
        )

    async def _settle(self) -> None:
        began, then, pauses = time.monotonic(), self._clock.time, backoff(FIRST_PAUSE, LONGEST_PAUSE)
        with self._cell.unless_failed():
            while not (self.stopped or await self._is_at_rest()):
                await asyncio.sleep(next(pauses))
                if (busy := time.monotonic() - began) > PATIENCE_SECONDS and self._clock.busy:
                    due = self._next_due()
                    if due is not None and due <= then + 1000 * busy:
                        self._move(due)

    async def _is_at_rest(self) -> bool:
        """It also sets off what is due. The store's revision tells that nothing changed behind the check."""
        if (session := self._cell.session) is None or not (self._drivers_rest() or self._is_due()):
            return False
        admitting = await self._store.range(admission_queues.CHANGED, limit=1)
        mail = {(item.key, item.modified) async for item in scan(self._store, keys.MAIL)}
        fresh, self._mail = mail - self._mail, mail
        for key, _ in sorted(fresh):
            session.coordinator.consider(key.split("/")[1])
        agenda = await self._store.range(AGENDA, limit=1)
        if self._scheduler is not None:
            self._scheduled = 1000 * int(agenda.items[0].key.split("/")[1]) if agenda.items else None
        if self._is_due():
            self._move(self._clock.time)
            if self._scheduler is not None and self._scheduled is not None:
                await self._scheduler.fire(self._clock.time // 1000)
            return False
        return (
            not (fresh or admitting.items) and agenda.revision == admitting.revision and self._drivers_rest()
        )

    def _drivers_rest(self) -> bool:
        session = self._cell.session
        return session is not None and len(self._clock.idle) == len(session.coordinator.owned_runs)

    def _next_due(self) -> int | None:
        return min(
            (due for due in (self._clock.next_alarm(), self._scheduled) if due is not None), default=None
        )

    def _is_due(self) -> bool:
        return (due := self._next_due()) is not None and due <= self._clock.time

    def _move(self, to: int) -> None:
        self._check(to)
        self._clock.move(to)

    def _check(self, to: int) -> None:
        if to > (last := min(self._cell.identity.certificate.not_after, LAST_TIME)):
            raise Invalid(f"the clock cannot go past {_text(last)}, when the cell's certificate ends")


def _text(time: int) -> str:
    return f"{moment(time):%Y-%m-%dT%H:%M:%SZ}"
