"""What one commit stores under one key: some entries and their objects."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from cellmesh.journal.chain import SPILL_SIZE, Link
from cellmesh.journal.frames import FrameReader, FrameWriter
from cellmesh.journal.records import Signed

MAGIC = b"cellmesh segment 1\n"


class Segment(Struct, frozen=True):
    entries: list[Signed]
    objects: dict[bytes, bytes]
    spilled: list[bytes]
    """The hashes of the objects that are in the blob store."""


class Packed(NamedTuple):
    data: bytes
    spilled: dict[bytes, bytes]
    """By hash, the objects that must be durable in the blob store before `data` is committed."""


def pack(links: Sequence[Link], signed: Sequence[Signed] = ()) -> Packed:
    """`signed` are the links' entries, unless each has a signature of its own."""
    kept: dict[bytes, bytes] = {}
    spilled: dict[bytes, bytes] = {}
    for link in links:
        for address, data in link.objects.items():
            (spilled if len(data) > SPILL_SIZE else kept)[address] = data
    frames = FrameWriter(MAGIC)
    frames.signed(signed or [link.signed for link in links])
    frames.objects(kept)
    frames.hashes(spilled)
    return Packed(frames.finish(), spilled)


def unpack(data: bytes) -> Segment:
    """Raises `Malformed`. Checking the entries and objects is a reader's job."""
    frames = FrameReader(data, MAGIC)
    segment = Segment(frames.signed(), frames.objects(), frames.hashes())
    frames.finish()
    return segment
