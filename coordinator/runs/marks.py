"""High-water marks: noticing that the store has been put back to an earlier state.

A cell notes its latest append outside the store, before it starts the steps that the append allows. A backup
holds a prefix of all commits, so a store that has this append has every earlier one, and a store that lacks
it has lost steps that may have happened. Revisions would not tell: other writers and etcd's restore advance
them. A mark is written only after its commit is durable, so a crash can leave it behind but never ahead.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing, suppress

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import clock, keys
from cellmesh.coordinator.runs.background import repeatedly
from cellmesh.coordinator.runs.cold.store import TieredStore
from cellmesh.coordinator.runs.mark_copies import Mark, MarkCopies
from cellmesh.coordinator.runs.segments import Trimmed
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.store.contract import (
    Condition,
    Item,
    Modified,
    Put,
    Store,
    StoreError,
    Unavailable,
    Write,
)

RESTORE = "restore"
DELETED_BEFORE = "deleted-before"
"""Retention may have deleted the runs whose ids sort before this value, and no others."""
RESTORED = (
    "the store was restored from a backup, so steps that the journal lacks may have happened: "
    "check them, then use `cellmesh release`"
)
"""Why a run is held."""
ADMIN_GENERATION = "restore-admin/"
"""By level, the latest restore after which the admin records of that level were sought in the blob store."""
UNRECOVERED = (
    "the store was restored from a backup, and lacks what admins did since: repeat this once a cell has "
    "started, or `cellmesh recover` has ended"
)
NO_RUN = "~"
"""In the mark of an admin record. It sorts after every run, so no deletion of runs excuses a lost record."""
SAVE_SECONDS = 1.0
CHECK_SECONDS = 2.0
INSPECT_SECONDS = 60.0
LAST_SAVE_SECONDS = 2.0

log = logging.getLogger("cellmesh")


class Restore(Struct, frozen=True):
    """The latest restore that the mesh knows of."""

    generation: int = 0
    """When it was noticed. Marks of an earlier generation are dealt with."""
    recovered: bool = True
    """Its runs have been held."""


async def read_restore(store: Store) -> tuple[Restore, Modified]:
    """With a condition that holds until it changes."""
    if (item := await store.get(RESTORE)) is None:
        return Restore(), Modified(RESTORE, 0)
    return msgspec.json.decode(item.value, type=Restore), Modified(RESTORE, item.modified)


async def write_restore(
    store: Store, restore: Restore, *conditions: Condition, record: Sequence[Write] = ()
) -> bool:
    return await store.commit([Put(RESTORE, msgspec.json.encode(restore)), *record], conditions) is not None


async def declaration(store: Store) -> Put:
    """Records a restore that no mark has shown."""
    return Put(RESTORE, msgspec.json.encode(_after((await read_restore(store))[0].generation)))


async def admin_generation(store: Store, level: str) -> int:
    item = await store.get(ADMIN_GENERATION + level)
    return 0 if item is None else int(item.value)


async def note_admin_generation(store: Store, levels: Sequence[str], generation: int) -> None:
    for level in levels:
        await store.commit([Put(ADMIN_GENERATION + level, b"%d" % generation)])


class Marks:
    def __init__(self, store: TieredStore, copies: MarkCopies) -> None:
        self._store, self.copies = store, copies
        self.noticed = False
        """A restore was noticed or recovered from while this process ran."""
        self.is_sound = False
        """The cell has found that the store was not restored, or has been recovered since."""
        self._generation = 0
        self._latest: Mark | None = None
        self._inspected: list[Mark] = []
        self._revision = 0
        self.guard: tuple[Modified, ...] = ()
        """Holds while the store has the key that last proved the latest mark, as it was then."""
        self._advanced = asyncio.Event()

    @property
    def appended(self) -> int:
        """The revision of this process's latest append."""
        return self._revision

    def reached(self, run: str, segment: str, revision: int) -> None:
        """An append is durable. The appends of one group share a revision, and so one mark."""
        if revision > self._revision:
            self._latest = Mark(self._generation, run, segment, clock.now())
            self._revision, self.guard = revision, (Modified(segment, revision),)
            self.copies.write(self._latest)
            self._advanced.set()

    async def administered(self, record: str) -> None:
        """The admin record under this key is durable. A store that loses it may have lost no append."""
        mark = Mark((await read_restore(self._store))[0].generation, NO_RUN, record, clock.now())
        await self.copies.save_apart("admin", mark)

    async def require_recovered(self) -> None:
        """Before a deletion or a change that goes by what admins have set. Raises `Unavailable`."""
        with suppress(StoreError, TimeoutError):  # A caller must be removable while the blob store is away.
            async with asyncio.timeout(CHECK_SECONDS):
                await self.inspect()
        if not (await read_restore(self._store))[0].recovered:
            raise Unavailable(UNRECOVERED)

    async def commit(self, writes: Sequence[Write], conditions: Sequence[Condition]) -> int | None:
        """As the store's, but refused by a store that has lost this process's latest append."""
        while True:
            guard = self.guard
            revision = await self._store.commit(writes, (*conditions, *guard))
            if revision is not None or not guard or await self._store.commit((), guard) is not None:
                return revision
            if not await self.intact():  # Else the guard's key has only been trimmed or archived.
                return None

    async def intact(self) -> bool:
        """Whether the store has had no restore since `open`, as far as the latest mark tells."""
        if (mark := self._latest) is None:
            return (await read_restore(self._store))[0].generation <= self._generation
        if (proof := await self._prove(mark)) is not None and mark is self._latest:
            self.guard = (Modified(proof.key, proof.modified),)
        return proof is not None

    async def inspect(self) -> None:
        """Try every mark in reach, and record a restore if the store lacks one."""
        self._inspected = await self._all()
        for mark in self._inspected:
            await self._prove(mark)

    async def declare(self) -> None:
        """Record a restore on an operator's word."""
        marks = await self._all()
        while True:
            restore, unchanged = await read_restore(self._store)
            newest = max([restore.generation, *(mark.generation for mark in marks)])
            if await write_restore(self._store, _after(newest), unchanged):
                return

    def open(self, cell: str, generation: int) -> None:
        """Begin to mark the appends of a cell that is about to join."""
        self.copies.open(cell)
        self.is_sound = True
        if generation != self._generation:
            self._generation, self._latest, self._revision, self.guard = generation, None, 0, ()
        if self._latest is None:
            current = [mark for mark in self._inspected if mark.generation == generation]
            self._latest = max(current, key=lambda mark: mark.time, default=None)

    async def follow(self) -> None:
        """Keep the copies durable. Returns when the store has been restored."""
        changed = asyncio.Event()
        try:
            async with asyncio.TaskGroup() as group:
                saving = repeatedly("saving the high-water mark", SAVE_SECONDS, self._save)
                tasks = [*map(group.create_task, (saving, self._keep_inspecting(), self._watch(changed)))]
                while await self._seems_intact():
                    with suppress(TimeoutError):
                        async with asyncio.timeout(CHECK_SECONDS):
                            await changed.wait()
                    changed.clear()
                self.is_sound = False
                for task in tasks:
                    task.cancel()
        except* StoreError as errors:
            raise errors.exceptions[0] from None

    async def close(self) -> None:
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(LAST_SAVE_SECONDS):
                await self.copies.save()
        self.copies.close()

    async def _seems_intact(self) -> bool:
        with suppress(Unavailable):
            return await self.intact()
        return True

    async def _watch(self, changed: asyncio.Event) -> None:
        """A restore of etcd breaks every watch, and each then begins again with a whole listing."""
        async with aclosing(self._store.watch(RESTORE)) as watch:
            await anext(watch)
            async for changes in watch:
                if changes.whole:
                    with suppress(Unavailable):
                        await self.inspect()
                changed.set()

    async def _save(self) -> None:
        await self._advanced.wait()
        self._advanced.clear()
        try:
            await self.copies.save()
        except StoreError:
            self._advanced.set()
            raise

    async def _keep_inspecting(self) -> None:
        """For marks that were out of reach when the cell joined."""
        await asyncio.sleep(INSPECT_SECONDS)
        await repeatedly("checking for a restore", INSPECT_SECONDS, self.inspect)

    async def _all(self) -> list[Mark]:
        marks = [*filter(None, [self._latest]), *self.copies.local()]
        try:
            return marks + await self.copies.shared()
        except StoreError as error:
            if not marks and (await self._store.range(keys.RUNS, limit=1)).items:
                raise type(error)(f"cannot tell whether the store was restored: {error}") from None
            return marks

    async def _prove(self, mark: Mark) -> Item | None:
        """The key that shows that the store has a mark's append. If there is none, a restore is recorded."""
        store = self._store
        while True:
            restore, unchanged = await read_restore(store)
            if mark.generation < restore.generation:
                return None
            as_read: list[Condition] = [unchanged]
            # In the order in which they replace one another.
            for key in (mark.segment, keys.trimmed(mark.run), keys.archived(mark.run), DELETED_BEFORE):
                item = await store.evidence(key)
                if item is not None and _covers(item, mark) and mark.generation == restore.generation:
                    return item
                as_read.append(Modified(item.key, item.modified) if item else Modified(key, 0))
            # A member of etcd may answer a read with old data, but it judges a commit on the newest.
            if await write_restore(store, _after(mark.generation), *as_read):
                log.error("the store lacks commits that a cell has made, so it was restored from a backup")
                return None


def _covers(item: Item, mark: Mark) -> bool:
    if item.key == keys.trimmed(mark.run):
        with suppress(Malformed):  # A damaged record must stop no other run.
            return mark.segment < keys.segment(mark.run, Trimmed.of(item).end)
    return item.key != DELETED_BEFORE or mark.run < item.value.decode()


def _after(generation: int) -> Restore:
    return Restore(max(clock.now(), generation + 1), recovered=False)
