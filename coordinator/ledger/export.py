"""Runs as an auditor gets them: one with its children, or the whole mesh with its ledger."""

from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from msgspec import Struct

from cellmesh.coordinator.core import details
from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.details import ChildDetail
from cellmesh.executors.machine import Declined
from cellmesh.journal import entries, periods
from cellmesh.journal.bundles import Journal, write_bundle
from cellmesh.journal.certificates import Identity
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.periods import Part, write_part
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import StoreError, Unavailable, scan


class Exported(Struct, frozen=True):
    runs: int
    checkpoint: str
    unreadable: dict[str, str]
    """Why each of these runs is left out, with its children. An audit finds them missing."""


async def export(storage: Storage, run: str) -> list[Journal]:
    """The run, then its local children, each anchored if it can be. Empty if the run has no entry yet."""
    return await _family(storage, run, await Tree.open(storage))


async def export_all(storage: Storage, file: BinaryIO, identity: Identity | None) -> Exported:
    """One family of runs is in memory at a time. Without the ledger's key, a cell must do the signing."""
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
        try:
            parent = summaries.decode(item.value).parent
            if parent is not None and await store.get(keys.summary(parent)) is not None:
                continue
            if journals := await _family(storage, run, tree):
                write_part(file, Part.BUNDLE, write_bundle(journals))
                runs += len(journals)
        except Unavailable:
            raise
        except (StoreError, Malformed) as error:
            unreadable[run] = str(error)
    write_part(file, Part.END)
    return Exported(runs, tree.latest.note, unreadable)


async def _family(storage: Storage, top: str, tree: Tree | None) -> list[Journal]:
    journals, pending, known = [], [top], {top}
    for run in pending:
        if (journal := await storage.journal(run)) is not None:
            journals.append(journal if tree is None else await tree.anchored(journal))
            pending += [child for child in dict.fromkeys(_children(journal)) if child not in known]
            known.update(pending[len(known) :])
    return journals


def _children(journal: Journal) -> Iterator[str]:
    for data, _ in journal.entries:
        # Few entries are of this kind, and decoding the rest would be most of the cost of an export.
        if Kind.CHILD.encode() in data and (body := entries.decode(data)).kind is Kind.CHILD:
            with suppress(Declined):  # A malformed entry is exported too, for the auditor to find.
                if (child := details.read(body, ChildDetail)).remote is None:
                    yield child.run
