"""The blob store as a mesh uses it: nothing is put where another cell could not read it.

The store names a probe blob. A process that cannot see the probe has another blob store than the mesh's.
"""

import os

from cellmesh.coordinator.driver import clock, keys
from cellmesh.journal.store.contract import Blobs, Created, Delete, DeletePrefix, Put, Store, StoreError

PROBE = "probe"
STRANGERS = "stranger/"
"""Serving cells that cannot see the probe, each with the time at which it last said so."""
KEPT = "blob/"
MAX_KEPT_BYTES = 900 * 1024
"""The largest blob that the store itself takes while the blob store is not shared."""

_ADVICE = "give every cell and client the same folder or s3:// address in CELLMESH_BLOBS"
_COST = f"no run is archived, and a value over {MAX_KEPT_BYTES // 1024} KiB is refused"
FOREIGN = f"this blob store is not the one that the mesh uses, so {_COST}: {_ADVICE}"
APART = f"this blob store is not the one that the mesh uses, so archived runs cannot be read: {_ADVICE}"
"""For a client, whose blob store does not stop the cells from archiving."""
DIVIDED = f"a cell of this mesh has another blob store, so {_COST}: {_ADVICE}"


class MeshBlobs:
    def __init__(self, store: Store, blobs: Blobs) -> None:
        self._store = store
        self.direct = blobs
        """For a writer that has just asked whether they are `shared`."""
        self._seen = False

    async def is_foreign(self) -> bool:
        if self._seen or (probe := await self._store.get(PROBE)) is None:
            return False
        self._seen = await self.direct.get(probe.value.decode()) is not None
        return not self._seen

    async def shared(self) -> bool:
        """Whether every cell can read what is put here. The first to ask makes its blob store the mesh's."""
        if not self._seen and await self._store.get(PROBE) is None:
            name = f"probe/{os.urandom(16).hex()}"
            await self.direct.put(name, b"")
            await self._store.commit([Put(PROBE, name.encode())], [Created(PROBE, 0)])
        return not await self.is_foreign() and not (await self._store.range(STRANGERS, limit=1)).items

    async def announce(self, cell: str) -> str | None:
        """Tell the mesh whether this cell shares its blob store. Gives what is wrong, if anything is."""
        if await self.shared():
            return None
        key = STRANGERS + keys.tag(cell)
        if await self.is_foreign():
            await self._store.commit([Put(key, str(clock.now()).encode())])
            return FOREIGN
        await self._store.commit([Delete(key)])
        return None if await self.shared() else DIVIDED

    def lacks(self, name: str) -> StoreError:
        return StoreError(f"{name} is not in the blob store: restore it, or {_ADVICE}")

    async def put(self, name: str, data: bytes) -> None:
        if await self.shared():
            await self.direct.put(name, data)
        elif len(data) <= MAX_KEPT_BYTES:
            await self._store.commit([Put(KEPT + name, data)])
        else:
            raise StoreError(
                f"a value of {len(data):,} bytes is over the limit of {MAX_KEPT_BYTES:,} for a mesh that "
                f"does not share one blob store: {_ADVICE}"
            )

    async def get(self, name: str) -> bytes | None:
        if (data := await self.direct.get(name)) is not None:
            return data
        kept = await self._store.get(KEPT + name)
        return None if kept is None else kept.value

    async def delete(self, name: str) -> None:
        await self.direct.delete(name)
        if await self._store.get(KEPT + name) is not None:
            await self._store.commit([Delete(KEPT + name)])

    async def delete_folder(self, folder: str) -> None:
        await self.direct.delete_folder(folder)
        if (await self._store.range(f"{KEPT}{folder}/", limit=1)).items:
            await self._store.commit([DeletePrefix(f"{KEPT}{folder}/")])
