"""Runs as an auditor gets them: one with its children, or the whole mesh with its ledger."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Set
from contextlib import suppress
from typing import BinaryIO, Protocol, Self

from msgspec import Struct

from cellmesh.coordinator.core import details
from cellmesh.coordinator.ledger import attesting
from cellmesh.coordinator.ledger.export_pins import pinned
from cellmesh.coordinator.ledger.settings import LedgerSettings
from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.coordinator.runs import attestations, keys, summaries
from cellmesh.coordinator.runs.spills import stepped
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.details import ChildDetail
from cellmesh.executors.machine import Declined
from cellmesh.journal import admin, entries, periods
from cellmesh.journal.anchors import Anchor
from cellmesh.journal.bundles import BundleWriter, Heading
from cellmesh.journal.certificates import Identity
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Locked
from cellmesh.journal.ledger import LeafKind, admin_leaf, leaf_hash, read_leaf
from cellmesh.journal.periods import Part, framed
from cellmesh.journal.pieces import Journal, recut
from cellmesh.journal.records import Kind, Signed
from cellmesh.journal.store.contract import Item, StoreError, Unavailable, scan


class Exported(Struct, frozen=True):
    runs: int
    checkpoint: str
    unreadable: dict[str, str]
    """Why each of these runs or admin records is left out. A run's children are too. An audit finds that."""
    unattested: tuple[str, ...] = ()
    """Why a witness or timestamp authority has made no statement on its checkpoint."""


class Anchors(Protocol):
    async def anchor(self, run: str, first: bytes, last: bytes) -> Anchor | None: ...


async def family(
    storage: Storage, top: str, tree: Anchors | None = None
) -> AsyncIterator[tuple[Heading, Journal]]:
    """The pieces of a run, then of its local children, each anchored in the tree if it can be."""
    pending, known = [top], {top}
    for run in pending:
        async for heading, piece in _headed(storage, run, tree, recut(storage.pieces(run))):
            pending += [child for child in dict.fromkeys(_children(piece)) if child not in known]
            known.update(pending[len(known) :])
            yield heading, piece


async def bundled(
    pieces: AsyncIterator[tuple[Heading, Journal]], revocations: Iterable[Signed] = ()
) -> AsyncGenerator[bytes, None]:
    """A bundle in chunks, of which none is empty. There is none if there are no pieces."""
    writer = None
    async for heading, piece in pieces:
        writer = writer or BundleWriter(revocations)
        async for chunk in stepped(piece.size, writer.add(heading, piece)):
            yield chunk
    if writer is not None:
        yield writer.finish()


class Withheld(Struct, frozen=True):
    """What one tenant's export leaves out."""

    runs: Set[str] = frozenset()
    records: Set[str] = frozenset()
    """Admin records, by their keys."""


class MeshExport:
    """The framed parts of an export, as of one checkpoint. Open and read it while runs are `pinned`."""

    def __init__(self, storage: Storage, checkpoint: attesting.Round, began: int) -> None:
        self._storage, self.tree, self._began = storage, Tree(storage, checkpoint.latest), began
        self.unattested = checkpoint.faults
        self.unreadable: dict[str, str] = {}

    @classmethod
    async def open(
        cls, storage: Storage, identity: Identity | None, settings: LedgerSettings | None = None
    ) -> Self:
        """Without the ledger's key, a cell must do the signing."""
        began = (await storage.store.range(keys.ADMIN, limit=1)).revision
        return cls(storage, await attesting.checkpoint(storage, identity, settings), began)

    async def head(self, withheld: Withheld) -> AsyncIterator[bytes]:
        """All that comes before the bundles."""
        storage, recorded = self._storage, set[bytes]()
        yield periods.MAGIC
        for body, signature in storage.trust.revocations:
            yield framed(Part.REVOCATION, body + signature)
        async for item in scan(storage.store, keys.LEDGER_SIGNERS):
            yield framed(Part.CERTIFICATE, item.value)
        yield framed(Part.CHECKPOINT, self.tree.latest.note.encode())
        async for address in attestations.between(storage, 0, self.tree.latest.size):
            if attestation := await attestations.get(storage, address):
                yield framed(Part.ATTESTATION, attestation)
        async for chunk in self._leaves(withheld, recorded):
            yield chunk
        async for item in scan(storage.store, keys.ADMIN):
            if item.key in withheld.records:
                continue
            try:
                record = storage.keyring.decrypt(item.key, item.value)
                await self._require_listed(record)
            except (Locked, Malformed) as error:
                self.unreadable[f"admin record {item.key.rpartition('/')[2]}"] = str(error)
                continue
            # An old one that has no leaf goes in too, for the auditor to find.
            if item.created <= self._began or admin_leaf(admin.hash_of(record)) in recorded:
                yield framed(Part.ADMIN, record)

    async def bundle(self, item: Item, exported: set[str]) -> AsyncIterator[bytes]:
        """Of the run with this summary, unless its parent's has it. Adds its runs to `exported`."""
        storage, parent = self._storage, summaries.decode(item.value).parent
        if parent is None or await storage.store.get(keys.summary(parent)) is None:
            pieces = family(storage, item.key.removeprefix(keys.RUNS), self.tree)
            async for chunk in bundled(_noted(pieces, exported)):
                yield framed(Part.BUNDLE, chunk)
            if exported:
                yield framed(Part.BUNDLE)

    async def _require_listed(self, record: bytes) -> None:
        """A record that is hidden from the cells must be missing for the auditor too."""
        change = None
        with suppress(Malformed):  # That is for the auditor to find.
            change = admin.parse(record).change
        if change and await self._storage.store.get(keys.change(change.key, change.serial)) is None:
            raise Malformed(f"it was taken off the list of the changes to {change.key}")

    async def _leaves(self, withheld: Withheld, recorded: set[bytes]) -> AsyncIterator[bytes]:
        hidden, index = set[int](), 0
        for key in withheld.records:
            if placed := await self._storage.store.get(keys.admin_placed(key.rpartition("/")[2])):
                hidden.add(int(placed.value))
        async for leaves in self.tree.leaves():
            parts = []
            for leaf in leaves:
                if index in hidden or (withheld.runs and read_leaf(leaf).run in withheld.runs):
                    parts.append(framed(Part.WITHHELD, leaf_hash(leaf)))
                else:
                    parts.append(framed(Part.LEAF, leaf))
                if LeafKind.ADMIN.encode() in leaf:
                    recorded.add(leaf)
                index += 1
            yield b"".join(parts)


