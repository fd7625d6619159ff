"""Deleting what has outlived its window. Nothing of a run goes while it, or a run above it, is alive."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.driver import archive, clock, keys, summaries
from cellmesh.coordinator.driver.blobs import STRANGERS
from cellmesh.coordinator.driver.chores import repeatedly, turn
from cellmesh.coordinator.driver.inboxes import Sent
from cellmesh.coordinator.driver.ports import Tenure
from cellmesh.coordinator.driver.starts import Keyed
from cellmesh.coordinator.driver.storage import Storage
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.coordinator.driver.windows import DAY, Retention
from cellmesh.journal.ledger import LeafKind, removal_leaf
from cellmesh.journal.store.contract import (
    Delete,
    Full,
    Item,
    Modified,
    Put,
    Store,
    StoreError,
    Unavailable,
    Write,
    scan,
)

STRANGER_WINDOW = DAY // 24
"""How long after a cell with another blob store was last heard of the mesh counts as shared again."""
ROUND_SECONDS = 60.0
KEYS_AT_ONCE = 64
"""Commits in flight together share a sync. A sweep that took one key at a time would fall far behind."""
BLOBS_AT_ONCE = 16
"""Fewer, since live runs need the same threads and connections for their blobs."""
SWEPT = "swept"

T = TypeVar("T")

log = logging.getLogger("cellmesh")


async def keep_sweeping(storage: Storage, tenure: Tenure, settings: Retention) -> None:
    """The job of every serving cell. Whichever first finds a sweep due does it."""
    store = storage.store

    async def is_due() -> bool:
        last = await store.get(SWEPT)
        return last is None or abs(clock.now() - int(last.value)) >= settings.sweep_every

    async def round_() -> None:
        await forget_strangers(store, clock.now())
        # A cell with another blob store would forget blobs that it has not deleted.
        if await is_due() and not await storage.blobs.is_foreign():
            async with turn(store, "retention", tenure.lease) as ours:
                if ours is not None and await is_due():
                    await sweep(storage, settings, clock.now())
                    await store.commit([Put(SWEPT, str(clock.now()).encode())])

    await repeatedly("retention", ROUND_SECONDS, round_)


async def forget_strangers(store: Store, now: int) -> None:
    async for item in scan(store, STRANGERS):
        if int(item.value) < now - STRANGER_WINDOW:
            await _delete(store, item)


async def sweep(storage: Storage, settings: Retention, now: int) -> None:
    store = storage.store
    await _sweep_waiters(store, now)
    await _sweep_start_keys(store, now - round(settings.start_key_days * DAY))
    await _sweep_message_ids(storage, now - round(settings.message_id_days * DAY))
    if settings.finished_run_days is not None:
        await _sweep_runs(storage, now - round(settings.finished_run_days * DAY), now)


async def _sweep_waiters(store: Store, now: int) -> None:
    async def weigh(item: Item) -> None:
        if await _ended_before(store, item.key.split("/")[2], now):
            await _delete(store, item)

    async for batch in _batches(scan(store, keys.WAITERS)):
        await _weigh_all(batch, weigh)


async def _sweep_start_keys(store: Store, cutoff: int) -> None:
    young = first_id_at(cutoff)

    async def weigh(item: Item) -> None:
        run = msgspec.json.decode(item.value, type=Keyed).run
        if run < young and await _ended_before(store, run, cutoff):
            await _delete(store, item)

    async for batch in _batches(scan(store, keys.START_KEYS)):
        await _weigh_all(batch, weigh)


async def _sweep_message_ids(storage: Storage, cutoff: int) -> None:
    store = storage.store
    began = (await store.range(keys.SENT, limit=1)).revision
    untaken = {item.key.rpartition("-")[2] async for item in scan(store, keys.INBOXES)}
    room = asyncio.Semaphore(BLOBS_AT_ONCE)

    async def weigh(item: Item) -> None:
        sent = msgspec.json.decode(item.value, type=Sent)
        if sent.time >= cutoff or item.created > began or item.key.removeprefix(keys.SENT) in untaken:
            return
        if sent.run is None or await _ended_before(store, sent.run, cutoff):
            if sent.blob is not None:
                async with room:
                    await storage.blobs.delete(sent.blob)
            await _delete(store, item)

    async for batch in _batches(scan(store, keys.SENT)):
        await _weigh_all(batch, weigh)


async def _sweep_runs(storage: Storage, cutoff: int, now: int) -> None:
    """Oldest first. A child goes only after its parent, whose bundle could not be verified without it."""
    store, room = storage.store, asyncio.Semaphore(BLOBS_AT_ONCE)

    async def weigh(item: Item) -> None:
        summary = summaries.decode(item.value)
        if summary.parent is not None and await store.get(keys.summary(summary.parent)) is not None:
            return
        if await _remove(storage, summary, item.modified, now):
            async with room:
                await archive.tidy(storage, summary.id)

    async for batch in _batches(_outlived(store, cutoff)):
        left = {summary.id: (summary.parent, item) for summary, item in batch}
        while eldest := [run for run, (parent, _) in left.items() if parent not in left]:
            await _weigh_all([left.pop(run)[1] for run in eldest], weigh)


async def _outlived(store: Store, cutoff: int) -> AsyncIterator[tuple[Summary, Item]]:
    young = keys.summary(first_id_at(cutoff))
    async for item in scan(store, keys.RUNS):
        if item.key >= young:
            return
        summary = _readable(item)
        if summary is not None and summary.ended is not None and summary.ended < cutoff:
            yield summary, item


async def _remove(storage: Storage, summary: Summary, revision: int, now: int) -> bool:
    """The commit that deletes a run queues the leaf that says so."""
    store, run = storage.store, summary.id
    writes, conditions = await archive.removal(storage, run)
    more: list[Write] = [Put(keys.leaf(run, LeafKind.REMOVAL), removal_leaf(run, now))]
    keyed = None if summary.start_key is None else await store.get(summary.start_key)
    if keyed is not None and msgspec.json.decode(keyed.value, type=Keyed).run == run:
        more.append(Delete(keyed.key))
        conditions.append(Modified(keyed.key, keyed.modified))
    conditions.append(Modified(keys.summary(run), revision))
    return await store.commit([*writes, *more, *summaries.erase(summary)], conditions) is not None


async def _ended_before(store: Store, run: str, cutoff: int) -> bool:
    """True also of a run that is gone, and never while a run above it is alive."""
    above: str | None = run
    while above is not None and (item := await store.get(keys.summary(above))) is not None:
        summary = _readable(item)
        if summary is None or summary.ended is None or summary.ended >= cutoff:
            return False
        above = summary.parent
    return True


def _readable(item: Item) -> Summary | None:
    """A damaged record keeps its run, and does not stop the sweep."""
    with suppress(ValueError):
        return msgspec.json.decode(item.value, type=Summary)
    return None


async def _delete(store: Store, item: Item) -> None:
    await store.commit([Delete(item.key)], [Modified(item.key, item.modified)])


async def _batches(things: AsyncIterator[T]) -> AsyncIterator[list[T]]:
    batch: list[T] = []
    async for thing in things:
        batch.append(thing)
        if len(batch) == KEYS_AT_ONCE:
            yield batch
            batch = []
    yield batch


async def _weigh_all(items: list[Item], weigh: Callable[[Item], Awaitable[None]]) -> None:
    """A damaged record does not stop the sweep. A store that is away or full does, once all have ended."""
    failures = await asyncio.gather(*map(weigh, items), return_exceptions=True)
    for item, failure in zip(items, failures, strict=True):
        if isinstance(failure, StoreError | ValueError) and not isinstance(failure, Unavailable | Full):
            log.warning("the sweep passes over %s: %s", item.key, failure)
        elif failure is not None:
            raise failure
