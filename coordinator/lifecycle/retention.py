"""Deleting what has outlived its window. Nothing of a run goes while it, or a run above it, is alive."""

import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.ledger import export_pins
from cellmesh.coordinator.lifecycle import removal, retention_policy, tidying
from cellmesh.coordinator.lifecycle.retention_policy import DAY, SET_AGAIN, Policy, Retention
from cellmesh.coordinator.runs import clock, keys, volumes
from cellmesh.coordinator.runs.background import exhaust, repeatedly, turn
from cellmesh.coordinator.runs.batches import Change, batches, commit_each, get_each, isolating, limited
from cellmesh.coordinator.runs.blobs import BLOBS_AT_ONCE, STRANGERS
from cellmesh.coordinator.runs.inboxes import Sent
from cellmesh.coordinator.runs.marks import DELETED_BEFORE
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.starts import Keyed
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, Store, scan

STRANGER_WINDOW = DAY // 24
"""How long after a cell with another blob store was last heard of the mesh counts as shared again."""
ROUND_SECONDS = 60.0
KEYS_AT_ONCE = 500
DROPS_AT_ONCE = 100_000
"""Runs are deleted in the order of their starts, but share volumes by their ends. This many of a share gather
before any volume is written again, so that it is not written for each of its runs."""
SWEPT = "swept"
SHARES = {f"{SWEPT}-runs/{number}": share for number, share in enumerate(keys.SHARES)}
"""Cells do the parts of a sweep side by side: one for each share of the runs, and `SWEPT` for all else. A
part is named by the key that says when it was last done."""

Choice = Callable[[Sequence[Item]], Awaitable[Iterable[Item]]]

log = logging.getLogger("cellmesh")


class Left(Enum):
    """Why a sweep has left runs that are due."""

    FOR_LATER = auto()
    """The mesh is being exported, a run has changed, or an admin has corrected the policy meanwhile."""
    PAST_ITS_PORTION = auto()


async def keep_sweeping(storage: Storage, session: CellSession) -> None:
    """The job of every serving cell."""
    await repeatedly("retention", ROUND_SECONDS, lambda: exhaust(partial(sweep_due, storage, session)))


