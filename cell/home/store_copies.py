"""Refusing a second store on one blob store, where it would overwrite and delete the first one's blobs.

A new store is told from the first by the id in the probes. A copy has the same id, so it is told by where it
is: the path of a SQLite file, or the cluster and namespace in etcd.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from msgspec import Struct, msgpack

from cellmesh.coordinator.runs import keys, marker, marks, probes
from cellmesh.coordinator.runs.blobs import PROBE, MeshBlobs
from cellmesh.journal.store.addresses import open_store
from cellmesh.journal.store.contract import (
    Blobs,
    Modified,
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
"""By blob store, where the store is that uses it. The blob store has the same note, since earlier copies
still have the old place: of etcd always, and of a file once that has moved."""
ETCD = b"etcd cluster "
BRANCH = "branch"


class _Branch(Struct, frozen=True):
    name: str
    """Empty in the original."""
    place: bytes
    move: str | None
    """The marker's `copy`. A store that `store move` has put elsewhere is still the original."""


class Copied(StoreError):
    """A store shares a blob store with the one that it is a copy of."""


class OtherCluster(Copied):
    """Only its operator knows whether the original is gone or just out of reach."""

    def __init__(self, here: str, other: str, blobs: Blobs) -> None:
        self.other = other
        super().__init__(
            f"this store, in the {here}, is a copy or a predecessor of that in the {other}, which has the "
            f"blob store {blobs.address!r}. Check the address in CELLMESH_STORE or `store`. To use both, "
            "give this one its own with `cellmesh blobs move ADDRESS`. Only if that store is gone for good, "
            "run `cellmesh recover --take-over`, which shuts it out"
        )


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
    here = await _place(store, file)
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
        for each in {key, *[name async for name in blobs.names(prefix.rstrip("/"))]}:  # For every path to it.
            await blobs.put(each, here)
            await store.commit([Put(each, here)])
        return
    else:
        await _require_cluster(store, blobs, prefix, here, noted or recorded)
    with suppress(StoreError):  # A store on a full disk can still be read.
        if (noted or recorded or here) != here:
            await blobs.put(key, here)
        elif not (file or noted) and await MeshBlobs(store, blobs).is_seen():
            await blobs.swap(key, None, here)  # So that a take-over finds this path.
    with suppress(Unavailable, ReadOnly):
        if recorded != here:
            await store.commit([Put(key, here)])


async def branch(store: Store, found: marker.Marker, file: Path | None, home_file: Path) -> str:
    """Tells a copy's high-water marks from its original's, in a home that opens both.

    A copy takes a branch of its own when it is first opened. It then counts as restored, since its original
    may have gone on with its runs. The home's own file has its marks to itself.
    """
    here, item = await _place(store, file), await store.get(BRANCH)
    last = None if item is None else msgpack.decode(item.value, type=_Branch)
    name, writes = last.name if last else "", []
    was = last.place if last and last.move == found.copy else here
    if was != here and (file is None or (here != _resolved(home_file) and await _is_twin(found, here, was))):
        name, writes = keys.tag(here.hex()), [await marks.declaration(store)]
    if (now := _Branch(name, here, found.copy)) != last:
        with suppress(ReadOnly, *[Unavailable] * (not writes)):
            writes.append(Put(BRANCH, msgpack.encode(now)))
            await store.commit(writes, [Modified(BRANCH, item.modified if item else 0)])
    return name


async def _place(store: Store, file: Path | None) -> bytes:
    return _resolved(file) if file else ETCD + (await cast("EtcdStore", store).place()).encode()


async def _require_cluster(store: Store, blobs: Blobs, prefix: str, here: bytes, known: bytes | None) -> None:
    users = [known] if known else []
    with suppress(StoreError):
        if not known and await MeshBlobs(store, blobs).is_seen():  # The same folder, under another path.
            users = [item.value async for item in scan(store, prefix)]
    if here not in users and (other := next((each for each in users if each.startswith(ETCD)), None)):
        raise OtherCluster(here.decode(), other.decode(), blobs)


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
