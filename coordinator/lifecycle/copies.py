"""Finding what other runs repeat of the values that a run passed them, or was passed by them."""

from collections.abc import AsyncIterator, Container, Iterable
from functools import partial

from msgspec.structs import replace

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.runs.rerun_index import Families
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.details import ChildDetail
from cellmesh.journal import entries
from cellmesh.journal.records import Kind, Path
from cellmesh.journal.redaction import Choice, Selection, holding, select

OF_A_CHILD = frozenset({Kind.START, Kind.SEAL})
"""The entries that have what a child shares with its parent."""
OF_A_SENDER = frozenset({Kind.INTENT})
"""The entries among which are the messages that a run sent."""


async def values(storage: Storage, run: str, kinds: Container[Kind]) -> frozenset[bytes]:
    """Those of the run's entries of these kinds. Raises `TooManyValues`.

    The other run has them too, in the step that started this one or took its message. But it may have lost
    that payload to an earlier redaction, and still have others that repeat a part of it.
    """
    seqs = [
        body.seq
        async for piece in storage.pieces(run)
        for body, payload in piece.bodies()
        if payload and body.kind in kinds
    ]
    return (await select(partial(storage.pieces, run), Choice(entries=seqs))).needles


async def widened(
    storage: Storage, selection: Selection, runs: Iterable[str], needles: frozenset[bytes]
) -> Selection:
    """With each payload of these runs that holds one of the needles."""
    found: dict[str, list[int]] = {}
    async for piece in storage.pieces_of(runs if needles else ()):
        if seqs := holding(piece, needles):
            found.setdefault(piece.run, []).extend(seqs)
    return joined(selection, Selection([], found, [], needles))


def joined(first: Selection, second: Selection) -> Selection:
    both = {
        run: sorted({*first.entries.get(run, ()), *second.entries.get(run, ())})
        for run in first.entries | second.entries
    }
    return replace(first, entries=both, needles=first.needles | second.needles)


async def descent(storage: Storage, run: str) -> tuple[list[str], list[Path]]:
    """The runs above it from the topmost down, and the step by which each started the next."""
    line, steps = [run], list[Path]()
    while (piece := await storage.first_piece(line[0])) and (
        parent := details.read(entries.decode(piece.entries[0][0]), Origin).parent
    ):
        line.insert(0, parent.run)
        steps.insert(0, parent.path)
    return line[:-1], steps


async def children(storage: Storage, run: str) -> AsyncIterator[tuple[Path, str]]:
    """Those on this mesh, each with the step that started it."""
    async for piece in storage.pieces(run):
        for data, _ in piece.entries:
            if (
                Kind.CHILD.encode() in data
                and (body := entries.decode(data)).kind is Kind.CHILD
                and (child := details.read(body, ChildDetail)).remote is None
            ):
                yield body.path, child.run


async def lineage(storage: Storage, run: str, families: Families) -> list[list[str]]:
    """Level by level from the top down to `run`: the run on the way, then its counterparts.

    Those are the runs in the same place: for the topmost, its reruns and what it reran, and below that
    whatever the same step started in the level above.
    """
    above, steps = await descent(storage, run)
    top, *below = [*above, run]
    levels = [[top, *(each.id for each in await families.relatives(top))]]
    for step, member in zip(steps, below, strict=True):
        found = [child for each in levels[-1] async for at, child in children(storage, each) if at == step]
        levels.append(list(dict.fromkeys([member, *found])))
    return levels
