"""Signing a run's records and committing them under its fence."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from msgspec import Struct

from cellmesh.coordinator.driver.lockstep import Place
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


class _Commit(Struct, gc=False):
    """The entries of one segment, and the writes that land with them."""

    links: list[Link] = []
    objects: dict[bytes, bytes] = {}
    writes: dict[str, Write] = {}
    observed: list[Record] = []
    size: int = 0
    object_bytes: int = 0

    def include(self, writes: Iterable[Write]) -> None:
        for write in writes:
            self.writes[write.prefix if isinstance(write, DeletePrefix) else write.key] = write
            self.size += len(write.value) if isinstance(write, Put) else 0


class Appender:
    """Records wait here with the writes that must land with them, until `link` makes commits of them."""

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
        """It has the records up to the last `link`."""
        self._packer = storage.packer(run, key, resumed=head is not None)
        self.unless: Sequence[Condition] = ()
        """Further conditions of the commit that makes a new run."""
        self.made: Callable[[], None] | None = None
        """Called when that commit has landed."""
        self.observer: RunObserver | None = None
        self.appended = 0
        """Bytes of entries and their objects, by this coordinator."""
        self._announced = head is None
        self._unlinked: deque[tuple[Record | None, Sequence[Write]]] = deque()
        self._commits: deque[_Commit] = deque()

    @property
    def backlog(self) -> int:
        return len(self._unlinked) + sum(len(commit.links) for commit in self._commits)

    def add(self, record: Record, writes: Sequence[Write] = ()) -> None:
        if not self._announced:
            # Only now, so that a run which is woken for nothing leaves no trace in its journal.
            self._announced = True
            self.add(Record(Kind.TAKEOVER, self._storage.clock.now()))
        self._unlinked.append((record, writes))

    def also(self, writes: Sequence[Write]) -> None:
        """Writes that land with the entries added so far, or after them."""
        self._unlinked.append((None, writes))

    def attach(self, writes: Sequence[Write]) -> None:
        """Writes that land with the entry that was linked last, which must not have been flushed."""
        self._commits[-1].include(writes)

    def link(self) -> None:
        unlinked, commits = self._unlinked, self._commits
        while unlinked:
            if not commits or (
                (commit := commits[-1]).size >= SEGMENT_BYTES
                or commit.object_bytes >= SEGMENT_OBJECT_BYTES
                or len(commit.writes) >= SEGMENT_WRITES
            ):
                commits.append(commit := _Commit())
            record, writes = unlinked.popleft()
            if writes:
                commit.include(writes)
            if record is None:
                continue
            link = self._link_leaf(record, commit) if record.kind in _LEAVES else self.chain.link(record)
            commit.links.append(link)
            commit.size += link.size
            if link.objects:
                commit.objects |= link.objects
                commit.object_bytes += sum(map(len, link.objects.values())) if link.seq else 0
            self.appended += len(link.signed[0]) + len(record.payload or b"")
            if self.observer is not None:
                commit.observed.append(record)

    async def flush(self, place: Place) -> None:
        self.link()
        while self._commits:
            commit = self._commits.popleft()
            if commit.links:
                began = time.perf_counter()
                await self._append(commit, place)
                if self.observer is not None:
                    self.observer.committed(commit.observed, time.perf_counter() - began)
            elif not await self.commit(list(commit.writes.values())):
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

    def _link_leaf(self, record: Record, commit: _Commit) -> Link:
        """The start and the seal leave work for the ledger, and the seal for the archive too."""
        run, kind = self._run, record.kind
        link = self.chain.link(record, self._storage.attestation if kind is Kind.SEAL else None)
        commit.include([Put(keys.leaf(run, LeafKind(kind)), leaf(run, kind, link.hash))])
        if kind is Kind.SEAL:
            commit.include([Put(keys.sealed(run), b"")])
        return link

    def _ours(self) -> tuple[Condition, ...]:
        return Modified(self._owner, self._rewritten or self.fence), self._lease_holds

    async def _void_late_tries(self, ours: Sequence[Condition]) -> None:
        """A commit that failed may yet land on top of later ones, unless the owner key is written again."""
        await retrying(
            partial(self._storage.store.commit, [owners.ownership(self._run, self._session)], ours)
        )
        await self.check()

    async def _append(self, commit: _Commit, place: Place) -> None:
        storage, run, links, by_key = self._storage, self._run, commit.links, commit.writes
        pack = partial(self._packer.pack, self.chain.sign(links), commit.objects)
        await place.next_stage()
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
