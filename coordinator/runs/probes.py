"""Probe blobs, by which a process tells the mesh's blob store from another and from a copy of it.

A probe says where it was written. It counts at that address, and in that very folder under any other name.
"""

import os

import msgspec
from msgspec import Struct

from cellmesh.journal.store.contract import Blobs

FOLDER = "probe"


class _Place(Struct, frozen=True):
    address: str
    inode: int | None


async def write(blobs: Blobs) -> str:
    """Gives the name of a new probe."""
    name = f"{FOLDER}/{os.urandom(16).hex()}"
    await blobs.put(name, b"")  # This makes the folder.
    await blobs.put(name, await _here(blobs))
    return name


async def adopt(blobs: Blobs) -> None:
    """Make the probes that were copied here count."""
    here = await _here(blobs)
    for name in [name async for name in blobs.names(FOLDER)]:
        await blobs.put(name, here)


async def is_original(blobs: Blobs, name: str) -> bool:
    if not (data := await blobs.get(name)):
        return data is not None  # A probe of format 1 is empty.
    try:
        place = msgspec.json.decode(data, type=_Place)
    except msgspec.DecodeError:
        return False
    if place.address == blobs.address:
        return True
    return place.inode is not None and place.inode == await blobs.inode(FOLDER)


async def _here(blobs: Blobs) -> bytes:
    return msgspec.json.encode(_Place(blobs.address, await blobs.inode(FOLDER)))
