"""Moving keys from the store into the trees. Any number of processes may try at once, and die at any point.

A step has four parts.

1. The root is written again, with a horizon that covers the step's runs. From then on, whoever changes one of
   their keys also leaves a note, and a tombstone in place of a deletion.
2. The keys are read, and written into new blocks.
3. The root names those, unless another step has come first.
4. The keys that are still as they were read leave the store, and then the notes that are dealt with.
"""

import asyncio
import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.runs import clock, keys, summaries
from cellmesh.coordinator.runs.batches import Change, batches, commit_each, get_each, range_each
from cellmesh.coordinator.runs.cold import history, kinds
from cellmesh.coordinator.runs.cold.kinds import TOMBSTONE
from cellmesh.coordinator.runs.cold.tier import FOLDER, ColdTier, Root, edited
from cellmesh.coordinator.runs.cold.trees import Entry, Writer
from cellmesh.journal.keys import KEY_SIZE
from cellmesh.journal.store.blobs import DraftDeleted, FolderBlobs
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, Store, StoreError, scan

NOTES = "cold/changed/"
NOTES_PER_STEP = 500
PAGE = 1000
SPREAD = 8
"""About so many keys of a page cost as much as one that is asked for by name."""
KEYS_PER_PAGE = 100
KEYS_PER_COMMIT = 48
_UNREAD = 1
"""The revision that the keys of indexes are given. They change only with their summary, which lists them."""


def note(changed: Sequence[str]) -> Put:
    """For the commit that writes these keys, which the trees may have too."""
    return Put(f"{NOTES}{clock.now():016d}-{os.urandom(8).hex()}", msgspec.json.encode(changed))


class Mover:
    def __init__(self, tier: ColdTier) -> None:
        self._tier, self._hot, self._lock = tier, tier.hot, asyncio.Lock()

    async def has_more_than(self, runs: int) -> bool:
        """Archived ones, in the store."""
        async for _ in scan(self._hot, kinds.ARCHIVED):
            if (runs := runs - 1) < 0:
                return True
        return False

    async def move(self, keep: int, runs: int, age_seconds: float = 0) -> int:
        """One step: so many of the oldest archived runs, if `keep` would stay. Gives how many have left."""
        waiting = list[str]()
        young = keys.archived(first_id_at(clock.now() + 1 - round(age_seconds * 1000)))
        async for item in scan(self._hot, kinds.ARCHIVED):
            waiting.append(item.key.removeprefix(kinds.ARCHIVED))
            if len(waiting) == keep + runs:
                return await self._step(waiting[:runs], []) if keys.archived(waiting[runs - 1]) < young else 0
        return 0

    async def flush(self) -> None:
        """Move the changes to cold records that were made before the call."""
        async for notes in batches(scan(self._hot, NOTES), NOTES_PER_STEP):
            if notes:
                await self._step([], notes)

    async def purge(self) -> None:
        """Afterwards no block has a value that was replaced or deleted before the call."""
        tier = self._tier
        if not (await tier.current()).root.folder:
            return
        await self.flush()
        await self._step([], [])  # A step that has read those values can no longer end.
        while True:
            root = (await tier.current()).root
            try:
                await history.publish(tier, root)
                await history.sweep(tier, root)
                break
            except StoreError as error:
                await self._raise_unless_overtaken(error, root)
        if isinstance(folder := tier.blobs.direct, FolderBlobs):
            await folder.delete_drafts(root.folder)

    async def _step(self, archived: Sequence[str], notes: Sequence[Item]) -> int:
        """Gives the number of runs that have left the store."""
        noted = {item.key: msgspec.json.decode(item.value, type=list[str]) for item in notes}
        changed = {key for some in noted.values() for key in some}
        runs = {run for key in changed if (run := kinds.run_of(key))}
        unsure = [run for run in runs if keys.archived(run) not in changed]
        async with self._lock:
            while True:
                staying = await kinds.unarchived(self._hot, unsure)  # Made with an id below the horizon.
                root = await self._fence(max(archived, default=""))
                groups = await _read(self._hot, sorted(runs.union(archived)), changed, staying)
                if revision := await self._write(root, groups):
                    break
            ours = Modified(history.STEP, revision)
            left = await _delete(self._hot, groups, ours)
            done = [name for name, some in noted.items() if left.isdisjoint(map(_group_of, some))]
            await commit_each(self._hot, [Change([Delete(name)]) for name in done], ours)
        return len(groups.keys() - left - staying)

    async def _fence(self, horizon: str) -> Root:
        while True:
            root = (version := await history.caught_up(self._tier)).root
            if not root.folder:
                root = Root(f"{FOLDER}/{os.urandom(8).hex()}", os.urandom(KEY_SIZE), clock.now())
            if await self._tier.swap(version, root := replace(root, horizon=max(root.horizon, horizon))):
                return root

    async def _write(self, root: Root, groups: dict[str, list[Item]]) -> int | None:
        """None if another step has come first."""
        writer, on = Writer(self._tier.trees(root), root.generation), root.generation
        edits: dict[str, Entry | None] = {}
        try:
            for name, items in groups.items():
                for item in items:
                    if item.value != TOMBSTONE:
                        edits[item.key] = Entry(item.key, item.value, item.created, item.modified, on, on)
                        continue
                    edits[item.key] = None
                    if item.key == keys.summary(name) and (bare := await history.removal(writer, root, name)):
                        edits[bare.key] = bare
            new = await edited(writer, root, [(key, edits[key]) for key in sorted(edits)])
        except StoreError as error:
            await self._raise_unless_overtaken(error, root)
        else:
            if revision := await history.advance(self._tier, root, new):
                return revision
        await writer.discard()
        return None

    async def _raise_unless_overtaken(self, error: StoreError, root: Root) -> None:
        """Another process's purge deletes what is read or written for an earlier root, and every draft."""
        is_current = (await self._tier.current()).root.generation == root.generation
        if is_current and not isinstance(error, DraftDeleted):
            raise error


