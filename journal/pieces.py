"""A journal moves in pieces, so that no process holds more of a run than a few of its commits."""

from collections.abc import AsyncIterable, AsyncIterator, Container, Iterable, Iterator
from itertools import groupby
from operator import itemgetter

from msgspec import Struct, structs

from cellmesh.journal import entries
from cellmesh.journal.anchors import Anchor
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.entries import Body
from cellmesh.journal.frames import FrameReader, FrameWriter
from cellmesh.journal.records import Signed

PIECE_BYTES = 1024 * 1024
"""Commits are gathered into one piece until it has this size."""
MAX_PIECE_ITEMS = 65_536
MAX_PIECE_ENTRY_BYTES = 8 * 1024 * 1024


class Journal(Struct, frozen=True):
    """All of a run's entries, or a piece: those of some commits in a row. None of them is checked."""

    run: str
    entries: list[Signed]
    objects: dict[bytes, bytes]
    """By hash, their payloads, and at least those other objects which they are the first to name."""
    redacted: frozenset[bytes] = frozenset()
    """The hashes of their payloads that were left out."""
    anchor: Anchor | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.objects.values())) + sum(len(body) for body, _ in self.entries)

    @property
    def seqs(self) -> range:
        first = entries.decode(self.entries[0][0]).seq
        return range(first, first + len(self.entries))

    def bodies(self) -> Iterator[tuple[Body, bytes | None]]:
        """Each with its payload, salt and all, if it has one that is not redacted."""
        for data, _ in self.entries:
            body = entries.decode(data)
            yield body, self.objects.get(body.payload_hash or b"")

    def redacting(self, seqs: Container[int]) -> "Journal":
        """Without the payloads of these entries, salt and all."""
        chosen = (data for seq, (data, _) in zip(self.seqs, self.entries, strict=True) if seq in seqs)
        gone = self.redacted.union(filter(None, (entries.decode(data).payload_hash for data in chosen)))
        kept = {address: data for address, data in self.objects.items() if address not in gone}
        return structs.replace(self, objects=kept, redacted=gone)

    def part(self, start: int, stop: int | None = None) -> "Journal":
        """With a slice of its entries, which must be whole commits."""
        return self._of(self.entries[start:stop])

    def commits(self) -> list["Journal"]:
        """An object that no entry names stays with the last, for a verifier to find."""
        commits = [self._of(list(group)) for _, group in groupby(self.entries, itemgetter(1))]
        named = {address for commit in commits for address in commit.objects}
        commits[-1].objects.update((key, data) for key, data in self.objects.items() if key not in named)
        return commits

    def _of(self, some: list[Signed]) -> "Journal":
        named = [address for data, _ in some for address in _named(data)]
        objects = {address: self.objects[address] for address in named if address in self.objects}
        return Journal(self.run, some, objects, self.redacted.intersection(named))

    def fragments(self) -> list[bytes]:
        """Its encoding, once they are joined."""
        frames = FrameWriter(b"")
        frames.signed(self.entries)
        frames.objects(self.objects)
        frames.hashes(self.redacted)
        return frames.parts

    @staticmethod
    def decode(run: str, data: bytes | memoryview) -> "Journal":
        """Raises `Malformed`."""
        frames = FrameReader(data, b"", MAX_PIECE_ITEMS)
        piece = Journal(run, frames.signed(), frames.objects(), frozenset(frames.hashes()))
        frames.finish()
        if not piece.entries:
            raise Malformed(f"a piece of the run {run!r} has no entries")
        if sum(len(body) for body, _ in piece.entries) > MAX_PIECE_ENTRY_BYTES:
            raise Malformed(f"the entries of a piece are over the limit of {MAX_PIECE_ENTRY_BYTES:,} bytes")
        return piece


class _Cutter:
    """Turns pieces of any size, or a whole journal, into pieces of about `PIECE_BYTES`."""

    def __init__(self) -> None:
        self._held: list[Journal] = []
        self._size = 0

    def add(self, piece: Journal) -> Iterator[Journal]:
        for each in piece.commits() if piece.size > PIECE_BYTES else [piece]:
            self._held.append(each)
            self._size += each.size
            if self._size >= PIECE_BYTES:
                yield from self.finish()

    def finish(self) -> Iterator[Journal]:
        held, self._held, self._size = self._held, [], 0
        if held:
            yield joined(held)


def cut(journal: Journal) -> list[Journal]:
    cutter = _Cutter()
    return [*cutter.add(journal), *cutter.finish()]


async def recut(pieces: AsyncIterable[Journal]) -> AsyncIterator[Journal]:
    cutter = _Cutter()
    async for piece in pieces:
        for each in cutter.add(piece):
            yield each
    for each in cutter.finish():
        yield each


def joined(pieces: Iterable[Journal]) -> Journal:
    """Of one run, in order."""
    pieces = list(pieces)
    return Journal(
        pieces[0].run,
        [signed for piece in pieces for signed in piece.entries],
        {address: data for piece in pieces for address, data in piece.objects.items()},
        frozenset().union(*(piece.redacted for piece in pieces)),
    )


def _named(data: bytes) -> list[bytes]:
    try:
        body = entries.decode(data)
    except Malformed:  # It is passed on all the same, for a verifier to find.
        return []
    return [body.key, *body.objects, body.payload_hash or b""]
