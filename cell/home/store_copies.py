"""Refusing a copy of a SQLite store that still names its original's blob store.

It would delete blobs that the original needs, and its marks would make the original seem restored.
"""

import os
from contextlib import suppress

from cellmesh.cell.home import marker
from cellmesh.cell.home.marker import Marker
from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.addresses import open_store
from cellmesh.journal.store.contract import Put, Store, StoreError, Unavailable

STORE_FILES = "store-file/"
"""By blob store, the path of the file that uses it."""


async def require_original(store: Store, found: Marker, address: str, blobs: str) -> None:
    """A copy takes the place of an original that is gone, damaged or replaced."""
    if "://" in address:
        return
    file = _resolved(address.removeprefix("sqlite:"))
    key = STORE_FILES + keys.tag((blobs.rstrip("/").encode() if "://" in blobs else _resolved(blobs)).hex())
    if (item := await store.get(key)) is not None:
        if item.value == file:
            return
        if await _is_twin(item.value, file, found):
            raise StoreError(
                f"this store is a copy of {os.fsdecode(item.value)}, which needs the same blob store: delete "
                "that file if it is out of use, or give this one its own with `cellmesh blobs move FOLDER`"
            )
    with suppress(Unavailable):  # A store on a full disk can still be read.
        await store.commit([Put(key, file)])


async def _is_twin(other: bytes, file: bytes, found: Marker) -> bool:
    with suppress(OSError, StoreError):
        if not os.path.samefile(other, file):
            store = await open_store(os.fsdecode(other))
            try:
                return (await marker.find(store))[0] == found
            finally:
                await store.close()
    return False


def _resolved(path: str) -> bytes:
    return os.fsencode(os.path.realpath(os.path.expanduser(path)))
