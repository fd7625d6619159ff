"""Moving sealed runs from the store to the blob store.

A run's `sealed/` key is made with its seal, and goes only when nothing is left to do. It is written
again when the run's entries leave the store. Every step is safe to repeat, so a crash costs only time.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack
from functools import partial

from cellmesh.coordinator.lifecycle import attachments
from cellmesh.coordinator.runs import attributes, data_keys, keys, summaries
from cellmesh.coordinator.runs.archives import head_name
from cellmesh.coordinator.runs.background import repeatedly, turn
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import entries
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.pieces import Journal, recut
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import (
    Condition,
    Delete,
    DeletePrefix,
    Item,
    Modified,
    Put,
    StoreError,
    Unavailable,
    Write,
)

ROUND_SECONDS = 1.0
ANNOUNCE_SECONDS = 60.0
RUNS_AT_ONCE = 16
RUNS_PER_PAGE = 500
PASS_OVER_SECONDS = 600.0
"""How long a cell leaves alone a run that it may not or could not archive."""
MAX_PASSED_OVER = 100_000

log = logging.getLogger("cellmesh")


class NotSealed(Exception):
    """The message names the run."""


async def keep_archiving(storage: Storage, session: CellSession) -> None:
    """The job of every serving cell."""
    told: str | None = None

    async def announce() -> None:
        nonlocal told
        before, told = told, await storage.blobs.announce(session.identity.name)
        if told not in (None, before):
            log.warning("%s", told)

    async with asyncio.TaskGroup() as group:
        group.create_task(repeatedly("checking the blob store", ANNOUNCE_SECONDS, announce))
        group.create_task(repeatedly("archiving", ROUND_SECONDS, Archiver(storage, session).round))


class Archiver:
    def __init__(self, storage: Storage, session: CellSession) -> None:
        self._storage, self._session = storage, session
        self._passed_over: set[str] = set()
        self._since = time.monotonic()

    async def round(self) -> None:
        """Go once through the runs that wait."""
        if time.monotonic() > self._since + PASS_OVER_SECONDS:
            self._passed_over, self._since = set(), time.monotonic()
        store = self._storage.store
        if not (await store.range(keys.SEALED, limit=1)).items or not await self._storage.blobs.shared():
            return
        for share in random.sample(keys.SHARES, len(keys.SHARES)):
            if await self._next(share, None):
                async with turn(store, share, self._session.lease) as ours:
                    if ours is not None:
                        await self._work_through(share)

    async def _next(self, share: str, after: str | None) -> list[Item]:
        while True:
            page = await self._storage.store.range(share, after=after, limit=RUNS_PER_PAGE)
            waiting = [item for item in page.items if item.key not in self._passed_over]
            if waiting or not page.more:
                return waiting
            after = page.items[-1].key

    async def _work_through(self, share: str) -> None:
        """It stops at the first page that is not full, so that a busy share does not starve the others."""
        after = None
        while waiting := await self._next(share, after):
            after, last, items = waiting[-1].key, len(waiting) < RUNS_PER_PAGE, iter(waiting)
            tasks = (self._process_each(items) for _ in range(RUNS_AT_ONCE))
            for failure in await asyncio.gather(*tasks, return_exceptions=True):
                if failure is not None:
                    raise failure
            if last or not await self._storage.blobs.shared():
                return

    async def _process_each(self, items: Iterator[Item]) -> None:
        for queued in items:
            run = queued.key.rpartition("/")[2]
            try:
                await self._process(run, queued)
            except Unavailable:
                raise
            except (StoreError, Malformed, NotSealed) as error:
                log.warning("run %s stays in the store: %s", run, error)
                self._pass_over(queued)

    async def _process(self, run: str, queued: Item) -> None:
        storage = self._storage
        if needs_tidying(queued):
            await tidy(storage, run)
        elif found := await summaries.read(storage.store, run):
            if not self._session.fits(found[0]):  # Archiving reads every payload.
                self._pass_over(queued)
            elif revision := await _swap(storage, run, None, queued):
                await _finish(storage, run, revision)
        else:
            self._pass_over(queued)

    def _pass_over(self, queued: Item) -> None:
        if len(self._passed_over) < MAX_PASSED_OVER:
            self._passed_over.add(queued.key)


async def rewrite(storage: Storage, run: str, change: Callable[[Journal], Journal]) -> None:
    """Change each piece of a sealed run's journal for good, and delete every other copy that the mesh has."""
    store = storage.store
    if await storage.blobs.is_foreign() or (storage.blobs.named and not await storage.blobs.shared()):
        raise StoreError(f"run {run} cannot be rewritten until the whole mesh shares one blob store")
    while True:
        record, queued = await store.get(keys.archived(run)), await store.get(keys.sealed(run))
        if await _swap(storage, run, record, queued, change):
            await tidy(storage, run)
            return


