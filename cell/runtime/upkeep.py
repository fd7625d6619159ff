"""When an embedded cell archives runs, applies retention and adds to the ledger. Its own runs come first.

An open cell does it while it is idle, or when the work has waited too long. A cell that closes does a
portion if nobody has for a while, which serves a mesh whose cells all live for a moment. Every job is safe to
cancel, or to kill, at any point.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from cellmesh.cell.home.connect import blobs_place
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.runtime.lease_session import LeaseSession
from cellmesh.coordinator.lifecycle import outsiders, retention_policy
from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.background import repeatedly
from cellmesh.journal.store.contract import Modified, Put, StoreError

if TYPE_CHECKING:
    from cellmesh.coordinator.lifecycle.portions import Portions

UPKEEP = "upkeep"
LOOK_SECONDS = 1.0
IDLE_SECONDS = 3.0
"""Without a commit to any journal."""
OVERDUE_SECONDS = 60.0
OPEN_RUNS, CLOSING_RUNS = 1000, 100
"""In a portion."""
CLOSING_SECONDS = 0.25
"""A closing cell begins no further portion after this, nor after as long as it was open."""
CLOSING_LIMITS = (1.0, 2.0, 4.0)
"""When it gives up. Each cell that had to gives the next one longer, so that a slow store gets its turn."""


class _State(Struct, frozen=True):
    """What the embedded cells of a mesh tell each other."""

    time: int = 0
    """When one last set about the work."""
    behind: bool = False
    """It closed before it had done all."""
    cut_short: int = 0
    """How many in a row did not finish their portion."""


@asynccontextmanager
async def kept_up(
    cell: Cell, home: Home, may_linger: Callable[[], bool] = lambda: True
) -> AsyncIterator[None]:
    """For as long as a running cell is in use. A block that raises leaves the work to a later cell."""
    upkeep = _Upkeep(cell, blobs_place(home, cell.config))
    tasks = [
        asyncio.create_task(repeatedly("checking the blob store", outsiders.REPORT_SECONDS, upkeep.report)),
        asyncio.create_task(upkeep.while_open()),
    ]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if may_linger():
        with suppress(StoreError, TimeoutError):
            await upkeep.on_closing()


class _Upkeep:
    def __init__(self, cell: Cell, place: outsiders.BlobPlace) -> None:
        self._cell, self._storage, self._place = cell, cell.storage, place
        self._opened = self._active = self._caught_up = time.monotonic()
        self._appended, self._has_reported = cell.storage.marks.appended, False
        self._portions: Portions | None = None

    async def report(self) -> None:
        if (session := self._cell.session) is not None:
            await outsiders.report(self._storage, session, self._place)
            self._has_reported = True

    async def while_open(self) -> None:
        await asyncio.sleep(LOOK_SECONDS)
        with suppress(StoreError):
            if (await self._read())[0].behind:
                self._caught_up -= OVERDUE_SECONDS
        await repeatedly("the upkeep of the mesh", LOOK_SECONDS, self._catch_up)

    async def on_closing(self) -> None:
        if (session := self._cell.session) is None:
            return
        began, store = time.monotonic(), self._storage.store
        async with asyncio.timeout(CLOSING_LIMITS[0]) as limit:
            if not self._has_reported:
                await self.report()
            if session.roster.peers():
                return
            (state, unchanged), now = await self._read(), clock.now()
            if not unchanged.revision:  # A new mesh has no old work.
                await self._write(_State(now))
                return
            windows = (await retention_policy.stored(self._storage))[0].windows
            if not state.behind and abs(now - state.time) < min(OVERDUE_SECONDS * 1000, windows.sweep_every):
                return
            begun = _State(now, cut_short=min(state.cut_short + 1, len(CLOSING_LIMITS) - 1))
            if await store.commit([Put(UPKEEP, msgspec.json.encode(begun))], [unchanged]) is None:
                return
            limit.reschedule(asyncio.get_running_loop().time() + CLOSING_LIMITS[state.cut_short])
            until = began + min(began - self._opened, CLOSING_SECONDS)
            while (more := await self._of(session).do(CLOSING_RUNS)) and time.monotonic() < until:
                pass
            await self._write(_State(now, behind=more))

    async def _catch_up(self) -> None:
        while (session := self._cell.session) is not None and self._has_time(session):
            if not await self._of(session).do(OPEN_RUNS):
                self._caught_up = time.monotonic()
                if (await self._read())[0].behind:
                    await self._write(_State(clock.now()))
                return

    def _has_time(self, session: LeaseSession) -> bool:
        """Beside serving cells it only looks for what they are not cleared for, or have no key for."""
        now = time.monotonic()
        if (appended := self._storage.marks.appended) != self._appended:
            self._appended, self._active = appended, now
        is_idle, is_overdue = now - self._active >= IDLE_SECONDS, now - self._caught_up >= OVERDUE_SECONDS
        return is_idle and is_overdue if session.roster.peers() else is_idle or is_overdue

    def _of(self, session: LeaseSession) -> "Portions":
        from cellmesh.coordinator.lifecycle.portions import Portions  # Most short lives never need it.

        if self._portions is None or self._portions.session is not session:
            self._portions = Portions(self._storage, session, self._place)
        return self._portions

    async def _read(self) -> tuple[_State, Modified]:
        item, state = await self._storage.store.get(UPKEEP), _State()
        with suppress(ValueError):  # A damaged one is replaced.
            state = state if item is None else msgspec.json.decode(item.value, type=_State)
        return state, Modified(UPKEEP, item.modified if item else 0)

    async def _write(self, state: _State) -> None:
        await self._storage.store.commit([Put(UPKEEP, msgspec.json.encode(state))])
