"""One file with a run and its local children, for an auditor. It is written and read as a stream."""

import os
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Self, TypeAlias

from msgspec import Struct, structs

from cellmesh.journal.anchors import Anchor
from cellmesh.journal.compression import PartReader, PartWriter
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.frames import FrameReader, FrameWriter
from cellmesh.journal.pieces import MAX_PIECE_ITEMS, Journal, joined
from cellmesh.journal.records import Signed
from cellmesh.journal.revocations import MAX_REVOCATIONS

MAGIC = b"cellmesh bundle 2\n"
FORMAT_1_MAGIC = b"cellmesh bundle 1\n"
MAX_FORMAT_1_SIZE = 2**31
MAX_RUNS = 1_000_000
MAX_RUN_ID_SIZE = 1024
CHUNK_BYTES = 1024 * 1024

Source: TypeAlias = bytes | str | os.PathLike[str] | Iterable[bytes]
"""A bundle's bytes, the path of its file, or its bytes in chunks."""


class _Part(IntEnum):
    REVOCATIONS = 0
    RUN = 1
    PIECE = 2


class Heading(Struct, frozen=True):
    """What a verifier must know of a run before it reads the entries."""

    run: str
    first: bytes
    last: bytes
    """The bodies of its first and last entries."""
    redacted: bool
    anchor: Anchor | None = None

    @classmethod
    def of(cls, whole: Journal) -> Self:
        return cls(whole.run, whole.entries[0][0], whole.entries[-1][0], bool(whole.redacted), whole.anchor)


class BundleWriter:
    """It gives nothing until it has a megabyte or is finished. Past a limit it raises `Malformed`."""

    def __init__(self, revocations: Iterable[Signed] = ()) -> None:
        self._parts, frames = PartWriter(), FrameWriter(b"")
        frames.signed(sorted(set(revocations)))
        self._start = b"".join((MAGIC, *self._parts.add(_Part.REVOCATIONS, frames.parts)))
        self._heading: Heading | None = None
        self._runs = 0

    def add(self, heading: Heading, piece: Journal) -> Iterator[bytes]:
        """A run's pieces come in order and under one heading, and each child after its parent."""
        if heading is not self._heading:
            self._heading, self._runs, frames = heading, self._runs + 1, FrameWriter(b"")
            _check_count(self._runs)
            frames.sized(heading.run.encode())
            frames.sized(heading.first)
            frames.sized(heading.last)
            frames.number(heading.redacted)
            frames.sized(b"" if heading.anchor is None else heading.anchor.encode())
            yield from map(self._given, self._parts.add(_Part.RUN, frames.parts))
        yield from map(self._given, self._parts.add(_Part.PIECE, piece.fragments()))

    def finish(self) -> bytes:
        _check_count(self._runs)
        return self._given(self._parts.finish())

    def _given(self, data: bytes) -> bytes:
        data, self._start = self._start + data, b""
        return data


class AnchorCheck:
    """Whether every run has an anchor, from the chunks of a bundle as they pass. Raises `Malformed`."""

    def __init__(self) -> None:
        self._parts, self._to_skip, self.anchored = PartReader(), len(MAGIC), True

    def feed(self, chunk: bytes) -> None:
        for kind, content in self._parts.feed(chunk[self._to_skip :]):
            self.anchored &= kind != _Part.RUN or _heading(content).anchor is not None
        self._to_skip = max(0, self._to_skip - len(chunk))


def open_bundle(source: Source) -> tuple[list[Signed], Iterator[tuple[Heading, Journal]]]:
    """Its revocations and a stream of its pieces. Only `verify` checks them. Raises `Malformed`."""
    magic, rest = _split(chunks_of(source), len(MAGIC))
    if magic != FORMAT_1_MAGIC:
        FrameReader(magic, MAGIC)
    revocations, pieces = _format_1(rest) if magic == FORMAT_1_MAGIC else _format_2(rest)
    if len(revocations) > MAX_REVOCATIONS:
        raise Malformed(f"a bundle holds at most {MAX_REVOCATIONS:,} revocations")
    return revocations, _checked(pieces)


def by_run(pieces: Iterable[tuple[Heading, Journal]]) -> Iterator[tuple[Heading, Iterator[Journal]]]:
    for heading, pairs in groupby(pieces, itemgetter(0)):
        yield heading, map(itemgetter(1), pairs)


def read_bundle(source: Source) -> list[Journal]:
    """Whole journals, so all of it is in memory. Raises `Malformed`."""
    runs = by_run(open_bundle(source)[1])
    return [structs.replace(joined(pieces), anchor=run.anchor) for run, pieces in runs]


def reopenable(source: Source) -> Source:
    """Chunks, or a pipe, can be read only once, so they are kept in memory."""
    is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
    return source if is_file or isinstance(source, bytes) else list(chunks_of(source))


