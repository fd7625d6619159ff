"""Runs as an auditor gets them: one with its children, or the whole mesh with its ledger."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from msgspec import Struct

from cellmesh.coordinator.core import details
from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.spills import stepped
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.details import ChildDetail
from cellmesh.executors.machine import Declined
from cellmesh.journal import entries, periods
from cellmesh.journal.bundles import BundleWriter, Heading
from cellmesh.journal.certificates import Identity
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.periods import Part, write_part
from cellmesh.journal.pieces import Journal, recut
from cellmesh.journal.records import Kind, Signed
from cellmesh.journal.store.contract import StoreError, Unavailable, scan


class Exported(Struct, frozen=True):
    runs: int
    checkpoint: str
    unreadable: dict[str, str]
    """Why each of these runs is left out, with its children. An audit finds them missing."""


async def family(
    storage: Storage, top: str, tree: Tree | None = None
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


async def export_all(storage: Storage, file: BinaryIO, identity: Identity | None) -> Exported:
    """Without the ledger's key, a cell must do the signing."""
    store = storage.store
    tree = Tree(storage, await sequencer.checkpoint(storage, identity))
    file.write(periods.MAGIC)
    for body, signature in storage.trust.revocations:
        write_part(file, Part.REVOCATION, body + signature)
    async for item in scan(store, keys.LEDGER_SIGNERS):
        write_part(file, Part.CERTIFICATE, item.value)
    write_part(file, Part.CHECKPOINT, tree.latest.note.encode())
    async for leaves in tree.leaves():
        for leaf in leaves:
            write_part(file, Part.LEAF, leaf)
    runs, unreadable = 0, {}
    async for item in scan(store, keys.RUNS):
        run = item.key.removeprefix(keys.RUNS)
        begun, exported = None, set[str]()
        try:
            parent = summaries.decode(item.value).parent
            if parent is not None and await store.get(keys.summary(parent)) is not None:
                continue
            async for chunk in bundled(_noted(family(storage, run, tree), exported)):
                begun = begun or (file.tell() if file.seekable() else -1)
                write_part(file, Part.BUNDLE, chunk)
        except (StoreError, Malformed) as error:
            if isinstance(error, Unavailable) or begun == -1:  # What went into a pipe cannot be taken back.
                raise
            if begun is not None:
                file.truncate(file.seek(begun))
            unreadable[run] = str(error)
            continue
        if exported:
            write_part(file, Part.BUNDLE)
            runs += len(exported)
    write_part(file, Part.END)
    return Exported(runs, tree.latest.note, unreadable)


async def _noted(
    pieces: AsyncIterator[tuple[Heading, Journal]], runs: set[str]
) -> AsyncIterator[tuple[Heading, Journal]]:
    async for heading, piece in pieces:
        runs.add(heading.run)
        yield heading, piece


async def _headed(
    storage: Storage, run: str, tree: Tree | None, pieces: AsyncIterator[Journal]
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
