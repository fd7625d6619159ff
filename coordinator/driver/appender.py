"""Making commits of a run's records, and storing them under its fence."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from cellmesh.coordinator.driver.group_commit import Commit, GroupCommit
from cellmesh.coordinator.driver.lockstep import Place
from cellmesh.coordinator.runs import keys, owners
from cellmesh.coordinator.runs.backoff import FIRST_PAUSE, backoff
from cellmesh.coordinator.runs.observer import RunObserver
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.spills import SMALL_BYTES, Packer
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.journal.chain import Chain
from cellmesh.journal.encryption import DataKey
from cellmesh.journal.entries import Head
from cellmesh.journal.ledger import LeafKind, leaf
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.segments import pack
from cellmesh.journal.store.contract import (
    Condition,
    Created,
    Delete,
    DeletePrefix,
    Full,
    Modified,
    Put,
    StoreError,
    Unavailable,
    Write,
)

_LEAVES = {Kind.START: LeafKind.START, Kind.SEAL: LeafKind.SEAL}


class Fenced(Exception):
    """This coordinator does not own the run."""


class Appender:
    """Entries wait here, with the writes that must land with them, until `flush`."""

    def __init__(
        self,
        storage: Storage,
        session: CellSession,
        group: GroupCommit,
        run: str,
        key: DataKey,
        fence: int,
        head: Head | None,
    ) -> None:
        """With a fence of 0 the run is new, and the first commit both makes and claims it.

        Its owner key does not exist when its first entries are signed, so their epoch is the revision at
        which the cell joined. That is below the epoch of any later owner, and saves a commit.
        """
        self._storage, self._session, self._group, self._run = storage, session, group, run
        self.key, self.fence = key, fence
        self._owner = Modified(keys.owner(run), fence)
        """With the revision at which the owner key was last written, as far as that is known."""
        self.chain = Chain(session.identity, run, fence or session.joined, head)
        self.unless: Sequence[Condition] = ()
        """Further conditions of the commit that makes a new run."""
        self.made: Callable[[], None] | None = None
        """Called when that commit has landed."""
        self.observer: RunObserver | None = None
        self._announced = head is None
        self._resumed, self._place = head is not None, Place(group.lockstep)
        self._packer: Packer | None = None
        self._commits: deque[Commit] = deque()
        self._open: Commit | None = None
        """The last of them, while it has room."""
        self._flushed, self._sent = 0, 0.0

    @property
    def backlog(self) -> int:
        return sum(len(commit.bodies) for commit in self._commits)

    @property
    def appended(self) -> int:
        """Bytes of entries and their objects, by this coordinator."""
        return self._flushed + sum(commit.size + commit.spilled for commit in self._commits)

    def extend(self, records: Iterable[Record]) -> None:
        """One or more, with no start or seal among them."""
        if not self._announced:
            self._announce()
        link = self.chain.link
        for record in records:
            link(record, commit := self._open or self._begin())
            if self.observer is not None:
                commit.observed.append(record)
            if commit.is_full():
                self._open = None

    def add(self, record: Record, writes: Sequence[Write] = ()) -> None:
        """The start and the seal leave work for the ledger, and the seal for the archive too."""
        if not self._announced:
            self._announce()
        run, kind, commit = self._run, record.kind, self._open or self._begin()
        self.chain.link(record, commit, self._storage.attestation if kind is Kind.SEAL else None)
        if self.observer is not None:
            commit.observed.append(record)
        if (leaf_kind := _LEAVES.get(kind)) is not None:
            writes = [*writes, Put(keys.leaf(run, leaf_kind), leaf(run, kind, self.chain.hash))]
            if kind is Kind.SEAL:
                writes.append(Put(keys.sealed(run), b""))
            else:  # A large document is no reason to make the run's first step wait for a second commit.
                commit.spill_limit += commit.spilled
        self.attach(writes)

    def also(self, writes: Sequence[Write]) -> None:
        """Writes that land with the entries added so far, or after them."""
        if self._open is None:
            self._begin()
        self.attach(writes)

    def attach(self, writes: Sequence[Write]) -> None:
        """Writes that land with the entry that was added last, which must not have been flushed."""
        commit = self._commits[-1]
        for write in writes:
            if type(write) is Put:
                commit.written += len(write.value)
            commit.writes[write.prefix if type(write) is DeletePrefix else write.key] = write
        if commit.is_full():
            self._open = None

    def send_plain(self) -> Place | None:
        """If all that waits is one plain commit, send it. Once this place is woken, call `has_landed`."""
        if len(self._commits) == 1 and (commit := self._commits[0]).bodies and commit.is_plain():
            self._send(commit)
            return self._place
        return None

    def has_landed(self) -> bool:
        """If not, `flush` goes on with it."""
        if type((commit := self._commits[0]).outcome) is not int:
            return False
        self._flushed += self._commits.popleft().size + commit.spilled
        if self.observer is not None:
            self.observer.committed(commit.observed, time.perf_counter() - self._sent)
        return True

    async def flush(self) -> None:
        while self._commits:
            if not (commit := self._commits[0]).bodies:
                if self._commits.popleft() is self._open:
                    self._open = None
                if not await self.commit(list(commit.writes.values())):
                    raise Fenced
                continue
            if commit.segment is None:
                self._send(commit)
                await self._place.sleep()
            if not self.has_landed():
                commit.outcome = await self._append(commit)
                self.has_landed()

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
        self._owner = Modified(owner.key, owner.modified)

    def _announce(self) -> None:
        """Only before an entry, so that a run which is woken for nothing leaves no trace in its journal."""
        self._announced = True
        self.add(Record(Kind.TAKEOVER, self._storage.clock.now()))

    def _begin(self) -> Commit:
        name = keys.segment(self._run, self.chain.seq + 1)
        self._open = commit = Commit(run=self._run, name=name, key=self.key, place=self._place)
        self._commits.append(commit)
        return commit

    def _send(self, commit: Commit) -> None:
        if commit is self._open:
            self._open = None
        if commit.is_plain():
            commit.owner = self._owner
        self._sent = time.perf_counter()
        self._group.add(commit)

    def _ours(self) -> tuple[Condition, ...]:
        return self._owner, self._group.lease_holds

    async def _void_late_tries(self, ours: Sequence[Condition]) -> None:
        """A commit that failed may yet land on top of later ones, unless the owner key is written again."""
        await retrying(
            partial(self._storage.store.commit, [owners.ownership(self._run, self._session)], ours)
        )
        await self.check()

    async def _append(self, commit: Commit) -> int:
        """Store a commit by itself. Its group may have signed it, and sent it too."""
        storage, run, name, by_key = self._storage, self._run, commit.name, commit.writes
        segment = commit.segment or Put(name, self.key.encrypt(name, await self._packed(commit)))
        writes = [*by_key.values(), segment]
        keeps_run = type(by_key.get(self._owner.key)) is not Delete
        if keeps_run and not self.fence:
            writes.append(owners.ownership(run, self._session))
        ours = self._ours() if commit.owner is None else (commit.owner, self._group.lease_holds)
        failure = commit.outcome if isinstance(commit.outcome, StoreError) else None
        while True:
            conditions = [*ours, Created(name, 0), *(() if self.fence else self.unless)]
            if failure is None:
                try:
                    revision = await storage.marks.commit(writes, conditions)
                except Unavailable as error:
                    failure = error
            if failure is not None:
                revision, failure = await self._settle(segment, writes, conditions, failure), None
                if revision is not None and self.fence and keeps_run:
                    # The segment itself keeps a late try out only until it is trimmed.
                    await self._void_late_tries(ours)
            if revision is not None:
                break
            if self.fence:
                await self.check()
            if self._ours() == ours:  # Else another task of this run had written the owner key again.
                raise Fenced
            ours = self._ours()
        storage.marks.reached(run, name, revision)
        if not self.fence:
            self.fence, self._owner = revision, Modified(self._owner.key, revision)
            if self.made is not None:
                self.made()
        return revision

    async def _packed(self, commit: Commit) -> bytes:
        if not commit.entries:
            self._group.sign([commit])
        if max(map(len, commit.objects.values()), default=0) <= SMALL_BYTES:
            return pack(commit.entries, commit.objects)
        self._packer = self._packer or self._storage.packer(self._run, self.key, resumed=self._resumed)
        packed = partial(self._packer.pack, commit.entries, commit.objects)
        # A run that is accepted waits for the blob store. A new one is refused instead.
        return await (retrying(packed) if self.fence else packed())

    async def _settle(
        self, segment: Put, writes: list[Write], conditions: list[Condition], error: StoreError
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
