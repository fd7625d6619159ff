"""Noticing the runs that need a coordinator: those with mail, those that are due, and orphans."""

import asyncio
from contextlib import aclosing, suppress

from cellmesh.coordinator.driver.coordinator import WAKE_EARLY, Coordinator
from cellmesh.coordinator.runs import admission, keys, owners
from cellmesh.coordinator.runs.background import until_next_poll, watched
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.journal.store.contract import scan

DUE_SECONDS = 1.0
SWEEP_SECONDS = 30.0
"""Watches and departures bring nearly all the work. The sweep is for what they miss."""


class RunScanner:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._store = coordinator, coordinator.storage.store
        self._sweep_wanted = asyncio.Event()
        self._seen_due: str | None = None

    def sweep_soon(self) -> None:
        """Sweep now: a cell has joined or left."""
        self._sweep_wanted.set()

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_mail())
            group.create_task(self._follow_deadlines())
            group.create_task(self._follow_overflow())
            group.create_task(admission.keep_admitting(self._store))
            group.create_task(self._sweep_now_and_then())

    async def _follow_mail(self) -> None:
        async with aclosing(self._store.watch(keys.MAIL)) as watch:
            async for changes in watch:
                for run in {
                    key.split("/")[1]: None for key, item in changes.items.items() if item is not None
                }:
                    self._coordinator.consider(run)

    async def _follow_deadlines(self) -> None:
        wake_due = watched(self._store, keys.DUE, self._wake_due)
        while True:
            await retrying(wake_due)
            await until_next_poll(DUE_SECONDS)

    async def _follow_overflow(self) -> None:
        while True:
            if self._coordinator.overflowed:
                self.sweep_soon()
            await until_next_poll(DUE_SECONDS)

    async def _wake_due(self) -> None:
        """Each deadline is looked at once between sweeps, so those that are another cell's cost nothing."""
        limit, size = keys.due(self._coordinator.storage.clock.now() + WAKE_EARLY, ""), 1
        while True:
            page = await self._store.range(keys.DUE, after=self._seen_due, limit=size)
            for item in page.items:
                if item.key > limit:
                    return
                self._seen_due = item.key
                self._coordinator.consider(item.key.rpartition("/")[2])
            if not page.more:
                return
            size = 500

    async def _sweep_now_and_then(self) -> None:
        while True:
            self._sweep_wanted.clear()
            await retrying(self._sweep)
            with suppress(TimeoutError):
                # Not `wait_for`: on Python 3.11 it swallows a cancel that comes together with the result.
                async with asyncio.timeout(SWEEP_SECONDS):
                    await self._sweep_wanted.wait()

    async def _sweep(self) -> None:
        coordinator, store = self._coordinator, self._store
        coordinator.overflowed, self._seen_due = False, None
        wanting = {item.key.removeprefix(keys.LIVE): None async for item in scan(store, keys.LIVE)}
        wanting |= {item.key.split("/")[1]: None async for item in scan(store, keys.MAIL)}
        owned = await owners.sweep(store)
        ours = str(coordinator.session.lease).encode()
        for run in wanting:
            # A claim that was given up as failed may have landed since, and no other cell would take the run.
            if run not in owned or (owned[run] == ours and run not in coordinator.owned_runs):
                coordinator.consider(run)
