"""Refusing a second store on one blob store, where it would overwrite and delete the first one's blobs.

A new store is told from the first by the id in the probes. A copy has the same id, so it is told by where it
is: the path of a SQLite file, or the cluster and namespace in etcd.
"""

import os
from contextlib import suppress
from os.path import isabs as _is_file
from pathlib import Path
from typing import NamedTuple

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

STORE_FILES = "store-file/"
"""By blob store, where the store is that uses it. The blob store has the same note, since earlier copies
still have the old place: of etcd always, and of a file once that has moved."""
BRANCH = "branch"


class Located(NamedTuple):
    store: Store
    marker: marker.Marker | None
    place: bytes


class _Branch(Struct, frozen=True):
    name: str
    """Empty in the original."""
    place: bytes
    """Where it was last opened. A refused copy changes this, and keeps its original's in `STORE_FILES`."""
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


async def locate(store: Store) -> Located:
    return Located(store, (await marker.find(store))[0], await store.place())


async def require_original(this: Located, blobs: Blobs, address: str) -> None:
    """A copy takes the place of a SQLite file that is gone, damaged or replaced."""
    store, here, key = this.store, this.place, _key(this, address)
    item, noted = await store.get(key), None
    recorded = None if item is None else item.value
    with suppress(StoreError):
        noted = await blobs.get(key)
    if _is_file(here):
        await _require_no_twin(this, noted, recorded)
    else:
        await _require_cluster(this, blobs, noted or recorded)
    with suppress(StoreError):  # A store on a full disk can still be read.
        if (noted or recorded or here) != here:
            await blobs.put(key, here)
        elif not (_is_file(here) or noted) and await MeshBlobs(store, blobs).is_seen():
            await blobs.swap(key, None, here)  # So that a take-over finds this path.
    with suppress(Unavailable, ReadOnly):
        if recorded != here:
            await store.commit([Put(key, here)])


async def take_over(this: Located, blobs: Blobs, address: str) -> None:
    """Take the place of a store in etcd, for every path to the blob store. A file must really be gone."""
    if _is_file(this.place):
        await require_original(this, blobs, address)
        return
    for key in {_key(this, address), *[name async for name in blobs.names(_prefix(this).rstrip("/"))]}:
        await blobs.put(key, this.place)
        await this.store.commit([Put(key, this.place)])


async def branch(this: Located, home_file: Path) -> str:
    """Tells a copy's high-water marks from its original's, in a home that opens both.

    A copy takes a branch of its own when it is first opened. It then counts as restored, since its original
    may have gone on with its runs. The home's own file has its marks to itself.
    """
    store, found, here = this
    item, move = await store.get(BRANCH), found.copy if found else None
    last = None if item is None else msgpack.decode(item.value, type=_Branch)
    name, writes = last.name if last else "", []
    was = last.place if last and last.move == move else here
    if was != here and (not _is_file(here) or (here != _resolved(home_file) and await _is_twin(this, was))):
        name, writes = keys.tag(here.hex()), [await marks.declaration(store)]
    if (now := _Branch(name, here, move)) != last:
        with suppress(ReadOnly, *[Unavailable] * (not writes)):
            writes.append(Put(BRANCH, msgpack.encode(now)))
            await store.commit(writes, [Modified(BRANCH, item.modified if item else 0)])
    return name


def _prefix(this: Located) -> str:
    """`store move` makes no copy."""
    return STORE_FILES + (f"{this.marker.copy}/" if this.marker and this.marker.copy else "")


def _key(this: Located, address: str) -> str:
    blobs = address.rstrip("/").encode() if "://" in address else _resolved(Path(address))
    return _prefix(this) + keys.tag(blobs.hex())


async def _require_cluster(this: Located, blobs: Blobs, known: bytes | None) -> None:
    users = [known] if known else []
    with suppress(StoreError):
        if not known and await MeshBlobs(this.store, blobs).is_seen():  # The same folder, under another path.
            users = [item.value async for item in scan(this.store, _prefix(this))]
    if this.place not in users and (other := next((each for each in users if not _is_file(each)), None)):
        raise OtherCluster(this.place.decode(), other.decode(), blobs)


async def _require_no_twin(this: Located, *others: bytes | None) -> None:
    for other in others:
        if other and other != this.place and await _is_twin(this, other):
            raise Copied(
                f"this store is a copy of {os.fsdecode(other)}, which needs the same blob store: delete "
                "that file if it is out of use, or give this one its own with `cellmesh blobs move FOLDER`"
            )


async def _is_twin(this: Located, other: bytes) -> bool:
    with suppress(OSError, StoreError):
        if not os.path.samefile(other, this.place):
            twin = await open_store(os.fsdecode(other))
            try:
                return (await marker.find(twin))[0] == this.marker
            finally:
                await twin.close()
    return False


def _resolved(path: Path) -> bytes:
    return os.fsencode(os.path.realpath(path.expanduser()))
