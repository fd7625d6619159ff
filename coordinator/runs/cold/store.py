"""The store as everything else sees it: with its cold records in their places, to read, test and delete.

A key in the store itself, the hot store, hides a cold one. A key is in the trees before it leaves the hot
store, so a reader looks there first, and then at the root. Nothing of a live run waits for the blob store.

A commit that names a movable key must leave `SPARE_OPERATIONS`: for a condition on the root, and a note.
"""

from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from operator import attrgetter

from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.batches import SPARE_OPERATIONS, get_each, limited
from cellmesh.coordinator.runs.blobs import MeshBlobs
from cellmesh.coordinator.runs.cold import kinds
from cellmesh.coordinator.runs.cold.kinds import PREFIXES, TOMBSTONE
from cellmesh.coordinator.runs.cold.mover import Mover, note
from cellmesh.coordinator.runs.cold.tier import ROOT, ColdTier, Root, Version
from cellmesh.coordinator.runs.cold.trees import END
from cellmesh.journal.store.contract import (
    MAX_COMMIT_OPERATIONS,
    Changes,
    Condition,
    Created,
    Delete,
    DeletePrefix,
    Item,
    Lease,
    Modified,
    Page,
    Put,
    Space,
    Store,
    StoreError,
    Untouched,
    Write,
    scan,
)

READS_AT_ONCE = 16
PAGE = 1000
REMEMBERED_RUNS = 20_000
FLUSH_KEYS = 30_000
"""A process that has changed so many cold keys moves them, or a sweep would fill the store with changes."""


@dataclass(slots=True)
class _Commit:
    """As the hot store is given it."""

    conditions: list[Condition] = field(default_factory=list)
    holds: bool = True
    """As far as the cold records tell."""
    tests_cold: bool = False
    writes: list[Write] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    """Prefixes with more keys to delete than the commit has room for. Further commits delete those."""

    def test(self, condition: Created | Modified, cold: Item | None, tombstone: Item | None) -> None:
        """Of a key that has no value in the hot store."""
        self.holds &= _holds(condition, cold)
        self.tests_cold |= cold is not None
        self.conditions.append(Modified(condition.key, tombstone.modified if tombstone else 0))

    def write(self, writes: Sequence[Write], cold: set[str], under: Mapping[str, list[Item]]) -> None:
        """`under` has what is to be deleted for each cold prefix."""
        for write in writes:
            if isinstance(write, DeletePrefix) and write.prefix in cold:
                self.writes += [Put(item.key, TOMBSTONE) for item in under[write.prefix]]
                self.changed += [item.key for item in under[write.prefix]]
            elif not isinstance(write, DeletePrefix) and write.key in cold:
                self.writes.append(write if isinstance(write, Put) else Put(write.key, TOMBSTONE))
                self.changed.append(write.key)
            else:
                self.writes.append(write)
        if self.changed:
            self.writes.append(note(self.changed))


