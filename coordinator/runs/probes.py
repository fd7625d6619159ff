"""Probe blobs, by which a process tells the mesh's blob store from another and from a copy of it.

A probe says where it was written. It counts at that address, and in that very folder under any other name.
Its name says which store wrote it, so that no second store adopts the blob store.
"""

import os
import socket

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.contract import Blobs, StoreError

FOLDER = "probe"


class Taken(StoreError):
    """A store may not adopt a blob store, since it would overwrite and delete another store's blobs."""


def taken(blobs: Blobs) -> Taken:
    return Taken(
        f"the blob store {blobs.address!r} belongs to another store: check the address in CELLMESH_STORE or "
        "`store`. To start afresh, delete the blob store, or name an empty one in CELLMESH_BLOBS. If its "
        "store is lost, restore a snapshot. With none, use `cellmesh blobs move --take-over ADDRESS`"
    )


class _Place(Struct, frozen=True):
    address: str
    inode: int | None
    host: str | None = None
    """A hash of its name, for a folder."""


def owner_of(name: str) -> str | None:
    """The id of the store that wrote a probe. An earlier release named none."""
    return name.partition(".")[2] or None


def is_anothers(name: str, owner: str | None) -> bool:
    return name.startswith(f"{FOLDER}/") and owner_of(name) not in (None, owner)


async def require_untaken(blobs: Blobs, owner: str | None) -> None:
    if any([is_anothers(name, owner) async for name in blobs.names(FOLDER)]):
        raise taken(blobs)


async def claim(blobs: Blobs, owner: str | None) -> str:
    """As `write`, but raises `Taken`. Of two stores that claim at once, at least one finds the other."""
    await require_untaken(blobs, owner)
    name = await write(blobs, owner)
    try:
        await require_untaken(blobs, owner)
    except Taken:
        await blobs.delete(name)
        raise
    return name


async def evict(blobs: Blobs, owner: str | None) -> None:
    """Any other store then finds that this is not its blob store."""
    for name in [name async for name in blobs.names(FOLDER) if owner_of(name) != owner]:
        await blobs.delete(name)


async def write(blobs: Blobs, owner: str | None) -> str:
    """Gives the name of a new probe."""
    name = f"{FOLDER}/{os.urandom(16).hex()}" + (f".{owner}" if owner else "")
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
