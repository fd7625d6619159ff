"""Deleting what has outlived its window. Nothing of a run goes while it, or a run above it, is alive."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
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
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, Store, Write, scan

STRANGER_WINDOW = DAY // 24
"""How long after a cell with another blob store was last heard of the mesh counts as shared again."""
ROUND_SECONDS = 60.0
KEYS_AT_ONCE = 64
"""Commits in flight together share a sync. A sweep that took one key at a time would fall far behind."""
SWEPT = "swept"

T = TypeVar("T")


async def keep_sweeping(storage: Storage, tenure: Tenure, settings: Retention) -> None:
    """The job of every serving cell. Whichever first finds a sweep due does it."""
    store = storage.store

    async def is_due() -> bool:
        last = await store.get(SWEPT)
        return last is None or abs(clock.now() - int(last.value)) >= settings.sweep_every

    async def round_() -> None:
        await forget_strangers(store, clock.now())
        if await is_due():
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
        await _together(map(weigh, batch))


async def _sweep_start_keys(store: Store, cutoff: int) -> None:
    young = first_id_at(cutoff)

    async def weigh(item: Item) -> None:
        run = msgspec.json.decode(item.value, type=Keyed).run
        if run < young and await _ended_before(store, run, cutoff):
            await _delete(store, item)

    async for batch in _batches(scan(store, keys.START_KEYS)):
        await _together(map(weigh, batch))


async def _sweep_message_ids(storage: Storage, cutoff: int) -> None:
    store = storage.store
    began = (await store.range(keys.SENT, limit=1)).revision
    untaken = {item.key.rpartition("-")[2] async for item in scan(store, keys.INBOXES)}

    async def weigh(item: Item) -> None:
        sent = msgspec.json.decode(item.value, type=Sent)
        if sent.time >= cutoff or item.created > began or item.key.removeprefix(keys.SENT) in untaken:
            return
        if sent.run is None or await _ended_before(store, sent.run, cutoff):
            if sent.blob is not None:
                await storage.blobs.delete(sent.blob)
            await _delete(store, item)

    async for batch in _batches(scan(store, keys.SENT)):
        await _together(map(weigh, batch))


async def _sweep_runs(storage: Storage, cutoff: int, now: int) -> None:
    """Oldest first. A child goes only after its parent, whose bundle could not be verified without it."""
    store = storage.store

    async def weigh(summary: Summary, revision: int) -> None:
        if summary.parent is None or await store.get(keys.summary(summary.parent)) is None:
            await _remove(storage, summary, revision, now)

    async for batch in _batches(_outlived(store, cutoff)):
        left = {summary.id: (summary, revision) for summary, revision in batch}
        while eldest := [run for run, (summary, _) in left.items() if summary.parent not in left]:
            await _together(weigh(*left.pop(run)) for run in eldest)


async def _outlived(store: Store, cutoff: int) -> AsyncIterator[tuple[Summary, int]]:
    """The runs that ended before the cutoff, each with the revision of its summary."""
    young = keys.summary(first_id_at(cutoff))
    async for item in scan(store, keys.RUNS):
        if item.key >= young:
            return
        summary = _readable(item)
        if summary is not None and summary.ended is not None and summary.ended < cutoff:
            yield summary, item.modified


async def _remove(storage: Storage, summary: Summary, revision: int, now: int) -> None:
    """The commit that deletes a run queues the leaf that says so."""
    store, run = storage.store, summary.id
    writes, conditions = await archive.removal(storage, run)
    more: list[Write] = [Put(keys.leaf(run, LeafKind.REMOVAL), removal_leaf(run, now))]
    keyed = None if summary.start_key is None else await store.get(summary.start_key)
    if keyed is not None and msgspec.json.decode(keyed.value, type=Keyed).run == run:
        more.append(Delete(keyed.key))
        conditions.append(Modified(keyed.key, keyed.modified))
    conditions.append(Modified(keys.summary(run), revision))
    if await store.commit([*writes, *more, *summaries.erase(summary)], conditions) is not None:
        await archive.tidy(storage, run)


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


async def _together(jobs: Iterable[Awaitable[None]]) -> None:
    """All end before the first failure is raised, so none outlives the cell's turn."""
    for failure in await asyncio.gather(*jobs, return_exceptions=True):
        if failure is not None:
            raise failure
