"""Keeping the end of the store's quota free for cancels, archiving and leases, which are what make room."""

import logging
from enum import Enum, auto

from cellmesh.journal.store.contract import Full, Space, Store

TIGHT_SHARE = 0.7
CRITICAL_SHARE = 0.85
RELIEF = 0.05
"""Pressure falls only this far below the share at which it rose, so that runs are not held and freed in turn."""
ADVICE = "cancel the runs that grow, check that runs are archived, shorten retention, or raise the quota"
HELD = f"the store is near its quota. The run goes on by itself once there is room: {ADVICE}"

log = logging.getLogger("cellmesh")


class Pressure(Enum):
    NONE = auto()
    TIGHT = auto()
    """Starts and messages are refused, and runs that grow are held."""
    CRITICAL = auto()
    """Every run is held, unless it is ending."""


def described(space: Space) -> str:
    return f"{space.share:.0%} of its quota of {space.quota / 2**20:,.0f} MiB"


class Room:
    def __init__(self, store: Store) -> None:
        self._store, self._pressure = store, Pressure.NONE

    async def pressure(self) -> Pressure:
        if (space := await self._store.space()) is None:
            return Pressure.NONE
        was, now = self._pressure, Pressure.NONE
        if space.share >= CRITICAL_SHARE - RELIEF * (was is Pressure.CRITICAL):
            now = Pressure.CRITICAL
        elif space.share >= TIGHT_SHARE - RELIEF * (was is not Pressure.NONE):
            now = Pressure.TIGHT
        if was is Pressure.NONE and now is not was:
            log.warning("the store uses %s, so runs are refused and held: %s", described(space), ADVICE)
        elif now is Pressure.NONE and now is not was:
            log.info("the store has room again")
        self._pressure = now
        return now

    async def require(self, what: str) -> None:
        """For new work. Raises `Full`."""
        if await self.pressure() is not Pressure.NONE and (space := await self._store.space()):
            raise Full(
                f"the store uses {described(space)}, and takes no new {what} until it has room: {ADVICE}"
            )
