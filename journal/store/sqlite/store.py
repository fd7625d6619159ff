"""The SQLite store: reads on the event loop, writes on one thread, and a poll for other processes.

A small commit that has the store to itself is made on the loop, while the disk is quick. The way to the
thread and back would take about as long as the sync.
"""

import asyncio
import os
import secrets
import sqlite3
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from cellmesh.journal.store.contract import (
    Changes,
    Condition,
    Item,
    Page,
    Put,
    ReadOnly,
    StoreError,
    Unavailable,
    Write,
)
from cellmesh.journal.store.groups import Member, Outcome, Waiting
from cellmesh.journal.store.sqlite import writes
from cellmesh.journal.store.sqlite.checkpoints import Checkpoints
from cellmesh.journal.store.sqlite.database import (
    connect_read_only,
    connect_writer,
    explained,
    is_read_only,
    lock_at_once,
)
from cellmesh.journal.store.sqlite.locks import LeaseLocks
from cellmesh.journal.store.sqlite.reads import Reader
from cellmesh.journal.store.sqlite.watches import Watches

POLL_SECONDS = 0.04
RANGES_AT_ONCE = 128
"""Other tasks run after so many."""
MAX_GROUP_OPERATIONS = 4000
MAX_GROUP_BYTES = 8 * 1024 * 1024
LONE_BYTES = 16 * 1024
QUICK_SECONDS = 0.002
SLOW_FACTOR = 10
"""After a slower write, all go to the thread for so many times its excess, and until one is quick."""

T = TypeVar("T")

_open: dict[sqlite3.Connection, tuple[Path, int]] = {}
"""The file and the process of each open store.

A forked child's SQLite believes that it has the parent's locks and takes none, so the parent would delete the
log that the child commits to.
"""


async def open_sqlite(path: Path) -> "SqliteStore":
    # Resolved, so that every process finds the same lock files.
    path = path.resolve()
    if any(file == path and pid != os.getpid() for file, pid in list(_open.values())):
        raise StoreError(
            f"the store {path} was open when this process was forked, and SQLite would lose commits: "
            "fork before you open it, or use multiprocessing's start method 'spawn'"
        )
    try:
        read_only = is_read_only(path)
        connection = await asyncio.to_thread(connect_read_only if read_only else connect_writer, path)
        store = SqliteStore(path, connection, read_only)
    except (sqlite3.Error, OSError) as error:
        raise explained(path, error) from error
    try:
        await store.reap()
    except BaseException:
        await store.close()
        raise
    return store


def _fits(members: int, widest: int, size: int) -> bool:
    return members * widest <= MAX_GROUP_OPERATIONS and size <= MAX_GROUP_BYTES