def chunks_of(source: Source) -> Iterator[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        yield from (bytes(source[at : at + CHUNK_BYTES]) for at in range(0, len(source), CHUNK_BYTES))
    elif isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            yield from iter(partial(file.read, CHUNK_BYTES), b"")
    else:
        yield from chain(source)  # Unlike the source itself, a chain is not closed with this generator.


def _split(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    start = b""
    while len(start) < size and (chunk := next(chunks, None)) is not None:
        start += chunk
    return start[:size], chain([start[size:]], chunks)


def _checked(pieces: Iterator[tuple[Heading, Journal]]) -> Iterator[tuple[Heading, Journal]]:
    seen: set[str] = set()
    heading, first, last, redacted = None, b"", b"", False
    for following, piece in pieces:
        if following is not heading:
            _check_end(heading, first, last, redacted)
            heading, first, redacted = following, piece.entries[0][0], False
            if heading.run in seen:
                raise Malformed(f"run {heading.run!r} is in the bundle twice")
            seen.add(heading.run)
            _check_count(len(seen))
        last, redacted = piece.entries[-1][0], redacted or bool(piece.redacted)
        yield following, piece
    _check_count(len(seen))
    _check_end(heading, first, last, redacted)


def _check_end(heading: Heading | None, first: bytes, last: bytes, redacted: bool) -> None:
    if heading is not None and (heading.first, heading.last, heading.redacted) != (first, last, redacted):
        raise Malformed(f"the heading of the run {heading.run!r} does not agree with its pieces")


def _format_2(chunks: Iterator[bytes]) -> tuple[list[Signed], Iterator[tuple[Heading, Journal]]]:
    parts = _parts(chunks)
    kind, content = next(parts, (None, b""))
    if kind != _Part.REVOCATIONS:
        raise Malformed("the bundle does not begin with its revocations")
    frames = FrameReader(content, b"", MAX_PIECE_ITEMS)
    revocations = frames.signed()
    frames.finish()
    return revocations, _pieces(parts)


def _parts(chunks: Iterator[bytes]) -> Iterator[tuple[int, memoryview]]:
    reader = PartReader()
    for chunk in chunks:
        yield from reader.feed(chunk)
    reader.finish()


def _pieces(parts: Iterator[tuple[int, memoryview]]) -> Iterator[tuple[Heading, Journal]]:
    heading, is_bare = None, False
    for kind, content in parts:
        if kind == _Part.RUN and not is_bare:
            heading, is_bare = _heading(content), True
        elif kind == _Part.PIECE and heading is not None:
            piece, is_bare = Journal.decode(heading.run, content), False
            content.release()
            yield heading, piece
        else:
            raise Malformed("a part of the bundle is unknown or out of order")
    if is_bare:
        raise Malformed("the bundle's last run has no entries")


def _heading(content: memoryview) -> Heading:
    frames = FrameReader(content, b"")
    run, first, last = _run_id(frames), frames.sized(), frames.sized()
    redacted, anchor = frames.number(), frames.sized()
    frames.finish()
    if redacted > 1:
        raise Malformed(f"the heading of the run {run!r} is damaged")
    return Heading(run, first, last, bool(redacted), Anchor.decode(anchor))


def _format_1(chunks: Iterator[bytes]) -> tuple[list[Signed], Iterator[tuple[Heading, Journal]]]:
    """It has a run's objects after all of its entries, so it is read whole, and each run is one piece."""
    held, size = [], len(FORMAT_1_MAGIC)
    for chunk in chunks:
        held.append(chunk)
        if (size := size + len(chunk)) > MAX_FORMAT_1_SIZE:
            raise Malformed(f"a bundle of format 1 is over the limit of {MAX_FORMAT_1_SIZE:,} bytes")
    frames, journals = FrameReader(b"".join(held), b""), []
    held.clear()
    _check_count(count := frames.number())
    for _ in range(count):
        run, signed, objects, redacted = _run_id(frames), frames.signed(), frames.objects(), frames.hashes()
        if not signed:
            raise Malformed(f"run {run!r} has no entries")
        journals.append(Journal(run, signed, objects, frozenset(redacted), Anchor.decode(frames.sized())))
    revocations = frames.signed()
    frames.finish()
    return revocations, ((Heading.of(journal), journal) for journal in journals)


def _run_id(frames: FrameReader) -> str:
    if len(name := frames.sized()) > MAX_RUN_ID_SIZE:
        raise Malformed(f"a run id is over the limit of {MAX_RUN_ID_SIZE:,} bytes")
    try:
        return name.decode()
    except UnicodeDecodeError:
        raise Malformed("a run id is not UTF-8") from None


def _check_count(runs: int) -> None:
    if not 0 < runs <= MAX_RUNS:
        raise Malformed(f"a bundle holds 1 to {MAX_RUNS:,} runs, not {runs:,}")
