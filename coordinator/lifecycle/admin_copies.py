"""Copies of admin records in the blob store, from which a restored store gets back what it has lost.

The commit of an act queues its record, and the copy is made afterwards, so no copy is of an act that failed.
A record's copy stays for ever. The value of the item that it set is a blob of its own, which the next change
of the item deletes. Each blob is encrypted at the record's level, and has a keyed hash over its name and its
content, so whoever lacks the mesh's keys can neither make one nor bring one from another store.
"""

import asyncio
import hmac
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.ids import time_of
from cellmesh.coordinator.ledger import changes
from cellmesh.coordinator.ledger.admin_log import Effects
from cellmesh.coordinator.lifecycle import retention_policy
from cellmesh.coordinator.runs import clock, keys
from cellmesh.coordinator.runs.background import repeatedly
from cellmesh.coordinator.runs.batches import batches, get_each
from cellmesh.coordinator.runs.marks import read_restore
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import admin
from cellmesh.journal.admin import Act, AdminRecord
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.encryption import Envelope, Locked
from cellmesh.journal.store.contract import Delete, Item, StoreError, scan

FOLDER = "admin"
ROUND_SECONDS = 10.0
PATIENCE_SECONDS = 5.0
"""How long the answer to an act waits for a blob store that copies nothing."""
LANDS_WITHIN = 60_000
"""A record that the store lacks after this long is of a commit that failed."""
CATCH_UP = 16
"""Records of others that are copied along with an act's own."""
NAMES_AT_ONCE = 500

T = TypeVar("T")
log = logging.getLogger("cellmesh")


class Copy(Struct, frozen=True):
    record: bytes
    level: str
    generation: int
    """The store's latest restore when the copy was made."""
    effects: Effects
    values: dict[str, bytes]
    """Of `effects.keys`."""


async def keep_copying(storage: Storage, session: CellSession) -> None:
    """The job of every serving cell, for what the process that acted could not copy."""

    async def round_() -> None:
        if (await storage.store.range(keys.UNCOPIED, limit=1)).items and await storage.blobs.writable():
            async for queued in scan(storage.store, keys.UNCOPIED):
                await _copy(storage, queued)

    await repeatedly("copying admin records", ROUND_SECONDS, round_)


async def copy_own(storage: Storage) -> None:
    """After acts of this process. They stand even if this fails."""
    store, made = storage.store, sorted(storage.uncopied, key=lambda key: key.rpartition("/")[2])
    try:
        landed = {item.key: item.value for item in await get_each(store, made) if item is not None}
        oldest = clock.now() - LANDS_WITHIN
        storage.uncopied -= {*landed, *(key for key in made if time_of(key.rpartition("/")[2]) < oldest)}
        if not landed:
            return
        for key, stored in landed.items():
            with suppress(Locked, Malformed):
                if change := admin.parse(storage.keyring.decrypt(key, stored)).change:
                    changes.remember(storage, keys.change(change.key, change.serial))
        async with asyncio.timeout(PATIENCE_SECONDS) as patience:
            await storage.marks.administered([*landed][-1])
            if not storage.blobs.named or await storage.blobs.is_foreign():
                return
            queue = await get_each(store, [keys.UNCOPIED + key for key in landed])
            if await storage.blobs.is_seen():  # A mesh of embedded cells has nobody else to catch up.
                queue += [
                    it for it in (await store.range(keys.UNCOPIED, limit=CATCH_UP)).items if it not in queue
                ]
            for queued in filter(None, queue):
                await _copy(storage, queued)
                patience.reschedule(asyncio.get_running_loop().time() + PATIENCE_SECONDS)
    except (StoreError, TimeoutError) as error:
        cause = str(error) or "it does not answer"
        log.warning(
            "an admin record has no copy in the blob store until a serving cell or a later act makes one: %s",
            cause,
        )


