"""Wrapping every stored data key to its level's current key, while cells run. No ciphertext changes.

Each value and blob is replaced on the condition that it is as it was read. Some S3 servers ignore that, so a
blob that is deleted meanwhile could come back. A note in the store outlasts a crash, and has that undone.
"""

from contextlib import suppress
from functools import partial

from msgspec import Struct

from cellmesh.coordinator.lifecycle import admin_copies
from cellmesh.coordinator.runs import archives, attempt_logs, keys, volumes
from cellmesh.coordinator.runs.batches import batches, each
from cellmesh.coordinator.runs.blobs import APART
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Locked
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, StoreError, Unavailable, scan

KEYS_AT_ONCE = 64
NOTES = "rewrapping/"
"""Followed by the key of a record. The value is the blob that it named."""


class Rewrapped(Struct):
    count: int = 0
    unreadable: list[str] = []
    """Each with its cause. They are left as they are."""


async def rewrap(storage: Storage) -> Rewrapped:
    """One pass over the store and the blobs that it names. Safe to repeat."""
    rewrapping = _Rewrapping(storage)
    await _require_blobs(storage)
    async for note in scan(storage.store, NOTES):
        await rewrapping.settle(note.key, note.value.decode())
    async for items in batches(scan(storage.store, ""), KEYS_AT_ONCE):
        await each(rewrapping.item, items)
    async for ids in batches(storage.archives.volumes.ids(), volumes.VOLUMES_AT_ONCE):
        await each(rewrapping.volume, ids)
    async for names in batches(storage.blobs.direct.names(admin_copies.FOLDER), KEYS_AT_ONCE):
        await each(rewrapping.admin_copy, names)
    await storage.store.mover.purge()
    await _require_blobs(storage)
    return rewrapping.done


async def _require_blobs(storage: Storage) -> None:
    if await storage.blobs.is_foreign():
        raise StoreError(APART)


class _Rewrapping:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._store, self.done = storage, storage.store, Rewrapped()

    async def item(self, item: Item | None) -> None:
        store = self._store
        while item is not None and (value := self._rewrapped(item.key, item.value)) is not None:
            if await store.commit([Put(item.key, value)], [Modified(item.key, item.modified)]):
                self.done.count += 1
                break
            item = await store.get(item.key)
        if item is not None and (name := _envelope_named_by(item)) is not None:
            await self._blob(item.key, name)

    async def volume(self, volume: str) -> None:
        shared, name = self._storage.archives.volumes, volumes.blob_name(volume)
        try:
            members = await shared.read(volume) or {}
        except Unavailable:
            raise
        except StoreError as error:
            self.done.unreadable.append(f"{name}: {error}")
            return
        new = {data: self._rewrapped(f"{owner} in {name}", data) for owner, data in members.items()}
        if count := sum(map(bool, new.values())):
            await retrying(lambda: shared.change(volume, edit=new))
            self.done.count += count

    async def admin_copy(self, name: str) -> None:
        blobs = self._storage.blobs
        while (old := await blobs.direct.get(name)) and (new := self._rewrapped(name, old)):
            if await retrying(partial(blobs.swap, name, old, new)):
                self.done.count += 1

    async def settle(self, note: str, name: str) -> None:
        record = await self._store.get(note.removeprefix(NOTES))
        if record is None or _envelope_named_by(record) != name:
            await self._storage.blobs.delete(name)
        await self._store.commit([Delete(note)])

    async def _blob(self, record: str, name: str) -> None:
        """One that the store holds itself is a store value like any other."""
        blobs = self._storage.blobs
        while (old := await blobs.direct.get(name)) is not None:
            if (new := self._rewrapped(name, old)) is None:
                return
            await self._store.commit([Put(NOTES + record, name.encode())])
            is_written = await retrying(partial(blobs.swap, name, old, new))
            await self.settle(NOTES + record, name)
            if is_written:
                self.done.count += 1
                return
        await blobs.get(name)  # It raises if the mount is away.

    def _rewrapped(self, name: str, data: bytes) -> bytes | None:
        try:
            return self._storage.keyring.rewrapped(name, data)
        except (Locked, Malformed) as error:
            self.done.unreadable.append(f"{name}: {error}")
            return None


def _envelope_named_by(item: Item) -> str | None:
    """The blob, if this is a record that names one of its own which carries a key."""
    if item.key.startswith(keys.archived("")):
        with suppress(Malformed):
            return None if archives.volume_of(item) else archives.head_name(item)
    return attempt_logs.pack_named_by(item)
