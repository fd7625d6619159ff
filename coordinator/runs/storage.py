"""One mesh's store and blob store, and the journals in them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeVar

import msgspec

from cellmesh.coordinator.core.origin import Ending
from cellmesh.coordinator.plans import Plans
from cellmesh.coordinator.runs import data_keys, keys
from cellmesh.coordinator.runs.backoff import FIRST_PAUSE, backoff
from cellmesh.coordinator.runs.blobs import MeshBlobs
from cellmesh.coordinator.runs.clock import Clock, MovedClock
from cellmesh.coordinator.runs.mark_copies import MarkCopies
from cellmesh.coordinator.runs.marks import Marks
from cellmesh.coordinator.runs.observer import RunObserver
from cellmesh.coordinator.runs.segments import Opener, Segments
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.dsl.values import decode
from cellmesh.executors.machine import EffectKind
from cellmesh.journal import entries
from cellmesh.journal.bundles import Journal, read_bundle
from cellmesh.journal.certificates import Trust
from cellmesh.journal.encoding import SALT_SIZE, Hash, Malformed, digest
from cellmesh.journal.encryption import DataKey, Keyring
from cellmesh.journal.records import Signed
from cellmesh.journal.segments import Segment
from cellmesh.journal.store.contract import Blobs, Store, StoreError, Unavailable

log = logging.getLogger("cellmesh")
T = TypeVar("T")


async def retrying(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call that is safe to repeat, until the store answers or the task is cancelled."""
    pauses = backoff()
    while True:
        try:
            return await call()
        except Unavailable as error:
            if (pause := next(pauses)) == FIRST_PAUSE:
                log.info("waiting for the store: %s", error)
            await asyncio.sleep(pause)


@dataclass(frozen=True, slots=True)
class Piece:
    """Some entries in order, with at least the objects that they are the first to name. None is checked."""

    entries: list[Signed]
    objects: dict[bytes, bytes]
    missing: tuple[str, ...] = ()
    """The blobs of objects that should be in the blob store and are not."""
    redacted: frozenset[bytes] = frozenset()


class Archived(msgspec.Struct, frozen=True):
    """What the store keeps in place of an archived run's entries."""

    format: Literal[1]
    bundle: Hash

    @staticmethod
    def decode(data: bytes) -> "Archived":
        try:
            return msgspec.json.decode(data, type=Archived)
        except ValueError as error:
            raise StoreError(f"an archive record is damaged, or from a newer cellmesh: {error}") from None


class Storage:
    """A run may be archived at any moment, so a reader looks in the store first and the archive second."""

    def __init__(
        self, store: Store, blobs: Blobs, trust: Trust, keyring: Keyring, *, named: bool = True
    ) -> None:
        self.store, self.blobs, self.trust = store, MeshBlobs(store, blobs, named=named), trust
        self.marks = Marks(store, MarkCopies(self.blobs))
        self.keyring, self.segments = keyring, Segments(store, self.blobs, keyring)
        self.enrolled: Callable[[], list[str]] = list
        """The people whose certificates this process has at hand."""
        self.plans = Plans(trust.levels)
        self.observer: Callable[[Summary], RunObserver] | None = None
        """Gives one for each run that is driven from here."""
        self.newest_policy = 0
        """When the latest retention policy that this process has seen was signed."""
        self.clock = Clock()
        self.unmocked: tuple[EffectKind, ...] = ()
        """In a test, the kinds of effect that are really performed where a run has no mock for them."""

    @property
    def has_moved_clock(self) -> bool:
        return isinstance(self.clock, MovedClock)

    async def run_key(self, run: str) -> DataKey:
        """Raises `Locked` or `Malformed`."""
        return await data_keys.read(self.store, self.keyring, run)

    async def pieces(self, run: str, first: int = 0) -> AsyncIterator[Piece]:
        """The journal from the entry `first`, which must begin a commit. Raises `Malformed`."""
        given = first
        async for piece in self._live_pieces(run, first):
            if piece.missing and await self.store.get(keys.archived(run)) is not None:
                break
            yield piece
            given += len(piece.entries)
        if (journal := await self.archived(run)) is not None and len(journal.entries) > given:
            yield Piece(journal.entries[given:], journal.objects, redacted=journal.redacted)

    async def first_piece(self, run: str) -> Piece | None:
        """One that begins with the start."""
        item, opener = await self.store.get(keys.segment(run, 0)), self.segments.opener(run)
        piece = None
        with suppress(Malformed):  # The full reading tells damage from a run that was redacted meanwhile.
            piece = item and await self._piece(run, await opener.segment(0, item.value), opener)
        return piece if piece and not piece.missing else await anext(self.pieces(run), None)

    async def journal(self, run: str) -> Journal | None:
        """All of it at once, without an anchor. None if it has no entry. Raises `Malformed`."""
        live = Journal(run, [], {})
        missing: list[str] = []
        async for piece in self._live_pieces(run):
            live.entries.extend(piece.entries)
            live.objects.update(piece.objects)
            missing += piece.missing
        if (archived := await self.archived(run)) is not None:
            return archived
        if missing:
            raise self.blobs.lacks(missing[0])
        return live if live.entries else None

    async def _live_pieces(self, run: str, first: int = 0) -> AsyncIterator[Piece]:
        opener = self.segments.opener(run)
        try:
            async for segment in self.segments.forward(run, first, opener):
                yield await self._piece(run, segment, opener)
        except Malformed:
            if await self.store.get(keys.archived(run)) is None:
                raise

    async def archived(self, run: str) -> Journal | None:
        tried = None
        while (item := await self.store.get(keys.archived(run))) is not None:
            address = Archived.decode(item.value).bundle
            name = keys.bundle(run, address)
            if address == tried:
                raise self.blobs.lacks(name)
            if (data := await self.blobs.get(name)) is not None:
                if digest(data) != address:
                    raise StoreError(f"the blob {name} has been changed or damaged: restore it from a backup")
                return read_bundle(self.keyring.decrypt(keys.archived(run), data))[0]
            tried = address  # A redaction may have replaced it since the record was read.
        return None

    async def ending(self, run: str) -> Ending:
        """The output or error of a sealed run."""
        last, opener = None, self.segments.opener(run)
        try:
            if segment := await anext(self.segments.backward(run, None, opener), None):
                last = await self._piece(run, segment, opener)
        except Malformed:
            if await self.store.get(keys.segment(run, 0)) is not None:
                raise
        if (last is None or last.missing) and (journal := await self.archived(run)) is not None:
            last = Piece(journal.entries, journal.objects, redacted=journal.redacted)
        if last is None:
            return Ending(error="the run's journal has been removed")
        address = entries.decode(last.entries[-1][0]).output_hash or b""
        if (salted := last.objects.get(address)) is None:
            cause = "was redacted" if address in last.redacted else "is not in the blob store"
            return Ending(error=f"the run's output {cause}")
        return msgspec.convert(decode(salted[SALT_SIZE:]), Ending)

    async def _piece(self, run: str, segment: Segment, opener: Opener) -> Piece:
        objects, missing, key = dict(segment.objects), [], await opener.key()
        for address in segment.spilled:
            if (spilled := await self.blobs.get(name := keys.blob(run, key.tag(address)))) is None:
                missing.append(name)
            else:
                objects[address] = key.decrypt(name, spilled)
        return Piece(segment.entries, objects, tuple(missing))
