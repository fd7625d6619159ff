"""Moving sealed runs from the store to the blob store: short ones in batches, and long ones as streams."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial

from cellmesh.coordinator.lifecycle.short_runs import ShortRuns
from cellmesh.coordinator.lifecycle.tidying import leaving_the_store, tidy, tidy_all, unchanged
from cellmesh.coordinator.runs import attributes, data_keys, keys, summaries
from cellmesh.coordinator.runs.background import exhaust, led, repeatedly, turn, watched
from cellmesh.coordinator.runs.batches import chunks, each, gently, isolating, limited
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import entries
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.pieces import Journal, recut
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import Item, Modified, StoreError, Unavailable

ROUND_SECONDS = 1.0
ANNOUNCE_SECONDS = 60.0
RUNS_PER_BATCH = 250
RUNS_PER_PAGE = 4 * RUNS_PER_BATCH
"""The batches of a page are worked at once, so that one need not wait while another waits for S3."""
LONG_RUNS_AT_ONCE = 8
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

    async def first_waiting() -> Item | None:
        firsts = (item for page in await storage.store.ranges(keys.SHARES) for item in page.items)
        return min(firsts, key=lambda item: item.modified, default=None)

    round_ = led(session, "archive", first_waiting, Archiver(storage, session).round)
    async with asyncio.TaskGroup() as group:
        group.create_task(repeatedly("checking the blob store", ANNOUNCE_SECONDS, announce))
        group.create_task(repeatedly("archiving", ROUND_SECONDS, watched(storage.store, keys.SEALED, round_)))


class Archiver:
    def __init__(
        self, storage: Storage, session: CellSession, may_move: Callable[[], Awaitable[bool]] | None = None
    ) -> None:
        """`may_move` tells whether every cell can read this blob store. It is asked only if a run waits."""
        self._storage, self._session, self._may_move = storage, session, may_move or storage.blobs.shared
        self._passed_over: set[str] = set()
        self._since = time.monotonic()
        self._long_runs = asyncio.Semaphore(LONG_RUNS_AT_ONCE)

    async def round(self) -> None:
        await exhaust(partial(self.portion, may_linger=True))

    async def portion(
        self, runs: int = RUNS_PER_PAGE * len(keys.SHARES), *, may_linger: bool = False
    ) -> bool:
        """Archive at most about so many. True if it got on, and more are waiting."""
        if time.monotonic() > self._since + PASS_OVER_SECONDS:
            self._passed_over, self._since = set(), time.monotonic()
        store, most = self._storage.store, -(-runs // len(keys.SHARES))
        if not (await store.range(keys.SEALED, limit=1)).items or not await self._may_move():
            return False
        shares, take = random.sample(keys.SHARES, len(keys.SHARES)), partial(self._take_turn, most=most)
        pages = zip(shares, await each(self._next, shares), strict=True)
        waiting = {share: min(len(page), most) for share, page in pages if page}
        if may_linger and all(count <= RUNS_PER_BATCH for count in waiting.values()):
            with gently():  # All at once, they would make a spike in the latency of runs.
                return any([await take(share) for share in waiting])
        # A backlog is taken a share at a time, which leaves the others to other cells.
        more = await each(take, [share for share, count in waiting.items() if count <= RUNS_PER_BATCH])
        more += [await take(share) for share, count in waiting.items() if count > RUNS_PER_BATCH]
        return any(more)

    async def _take_turn(self, share: str, most: int) -> bool:
        async with turn(self._storage.store, share, self._session.lease) as ours:
            waiting = [] if ours is None else await self._next(share)
            # By chance, since the next process would not know which of the first it must pass over.
            chosen = sorted(random.sample(waiting, min(most, len(waiting))), key=lambda item: item.key)
            got_on = any(await each(self._process, chunks(chosen, RUNS_PER_BATCH)))
        return got_on and (len(waiting) > most or len(waiting) == RUNS_PER_PAGE)

    async def _next(self, share: str) -> list[Item]:
        after = None
        while True:
            page = await self._storage.store.range(share, after=after, limit=RUNS_PER_PAGE)
            waiting = [item for item in page.items if item.key not in self._passed_over]
            if waiting or not page.more:
                return waiting
            after = page.items[-1].key

    async def _process(self, batch: Sequence[Item]) -> bool:
        """Whether any run has left the store."""
        storage = self._storage
        interrupted = [
            (keys.sealed_run(queued.key), queued.modified) for queued in batch if keys.needs_tidying(queued)
        ]
        await isolating(partial(tidy_all, storage, drafts=True), interrupted, self._put_off_tidying)
        short = ShortRuns(storage, self._session.fits)
        members = short.members([queued for queued in batch if not keys.needs_tidying(queued)])
        moved = list((await storage.archives.volumes.add(members)).items())
        moved += filter(None, await limited(self._move_alone, short.others, LONG_RUNS_AT_ONCE))
        await isolating(partial(tidy_all, storage), moved, self._put_off_tidying)
        return bool(moved)

    async def _move_alone(self, queued: Item) -> tuple[str, int] | None:
        """Gives the run and the revision at which it left the store."""
        storage, run = self._storage, keys.sealed_run(queued.key)
        try:
            async with self._long_runs:
                found = await summaries.read(storage.store, run)
                if found and self._session.fits(found[0]):  # Archiving reads every payload.
                    revision = await _swap(storage, run, None, queued)
                    return None if revision is None else (run, revision)
        except Unavailable:
            raise
        except (StoreError, Malformed, NotSealed) as error:
            log.warning("run %s stays in the store: %s", run, error)
        self._pass_over(run)
        return None

    def _put_off_tidying(self, moved: tuple[str, int], error: Exception) -> None:
        log.warning("run %s keeps its old blobs for now: %s", moved[0], error)
        self._pass_over(moved[0])

    def _pass_over(self, run: str) -> None:
        if len(self._passed_over) < MAX_PASSED_OVER:
            self._passed_over.add(keys.sealed(run))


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
    writes, conditions = [archive.record, *leaving_the_store(run, record)], unchanged(run, record, queued)
    writes += data_keys.family_key_removal(found[0], redacted=bool(archive.redacted))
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