def _group_of(key: str) -> str:
    return kinds.run_of(key) or key


async def _read(
    hot: Store, runs: list[str], changed: Collection[str], staying: set[str]
) -> dict[str, list[Item]]:
    """By run, its keys in the order in which they leave."""
    groups, indexed = await _by_run(hot, runs), dict[str, list[Item]]()
    others, deleted = dict[str, str](), set[str]()
    for run, items in groups.items():
        for item in items:
            if item.key.startswith(kinds.RUN_FILES):
                others |= dict.fromkeys(kinds.of_file(item.key), run)
            elif item.key.startswith(keys.RUNS) and (summary := kinds.summary_in(item)) is not None:
                indexed[run] = [Item(key, b"", _UNREAD, _UNREAD) for key in summaries.index_keys(summary)]
                if not summary.status.final:
                    staying.add(run)
            elif item.key.startswith(keys.RUNS) and item.value == TOMBSTONE:
                deleted.add(run)
    read = {item.key for items in groups.values() for item in items}
    for key in sorted(set(changed) - read):
        if key.startswith(summaries.INDEXES) and (run := _group_of(key)) in deleted:
            indexed.setdefault(run, []).append(Item(key, TOMBSTONE, _UNREAD, _UNREAD))
        else:
            others[key] = _group_of(key)
    for found in filter(None, await get_each(hot, list(others))):
        groups[others[found.key]].insert(0, found)
    for run, items in indexed.items():
        groups[run][:0] = [item for item in items if item.key not in others]
    for run in staying & groups.keys():
        groups[run] = [item for item in groups[run] if item.value == TOMBSTONE]
    return groups


async def _by_run(hot: Store, runs: list[str]) -> defaultdict[str, list[Item]]:
    groups = defaultdict[str, list[Item]](list)
    for kind in kinds.BY_RUN_IN_ORDER:
        async for item in _of_runs(hot, kind, runs):
            groups[_group_of(item.key)].append(item)
    return groups


async def _of_runs(hot: Store, kind: str, runs: list[str]) -> AsyncIterator[Item]:
    """By the page while the runs lie close together or have no such key, and then run by run."""
    while runs:
        page = await hot.range(kind, after=kind + runs[0][:-1], limit=min(SPREAD * len(runs), PAGE))
        passed = bisect_left(runs, _group_of(page.items[-1].key)) if page.more else len(runs)
        done, runs = set(runs[:passed]), runs[passed:]
        for item in page.items:
            if _group_of(item.key) in done:
                yield item
        if SPREAD * passed < len(page.items):
            break
    prefixes = [kind + run for run in runs]
    for prefix, page in zip(prefixes, await range_each(hot, prefixes, KEYS_PER_PAGE), strict=True):
        for item in page.items:
            yield item
        if page.more:
            async for item in scan(hot, prefix, after=page.items[-1].key):
                yield item


async def _delete(hot: Store, groups: dict[str, list[Item]], ours: Modified) -> set[str]:
    """Gives the groups that have changed meanwhile, and so are not gone."""
    early, last = list[tuple[str, Change]](), list[tuple[str, Change]]()
    for name, items in groups.items():
        summary = [item for item in items if item.key == keys.summary(name)]
        for end in range(len(items), 0, -KEYS_PER_COMMIT):
            some = items[max(end - KEYS_PER_COMMIT, 0) : end]
            (last if end == len(items) else early).append((name, _deletion(some, summary)))
    left: set[str] = set()
    for part in (early, last):
        due = [(name, change) for name, change in part if name not in left]
        outcomes = await commit_each(hot, [change for _, change in due], ours)
        left.update(name for (name, _), outcome in zip(due, outcomes, strict=True) if outcome is None)
    return left


def _deletion(items: list[Item], summary: Iterable[Item]) -> Change:
    read = {
        item.key: item.modified
        for item in (*items, *summary)
        if item.modified != _UNREAD or not item.key.startswith(summaries.INDEXES)
    }
    return Change([Delete(item.key) for item in items], [Modified(*each) for each in read.items()])
