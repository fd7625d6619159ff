"""Keeping the store small, however many runs have finished: the records of all but the newest go cold."""

import asyncio
from functools import partial

from cellmesh.coordinator.runs.background import exhaust, led, repeatedly, turn
from cellmesh.coordinator.runs.cold import history
from cellmesh.coordinator.runs.cold.mover import NOTES
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.store.contract import Item

KEPT_RUNS = 10_000
"""The archived runs that stay in the store."""
RUNS_PER_STEP = 5_000
AGE_SECONDS = 60.0
"""No younger run moves. A commit of a run that began before a moved one takes a further read."""
ROUND_SECONDS = 30.0
TIDY_SECONDS = 3600.0


async def keep_moving(storage: Storage, session: CellSession) -> None:
    """The job of every serving cell. One leads it, since even a round with no work scans the kept runs."""

    async def round_() -> None:
        if await is_due(storage) and await storage.blobs.shared():
            await exhaust(partial(move, storage, session, RUNS_PER_STEP))

    async def first_change() -> Item | None:
        return next(iter((await storage.store.hot.range(NOTES, limit=1)).items), None)

    moving, tidying = led(session, "cold", first_change, round_), partial(tidy, storage, session)
    async with asyncio.TaskGroup() as group:
        group.create_task(repeatedly("moving old runs to the blob store", ROUND_SECONDS, moving))
        group.create_task(repeatedly("deleting replaced records of old runs", TIDY_SECONDS, tidying))


async def is_due(storage: Storage) -> bool:
    store = storage.store
    return bool((await store.cold.current()).root.folder or await store.mover.has_more_than(KEPT_RUNS))


async def move(storage: Storage, session: CellSession, runs: int) -> bool:
    """One step of so many runs. True if more may be waiting."""
    store = storage.store
    async with turn(store, "cold", session.lease) as ours:
        if ours is not None:
            await history.caught_up(store.cold)
            await store.mover.flush()
            return bool(await store.mover.move(KEPT_RUNS, runs, AGE_SECONDS))
    return False


async def tidy(storage: Storage, session: CellSession) -> None:
    store = storage.store
    if (await store.cold.current()).root.folder and await storage.blobs.shared():
        async with turn(store, "cold blocks", session.lease) as ours:
            if ours is not None:
                await history.tidy(store.cold)