async def removal(storage: Storage, run: str) -> tuple[list[Write], list[Condition]]:
    """What deletes a sealed run's journal, wherever it is. `tidy` is to follow."""
    record, queued = await storage.store.get(keys.archived(run)), await storage.store.get(keys.sealed(run))
    if record is not None:
        head_name(record)  # One that is damaged, or from a newer cellmesh, keeps its run.
    return [Delete(keys.archived(run)), *leaving_the_store(run)], _unchanged(run, record, queued)


def leaving_the_store(run: str) -> list[Write]:
    return [DeletePrefix(keys.journal(run)), Delete(keys.trimmed(run)), Put(keys.sealed(run), b"tidy")]


def needs_tidying(queued: Item) -> bool:
    """A `sealed/` key that is not as the seal left it says that the run's entries are gone."""
    return bool(queued.value) or queued.modified != queued.created


async def tidy(storage: Storage, run: str) -> None:
    """Delete the blobs that a run no longer needs, once its entries have left the store."""
    queued = await storage.store.get(keys.sealed(run))
    if queued is None or (await storage.store.range(keys.journal(run), limit=1)).items:
        return
    await _finish(storage, run, queued.modified, drafts=True)


async def _finish(storage: Storage, run: str, revision: int, *, drafts: bool = False) -> None:
    await storage.archives.prune(run, drafts=drafts)
    await attachments.settle(storage, run)
    await storage.blobs.delete_folder(keys.blob_folder(run))
    await storage.store.commit([Delete(keys.sealed(run))], [Modified(keys.sealed(run), revision)])


async def _swap(
    storage: Storage,
    run: str,
    record: Item | None,
    queued: Item | None,
    change: Callable[[Journal], Journal] = lambda piece: piece,
) -> int | None:
    """Gives the revision, or None if the run's record or `sealed/` key has changed since it was read."""
    if (found := await summaries.read(storage.store, run)) is None or not found[0].status.final:
        raise _not_sealed(run)
    async with AsyncExitStack() as stack:
        pieces = storage.pieces(run, if_large=partial(stack.enter_async_context, storage.writing_large))
        changed = (change(piece) async for piece in _up_to_the_seal(run, recut(pieces)))
        archive = await storage.archives.write(run, found[0].level, changed, record)
    writes, conditions = [archive.record, *leaving_the_store(run)], _unchanged(run, record, queued)
    if archive.redacted:  # Attributes are copies of payloads.
        new_key, as_read = await data_keys.replacement(storage.store, storage.keyring, found[0])
        writes += [*attributes.removal(found[0]), new_key]
        conditions += [Modified(keys.summary(run), found[1]), as_read]
    if revision := await storage.store.commit(writes, conditions):
        return revision
    if not (await storage.store.range(keys.journal(run), limit=1)).items:
        await storage.archives.prune(run)
    return None


async def _up_to_the_seal(run: str, pieces: AsyncIterator[Journal]) -> AsyncIterator[Journal]:
    last = None
    async for piece in pieces:
        last = piece.entries[-1][0]
        yield piece
    if last is None or entries.decode(last).kind is not Kind.SEAL:
        raise _not_sealed(run)


def _not_sealed(run: str) -> NotSealed:
    return NotSealed(f"run {run} has no seal: wait for it to end, or cancel it")


def _unchanged(run: str, record: Item | None, queued: Item | None) -> list[Condition]:
    return [
        Modified(keys.archived(run), 0 if record is None else record.modified),
        Modified(keys.sealed(run), 0 if queued is None else queued.modified),
    ]
