"""Signing a run's records and committing them under its fence."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from cellmesh.coordinator.runs import keys, owners
from cellmesh.coordinator.runs.backoff import FIRST_PAUSE, backoff
from cellmesh.coordinator.runs.observer import RunObserver
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.journal.chain import Chain, Link
from cellmesh.journal.encryption import DataKey
from cellmesh.journal.entries import Head
from cellmesh.journal.ledger import LeafKind, leaf
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import (
    Condition,
    Created,
    Delete,
    DeletePrefix,
    Full,
    Modified,
    Put,
    Unavailable,
    Write,
)

SEGMENT_BYTES = 256 * 1024
SEGMENT_OBJECT_BYTES = 4 * 1024 * 1024
"""With those in the blob store, but for the start's. A reader has all of one commit in memory."""
SEGMENT_WRITES = 32
"""Writes that ride along with a segment, besides those of its last entry."""

_LEAVES = Kind.START, Kind.SEAL


class Fenced(Exception):
    """This coordinator does not own the run."""


class Appender:
    """Entries are chained as they come and wait here, with the writes that must land together with them."""

    def __init__(
        self, storage: Storage, session: CellSession, run: str, key: DataKey, fence: int, head: Head | None
    ) -> None:
        """With a fence of 0 the run is new, and the first commit both makes and claims it.

        Its owner key does not exist when its first entries are signed, so their epoch is the revision at
        which the cell joined. That is below the epoch of any later owner, and saves a commit.
        """
        self._storage, self._session, self._run = storage, session, run
        self.key, self.fence = key, fence
        self._owner, self._lease_holds = keys.owner(run), owners.lease_holds(session)
        self._rewritten = 0
        """The revision at which the owner key was last written, once that has been looked up."""
        self.chain = Chain(session.identity, run, fence or session.joined, head)
        self._packer = storage.packer(run, key, resumed=head is not None)
        self.unless: Sequence[Condition] = ()
        """Further conditions of the commit that makes a new run."""
        self.made: Callable[[], None] | None = None
        """Called when that commit has landed."""
        self.observer: RunObserver | None = None
        self._unobserved: deque[Record] = deque()
        self.appended = 0
        """Bytes of entries and their objects, by this coordinator."""
        self._announced = head is None
        self._queue: deque[tuple[Link | None, Sequence[Write]]] = deque()
        self._follow_ups: dict[int, list[Write]] = {}
        """By sequence number, the work that the start and the seal leave for the ledger and the archive."""

    @property
    def backlog(self) -> int:
        return len(self._queue)

    def add(self, record: Record, writes: Sequence[Write] = ()) -> Link:
        if not self._announced:
            # Only now, so that a run which is woken for nothing leaves no trace in its journal.
            self._announced = True
            self.add(Record(Kind.TAKEOVER, self._storage.clock.now()))
        kind = record.kind
        is_leaf = kind in _LEAVES
        link = self.chain.link(record, self._storage.attestation if is_leaf and kind is Kind.SEAL else None)
        self._queue.append((link, writes))
        self.appended += len(link.signed[0]) + len(record.payload or b"")
        if self.observer is not None:
            self._unobserved.append(record)
        if is_leaf:
            run = self._run
            self._follow_ups[link.seq] = [Put(keys.leaf(run, LeafKind(kind)), leaf(run, kind, link.hash))]
            if kind is Kind.SEAL:
                self._follow_ups[link.seq].append(Put(keys.sealed(run), b""))
        return link

    def also(self, writes: Sequence[Write]) -> None:
        """Writes that land with the entries added so far, or after them."""
        self._queue.append((None, writes))

    async def flush(self) -> None:
        while self._queue:
            links: list[Link] = []
            writes: dict[str, Write] = {}
            objects: dict[bytes, bytes] = {}
            size = object_bytes = 0
            while (
                self._queue
                and size < SEGMENT_BYTES
                and object_bytes < SEGMENT_OBJECT_BYTES
                and len(writes) < SEGMENT_WRITES
            ):
                link, more = self._queue.popleft()
                if link is not None:
                    links.append(link)
                    size += link.size
                    if link.objects:
                        objects |= link.objects
                        object_bytes += sum(map(len, link.objects.values())) if link.seq else 0
                    if link.seq in self._follow_ups:
                        more = [*more, *self._follow_ups.pop(link.seq)]
                for write in more:
                    writes[write.prefix if isinstance(write, DeletePrefix) else write.key] = write
                    size += len(write.value) if isinstance(write, Put) else 0
            if links:
                began = time.perf_counter()
                await self._append(links, objects, writes)
                if self.observer is not None:
                    records = [self._unobserved.popleft() for _ in links]
                    self.observer.committed(records, time.perf_counter() - began)
            elif not await self.commit(list(writes.values())):
                raise Fenced

    async def commit(self, writes: Sequence[Write], *conditions: Condition) -> bool:
        """Writes that are safe to repeat, as the owner. None of its tries can land after it has returned."""
        while True:
            ours = self._ours()
            try:
                return await self._storage.store.commit(writes, (*ours, *conditions)) is not None
            except Unavailable:
                await asyncio.sleep(FIRST_PAUSE)
                await self._void_late_tries(ours)

    async def check(self) -> None:
        owner = await retrying(lambda: owners.current(self._storage.store, self._run))
        if owner is None or owner.created != self.fence:
            raise Fenced
        self._rewritten = owner.modified

    def _ours(self) -> tuple[Condition, ...]:
        return Modified(self._owner, self._rewritten or self.fence), self._lease_holds

    async def _void_late_tries(self, ours: Sequence[Condition]) -> None:
        """A commit that failed may yet land on top of later ones, unless the owner key is written again."""
        await retrying(
            partial(self._storage.store.commit, [owners.ownership(self._run, self._session)], ours)
        )
        await self.check()

    async def _append(self, links: list[Link], objects: dict[bytes, bytes], by_key: dict[str, Write]) -> None:
        storage, run = self._storage, self._run
        pack = partial(self._packer.pack, self.chain.sign(links), objects)
        # A run that is accepted waits for the blob store. A new one is refused instead.
        data = await (retrying(pack) if self.fence else pack())
        segment = Put(name := keys.segment(run, links[0].seq), self.key.encrypt(name, data))
        writes = [*by_key.values(), segment]
        keeps_run = not isinstance(by_key.get(self._owner), Delete)
        if keeps_run and not self.fence:
            writes.append(owners.ownership(run, self._session))
        while True:
            ours = self._ours()
            conditions = [*ours, Created(segment.key, 0), *(() if self.fence else self.unless)]
            try:
                revision = await storage.marks.commit(writes, conditions)
            except Unavailable as error:
                revision = await self._settle(segment, writes, conditions, error)
                if revision is not None and self.fence and keeps_run:
                    # The segment itself keeps a late try out only until it is trimmed.
                    await self._void_late_tries(ours)
            if revision is not None:
                break
            if self.fence:
                await self.check()
            if self._ours() == ours:  # Else another task of this run had written the owner key again.
                raise Fenced
        storage.marks.reached(run, segment.key, revision)
        if not self.fence:
            self.fence = revision
            if self.made is not None:
                self.made()

    async def _settle(
        self, segment: Put, writes: list[Write], conditions: list[Condition], error: Unavailable
    ) -> int | None:
        """A commit that failed may have landed, or may yet. Send the same bytes until that is known."""
        store = self._storage.store
        answered, pauses = False, backoff()
        while True:
            found = await retrying(lambda: store.get(segment.key))
            if found is not None or answered:
                return found.created if found is not None and found.value == segment.value else None
            if isinstance(error, Full) and not self.fence:
                raise error
            await asyncio.sleep(next(pauses))
            try:
                await self._storage.marks.commit(writes, conditions)
                answered = True
            except Unavailable as again:
                error = again