class TieredStore:
    def __init__(self, hot: Store, blobs: MeshBlobs) -> None:
        self.hot, self.cold = hot, ColdTier(hot, blobs)
        """The hot store has all of a live run. It may also have tombstones."""
        self.mover, self._unflushed = Mover(self.cold), 0
        self._moved: set[str] = set()
        """Runs whose cold summaries were read lately. It only saves reads: any run may be taken for cold."""

    async def get(self, key: str) -> Item | None:
        if (item := await self.hot.get(key)) is not None:
            return None if item.value == TOMBSTONE else item
        if key.startswith(PREFIXES) and await self._cold_among(root := await self._root(), [key]):
            return await self._cold_item(root, key)
        return None

    async def evidence(self, key: str) -> Item | None:
        """As `get`, but a cold or deleted key gives the root, also if the blob store cannot confirm it."""
        if (item := await self.hot.get(key)) is not None or not key.startswith(PREFIXES):
            return await self.hot.get(ROOT) if item and item.value == TOMBSTONE else item
        root = self.cold.seen(item := await self.hot.get(ROOT)).root
        if not await self._cold_among(root, [key]):
            return None
        with suppress(StoreError):
            return await self._cold_item(root, key) and item
        return item

    async def range(
        self, prefix: str, *, after: str | None = None, limit: int = 1000, reverse: bool = False
    ) -> Page:
        if not kinds.is_movable(prefix):
            return await self.hot.range(prefix, after=after, limit=limit, reverse=reverse)
        if after is None and not reverse and kinds.run_of(prefix):
            return (await self.ranges([prefix], limit=limit))[0]
        found: list[Item] = []
        limit = max(limit, 1)
        page = first = await self.hot.range(prefix, after=after, limit=limit, reverse=reverse)
        while True:
            if not (root := await self._root()).horizon and page is first:
                return page
            cold = root if await self._cold_among(root, [prefix]) else None
            found += await self._merged(cold, page, prefix, after, limit, reverse)
            if len(found) >= limit or not page.more or (found and not _tombstones(page)):
                return Page(found[:limit], first.revision, page.more or len(found) > limit)
            after = page.items[-1].key
            page = await self.hot.range(prefix, after=after, limit=PAGE, reverse=reverse)

    async def ranges(self, prefixes: Sequence[str], *, limit: int = 1) -> list[Page]:
        if not (movable := [at for at, prefix in enumerate(prefixes) if kinds.is_movable(prefix)]):
            return await self.hot.ranges(prefixes, limit=limit)
        *pages, last = await self.hot.ranges([*prefixes, ROOT], limit=(limit := max(limit, 1)))
        if not (root := self.cold.seen(last.items[0] if last.items else None).root).horizon:
            return pages
        cold = await self._cold_among(root, (prefixes[at] for at in movable))

        async def complete(at: int) -> None:
            page, prefix = pages[at], prefixes[at]
            found = await self._merged(root if prefix in cold else None, page, prefix, None, limit, False)
            more = page.more or len(found) > limit
            if page.more and len(found) < limit and _tombstones(page):
                rest = await self.range(prefix, after=page.items[-1].key, limit=limit - len(found))
                found, more = found + rest.items, rest.more
            pages[at] = Page(found[:limit], page.revision, more)

        partial = [at for at in movable if prefixes[at] in cold or _tombstones(pages[at])]
        await limited(complete, partial, READS_AT_ONCE)
        return pages

    async def snapshot(self, prefixes: Sequence[str], *, after: str, limit: int) -> list[Page]:
        """Of the hot store alone, and so for the keys of live runs."""
        return await self.hot.snapshot(prefixes, after=after, limit=limit)

    def commit(self, writes: Sequence[Write], conditions: Sequence[Condition] = ()) -> Awaitable[int | None]:
        names = _movable((*writes, *conditions))
        if (first := next(names, None)) is None:
            return self.hot.commit(writes, conditions)
        known = self.cold.known
        if known.root.horizon and (reached := set(filter(known.root.reaches, (first, *names)))):
            if self._moved.issuperset(map(kinds.run_of, reached)):
                return self._commit_unread(writes, conditions, known, reached)
            return self._commit(writes, conditions, known, None)
        guarded = [*conditions, known.unchanged]
        return self._outcome(self.hot.commit(writes, guarded), writes, conditions, guarded)

    def watch(self, prefix: str) -> AsyncGenerator[Changes, None]:
        return self._watch(prefix) if kinds.is_movable(prefix) else self.hot.watch(prefix)

    async def grant(self, seconds: float) -> Lease:
        return await self.hot.grant(seconds)

    async def place(self) -> bytes:
        return await self.hot.place()

    async def space(self) -> Space | None:
        return await self.hot.space()

    async def forget_history(self) -> bool:
        await self.mover.purge()
        return await self.hot.forget_history()

    async def close(self) -> None:
        await self.hot.close()

    async def _root(self) -> Root:
        return (await self.cold.current()).root

    async def _cold_among(self, root: Root, names: Iterable[str]) -> set[str]:
        """The keys and prefixes that may have cold records, or be getting them."""
        runs = {name: kinds.run_of(name) for name in names if root.reaches(name)}
        staying = await kinds.unarchived(self.hot, set(filter(None, runs.values())) - self._moved)
        return {name for name, run in runs.items() if run not in staying}

    async def _cold_item(self, root: Root, key: str) -> Item | None:
        return next(iter(await self._read_cold(root, key, key + "\0", 1)), None)

    async def _read_cold(
        self, root: Root, low: str, high: str, limit: int, reverse: bool = False
    ) -> list[Item]:
        items = await self.cold.read(root, low, high, limit, reverse)
        if low.startswith(keys.RUNS):
            if len(self._moved) > REMEMBERED_RUNS:
                self._moved.clear()
            self._moved.update(item.key.removeprefix(keys.RUNS) for item in items)
        return items

    async def _merged(
        self, root: Root | None, page: Page, prefix: str, after: str | None, limit: int, reverse: bool
    ) -> list[Item]:
        """As far as the hot page reaches. Only the first `limit` are sure to have no gap."""
        low, high = prefix, prefix + END
        if after is not None:
            low, high = (low, min(high, after)) if reverse else (max(low, after + "\0"), high)
        if page.more:
            low, high = (page.items[-1].key, high) if reverse else (low, page.items[-1].key)
        most = limit + 1 + _tombstones(page)
        cold = [] if root is None else await self._read_cold(root, low, high, most, reverse)
        if not page.items:
            return cold
        items = {item.key: item for item in (*cold, *page.items)}.values()
        return sorted((i for i in items if i.value != TOMBSTONE), key=attrgetter("key"), reverse=reverse)

    async def _watch(self, prefix: str) -> AsyncGenerator[Changes, None]:
        async with aclosing(self.hot.watch(prefix)) as watch:
            async for changes in watch:
                items = {key: item for key, item in changes.items.items() if item and item.value != TOMBSTONE}
                is_all = len(items) == len(changes.items) and (not changes.whole or prefix in items)
                if is_all or not (await self._root()).reaches(prefix):
                    yield changes
                elif changes.whole:
                    yield Changes({item.key: item async for item in scan(self, prefix)}, True)
                else:
                    gone = [key for key in changes.items if key not in items]
                    found = dict(zip(gone, await get_each(self, gone), strict=True))
                    yield Changes({**items, **found}, False)

    async def _outcome(
        self,
        sent: Awaitable[int | None],
        writes: Sequence[Write],
        conditions: Sequence[Condition],
        guarded: list[Condition],
    ) -> int | None:
        if (revision := await sent) is not None:
            return revision
        return await self._commit(writes, conditions, await self.cold.current(), guarded)

    async def _commit_unread(
        self, writes: Sequence[Write], conditions: Sequence[Condition], version: Version, cold: set[str]
    ) -> int | None:
        """The hot store seldom has a key of a run that has moved. Conditions test that, in place of reads."""
        root, commit = version.root, _Commit([version.unchanged])
        prefixes = {
            each.prefix for each in (*writes, *conditions) if isinstance(each, DeletePrefix | Untouched)
        }
        under = {
            prefix: await self.cold.read(root, prefix, prefix + END, MAX_COMMIT_OPERATIONS)
            for prefix in sorted(prefixes & cold)
        }
        commit.conditions += (Untouched(prefix, 0) for prefix in under)
        for condition in conditions:
            if isinstance(condition, Untouched) and (items := under.get(condition.prefix)) is not None:
                is_all = len(items) < MAX_COMMIT_OPERATIONS
                commit.holds &= is_all and all(item.modified <= condition.since for item in items)
            elif not isinstance(condition, Untouched) and condition.key in cold:
                commit.test(condition, await self._cold_item(root, condition.key), None)
            else:
                commit.conditions.append(condition)
        commit.write(writes, cold, under)
        fits = len(commit.conditions) + len(commit.writes) <= MAX_COMMIT_OPERATIONS
        if fits and (revision := await self._send(commit)) is not None:
            return revision
        return await self._commit(writes, conditions, await self.cold.current(), None)

    async def _commit(
        self,
        writes: Sequence[Write],
        conditions: Sequence[Condition],
        version: Version,
        failed: list[Condition] | None,
    ) -> int | None:
        """A failure counts only if a second look finds the keys in the same places."""
        while (commit := await self._translated(version, writes, conditions)).conditions != failed:
            if (revision := await self._send(commit)) is not None:
                return revision
            failed, version = commit.conditions, await self.cold.current()
        return None

    async def _send(self, commit: _Commit) -> int | None:
        if not commit.holds or (revision := await self.hot.commit(commit.writes, commit.conditions)) is None:
            return None
        for prefix in commit.unfinished:
            while items := (await self.range(prefix, limit=MAX_COMMIT_OPERATIONS - SPARE_OPERATIONS)).items:
                await self.commit([Delete(item.key) for item in items])
        if commit.tests_cold:
            self._unflushed += len(commit.changed)
            if self._unflushed >= FLUSH_KEYS:
                self._unflushed = 0
                with suppress(StoreError):  # The commit has landed, and a cell will move the changes.
                    await self.mover.flush()
        return revision

    async def _translated(
        self, version: Version, writes: Sequence[Write], conditions: Sequence[Condition]
    ) -> _Commit:
        root, commit = version.root, _Commit()
        cold = await self._cold_among(root, _movable((*writes, *conditions)))
        tested = _movable(each for each in conditions if not isinstance(each, Untouched))
        keyed = list(filter(root.reaches, tested))
        hot = dict(zip(keyed, await get_each(self.hot, keyed), strict=True))
        for condition in conditions:
            if isinstance(condition, Untouched):
                is_cold = condition.prefix in cold
                commit.conditions.append(await self._untouched(commit, condition) if is_cold else condition)
            elif (key := condition.key) not in hot:
                commit.conditions.append(condition)
            elif (item := hot[key]) is not None and item.value != TOMBSTONE:
                commit.holds &= _holds(condition, item)  # The hot store cannot tell once it has moved.
                commit.conditions.append(condition)
            else:
                found = await self._cold_item(root, key) if item is None and key in cold else None
                commit.test(condition, found, item)
        commit.conditions.append(version.unchanged)
        if commit.holds:
            await self._add_writes(commit, writes, cold)
        return commit

    async def _untouched(self, commit: _Commit, condition: Untouched) -> Untouched:
        since = condition.since
        async for item in scan(self.hot, condition.prefix):
            if item.value == TOMBSTONE:
                since = max(since, item.modified)
        async for item in scan(self, condition.prefix):
            if item.modified > condition.since:
                commit.holds = False
                break
        return Untouched(condition.prefix, since)

    async def _add_writes(self, commit: _Commit, writes: Sequence[Write], cold: set[str]) -> None:
        room = max(MAX_COMMIT_OPERATIONS - len(commit.conditions) - len(writes) - 1, 0)
        prefixes = [each.prefix for each in writes if isinstance(each, DeletePrefix) and each.prefix in cold]
        under = {}
        for prefix, page in zip(prefixes, await self.ranges(prefixes, limit=room + 1), strict=True):
            under[prefix] = doomed = page.items[: room + 1]
            room -= len(doomed) - 1
            if page.more or len(doomed) < len(page.items):
                commit.unfinished.append(prefix)
        commit.write(writes, cold, under)


def _movable(operations: Iterable[Write | Condition]) -> Iterator[str]:
    for each in operations:
        if isinstance(each, (DeletePrefix, Untouched)):
            if kinds.is_movable(each.prefix):
                yield each.prefix
        elif each.key.startswith(PREFIXES):
            yield each.key


def _holds(condition: Created | Modified, item: Item | None) -> bool:
    if item is None:
        return not condition.revision
    return condition.revision == (item.created if isinstance(condition, Created) else item.modified)


def _tombstones(page: Page) -> int:
    return sum(item.value == TOMBSTONE for item in page.items)
