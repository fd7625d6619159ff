"""From a snapshot and the entries after it to the state of a run, with each of those entries checked."""

import asyncio
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.core.replay import Divergence, Replay
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.plans import Plan
from cellmesh.coordinator.runs import mail
from cellmesh.coordinator.runs.snapshots import Snapshot
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.load import DocumentError
from cellmesh.journal import entries
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.entries import Head
from cellmesh.journal.pieces import Journal
from cellmesh.journal.reader import Invalid, Reader
from cellmesh.journal.records import Record
from cellmesh.placement.ladder import Candidate, first_failed

ENTRIES_AT_ONCE = 20
"""Replayed before other tasks get a turn."""


class Damaged(Exception):
    """A run that cannot be loaded. The message holds no payload."""


class Redacted(Damaged):
    """A run that has ended and lost payloads on purpose."""


class Loaded(Struct, frozen=True):
    run: Run
    head: Head
    coordinator: str
    """The cell that wrote last."""
    delivered: set[bytes | None]
    """The salts of the records that came by mail after the snapshot, by which a sender finds its own."""
    snapshot: Snapshot | None = None
    """The one that it was loaded from."""
    tail_bytes: int = 0
    signers: set[bytes] = field(default_factory=set)
    """The certificates behind all its entries, receipts and votes."""

    @property
    def plan(self) -> Plan:
        return self.run.plan

    @staticmethod
    def new(run: str, plan: Plan, start: Record) -> "Loaded":
        """A run that has no journal yet."""
        return Loaded(Run(run, plan, start), Head(), "", set())


async def load(storage: Storage, run: str, snapshot: Snapshot | None) -> Loaded | None:
    """None if the journal has no entry yet. A snapshot that does not fit the journal is passed over."""
    if snapshot is not None:
        with suppress(Damaged):
            return await _Loader(storage, run).load(snapshot)
    return await _Loader(storage, run).load(None)


class _Loader:
    def __init__(self, storage: Storage, run: str) -> None:
        self._storage, self._run = storage, run
        self._objects: dict[bytes, bytes] = {}
        self._reader = Reader(storage.trust, run, self._objects)
        self._delivered: set[bytes | None] = set()
        self._signers: set[bytes] = set()
        self._begun: Replay | None = None

    async def load(self, snapshot: Snapshot | None) -> Loaded | None:
        reader, size = self._reader, 0
        try:
            if snapshot is not None:
                await self._resume(snapshot)
            async for piece in self._storage.pieces(self._run, reader.head.seq + 1):
                await self._replay(piece)
                size += piece.size
        except Divergence as error:
            raise Damaged(f"entry {reader.head.seq} is invalid (replay): {error}") from None
        except (Invalid, Untrusted, Malformed, DocumentError, msgspec.ValidationError) as error:
            raise Damaged(str(error)) from None
        if self._begun is None:
            return None
        head, coordinator = reader.head, reader.coordinator
        return Loaded(self._begun.resume(), head, coordinator, self._delivered, snapshot, size, self._signers)

    async def _resume(self, snapshot: Snapshot) -> None:
        storage, run, head = self._storage, self._run, snapshot.head
        segment = await anext(storage.segments.backward(run, head.seq + 1), None)
        last = segment.entries[-1][0] if segment else b""
        fits = digest(last) == head.hash and entries.decode(last).seq == head.seq
        if not fits or (first := await storage.first_piece(run)) is None:
            raise Damaged("the snapshot is not of this journal")
        self._take_objects(first)
        start = next(self._reader.entries(first.entries)).record
        self._begun = Replay(run, storage.plans.of(Origin.of(start), start), start, snapshot.state)
        cell = storage.trust.check(snapshot.certificate)
        signer = Candidate(snapshot.coordinator, topology=cell.topology, clearance=cell.clearance)
        if first_failed(self._begun.run.plan.needs.coordinator, signer, storage.trust.levels):
            raise Damaged("the snapshot is of a cell that may not coordinate the run")
        self._signers.update(snapshot.signers)
        self._reader.skip_to(head, entries.decode(last).key, snapshot.coordinator, snapshot.latest)

    async def _replay(self, piece: Journal) -> None:
        self._take_objects(piece)
        for entry, (data, _) in zip(self._reader.entries(piece.entries), piece.entries, strict=True):
            if self._begun is None:
                plan = self._storage.plans.of(Origin.of(entry.record), entry.record)
                self._begun = Replay(self._run, plan, entry.record)
            else:
                self._begun.feed(entry.record)
            if entry.kind in entries.NAMES_COORDINATOR:
                self._signers.add(self._reader.pinned[entries.decode(data).key])
            elif entry.prover is not None:
                self._signers.update(entry.record.objects)
            if entry.kind in mail.KINDS:
                self._delivered.add(entry.record.salt)
            if entry.seq % ENTRIES_AT_ONCE == ENTRIES_AT_ONCE - 1:
                await asyncio.sleep(0)

    def _take_objects(self, piece: Journal) -> None:
        if piece.redacted:
            raise Redacted("it has ended and been redacted, so its state cannot be built again")
        self._objects.clear()
        self._objects.update(piece.objects)
