"""One file with a mesh's whole ledger and all of its runs. It is written and read as a stream of parts."""

from collections import deque
from collections.abc import Iterator
from enum import IntEnum
from typing import BinaryIO

from cellmesh.journal.admin import MAX_RECORD_SIZE
from cellmesh.journal.attestations import MAX_ATTESTATION_SIZE
from cellmesh.journal.bundles import CHUNK_BYTES
from cellmesh.journal.certificates import MAX_CERTIFICATE_SIZE
from cellmesh.journal.checkpoints import MAX_NOTE_SIZE
from cellmesh.journal.encoding import HASH_SIZE, Malformed
from cellmesh.journal.frames import LENGTH_SIZE, FrameReader

MAGIC = b"cellmesh export 2\n"
FORMAT_1_MAGIC = b"cellmesh export 1\n"
MAX_LEAF_SIZE = 4096


class Part(IntEnum):
    """In the order in which they come."""

    REVOCATION = 0
    """Its body, then its signature."""
    CERTIFICATE = 1
    """Of each key that has signed a checkpoint."""
    CHECKPOINT = 2
    ATTESTATION = 8
    LEAF = 3
    WITHHELD = 7
    """Among the leaves, in a tenant's export: the hash of one that is another tenant's."""
    ADMIN = 6
    """An admin record: its body, then its signature."""
    BUNDLE = 4
    """In chunks, each a part, of which the last and no other is empty. Format 1 had it in one part."""
    END = 5


_PLACES = {part: place for place, part in enumerate(Part)}
_PLACES[Part.WITHHELD] = _PLACES[Part.LEAF]
_LIMITS = {
    Part.REVOCATION: MAX_CERTIFICATE_SIZE,
    Part.CERTIFICATE: MAX_CERTIFICATE_SIZE,
    Part.CHECKPOINT: MAX_NOTE_SIZE,
    Part.ATTESTATION: MAX_ATTESTATION_SIZE,
    Part.LEAF: MAX_LEAF_SIZE,
    Part.WITHHELD: HASH_SIZE,
    Part.ADMIN: MAX_RECORD_SIZE,
    Part.BUNDLE: 2 ** (8 * LENGTH_SIZE),
    Part.END: 0,
}


def framed(part: Part, data: bytes = b"") -> bytes:
    return bytes([part]) + len(data).to_bytes(LENGTH_SIZE) + data


def read_parts(file: BinaryIO, magic: bytes = b"") -> Iterator[tuple[Part, Iterator[bytes]]]:
    """All but the end, each in chunks. What is not taken of one is passed over. Raises `Malformed`.

    `magic` is the file's first line, if that has been read.
    """
    if is_chunked := (magic := magic or file.read(len(MAGIC))) != FORMAT_1_MAGIC:
        FrameReader(magic, MAGIC)
    part, size = _header(file, Part.REVOCATION, Part.END)
    while part is not Part.END:
        yield part, (chunks := _chunks(file, size, is_chunked and part is Part.BUNDLE))
        deque(chunks, maxlen=0)
        part, size = _header(file, part, Part.END)
    if file.read(1):
        raise Malformed("bytes follow the end of the export")


def _header(file: BinaryIO, earliest: Part, latest: Part) -> tuple[Part, int]:
    header = _take(file, 1 + LENGTH_SIZE)
    if header[0] not in _PLACES or not _PLACES[earliest] <= _PLACES[Part(header[0])] <= _PLACES[latest]:
        raise Malformed("a part of the export is unknown or out of order")
    part, size = Part(header[0]), int.from_bytes(header[1:])
    if size > _LIMITS[part]:
        raise Malformed(f"a {part.name.lower()} of {size:,} bytes is over the limit of {_LIMITS[part]:,}")
    return part, size


def _chunks(file: BinaryIO, size: int, goes_on: bool) -> Iterator[bytes]:
    while size:
        for start in range(0, size, CHUNK_BYTES):
            yield _take(file, min(CHUNK_BYTES, size - start))
        size = _header(file, Part.BUNDLE, Part.BUNDLE)[1] if goes_on else 0


def _take(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise Malformed("the export is cut short")
    return data
