"""Refusing a second store on one blob store, where it would overwrite and delete the first one's blobs.

A new store is told from the first by the id in the probes. A copy of a SQLite file has the same id, so it is
told by its path.
"""

import os
from contextlib import suppress
from pathlib import Path

from cellmesh.coordinator.runs import keys, marker, probes
from cellmesh.coordinator.runs.blobs import PROBE
from cellmesh.journal.store.addresses import open_store
from cellmesh.journal.store.contract import Blobs, Put, ReadOnly, Store, StoreError, Unavailable

STORE_FILES = "store-file/"
"""By blob store, the path of the file that uses it. Once that has changed, the blob store has the same note,
since earlier copies still have the old path."""


class Copied(StoreError):
    """A SQLite store shares a blob store with the file that it is a copy of."""


async def require_no_new_file(file: Path | None, blobs: Blobs) -> None:
    """Before a store is opened, which would make its file."""
    if file is None or os.path.exists(file):
        return
    if await _probes(blobs) and not os.path.exists(file):  # A cell that starts beside us may have made both.
        raise probes.Taken(f"there is no store at {file}, and {probes.taken(blobs)}")


async def require_own_blobs(store: Store, blobs: Blobs) -> None:
    """Before an unused store gets its marker."""
    if await has_anothers_blobs(store, blobs):
        raise probes.taken(blobs)


async def has_anothers_blobs(store: Store, blobs: Blobs) -> bool:
    """A store that names a probe is judged by that instead."""
    if await store.get(PROBE) is not None or not (names := await _probes(blobs)):
        return False
    found, _ = await marker.find(store)
    return found is None or any(probes.is_anothers(name, found.id) for name in names)


async def _probes(blobs: Blobs) -> list[str]:
    with suppress(StoreError):  # They are sought again before the blob store is adopted.
        return [name async for name in blobs.names(probes.FOLDER)]
    return []


async def require_original(store: Store, store_file: Path | None, blobs: Blobs, blobs_address: str) -> None:
    """A copy takes the place of an original that is gone, damaged or replaced."""
    if store_file is None:
        return
    file = _resolved(store_file)
    place = blobs_address.rstrip("/").encode() if "://" in blobs_address else _resolved(Path(blobs_address))
    item, noted = await store.get(key := STORE_FILES + keys.tag(place.hex())), None
    recorded = None if item is None else item.value
    with suppress(StoreError):
        noted = await blobs.get(key)
    for other in (noted, recorded):
        if other and other != file and await _is_twin(store, file, other):
            raise Copied(
                f"this store is a copy of {os.fsdecode(other)}, which needs the same blob store: delete "
                "that file if it is out of use, or give this one its own with `cellmesh blobs move FOLDER`"
            )
    with suppress(StoreError):  # A store on a full disk can still be read.
        if (noted or recorded or file) != file:
            await blobs.put(key, file)
    with suppress(Unavailable, ReadOnly):
        if recorded != file:
            await store.commit([Put(key, file)])


async def _is_twin(store: Store, file: bytes, other: bytes) -> bool:
    found, _ = await marker.find(store)
    with suppress(OSError, StoreError):
        if not os.path.samefile(other, file):
            twin = await open_store(os.fsdecode(other))
            try:
                return (await marker.find(twin))[0] == found
            finally:
                await twin.close()
    return False


def _resolved(path: Path) -> bytes:
    return os.fsencode(os.path.realpath(path.expanduser()))
