"""Finding what other runs repeat of the values that a run passed them, or was passed by them."""

from collections.abc import Container, Iterable
from functools import partial

from msgspec.structs import replace

from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.records import Kind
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