async def sweep_due(storage: Storage, session: CellSession, runs: int = DROPS_AT_ONCE * len(SHARES)) -> bool:
    """Whichever cell first finds a part of the sweep due does it. True if more than so many runs were due."""
    store, more = storage.store, False

    async def due(parts: Sequence[str]) -> list[str]:
        return [
            part
            for part, last in zip(parts, await get_each(store, parts), strict=True)
            if last is None or abs(clock.now() - int(last.value)) >= policy.windows.sweep_every
        ]

    await forget_strangers(store, clock.now())
    policy, unchanged = await retention_policy.read(storage)
    if policy.time < storage.newest_policy:
        raise Untrusted(f"the retention policy has been put back to an earlier one: {SET_AGAIN}")
    storage.newest_policy = policy.time
    shares = random.sample(list(SHARES), len(SHARES))
    # `SWEPT` cannot be done in portions, so it must not use up the time of a cell that is in a hurry.
    parts = await due([*shares, SWEPT])
    # A cell with another blob store would forget blobs that it has not deleted.
    if not parts or await storage.blobs.is_foreign():
        return False
    most = -(-runs // len(SHARES))
    for part in parts:
        async with turn(store, part, session.lease) as ours:
            if ours is not None and await due([part]):
                left = await sweep(storage, policy.windows, clock.now(), unchanged, parts=[part], most=most)
                if left is None:
                    done = Put(part, str(clock.now()).encode())
                    await store.commit([done, Delete(export_pins.PUT_OFF + part)])
                elif await store.commit([], [unchanged]) is None:
                    return False
                more |= left is Left.PAST_ITS_PORTION
    return more


async def forget_strangers(store: Store, now: int) -> None:
    async def choose(items: Sequence[Item]) -> Iterable[Item]:
        return (item for item in items if int(item.value) < now - STRANGER_WINDOW)

    await _sweep_keys(store, STRANGERS, choose)


async def sweep(
    storage: Storage,
    windows: Retention,
    now: int,
    *policy: Modified,
    parts: Collection[str] = (SWEPT, *SHARES),
    most: int = DROPS_AT_ONCE,
) -> Left | None:
    """Runs are deleted only while the `policy` condition holds, and no more than about `most`."""
    store = storage.store
    if SWEPT in parts:
        await _sweep_waiters(store, now)
        if count := await _sweep_start_keys(store, now - round(windows.start_key_days * DAY)):
            log.info("retention deleted start keys past %g days: %d", windows.start_key_days, count)
        if count := await _sweep_message_ids(storage, now - round(windows.message_id_days * DAY)):
            log.info("retention deleted message ids past %g days: %d", windows.message_id_days, count)
        await _sweep_job_notes(store, now - round(windows.message_id_days * DAY))
        await _finish_interrupted(storage)
    if shares := {part: SHARES[part] for part in parts if part in SHARES}:
        await _purge_left(storage, tuple(shares.values()))
        if windows.finished_run_days is not None:
            return await _sweep_runs(storage, windows.finished_run_days, now, policy, shares, most)
    return None


async def count_outlived(storage: Storage, windows: Retention, now: int) -> int:
    """The runs that have been finished for longer than their window, and are under no hold."""
    if windows.finished_run_days is None:
        return 0
    store, (policy, _) = storage.store, await retention_policy.stored(storage)
    outlived = _outlived(store, now - round(windows.finished_run_days * DAY))
    return sum([await policy.hold_on(store, run) is None async for run, _ in outlived])


async def _sweep_keys(store: Store, prefix: str, choose: Choice) -> int:
    """Gives the number that it deleted."""
    count = 0

    async def delete(items: Sequence[Item]) -> None:
        nonlocal count
        changes = [Change([Delete(it.key)], [Modified(it.key, it.modified)]) for it in await choose(items)]
        count += sum(map(bool, await commit_each(store, changes)))

    async for batch in batches(scan(store, prefix), KEYS_AT_ONCE):
        await isolating(delete, batch, lambda item, error: _pass_over(item.key, error))
    return count


async def _sweep_waiters(store: Store, now: int) -> None:
    async def choose(items: Sequence[Item]) -> Iterable[Item]:
        return await _of_ended_runs(store, [(item, item.key.split("/")[2]) for item in items], now)

    await _sweep_keys(store, keys.WAITERS, choose)


async def _sweep_job_notes(store: Store, cutoff: int) -> None:
    async def choose(items: Sequence[Item]) -> Iterable[Item]:
        return (it for it in items if msgspec.json.decode(it.value, type=tuple[int, list[str]])[0] < cutoff)

    await _sweep_keys(store, keys.JOBS, choose)


async def _sweep_start_keys(store: Store, cutoff: int) -> int:
    young = first_id_at(cutoff)

    async def choose(items: Sequence[Item]) -> Iterable[Item]:
        runs = ((item, msgspec.json.decode(item.value, type=Keyed).run) for item in items)
        return await _of_ended_runs(store, [(item, run) for item, run in runs if run < young], cutoff)

    return await _sweep_keys(store, keys.START_KEYS, choose)


async def _sweep_message_ids(storage: Storage, cutoff: int) -> int:
    store = storage.store
    began = (await store.range(keys.SENT, limit=1)).revision
    untaken = {item.key.rpartition("-")[2] async for item in scan(store, keys.INBOXES)}

    async def choose(items: Sequence[Item]) -> Iterable[Item]:
        taken = (it for it in items if it.created <= began and it.key.removeprefix(keys.SENT) not in untaken)
        sent = {item: msgspec.json.decode(item.value, type=Sent) for item in taken}
        old = [(item, each.run) for item, each in sent.items() if each.time < cutoff]
        chosen = await _of_ended_runs(store, old, cutoff)
        await limited(storage.blobs.delete, filter(None, (sent[it].blob for it in chosen)), BLOBS_AT_ONCE)
        return chosen

    return await _sweep_keys(store, keys.SENT, choose)


async def _finish_interrupted(storage: Storage) -> None:
    store = storage.store
    if not storage.blobs.named:  # There is no archiver to do it.
        async for queued in scan(store, keys.SEALED):
            if keys.needs_tidying(queued):
                await tidying.tidy(storage, keys.sealed_run(queued.key))
    settle = partial(limited, storage.archives.volumes.settle, at_once=BLOBS_AT_ONCE)
    async for notes in batches(scan(store, volumes.NOTES), KEYS_AT_ONCE):
        await isolating(settle, notes, lambda note, error: _pass_over(note.key, error))


async def _purge_left(storage: Storage, shares: tuple[str, ...]) -> None:
    """What volumes still hold of runs that were deleted or rewritten before."""
    left = (
        item.key
        async for item in scan(storage.store, volumes.COPIES)
        if item.value == volumes.DROPPED and keys.sealed(volumes.run_of(item.key)).startswith(shares)
    )
    async for dropped in batches(left, DROPS_AT_ONCE):
        await _purge(storage, dropped)


async def _purge(storage: Storage, dropped: list[str]) -> None:
    for error in await storage.archives.volumes.purge(dropped):
        _pass_over("a volume", error)


async def _sweep_runs(
    storage: Storage,
    days: float,
    now: int,
    policy: Sequence[Modified],
    shares: Mapping[str, str],
    most: int,
) -> Left | None:
    """Oldest first. A child goes only after its parent, whose bundle could not be verified without it."""
    store, cutoff = storage.store, now - round(days * DAY)
    await storage.marks.require_recovered()
    in_force, unchanged = await retention_policy.stored(storage)
    policy, dropped = policy or [unchanged], list[str]()
    is_first, tried, deleted = True, 0, 0
    outcome: Left | None = None

    async def remove(runs: Sequence[tuple[Summary, Item]]) -> None:
        nonlocal tried, deleted, outcome
        if await export_pins.must_wait(store, min(shares)):
            outcome = Left.FOR_LATER
            return
        removed = await removal.remove(storage, runs, now, in_force.record, *policy, export_pins.UNPINNED)
        untidy = []
        tried, deleted = tried + len(runs), deleted + len(removed)
        for each in removed:
            log.info("retention deleted run %s, which ended over %g days ago", each.run, days)
            dropped.extend(each.dropped)
            if each.untidy is not None:
                untidy.append((each.run, each.untidy))
        tidy = partial(tidying.tidy_all, storage, drafts=True)
        await isolating(tidy, untidy, lambda run, error: _pass_over(keys.sealed(run[0]), error))

    ours = (  # A family is in the share of its root, so that it goes in one sweep.
        (summary, item)
        async for summary, item in _outlived(store, cutoff)
        if keys.sealed(summary.root or summary.id).startswith(tuple(shares.values()))
    )
    async for batch in batches(ours, min(most, KEYS_AT_ONCE)):
        if outcome or not batch:
            break
        if deleted >= most:
            outcome = Left.PAST_ITS_PORTION
            break
        if await store.commit([], policy) is None:
            outcome = Left.FOR_LATER
            break
        if is_first:
            is_first = False
            await _note_deletions(store, first_id_at(cutoff))
        left = {summary.id: (summary, item) for summary, item in batch}
        while eldest := [run for run, (summary, _) in left.items() if summary.parent not in left]:
            free = await _free(store, in_force, [left.pop(run) for run in eldest])
            await isolating(remove, free, lambda run, error: _pass_over(run[1].key, error))
    await _purge(storage, dropped)
    return outcome or (Left.FOR_LATER if deleted < tried else None)


async def _free(store: Store, policy: Policy, runs: list[tuple[Summary, Item]]) -> list[tuple[Summary, Item]]:
    """Those that have no parent any more, and are under no hold."""
    parents = sorted({summary.parent for summary, _ in runs if summary.parent is not None})
    stored = zip(parents, await get_each(store, list(map(keys.summary, parents))), strict=True)
    present = {parent for parent, item in stored if item is not None}
    return [
        (summary, item)
        for summary, item in runs
        if summary.parent not in present
        and await policy.hold_on(store, replace(summary, parent=None)) is None
    ]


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


async def _of_ended_runs(store: Store, owned: Sequence[tuple[Item, str | None]], cutoff: int) -> list[Item]:
    """The items whose run, with every run above it, ended before the cutoff or is gone, or that have none."""
    chosen: list[Item] = []
    while owned:
        runs = sorted({run for _, run in owned if run is not None})
        found = dict(zip(runs, await get_each(store, list(map(keys.summary, runs))), strict=True))
        above = []
        for item, run in owned:
            if run is None or (stored := found[run]) is None:
                chosen.append(item)
            elif (summary := _readable(stored)) and summary.ended is not None and summary.ended < cutoff:
                above.append((item, summary.parent))
        owned = above
    return chosen


def _readable(item: Item) -> Summary | None:
    """A damaged record keeps its run, and does not stop the sweep."""
    with suppress(ValueError):
        return msgspec.json.decode(item.value, type=Summary)
    return None


def _pass_over(what: str, error: Exception) -> None:
    log.warning("the sweep passes over %s: %s", what, error)
