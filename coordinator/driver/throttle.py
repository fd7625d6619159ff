"""Holding a run while the store is short of room.

A held run begins no step and no child, and only its timeouts fire. It still journals mail, so it can be
cancelled, and each result that there is room for. A run that is ending is never held.
"""

import time
from collections.abc import Callable

from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.iterations import MAX_BURST
from cellmesh.coordinator.core.requests import (
    ChildRequest,
    EffectRequest,
    RemoteChildRequest,
    Request,
    Timer,
)
from cellmesh.coordinator.driver.context import RunContext
from cellmesh.coordinator.runs import room
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.store.contract import Space

ALLOWANCE = 64 * 1024
"""Bytes of journal that a run may add while the store is tight, so that short runs end and make room."""
LOOK_SECONDS = 0.5
ROOMY_SECONDS = 0.2
SMALL_RESULT = 4 * 1024
RESULT_COST = 4
"""Room for each byte of a larger result: for its copies, and for other cells that do the same."""


class Throttle:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._allowed: int | None = None
        self._put_off: dict[int, None] = {}
        self._space: Space | None = None
        self._reports: list[tuple[int, Callable[[], None]]] = []
        """Those that wait for room, each with its size."""
        self._unwritten = 0
        self.closed = False

    @property
    def holding(self) -> bool:
        """The run has something to do, and may not."""
        if self._reports or not self.closed:
            return bool(self._reports)
        run = self._context.run
        timer = run.first_timer()
        return bool(self._put_off or run.yielded() or (timer and timer.deadline <= self._context.now()))

    def need_not_look(self) -> bool:
        """Nothing holds the run, and some run of this process has just seen that the store has room."""
        storage = self._context.storage
        self._space = storage.space
        return time.monotonic() < storage.roomy_until and not (self.closed or self._reports or self._allowed)

    async def look(self) -> list[Request]:
        """Open or close. Gives the requests that may now be seen to."""
        run, storage = self._context.run, self._context.storage
        space = self._space = storage.space = await storage.store.hot.space()
        is_roomy = space is None or space.share < room.TIGHT_SHARE
        storage.roomy_until = time.monotonic() + ROOMY_SECONDS if is_roomy else 0
        if self._reports and (self._fits(self._reports[0][0]) or run.verdict is not None):
            reports, self._reports = self._reports, []
            for _, again in reports:
                self._context.agenda.soon(again)
        share = 0 if space is None or run.verdict is not None else space.share
        if share < room.TIGHT_SHARE:
            self._allowed = None
            if not (self.closed or run.yielded()):
                return []
        appended = self._context.appender.appended
        if share >= room.HOLDING_SHARE and self._allowed is None:
            self._allowed = appended + ALLOWANCE
        self.closed = (
            share >= room.CRITICAL_SHARE
            or appended > (self._allowed or appended)
            or bool(share and run.yielded() and not self._fits(MAX_BURST))
        )
        if self.closed:
            return []
        freed, self._put_off = self._put_off, {}
        return list(filter(None, map(run.request, freed)))

    def puts_off(self, request: Request) -> bool:
        if not self.closed:
            return False
        if isinstance(request, ChildRequest | RemoteChildRequest):
            begins = not (request.stopping or self._context.run.paused)
        else:
            begins = isinstance(request, EffectRequest) and request.placed is None
        if begins:
            self._put_off[request.id] = None
        return begins

    def admits(self, size: int, again: Callable[[], None]) -> bool | None:
        """For a result over `SMALL_RESULT`. False if it must wait, and `again` is called later.

        None if the run must end without it.
        """
        context = self._context
        if self._space is None or (size > SPILL_SIZE and context.storage.blobs.named):
            return True
        if self._fits(size):
            self.reserve(size)
            return True
        if context.run.verdict is not None and not context.storage.unwritten:
            return None
        self._reports.append((size, again))
        return False

    def reserve(self, size: int = MAX_BURST) -> None:
        """Keep other runs from counting on this room. By default it is that for a yielded loop to go on."""
        self._unwritten += size
        self._context.storage.unwritten += size
        self._context.storage.roomy_until = 0
        self._context.agenda.durably(self.release)

    def release(self) -> None:
        """What it kept room for is committed, or never will be."""
        if self._unwritten:
            self._context.storage.unwritten -= self._unwritten
            self._context.storage.roomy_until = self._unwritten = 0

    def _fits(self, size: int) -> bool:
        if (space := self._space) is None:
            return True
        share = room.CRITICAL_SHARE if self._context.run.verdict is None else 1
        return space.used + RESULT_COST * (self._context.storage.unwritten + size) <= share * space.quota

    def holds_back(self, timer: Timer) -> bool:
        return self.closed and timer.kind is not TimerKind.TIMEOUT

    def forget(self, request: int) -> None:
        self._put_off.pop(request, None)
