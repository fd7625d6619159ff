"""Refusing a second store on one blob store, where it would overwrite and delete the first one's blobs.

A new store is told from the first by the id in the probes. A copy has the same id, so it is told by where it
is: the path of a SQLite file, or the cluster and namespace in etcd.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from cellmesh.coordinator.runs import keys, marker, probes
from cellmesh.coordinator.runs.blobs import PROBE, MeshBlobs
from cellmesh.journal.store.addresses import open_store
from cellmesh.journal.store.contract import (
    Blobs,
    DeletePrefix,
    Put,
    ReadOnly,
    Store,
    StoreError,
    Unavailable,
    scan,
)

if TYPE_CHECKING:
    from cellmesh.journal.store.etcd.store import EtcdStore

STORE_FILES = "store-file/"
"""By blob store, where the store is that uses it. Once that has changed, the blob store has the same note,
since earlier copies still have the old place."""
ETCD = b"etcd cluster "


class Copied(StoreError):
    """A store shares a blob store with the one that it is a copy of."""


class OtherCluster(Copied):
    """Only its operator knows whether the original is gone or just out of reach."""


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


async def require_original(
    store: Store, file: Path | None, blobs: Blobs, blobs_address: str, *, take_over: bool = False
) -> None:
    """Of a store as it was opened. A copy takes the place of a SQLite file that is gone, damaged or replaced,
    and with `take_over` that of a store in etcd."""
    here = _resolved(file) if file else ETCD + (await cast("EtcdStore", store).place()).encode()
    place = blobs_address.rstrip("/").encode() if "://" in blobs_address else _resolved(Path(blobs_address))
    found, _ = await marker.find(store)
    prefix = STORE_FILES + (f"{found.copy}/" if found and found.copy else "")  # `store move` makes no copy.
    item, noted = await store.get(key := prefix + keys.tag(place.hex())), None
    recorded = None if item is None else item.value
    with suppress(StoreError):
        noted = await blobs.get(key)
    if file:
        await _require_no_twin(found, here, noted, recorded)
    elif take_over:
        await store.commit([DeletePrefix(prefix)])
        item = None
    else:
        await _require_cluster(store, blobs, prefix, here, noted or recorded)
    with suppress(StoreError):  # A store on a full disk can still be read.
        if (noted or recorded or here) != here:
            await blobs.put(key, here)
    with suppress(Unavailable, ReadOnly):
        if item is None or recorded != here:
            await store.commit([Put(key, here)])


async def _require_cluster(store: Store, blobs: Blobs, prefix: str, here: bytes, known: bytes | None) -> None:
    users = [known] if known else []
    with suppress(StoreError):
        if not known and await MeshBlobs(store, blobs).is_seen():  # The same folder, under another path.
            users = [item.value async for item in scan(store, prefix)]
    if here not in users and (other := next((each for each in users if each.startswith(ETCD)), None)):
        raise OtherCluster(
            f"this store, in the {here.decode()}, is a copy of that in the {other.decode()}, which needs the "
            "same blob store. If that store is gone for good, run `cellmesh recover --take-over`. Otherwise "
            "give this one its own with `cellmesh blobs move ADDRESS`"
        )


async def _require_no_twin(found: marker.Marker | None, file: bytes, *others: bytes | None) -> None:
    for other in others:
        if other and other != file and await _is_twin(found, file, other):
            raise Copied(
                f"this store is a copy of {os.fsdecode(other)}, which needs the same blob store: delete "
                "that file if it is out of use, or give this one its own with `cellmesh blobs move FOLDER`"
            )


async def _is_twin(found: marker.Marker | None, file: bytes, other: bytes) -> bool:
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
