"""One file with a mesh's whole ledger and all of its runs. It is written and read as a stream of parts."""

from collections.abc import Iterator
from enum import IntEnum
from typing import BinaryIO

from cellmesh.journal.bundles import MAX_BUNDLE_SIZE
from cellmesh.journal.certificates import MAX_CERTIFICATE_SIZE
from cellmesh.journal.checkpoints import MAX_NOTE_SIZE
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.frames import LENGTH_SIZE, FrameReader

MAGIC = b"cellmesh export 1\n"
MAX_LEAF_SIZE = 2048


class Part(IntEnum):
    """In the order in which they come."""

    REVOCATION = 0
    """Its body, then its signature."""
    CERTIFICATE = 1
    """Of each key that has signed a checkpoint."""
    CHECKPOINT = 2
    LEAF = 3
    BUNDLE = 4
    END = 5


_LIMITS = {
    Part.REVOCATION: MAX_CERTIFICATE_SIZE,
    Part.CERTIFICATE: MAX_CERTIFICATE_SIZE,
    Part.CHECKPOINT: MAX_NOTE_SIZE,
    Part.LEAF: MAX_LEAF_SIZE,
    Part.BUNDLE: MAX_BUNDLE_SIZE,
    Part.END: 0,
}


def write_part(file: BinaryIO, part: Part, data: bytes = b"") -> None:
    file.write(bytes([part]) + len(data).to_bytes(LENGTH_SIZE))
    file.write(data)


def read_parts(file: BinaryIO) -> Iterator[tuple[Part, bytes]]:
    """All but the end. Raises `Malformed`."""
    FrameReader(file.read(len(MAGIC)), MAGIC)
    part = Part.REVOCATION
    while True:
        header = _take(file, 1 + LENGTH_SIZE)
        if not part <= header[0] <= Part.END:
            raise Malformed("a part of the export is unknown or out of order")
        part, size = Part(header[0]), int.from_bytes(header[1:])
        if size > _LIMITS[part]:
            raise Malformed(f"a {part.name.lower()} of {size:,} bytes is over the limit of {_LIMITS[part]:,}")
        if part is Part.END:
            break
        yield part, _take(file, size)
    if file.read(1):
        raise Malformed("bytes follow the end of the export")


def _take(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise Malformed("the export is cut short")
    return data
