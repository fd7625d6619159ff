"""Deleting what has outlived its window. Nothing of a run goes while it, or a run above it, is alive."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress

import msgspec

from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.lifecycle import archive, retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import DAY, SET_AGAIN, Retention
from cellmesh.coordinator.runs import clock, keys, summaries
from cellmesh.coordinator.runs.background import repeatedly, turn
from cellmesh.coordinator.runs.batches import batches
from cellmesh.coordinator.runs.blobs import STRANGERS
from cellmesh.coordinator.runs.inboxes import Sent
from cellmesh.coordinator.runs.marks import DELETED_BEFORE
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.starts import Keyed
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.certificates import Untrusted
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

log = logging.getLogger("cellmesh")


class _PolicyChanged(Exception):
    """An admin who corrects a policy also stops the sweep that follows it."""


async def keep_sweeping(storage: Storage, session: CellSession) -> None:
    """The job of every serving cell. Whichever first finds a sweep due does it."""
    store = storage.store

    async def is_due(windows: Retention) -> bool:
        last = await store.get(SWEPT)
        return last is None or abs(clock.now() - int(last.value)) >= windows.sweep_every

    async def round_() -> None:
        await forget_strangers(store, clock.now())
        policy, unchanged = await retention_policy.read(storage)
        if policy.time < storage.newest_policy:
            raise Untrusted(f"the retention policy has been put back to an earlier one: {SET_AGAIN}")
        storage.newest_policy = policy.time
        # A cell with another blob store would forget blobs that it has not deleted.
        if await is_due(policy.windows) and not await storage.blobs.is_foreign():
            async with turn(store, "retention", session.lease) as ours:
                if ours is not None and await is_due(policy.windows):
                    with suppress(_PolicyChanged):
                        await sweep(storage, policy.windows, clock.now(), unchanged)
                        await store.commit([Put(SWEPT, str(clock.now()).encode())])

    await repeatedly("retention", ROUND_SECONDS, round_)


async def forget_strangers(store: Store, now: int) -> None:
    async for item in scan(store, STRANGERS):
        if int(item.value) < now - STRANGER_WINDOW:
            await _delete(store, item)


async def sweep(storage: Storage, windows: Retention, now: int, *policy: Modified) -> None:
    """Runs are deleted only while the `policy` condition holds."""
    store = storage.store
    await _sweep_waiters(store, now)
    if count := await _sweep_start_keys(store, now - round(windows.start_key_days * DAY)):
        log.info("retention deleted start keys past %g days: %d", windows.start_key_days, count)
    if count := await _sweep_message_ids(storage, now - round(windows.message_id_days * DAY)):
        log.info("retention deleted message ids past %g days: %d", windows.message_id_days, count)
    await _sweep_job_notes(store, now - round(windows.message_id_days * DAY))
    if windows.finished_run_days is not None:
        await _sweep_runs(storage, windows.finished_run_days, now, policy)
    if not storage.blobs.named:  # No archiver is there to finish what a crash cut short.
        async for queued in scan(store, keys.SEALED):
            if archive.needs_tidying(queued):
                await archive.tidy(storage, queued.key.rpartition("/")[2])


async def count_outlived(storage: Storage, windows: Retention, now: int) -> int:
    """The runs that have been finished for longer than their window, and are under no hold."""
    if windows.finished_run_days is None:
        return 0
    store, (policy, _) = storage.store, await retention_policy.stored(storage)
    outlived = _outlived(store, now - round(windows.finished_run_days * DAY))
    return sum([await policy.hold_on(store, run) is None async for run, _ in outlived])


async def _sweep_waiters(store: Store, now: int) -> None:
    async def weigh(item: Item) -> None:
        if await _ended_before(store, item.key.split("/")[2], now):
            await _delete(store, item)

    async for batch in batches(scan(store, keys.WAITERS), KEYS_AT_ONCE):
        await _weigh_all(batch, weigh)


async def _sweep_job_notes(store: Store, cutoff: int) -> None:
    async def weigh(item: Item) -> None:
        if msgspec.json.decode(item.value, type=tuple[int, list[str]])[0] < cutoff:
            await _delete(store, item)

    async for batch in batches(scan(store, keys.JOBS), KEYS_AT_ONCE):
        await _weigh_all(batch, weigh)


async def _sweep_start_keys(store: Store, cutoff: int) -> int:
    young = first_id_at(cutoff)

    async def weigh(item: Item) -> bool:
        run = msgspec.json.decode(item.value, type=Keyed).run
        return run < young and await _ended_before(store, run, cutoff) and await _delete(store, item)

    return sum(
        [
            await _weigh_all(batch, weigh)
            async for batch in batches(scan(store, keys.START_KEYS), KEYS_AT_ONCE)
        ]
    )


async def _sweep_message_ids(storage: Storage, cutoff: int) -> int:
    store = storage.store
    began = (await store.range(keys.SENT, limit=1)).revision
    untaken = {item.key.rpartition("-")[2] async for item in scan(store, keys.INBOXES)}
    room = asyncio.Semaphore(BLOBS_AT_ONCE)

    async def weigh(item: Item) -> bool:
        sent = msgspec.json.decode(item.value, type=Sent)
        if sent.time >= cutoff or item.created > began or item.key.removeprefix(keys.SENT) in untaken:
            return False
        if sent.run is not None and not await _ended_before(store, sent.run, cutoff):
            return False
        if sent.blob is not None:
            async with room:
                await storage.blobs.delete(sent.blob)
        return await _delete(store, item)

    return sum(
        [await _weigh_all(batch, weigh) async for batch in batches(scan(store, keys.SENT), KEYS_AT_ONCE)]
    )


async def _sweep_runs(storage: Storage, days: float, now: int, policy: Sequence[Modified]) -> None:
    """Oldest first. A child goes only after its parent, whose bundle could not be verified without it."""
    store, room, cutoff = storage.store, asyncio.Semaphore(BLOBS_AT_ONCE), now - round(days * DAY)
    in_force, unchanged = await retention_policy.stored(storage)
    policy = policy or [unchanged]

    async def weigh(item: Item) -> None:
        summary = summaries.decode(item.value)
        if summary.parent is not None and await store.get(keys.summary(summary.parent)) is not None:
            return
        if await in_force.hold_on(store, summary) is not None:
            return
        if await _remove(
            storage, summary, now, in_force.record, [Modified(item.key, item.modified), *policy]
        ):
            log.info("retention deleted run %s, which ended over %g days ago", summary.id, days)
            async with room:
                await archive.tidy(storage, summary.id)

    async for batch in batches(_outlived(store, cutoff), KEYS_AT_ONCE):
        if await store.commit([], policy) is None:
            raise _PolicyChanged
        if batch:
            await _note_deletions(store, first_id_at(cutoff))
        left = {summary.id: (summary.parent, item) for summary, item in batch}
        while eldest := [run for run, (parent, _) in left.items() if parent not in left]:
            await _weigh_all([left.pop(run)[1] for run in eldest], weigh)


async def _note_deletions(store: Store, before: str) -> None:
    """So that a high-water mark on a deleted run is not taken for a restore."""
    while (item := await store.get(DELETED_BEFORE)) is None or item.value.decode() < before:
        unchanged = Modified(DELETED_BEFORE, item.modified if item else 0)
        await store.commit([Put(DELETED_BEFORE, before.encode())], [unchanged])


async def _outlived(store: Store, cutoff: int) -> AsyncIterator[tuple[Summary, Item]]:
    young = keys.summary(first_id_at(cutoff))
    async for item in scan(store, keys.RUNS):
        if item.key >= young:
            return
        summary = _readable(item)
        if summary is not None and summary.ended is not None and summary.ended < cutoff:
            yield summary, item


async def _remove(
    storage: Storage, summary: Summary, now: int, policy: str | None, unchanged: Sequence[Modified]
) -> bool:
    """The commit that deletes a run queues the leaf that says so."""
    store, run = storage.store, summary.id
    writes, conditions = await archive.removal(storage, run)
    leaf = removal_leaf(run, now, summary.tenant, summary.workflow, summary.ended, policy)
    more: list[Write] = [Put(keys.leaf(run, LeafKind.REMOVAL), leaf)]
    keyed = None if summary.start_key is None else await store.get(summary.start_key)
    if keyed is not None and msgspec.json.decode(keyed.value, type=Keyed).run == run:
        more.append(Delete(keyed.key))
        conditions.append(Modified(keyed.key, keyed.modified))
    conditions += unchanged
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


async def _delete(store: Store, item: Item) -> bool:
    return await store.commit([Delete(item.key)], [Modified(item.key, item.modified)]) is not None


async def _weigh_all(items: list[Item], weigh: Callable[[Item], Awaitable[bool | None]]) -> int:
    """Counts the deleted. A damaged record does not stop the sweep; a store that is away or full does."""
    outcomes = await asyncio.gather(*map(weigh, items), return_exceptions=True)
    for item, outcome in zip(items, outcomes, strict=True):
        if isinstance(outcome, StoreError | ValueError) and not isinstance(outcome, Unavailable | Full):
            log.warning("the sweep passes over %s: %s", item.key, outcome)
        elif isinstance(outcome, BaseException):
            raise outcome
    return outcomes.count(True)