async def lacking(storage: Storage) -> AsyncIterator[str]:
    """The keys of the records that have a copy and are not in the store."""
    folder = _name(storage, "")
    async for names in batches(storage.blobs.direct.names(folder + keys.ADMIN.rstrip("/")), NAMES_AT_ONCE):
        wanted = [name.removeprefix(folder) for name in names]
        for key, item in zip(wanted, await get_each(storage.store, wanted), strict=True):
            if item is None:
                yield key


async def read(storage: Storage, key: str) -> Copy:
    """With the record's signature unchecked. Raises `Locked` or `Malformed`."""
    if (copy := await _get(storage, _name(storage, key), Copy)) is None:
        raise Malformed("its copy has been deleted meanwhile")
    return copy


async def value(storage: Storage, key: str, serial: int) -> bytes | None:
    """What a change left in an item, unless a later one has replaced it. Raises `Locked` or `Malformed`."""
    return await _get(storage, _value_name(storage, key, serial), bytes)


def item_of(record: AdminRecord) -> tuple[str, int] | None:
    """The key of what it set or removed, and its serial there."""
    if record.act in (Act.SET_RETENTION, Act.PLACE_HOLD, Act.LIFT_HOLD):
        return retention_policy.POLICY, record.time
    return None if record.change is None else (record.change.key, record.change.serial)


async def last_serial(storage: Storage, key: str) -> int:
    """Of an item, as the store has it."""
    if key == retention_policy.POLICY:
        return (await retention_policy.stored(storage))[0].time
    return await changes.last_serial(storage, key)


async def _copy(storage: Storage, queued: Item) -> None:
    store, key = storage.store, queued.key.removeprefix(keys.UNCOPIED)
    try:
        if (stored := await store.get(key)) is not None:
            await _write(storage, stored, msgspec.msgpack.decode(queued.value, type=Effects))
    except Locked:  # It waits for a process that is cleared for it.
        return
    except (Malformed, msgspec.DecodeError) as error:
        log.warning("%s is not copied to the blob store: %s", key, error)
    if await storage.blobs.is_seen():  # Else the mesh may yet choose another blob store.
        await store.commit([Delete(queued.key)])


async def _write(storage: Storage, stored: Item, effects: Effects) -> None:
    store, blobs = storage.store, storage.blobs.direct
    signed = storage.keyring.decrypt(stored.key, stored.value)
    level = storage.keyring.names[Envelope.decode(stored.value, stored.key).rank]
    if item := item_of(admin.parse(signed)):
        # In this order, the value is of this record if that is still the last.
        key, serial = item
        if (current := await store.get(key)) is not None and await last_serial(storage, key) == serial:
            await _put(storage, _value_name(storage, key, serial), level, current.value)
    values = {each.key: each.value for each in await get_each(store, effects.keys) if each is not None}
    generation = (await read_restore(store))[0].generation
    await _put(storage, _name(storage, stored.key), level, Copy(signed, level, generation, effects, values))
    if item:
        last = _value_name(storage, key, await last_serial(storage, key))
        for name in [name async for name in blobs.names(last.rpartition("/")[0]) if name < last]:
            await blobs.delete(name)


async def _put(storage: Storage, name: str, level: str, content: object) -> None:
    data = msgspec.msgpack.encode(content)
    await storage.blobs.direct.put(
        name, storage.keyring.encrypt(level, name, data, _tag(storage, name, data))
    )


async def _get(storage: Storage, name: str, shape: type[T]) -> T | None:
    if (blob := await storage.blobs.get(name)) is None:
        return None
    data = storage.keyring.decrypt(name, blob)
    if not hmac.compare_digest(Envelope.decode(blob, name).clear, _tag(storage, name, data)):
        raise Malformed(f"no process of this mesh wrote {name}: find out who did, and delete it")
    return msgspec.msgpack.decode(data, type=shape)


def _tag(storage: Storage, name: str, data: bytes) -> bytes:
    return storage.keyring.tag(f"{name} {digest(data).hex()}").encode()


def _name(storage: Storage, key: str) -> str:
    return f"{FOLDER}/{storage.id}/{key}"


def _value_name(storage: Storage, key: str, serial: int) -> str:
    return _name(storage, f"values/{keys.tag(key)}/{serial:020d}")
