"""One mesh's store and blob store, and the journals in them."""

import asyncio
import copy
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from cellmesh.coordinator.core.origin import Ending
from cellmesh.coordinator.plans import Plans
from cellmesh.coordinator.runs import data_keys, keys, unrecovered
from cellmesh.coordinator.runs.archives import Archives, Gone
from cellmesh.coordinator.runs.backoff import backoff
from cellmesh.coordinator.runs.blobs import MeshBlobs
from cellmesh.coordinator.runs.clock import Clock, MovedClock
from cellmesh.coordinator.runs.cold.store import TieredStore
from cellmesh.coordinator.runs.mark_copies import MarkCopies
from cellmesh.coordinator.runs.marks import Marks
from cellmesh.coordinator.runs.observer import RunObserver
from cellmesh.coordinator.runs.segments import Opener, Segments
from cellmesh.coordinator.runs.spills import Cache, Packer, Spills
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.dsl.values import decode
from cellmesh.executors.machine import EffectKind
from cellmesh.journal import entries
from cellmesh.journal.admin import Change
from cellmesh.journal.certificates import Identity, Trust
from cellmesh.journal.encoding import SALT_SIZE, Malformed
from cellmesh.journal.encryption import DataKey, Keyring
from cellmesh.journal.pieces import PIECE_BYTES, Journal, joined
from cellmesh.journal.segments import Segment
from cellmesh.journal.signers import Signer, Statement
from cellmesh.journal.store.contract import Blobs, Space, Store, StoreError, Unavailable

log = logging.getLogger("cellmesh")
T = TypeVar("T")

LARGE_BYTES = 2 * PIECE_BYTES


