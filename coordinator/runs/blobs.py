"""The blob store as a mesh uses it: nothing is put where another cell could not read it.

The store names a probe blob. A process that cannot see the probe has another blob store than the mesh's, or
has lost its mount. That can change at any moment, so the probe is read before and after every write.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence

from cellmesh.coordinator.runs import clock, keys, marker, probes
from cellmesh.coordinator.runs.batches import Change, commit_each, limited
from cellmesh.journal.encryption import stable_hash
from cellmesh.journal.store.contract import (
    Blobs,
    Created,
    Delete,
    DeletePrefix,
    Item,
    Modified,
    Put,
    Store,
    StoreError,
    Unavailable,
    scan,
)

PROBE = "probe"
STRANGERS = "stranger/"
"""Serving cells that cannot see the probe, each with the time at which it last said so."""
KEPT = "blob/"
"""Blobs that the store holds itself, since the mesh had no shared blob store when they were written."""
PART_BYTES = 900 * 1024
"""A larger blob is kept in parts, `NAME~HASH/NUMBER`. `NAME~` is written last, and holds the hash."""
BLOBS_AT_ONCE = 16
"""Of a background job. Live runs need the same threads and connections."""

_ADVICE = (
    "check its mount, and give every cell and client the same folder or s3:// address in CELLMESH_BLOBS. "
    "A copy does not count until `cellmesh blobs move` has made it the mesh's blob store"
)
_COST = "finished runs and large values stay in the store"
FOREIGN = f"this blob store is not the one that the mesh uses, so {_COST}: {_ADVICE}"
APART = f"this blob store is not the one that the mesh uses, so archived runs cannot be read: {_ADVICE}"
"""For a client, whose blob store does not stop the cells from archiving."""
DIVIDED = f"a cell of this mesh has another blob store, so {_COST}: {_ADVICE}"
LOST = f"the mesh's blob store is no longer at this address: {_ADVICE}"
UNNAMED = (
    f"no blob store is named, so {_COST}, which grows: "
    "give every cell and client the same folder or s3:// address in CELLMESH_BLOBS"
)


def damaged(name: str) -> StoreError:
    return StoreError(f"the blob {name} has been changed or damaged: restore it from a backup")


def _not_read_back(name: str) -> Unavailable:
    return Unavailable(f"{name} did not read back as it was written: check the blob store")


class MeshBlobs:
    def __init__(self, store: Store, blobs: Blobs, *, named: bool = True) -> None:
        """Nothing is added to a blob store that is not `named`, but what it holds is read and deleted."""
        self._store, self.direct, self.named = store, blobs, named
        self._seen = self._renewed = False
        self._looks: dict[bytes, asyncio.Task[bool | StoreError]] = {}

    async def is_foreign(self) -> bool:
        return (probe := await self._store.get(PROBE)) is not None and not await self._sees(probe)

    async def is_seen(self) -> bool:
        """Whether the mesh has a blob store, and this is it."""
        return (probe := await self._store.get(PROBE)) is not None and await self._sees(probe)

    async def writable(self) -> bool:
        """Whether this is the mesh's blob store. The first to ask makes its own the mesh's.

        Raises `Taken` if that is another store's.
        """
        if not self.named:
            return False
        while (probe := await self._store.get(PROBE)) is None:
            name = await probes.claim(self.direct, await marker.store_id(self._store))
            await self._store.commit([Put(PROBE, name.encode())], [Created(PROBE, 0)])
        return await self._sees(probe)

    async def shared(self) -> bool:
        """Whether every cell can read what is put here."""
        return await self.writable() and not (await self._store.range(STRANGERS, limit=1)).items

    async def announce(self, cell: str) -> str | None:
        """Tell the mesh whether this cell shares its blob store. Gives what is wrong, if anything is."""
        await self.renew_probe()
        if await self.shared():
            return None
        key = STRANGERS + keys.tag(cell)
        if await self.is_foreign():
            await self._store.commit([Put(key, str(clock.now()).encode())])
            return FOREIGN
        await self._store.commit([Delete(key)])
        return None if await self.shared() else DIVIDED if self.named else UNNAMED

    async def renew_probe(self, *, if_from_elsewhere: bool = False) -> None:
        """Once for a cell, so that no earlier copy passes, even at the same path of another host."""
        if self._renewed or not self.named:
            return
        if (probe := await self._store.get(PROBE)) is None or not await self._sees(probe):
            return
        name, owner = probe.value.decode(), await marker.store_id(self._store)
        if (
            if_from_elsewhere
            and probes.owner_of(name) == owner
            and await probes.is_from_here(self.direct, name)
        ):
            self._renewed = True
            return
        name = await probes.write(self.direct, owner)
        if await self._sees(probe):  # Else the mount has dropped meanwhile.
            await self._store.commit([Put(PROBE, name.encode())], [Modified(PROBE, probe.modified)])
            self._renewed = True

    def lacks(self, name: str) -> StoreError:
        return StoreError(f"{name} is not in the blob store: restore it, or {_ADVICE}")

    async def put(self, name: str, data: bytes) -> None:
        """Into the blob store if the mesh shares it, else into the store."""
        if await self.shared():
            await self.direct.put(name, data)
            if not await self.is_foreign():
                return
            await self.direct.delete(name)
        await self._keep(name, data)

    async def place(self, name: str, data: bytes) -> None:
        """Into the mesh's blob store, and never into the store."""
        if not await self.writable():
            raise Unavailable(LOST)
        await self.direct.put(name, data)
        await self._require_seen()

    async def deposit(self, name: str, data: bytes) -> None:
        """For what is then deleted from the store. It returns only if the mesh's blob store has the data."""
        await self.place(name, data)
        if await self.direct.get(name) != data:
            raise _not_read_back(name)

    async def create(self, name: str, data: bytes) -> bool:
        """As `deposit`, unless another has taken the name."""
        if not await self.writable():
            raise Unavailable(LOST)
        is_written = await self.direct.swap(name, None, data)
        await self._require_seen()
        if await self.direct.get(name) == data:  # A request that was sent twice is refused the second time.
            return True
        if is_written:
            raise _not_read_back(name)
        return False

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """For a blob that was just sought in the blob store itself."""
        if await self.is_foreign():
            raise Unavailable(LOST)
        is_written = await self.direct.swap(name, old, new)
        await self._require_seen()
        return is_written

    async def get(self, name: str) -> bytes | None:
        """While a mount is away it raises `Unavailable`, so that nobody takes its blobs for lost."""
        if (data := await self.direct.get(name)) is not None or (data := await self._kept(name)) is not None:
            return data
        await self._require_seen()
        return await self.direct.get(name)

    async def names(self, folder: str) -> AsyncIterator[str]:
        """Of every blob under a folder, with those that the store holds. One may come twice."""
        async for name in self.direct.names(folder):
            yield name
        async for item in scan(self._store, f"{KEPT}{folder}/"):
            name, _, part = item.key.removeprefix(KEPT).partition("~")
            if not part:
                yield name

    async def delete(self, name: str) -> None:
        await self.direct.delete(name)
        await self._require_seen()
        if (await self._store.range(KEPT + name, limit=1)).items:
            await self._store.commit([Delete(KEPT + name), DeletePrefix(f"{KEPT}{name}~")])

    async def delete_folder(self, *folders: str) -> None:
        if folders:
            await limited(self.direct.delete_folder, folders, BLOBS_AT_ONCE)
            await self._require_seen()
            kept = await self._kept_in(folders)
            await commit_each(self._store, [Change([DeletePrefix(f"{KEPT}{folder}/")]) for folder in kept])

    async def occupied(self, folders: Sequence[str]) -> set[str]:
        """Those that may hold something, here or in the store."""
        found = await self.direct.occupied(folders)
        _, kept = await asyncio.gather(self._require_seen(), self._kept_in(folders))
        return found.union(kept)

    async def _kept_in(self, folders: Sequence[str]) -> list[str]:
        if not (await self._store.range(KEPT, limit=1)).items:
            return []
        pages = await self._store.ranges([f"{KEPT}{folder}/" for folder in folders])
        return [folder for folder, page in zip(folders, pages, strict=True) if page.items]

    async def _sees(self, probe: Item) -> bool:
        """Tasks that ask in one turn of the loop share a look, which begins after they have all asked."""
        if (look := self._looks.get(probe.value)) is None:
            look = self._looks[probe.value] = asyncio.create_task(self._look(probe.value))
        if isinstance(found := await asyncio.shield(look), StoreError):
            raise type(found)(*found.args)
        self._seen |= found
        return found

    async def _look(self, probe: bytes) -> bool | StoreError:
        del self._looks[probe]
        try:
            return await probes.is_original(self.direct, probe.decode())
        except StoreError as error:
            return error

    async def _require_seen(self) -> None:
        if self._seen and await self.is_foreign():
            raise Unavailable(LOST)

    async def _keep(self, name: str, data: bytes) -> None:
        if len(data) <= PART_BYTES:
            await self._store.commit([Put(KEPT + name, data)])
            return
        address = stable_hash(data).hex()
        for number, start in enumerate(range(0, len(data), PART_BYTES)):
            part = Put(f"{KEPT}{name}~{address}/{number:06d}", data[start : start + PART_BYTES])
            await self._store.commit([part])
        await self._store.commit([Put(f"{KEPT}{name}~", address.encode())])

    async def _kept(self, name: str) -> bytes | None:
        if (whole := await self._store.get(KEPT + name)) is not None:
            return whole.value
        if (head := await self._store.get(f"{KEPT}{name}~")) is None:
            return None
        address = head.value.decode()
        data = b"".join([part.value async for part in scan(self._store, f"{head.key}{address}/")])
        return data if stable_hash(data).hex() == address else None  # Else it was deleted meanwhile.