class SqliteStore:
    def __init__(self, path: Path, connection: sqlite3.Connection, read_only: bool = False) -> None:
        self.name = f"the store {path}"
        self._path, self._read_only = path, read_only
        self._loop = asyncio.get_running_loop()
        self._reader = Reader(path, read_only)
        self._watches = Watches(self._reader)
        self._locks = LeaseLocks(path)
        self._waiting = Waiting(self.name, _fits)
        self._connection = connection
        _open[connection] = path, os.getpid()
        self._checkpoints = Checkpoints(path, connection)
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._in_use = threading.Lock()
        """Held by whoever uses the connection."""
        self._was_lone, self._slow_until = False, 0.0
        """The last group was one commit, and quick."""
        self._gathering = False
        self._group_is_due = False
        self._closed = False
        self._writer = threading.Thread(target=self._work, name="cellmesh-store", daemon=True)
        self._writer.start()
        self._polling = self._loop.create_task(self._poll())
        self._reaping: asyncio.Task[None] | None = None

    async def get(self, key: str) -> Item | None:
        return self._reader.get(key)

    async def range(
        self, prefix: str, *, after: str | None = None, limit: int = 1000, reverse: bool = False
    ) -> Page:
        if after is not None:
            # A long scan lets other tasks run between its pages.
            await asyncio.sleep(0)
        return self._reader.page(prefix, after, limit, reverse)

    async def ranges(self, prefixes: Sequence[str], *, limit: int = 1) -> list[Page]:
        pages: list[Page] = []
        for first in range(0, len(prefixes), RANGES_AT_ONCE):
            if first:
                await asyncio.sleep(0)
            pages += self._reader.pages(prefixes[first : first + RANGES_AT_ONCE], limit)
        return pages

    async def snapshot(self, prefixes: Sequence[str], *, after: str, limit: int) -> list[Page]:
        await asyncio.sleep(0)  # As between the pages of a scan.
        return self._reader.pages(prefixes, limit, after)

    def commit(self, writes: Sequence[Write], conditions: Sequence[Condition] = ()) -> Awaitable[int | None]:
        self._require_writable()
        outcome = self._waiting.add(writes, conditions)
        if not self._gathering:
            # Ready tasks go first. Until they wait, the writer would only fight them for the GIL.
            self._gathering = True
            self._loop.call_soon(self._gathered)
            if self._was_lone and time.monotonic() >= self._slow_until:
                self._write_here()
        return outcome

    def watch(self, prefix: str) -> AsyncGenerator[Changes, None]:
        return self._watches.follow(prefix)

    async def grant(self, seconds: float) -> "SqliteLease":
        self._require_writable()
        lease = secrets.randbits(62) + 1
        try:
            # Locked before any peer can see the lease, or it would be taken for a dead process's.
            self._locks.hold(lease)
            await asyncio.wrap_future(self.submit(partial(writes.grant, lease=lease, seconds=seconds)))
        except (sqlite3.Error, OSError, StoreError) as error:
            self._locks.remove(lease)
            raise explained(self._path, error) from None
        return SqliteLease(self, lease, seconds)

    async def place(self) -> bytes:
        return os.fsencode(self._path)

    async def space(self) -> None:
        return None

    async def forget_history(self) -> bool:
        await asyncio.wrap_future(self.submit(writes.forget_history))
        return True

    async def close(self) -> None:
        """Commits that were already asked for are finished first."""
        if self._closed:
            return
        self._closed = True
        self._polling.cancel()
        self._jobs.put(None)
        await asyncio.wait([task for task in (self._polling, self._reaping) if task])
        await asyncio.to_thread(self._writer.join)
        self._locks.close()
        self._reader.close()
        del _open[self._connection]
        self._watches.start_over()

    async def reap(self) -> None:
        for lease, dead in self._lapsed_leases():
            await self.end_lease(lease, only_if_expired=not dead)

    async def end_lease(self, lease: int, only_if_expired: bool) -> None:
        job = partial(writes.end_lease, lease=lease, only_if_expired=only_if_expired)
        if await asyncio.wrap_future(self.submit(job)) or not only_if_expired:
            self._locks.remove(lease)
        self._watches.catch_up()

    def submit(self, job: Callable[[sqlite3.Connection], T]) -> "Future[T]":
        """Run a transaction on the writer thread, after one more group at most. Safe from any thread."""
        self._require_writable()
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                self._checkpoints.note()
                try:
                    future.set_result(job(self._connection))
                except Exception as error:
                    future.set_exception(explained(self._path, error))

        self._jobs.put(run)
        return future

    def _require_writable(self) -> None:
        if self._closed:
            raise StoreError(f"{self.name} is closed")
        if self._read_only:
            raise ReadOnly(f"{self.name} is read-only: to change it, make it and its folder writable")

    def _write_here(self) -> None:
        if self._in_use.acquire(blocking=False):
            try:
                is_lone = self._jobs.empty() and self._waiting.has_only_one(LONE_BYTES)
                if is_lone and lock_at_once(self._connection):
                    self._settle(*self._write(self._waiting.take()))
                    if self._checkpoints.is_due():
                        self._jobs.put(lambda: None)
            finally:
                self._in_use.release()

    def _gathered(self) -> None:
        self._gathering = False
        if self._waiting:
            self._ask_for_group()

    def _ask_for_group(self) -> None:
        if not self._group_is_due:
            self._group_is_due = True
            self._jobs.put(self._write_group)

    def _work(self) -> None:
        while job := self._jobs.get():
            with self._in_use:
                job()
                self._checkpoints.make_if_due()
        with self._in_use:
            while self._waiting:
                self._write_group()
            self._connection.close()

    def _write_group(self) -> None:
        # Cleared before the queue is read: a commit is either in this group or asks for the next.
        self._group_is_due = False
        if group := self._waiting.take():
            written = self._write(group)
            if self._waiting:
                self._ask_for_group()
            # The loop may have ended without closing the store.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._settle, *written)

    def _write(self, group: list[Member]) -> tuple[list[Member], list[Outcome], writes.Logged]:
        began = time.monotonic()
        self._checkpoints.note(sum([member.size for member in group]))
        try:
            outcomes, logged = writes.commit(self._connection, group, self.name)
        except Exception as error:
            failure = explained(self._path, error)
            group += self._waiting.take_doomed(failure)
            outcomes, logged = [failure] * len(group), writes.Logged(0, [])
        took = time.monotonic() - began
        self._was_lone = len(group) == 1 and took <= QUICK_SECONDS
        if took > QUICK_SECONDS:
            self._slow_until = max(self._slow_until, began + took + SLOW_FACTOR * (took - QUICK_SECONDS))
        return group, outcomes, logged

    def _settle(self, group: list[Member], outcomes: list[Outcome], logged: writes.Logged) -> None:
        for member, outcome in zip(group, outcomes, strict=True):
            member.settle(outcome)
        with suppress(StoreError):
            self._watches.committed(logged)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                self._watches.catch_up()
                # In a task of its own, since it may wait for the write lock and watches must not.
                if (self._reaping is None or self._reaping.done()) and any(self._lapsed_leases()):
                    self._reaping = self._loop.create_task(self._try_to_reap())
            except StoreError:
                # Each watcher then reads for itself, and waits or raises as the error deserves.
                self._watches.start_over()

    async def _try_to_reap(self) -> None:
        with suppress(StoreError):
            await self.reap()

    def _lapsed_leases(self) -> Iterator[tuple[int, bool]]:
        """Each lease of a dead or frozen peer, and whether it is dead. Our own are for a peer to judge."""
        for lease, expires in () if self._read_only else self._reader.rows("SELECT id, expires FROM leases"):
            if not self._locks.is_ours(lease):
                dead = self._locks.is_abandoned(lease)
                if dead or expires < time.monotonic():
                    yield lease, dead


class SqliteLease:
    def __init__(self, store: SqliteStore, lease: int, seconds: float) -> None:
        self.id = lease
        self._store = store
        self._seconds = seconds

    def renew(self, key: str, value: bytes, modified: int) -> int | None:
        job = partial(writes.renew, put=Put(key, value, self.id), modified=modified, seconds=self._seconds)
        renewal = self._store.submit(job)
        try:
            return renewal.result(self._seconds / 3)
        except TimeoutError:
            renewal.cancel()
            raise Unavailable(f"{self._store.name} did not renew a lease in time") from None

    async def revoke(self) -> None:
        await self._store.end_lease(self.id, only_if_expired=False)