async def retrying(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call that is safe to repeat, until the store answers or the task is cancelled."""
    pauses = None
    while True:
        try:
            return await call()
        except Unavailable as error:
            if pauses is None:
                pauses = backoff()
                log.info("waiting for the store: %s", error)
            await asyncio.sleep(next(pauses))


def _no_signer() -> Signer:
    raise StoreError("this process has no key with which to sign an act of administration")


class Confirmed(NamedTuple):
    """The admin record that vouched for an item, as of one revision."""

    modified: int
    change: Change
    statement: Statement
    signer: bytes


class Storage:
    """A run may be archived at any moment, so a reader looks in the store first and the archive second."""

    def __init__(
        self, store: Store, blobs: Blobs, trust: Trust, keyring: Keyring, *, named: bool = True
    ) -> None:
        self.blobs, self.trust = MeshBlobs(store, blobs, named=named), trust
        self.store = store = TieredStore(store, self.blobs)
        self.id = "0"
        """Tells the stores of one mesh apart, for what each keeps elsewhere."""
        self.marks = Marks(self.store, MarkCopies(self.blobs))
        self.keyring, self.segments = keyring, Segments(store, self.blobs, keyring)
        self.archives, self._bases = Archives(store, self.blobs, keyring), Cache()
        self.writing_large = asyncio.Lock()
        """Held while a large run is archived or redacted, since each takes its own window of memory."""
        self.enrolled: Callable[[], dict[str, tuple[str, ...]]] = dict
        """The people whose certificates this process has at hand, with their roles."""
        self.signer: Callable[[], Signer] = _no_signer
        """Gives the key that signs this process's grants and admin records."""
        self.ledger_key: Callable[[], Identity | None] = lambda: None
        self.require_original: Callable[[], Awaitable[None]] | None = None
        """Raises if another store has the blob store, which can come about while a cell runs on etcd."""
        self._lower: dict[str, Storage] = {}
        self.attestation: bytes | None = None
        """The hash of the ledger's latest, as far as this process knows."""
        self.plans = Plans(trust.levels)
        self.observer: Callable[[Summary], RunObserver] | None = None
        """Gives one for each run that is driven from here."""
        self.unwritten = 0
        """Bytes of results that this process has found room for, and not yet committed."""
        self.space: Space | None = None
        self.roomy_until = 0.0
        """The store's size when a run last looked, and how long small commits may rely on its room."""
        self.newest_policy = 0
        """When the latest retention policy that this process has seen was signed."""
        self.last_changes: dict[str, int] = {}
        """By key, the highest serial that this process has seen of what admins set."""
        self.uncopied: set[str] = set()
        """The keys of the admin records that this process has made, and is yet to copy to the blob store."""
        self.confirmed: dict[str, Confirmed] = {}
        """By key, the least recently used first."""
        self.clock = Clock()
        self.unmocked: tuple[EffectKind, ...] = ()
        """In a test, the kinds of effect that are really performed where a run has no mock for them."""

    @property
    def has_moved_clock(self) -> bool:
        return isinstance(self.clock, MovedClock)

    async def require_all_runs(self) -> None:
        """Before work that must reach every run that this process is cleared for. Raises `Unavailable`."""
        await self.marks.require_recovered()
        if level := await unrecovered.lowest_level(self.store, self.keyring):
            raise Unavailable(
                f"the store was restored from a backup, and lacks archived runs: repeat this once a cell of "
                f"the level {level!r} or higher has started, or `cellmesh recover` has ended"
            )

    def up_to(self, level: str | None) -> "Storage":
        """The mesh as a process of this level has it, which reads and signs for nothing higher."""
        if level is None or level == self.trust.levels[-1]:
            return self
        if (lower := self._lower.get(level)) is None:

            def signer() -> Signer:
                own = self.signer()
                return msgspec.structs.replace(own, clearance=min(own.clearance, level, key=keyring.rank))

            lower = self._lower[level] = copy.copy(self)
            keyring = lower.keyring = self.keyring.up_to(level)
            lower.segments = Segments(self.store, self.blobs, keyring)
            lower.archives, lower._bases = Archives(self.store, self.blobs, keyring), Cache()
            lower.signer, lower._lower = signer, {}
        return lower

    async def run_key(self, run: str) -> DataKey:
        """Raises `Locked` or `Malformed`."""
        return await data_keys.read(self.store, self.keyring, run)

    def packer(self, run: str, key: DataKey, *, resumed: bool = False) -> Packer:
        earlier = partial(self.segments.backward, run) if resumed else None
        return Packer(Spills(self.blobs, run, key, self._bases), earlier)

    async def pieces(
        self, run: str, first: int = 0, if_large: Callable[[], Awaitable[object]] | None = None
    ) -> AsyncIterator[Journal]:
        """The journal from the entry `first`, which must begin a commit. Raises `Malformed`.

        `if_large` is awaited once, before more than `LARGE_BYTES` are read.
        """
        size, opener, cache = 0, self.segments.opener(run), Cache()

        async def weigh(more: int) -> None:
            nonlocal size
            if if_large is not None and size <= LARGE_BYTES < size + more:
                await if_large()
            size += more

        try:
            async for segment in self.segments.forward(run, first, opener):
                await weigh(segment.size)
                yield await self._piece(run, segment, opener, cache)
                first += len(segment.entries)
        except Malformed:
            if await self.store.get(keys.archived(run)) is None:
                raise
        tried, cache = None, Cache()
        while (archive := await self.archives.open(run)) is not None:
            await weigh(archive.size)
            at = 0
            try:
                async for whole in archive.pieces():
                    if (given := first - at) < len(whole.entries):
                        yield whole.part(given) if given > 0 else whole
                    at += len(whole.entries)
                    first = max(first, at)
                return
            except Gone:
                if archive.name == tried:
                    raise
                tried = archive.name  # A redaction may have replaced it meanwhile.

    async def pieces_of(self, runs: Iterable[str]) -> AsyncIterator[Journal]:
        for run in runs:
            async for piece in self.pieces(run):
                yield piece

    async def journal(self, run: str) -> Journal | None:
        """All of it at once. None if it has no entry."""
        pieces = [piece async for piece in self.pieces(run)]
        return joined(pieces) if pieces else None

    async def first_piece(self, run: str) -> Journal | None:
        """One that begins with the start."""
        item, opener = await self.store.get(keys.segment(run, 0)), self.segments.opener(run)
        with suppress(Malformed):  # The full reading tells damage from a run that was redacted meanwhile.
            if item is not None:
                return await self._piece(run, await opener.segment(0, item.value), opener, Cache())
        return await anext(self.pieces(run), None)

    async def last_piece(self, run: str) -> Journal | None:
        """One that ends with the latest entry."""
        opener = self.segments.opener(run)
        try:
            if segment := await anext(self.segments.backward(run, None, opener), None):
                return await self._piece(run, segment, opener, Cache())
        except Malformed:
            if await self.store.get(keys.segment(run, 0)) is not None:
                raise
        archive = await self.archives.open(run)
        return None if archive is None else await archive.last()

    async def ending(self, run: str) -> Ending:
        """The output or error of a sealed run."""
        if (last := await self.last_piece(run)) is None:
            return Ending(error="the run's journal has been removed")
        address = entries.decode(last.entries[-1][0]).output_hash or b""
        if (salted := last.objects.get(address)) is None:
            cause = "was redacted" if address in last.redacted else "has been lost"
            return Ending(error=f"the run's output {cause}")
        return msgspec.convert(decode(salted[SALT_SIZE:]), Ending)

    async def _piece(self, run: str, segment: Segment, opener: Opener, cache: Cache) -> Journal:
        objects = dict(segment.objects)
        if segment.spilled:
            spills = Spills(self.blobs, run, await opener.key(), cache)
            objects |= {address: await spills.read(spill) for address, spill in segment.spilled.items()}
        return Journal(run, segment.entries, objects)
