"""What one commit stores under one key: some entries and their objects."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec import Struct

from cellmesh.journal.frames import LENGTH_SIZE, FrameReader, FrameWriter
from cellmesh.journal.records import Signed

MAGIC = b"cellmesh segment 2\n"
FORMAT_1_MAGIC = b"cellmesh segment 1\n"
BLOB_ID_SIZE = 16
SPILL_HEADER_SIZE = LENGTH_SIZE + BLOB_ID_SIZE

_NO_OBJECTS = bytes(LENGTH_SIZE)


class Spill(NamedTuple):
    """Where an object is that a segment does not hold whole."""

    size: int
    blob: bytes
    difference: bytes = b""
    """The object, compressed against what the blob holds. Empty if that is the object itself."""


class Segment(Struct, frozen=True):
    entries: list[Signed]
    objects: dict[bytes, bytes]
    spilled: dict[bytes, Spill] = {}

    @property
    def size(self) -> int:
        """With all its objects in memory."""
        held = sum(map(len, self.objects.values())) + sum(len(body) for body, _ in self.entries)
        return held + sum(spill.size for spill in self.spilled.values())


def pack(
    entries: Collection[Signed], objects: Mapping[bytes, bytes], spilled: Mapping[bytes, Spill] | None = None
) -> bytes:
    frames = FrameWriter(MAGIC)
    frames.signed(entries, compact=True)
    frames.objects(objects)
    if not spilled:
        return b"".join(frames.parts) + _NO_OBJECTS
    spills = spilled.items()
    frames.objects({key: size.to_bytes(LENGTH_SIZE) + blob + rest for key, (size, blob, rest) in spills})
    return frames.finish()


def unpack(data: bytes) -> Segment:
    """Raises `Malformed`. Checking the entries and objects is a reader's job."""
    frames = FrameReader(data, MAGIC)
    segment = Segment(frames.signed(compact=True), frames.objects())
    for address, spill in frames.objects().items():
        size, blob = int.from_bytes(spill[:LENGTH_SIZE]), spill[LENGTH_SIZE:SPILL_HEADER_SIZE]
        segment.spilled[address] = Spill(size, blob, spill[SPILL_HEADER_SIZE:])
    frames.finish()
    return segment


def unpack_format_1(data: bytes) -> tuple[list[Signed], dict[bytes, bytes], list[bytes]]:
    """Its entries, its objects, and the hashes of those that are in the blob store. Raises `Malformed`."""
    frames = FrameReader(data, FORMAT_1_MAGIC)
    found = frames.signed(), frames.objects(), frames.hashes()
    frames.finish()
    return found
