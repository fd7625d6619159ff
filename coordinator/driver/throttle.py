"""Holding a run while the store is short of room.

A held run begins no step and no child, and only its timeouts fire. It still journals results and mail, so no
effect is lost and it can be cancelled. A run that is ending is never held.
"""

from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.requests import (
    ChildRequest,
    EffectRequest,
    RemoteChildRequest,
    Request,
    Timer,
)
from cellmesh.coordinator.driver.context import RunContext
from cellmesh.coordinator.runs import room

ALLOWANCE = 64 * 1024
"""Bytes of journal that a run may add while the store is tight, so that short runs end and make room."""
LOOK_SECONDS = 0.5


class Throttle:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._allowed: int | None = None
        self._put_off: dict[int, None] = {}
        self.closed = False

    @property
    def holding(self) -> bool:
        """The run has something to do, and may not."""
        run = self._context.run
        if not self.closed:
            return False
        timer = run.first_timer()
        return bool(self._put_off or run.yielded() or (timer and timer.deadline <= self._context.now()))

    async def look(self) -> list[Request]:
        """Open or close. Gives the requests that may now be seen to."""
        run, appended = self._context.run, self._context.appender.appended
        space = await self._context.storage.store.space()
        if space is None and not self.closed:
            return []
        share = 0 if space is None or run.verdict is not None else space.share
        if share < room.RELIEVED_SHARE:
            self._allowed = None
        elif share >= room.TIGHT_SHARE and self._allowed is None:
            self._allowed = appended + ALLOWANCE
        self.closed = share >= room.CRITICAL_SHARE or appended > (self._allowed or appended)
        if self.closed:
            return []
        freed, self._put_off = self._put_off, {}
        return list(filter(None, map(run.request, freed)))

    def puts_off(self, request: Request) -> bool:
        if isinstance(request, ChildRequest | RemoteChildRequest):
            begins = not (request.stopping or self._context.run.paused)
        else:
            begins = isinstance(request, EffectRequest) and request.placed is None
        if begins and self.closed:
            self._put_off[request.id] = None
        return begins and self.closed

    def holds_back(self, timer: Timer) -> bool:
        return self.closed and timer.kind is not TimerKind.TIMEOUT

    def forget(self, request: int) -> None:
        self._put_off.pop(request, None)
