"""Noticing a copy of a SQLite store that still names its original's blob store."""

import os
from contextlib import suppress

from cellmesh.cell.config import Config
from cellmesh.cell.home import marker
from cellmesh.cell.home.connect import blobs_address, store_address
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.contract import Put, Store

STORE_FILES = "store-file/"
"""By blob store, the path of the file that uses it."""


async def original(store: Store, home: Home, config: Config) -> str | None:
    """The file that this one was copied from, if that is still there. Otherwise this one takes its place."""
    address, (blobs, _) = store_address(home, config), blobs_address(home, config)
    if "://" in address:
        return None
    file = _resolved(address.removeprefix("sqlite:"))
    place = blobs.rstrip("/").encode() if "://" in blobs else _resolved(blobs)
    # `store move` leaves the old file behind, and that no longer uses the blob store.
    found, _ = await marker.find(store)
    key = STORE_FILES + keys.tag(place.hex(), found and found.copy)
    if (item := await store.get(key)) is not None:
        with suppress(OSError):
            return None if os.path.samefile(item.value, file) else os.fsdecode(item.value)
    await store.commit([Put(key, file)])
    return None


def _resolved(path: str) -> bytes:
    return os.fsencode(os.path.realpath(os.path.expanduser(path)))
