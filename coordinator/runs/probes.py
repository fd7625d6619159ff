"""Probe blobs, by which a process tells the mesh's blob store from another and from a copy of it.

A probe says where it was written. It counts at that address, and in that very folder under any other name.
"""

import os
import socket

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.contract import Blobs

FOLDER = "probe"


class _Place(Struct, frozen=True):
    address: str
    inode: int | None
    host: str | None = None
    """A hash of its name, for a folder."""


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


async def is_from_here(blobs: Blobs, name: str) -> bool:
    """Whether this host wrote it into this very folder, so that it cannot be a copy."""
    return await blobs.get(name) == await _here(blobs)


async def _here(blobs: Blobs) -> bytes:
    inode = await blobs.inode(FOLDER)
    host = None if inode is None else keys.tag(socket.gethostname())
    return msgspec.json.encode(_Place(blobs.address, inode, host))
