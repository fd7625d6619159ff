"""The runs that can repeat the values of a run: those above it, and its children."""

from collections.abc import AsyncIterator

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.details import ChildDetail
from cellmesh.journal import entries
from cellmesh.journal.records import Kind, Path

OF_A_CHILD = frozenset({Kind.START, Kind.SEAL})
"""The entries that have what a child shares with its parent."""
OF_A_SENDER = frozenset({Kind.INTENT})
"""The entries among which are the messages that a run sent."""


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
