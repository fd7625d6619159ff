"""Refusing a second store on one blob store, where it would overwrite and delete the first one's blobs.

A new store is told from the first by the id in the probes. A copy of a SQLite file has the same id, so it is
told by its path.
"""

import os
from contextlib import suppress

from cellmesh.cell.home import marker
from cellmesh.cell.home.marker import Marker
from cellmesh.coordinator.runs import keys, probes
from cellmesh.coordinator.runs.blobs import PROBE
from cellmesh.journal.store.addresses import open_store, sqlite_file
from cellmesh.journal.store.contract import Blobs, Put, Store, StoreError, Unavailable

STORE_FILES = "store-file/"
"""By blob store, the path of the file that uses it."""


async def require_no_new_file(address: str, blobs: Blobs) -> None:
    """Before a store is opened, which would make its file."""
    if "://" in address or os.path.exists(file := sqlite_file(address)):
        return
    if await _probes(blobs) and not os.path.exists(file):  # A cell that starts beside us may have made both.
        raise probes.taken(blobs)


async def require_own_blobs(store: Store, blobs: Blobs) -> None:
    """Before an unused store gets its marker. A store that names a probe is judged by that instead."""
    if await store.get(PROBE) is None and (names := await _probes(blobs)):
        found, _ = await marker.find(store)
        if found is None or any(probes.is_anothers(name, found.id) for name in names):
            raise probes.taken(blobs)


async def _probes(blobs: Blobs) -> list[str]:
    with suppress(StoreError):  # They are sought again before the blob store is adopted.
        return [name async for name in blobs.names(probes.FOLDER)]
    return []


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