async def export_all(
    storage: Storage, file: BinaryIO, identity: Identity | None, settings: LedgerSettings | None = None
) -> Exported:
    """Without the ledger's key, a cell must do the signing."""
    async with pinned(storage.store) as require_pinned:
        export, runs = await MeshExport.open(storage, identity, settings), 0
        async for chunk in export.head(Withheld()):
            file.write(chunk)
        async for item in scan(storage.store, keys.RUNS):
            runs += await _write_bundle(export, item, file)
        await require_pinned()
    file.write(framed(Part.END))
    return Exported(runs, export.tree.latest.note, export.unreadable, export.unattested)


async def _write_bundle(export: MeshExport, item: Item, file: BinaryIO) -> int:
    """Gives the number of its runs."""
    begun, exported = None, set[str]()
    try:
        async for chunk in export.bundle(item, exported):
            begun = begun or (file.tell() if file.seekable() else -1)
            file.write(chunk)
    except (StoreError, Malformed) as error:
        if isinstance(error, Unavailable) or begun == -1:  # What went into a pipe cannot be taken back.
            raise
        if begun is not None:
            file.truncate(file.seek(begun))
        export.unreadable[item.key.removeprefix(keys.RUNS)] = str(error)
        return 0
    return len(exported)


async def _noted(
    pieces: AsyncIterator[tuple[Heading, Journal]], runs: set[str]
) -> AsyncIterator[tuple[Heading, Journal]]:
    async for heading, piece in pieces:
        runs.add(heading.run)
        yield heading, piece


async def _headed(
    storage: Storage, run: str, tree: Anchors | None, pieces: AsyncIterator[Journal]
) -> AsyncIterator[tuple[Heading, Journal]]:
    """Up to the entry that was the last when it began, since a live run may grow faster than it is read."""
    ahead = deque(filter(None, (await anext(pieces, None), await anext(pieces, None))))
    if not ahead:
        return
    first, last, redacted = ahead[0].entries[0][0], ahead[-1].entries[-1][0], bool(ahead[0].redacted)
    if len(ahead) > 1:
        last = (await storage.last_piece(run) or ahead[-1]).entries[-1][0]
        redacted = (archive := await storage.archives.open(run)) is not None and archive.redacted > 0
    heading = Heading(
        run, first, last, redacted, None if tree is None else await tree.anchor(run, first, last)
    )
    while (piece := ahead.popleft() if ahead else await anext(pieces, None)) and (
        redacted or not piece.redacted
    ):
        if last in (bodies := [body for body, _ in piece.entries]):
            yield heading, piece if last == bodies[-1] else piece.part(0, bodies.index(last) + 1)
            return
        yield heading, piece
    raise Unavailable(f"the run {run} was redacted or removed during its export: export it again")


def _children(journal: Journal) -> Iterator[str]:
    for data, _ in journal.entries:
        # Few entries are of this kind, and decoding the rest would be most of the cost of an export.
        if Kind.CHILD.encode() in data and (body := entries.decode(data)).kind is Kind.CHILD:
            with suppress(Declined):  # A malformed entry is exported too, for the auditor to find.
                if (child := details.read(body, ChildDetail)).remote is None:
                    yield child.run
