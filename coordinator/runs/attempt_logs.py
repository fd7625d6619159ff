"""The logs and heartbeats of a run's attempts, as they are stored.

While a run's journal is in the store, so is a small record for each attempt that has a log, and for each
step that has sent a heartbeat. A long log is a blob that its record names. When the journal leaves the store
the records become one blob, the pack, and the heartbeats go. No record is written after that.

A record is an envelope at its step's level, and the pack is one at its run's.
"""

import os
import zlib
from collections.abc import Collection, Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.encryption import Cipher
from cellmesh.journal.records import Path
from cellmesh.journal.store.contract import (
    Condition,
    Created,
    Delete,
    DeletePrefix,
    Item,
    Modified,
    Put,
    StoreError,
    Untouched,
    Write,
    scan,
)

FOLDER = "logs"
INLINE_BYTES = 4 * 1024
"""The most of one attempt's log, compressed, that the store itself holds."""


T = TypeVar("T")


class Line(Struct, frozen=True, array_like=True, gc=False):
    number: int
    """From 0. Lines that were left out leave a gap."""
    time: int
    source: str
    text: str


class AttemptLog(Struct, frozen=True, omit_defaults=True):
    id: str
    path: Path
    attempt: int
    cell: str
    began: int
    """The time of its first line."""
    count: int
    """Of its lines, with those that were left out."""
    lines: bytes | None = None
    """Compressed. None if they are in the blob store."""
    key: bytes = b""
    """Of that blob."""


class Beat(Struct, frozen=True):
    attempt: int
    time: int
    details: bytes | None


def prefix(run: str) -> str:
    return f"log/{run}/"


def _attempts(run: str) -> str:
    return f"{prefix(run)}attempt/"


def _beats(run: str) -> str:
    return f"{prefix(run)}heartbeat/"


def pieces(run: str) -> str:
    """Those of `reply_pieces`, which go when the heartbeats do."""
    return f"{prefix(run)}piece/"


def _records_deleted(run: str) -> list[Write]:
    return [DeletePrefix(each(run)) for each in (_attempts, _beats, pieces)]


def _pack(run: str) -> str:
    """Holds the name of the pack's blob, or nothing if every log was erased."""
    return f"{prefix(run)}pack"


def _blob(run: str, name: str) -> str:
    return f"{FOLDER}/{run}/{name}"


def pack_named_by(item: Item) -> str | None:
    """The pack's blob, if this is the record of one."""
    run = item.key.removeprefix("log/").partition("/")[0]
    return _blob(run, item.value.decode()) if item.key == _pack(run) and item.value else None


def not_archived(run: str) -> list[Condition]:
    """So that a late write cannot bring back what a redaction erased."""
    return [Created(keys.archived(run), 0), Created(_pack(run), 0)]


def compressed(value: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 3)


async def write_log(
    storage: Storage, run: str, level: str | None, log: AttemptLog, spill: bytes | None = None
) -> int:
    """Replace the record of an attempt. Gives the bytes that went to the store itself."""
    if spill is not None:
        await storage.blobs.place(name := _blob(run, log.id), Cipher(log.key).encrypt(name, spill))
    record = Put(
        key := _attempts(run) + log.id, storage.keyring.encrypt(level, key, msgspec.msgpack.encode(log))
    )
    if await storage.store.commit([record], not_archived(run)) is None and spill is not None:
        await storage.blobs.delete(_blob(run, log.id))
    return len(record.value)


async def write_beat(
    storage: Storage, run: str, level: str | None, path: Path, beat: Beat | None, fence: Condition
) -> int:
    """None deletes it. `fence` stops a cell that has lost its lease from writing over a later attempt."""
    key = _beats(run) + keys.tag(path)
    value = storage.keyring.encrypt(level, key, msgspec.msgpack.encode(beat))
    await storage.store.commit([Put(key, value) if beat else Delete(key)], [fence, *not_archived(run)])
    return len(value)


async def read_beat(storage: Storage, run: str, path: Path) -> Beat | None:
    item = await storage.store.get(_beats(run) + keys.tag(path))
    return None if item is None else _opened(storage, item, Beat)


async def read_beats(storage: Storage, run: str) -> dict[str, Beat]:
    """By the tag of each step's path."""
    found = scan(storage.store, _beats(run))
    return {item.key.removeprefix(_beats(run)): _opened(storage, item, Beat) async for item in found}


async def read_logs(storage: Storage, run: str) -> list[AttemptLog]:
    """In the order in which they began. The pack is read last, since the records may be moving into it."""
    items = [item async for item in scan(storage.store, _attempts(run))]
    logs = {log.id: log for item in items if (log := log_in(storage, run, item))}
    while (pack := await storage.store.get(_pack(run))) is not None:
        name = _blob(run, pack.value.decode())
        if not pack.value:
            return []
        if (data := await storage.blobs.get(name)) is not None:
            return _decoded(storage.keyring.decrypt(name, data), list[AttemptLog], packed=True)
        if await storage.store.get(_pack(run)) == pack:
            raise storage.blobs.lacks(name)
    return sorted(logs.values(), key=lambda log: log.began)


def log_in(storage: Storage, run: str, item: Item) -> AttemptLog | None:
    """Of a key under `prefix`, which may hold something else."""
    return _opened(storage, item, AttemptLog) if item.key.startswith(_attempts(run)) else None


async def read_lines(storage: Storage, run: str, log: AttemptLog) -> list[Line]:
    """Empty if they were erased meanwhile."""
    data = log.lines
    if data is None and (spilled := await storage.blobs.get(name := _blob(run, log.id))) is not None:
        data = Cipher(log.key).decrypt(name, spilled)
    return [] if data is None else _decoded(data, list[Line], packed=True)


async def pack(storage: Storage, run: str, erase: Collection[str] | None = None) -> None:
    """Move the records of an ended run to the blob store, but for the ids to `erase`. Safe to repeat."""
    store, blobs = storage.store, storage.blobs
    while (first := await store.range(prefix(run), limit=1)).items or erase is not None:
        old = await store.get(_pack(run))
        if old is not None and erase is None:
            return
        kept = [log for log in await read_logs(storage, run) if log.id not in (erase or ())]
        # Listed before the commit, so a rival's pack is among them only if that rival is about to lose.
        unwanted = set() if erase is None else await _blobs_but(storage, run, old, kept)
        name = f"pack-{os.urandom(8).hex()}" if kept else ""
        if kept:
            found = await summaries.read(store, run)
            level = found[0].level if found else storage.trust.levels[-1]
            data = storage.keyring.encrypt(level, _blob(run, name), compressed(kept))
            await (blobs.deposit if blobs.named else blobs.put)(_blob(run, name), data)
        writes = _records_deleted(run)
        if kept or (first.items and erase is not None):
            writes.append(Put(_pack(run), name.encode()))
        still_there = [Modified(item.key, item.modified) for item in first.items]
        if await store.commit(writes, [*still_there, Untouched(prefix(run), first.revision)]):
            for each in unwanted:
                await blobs.delete(each)
            return
        if kept:
            await blobs.delete(_blob(run, name))


async def restore(storage: Storage, run: str) -> None:
    """Find the pack of a run that was archived after the backup from which the store was restored."""
    names = [name.rpartition("/")[2] async for name in storage.blobs.direct.names(f"{FOLDER}/{run}")]
    if packs := [name for name in names if name.startswith("pack-")]:
        await storage.store.commit([*_records_deleted(run), Put(_pack(run), packs[0].encode())])


async def remove(storage: Storage, run: str) -> None:
    """Safe to repeat."""
    await storage.blobs.delete_folder(f"{FOLDER}/{run}")
    if (await storage.store.range(prefix(run), limit=1)).items:
        await storage.store.commit([DeletePrefix(prefix(run))])


async def _blobs_but(storage: Storage, run: str, pack: Item | None, kept: Sequence[AttemptLog]) -> set[str]:
    """With any that a crash left behind, which no record names."""
    found = {each async for each in storage.blobs.direct.names(f"{FOLDER}/{run}")}
    if pack is not None and pack.value:
        found.add(_blob(run, pack.value.decode()))  # With no blob store named, the store has it.
    return found - {_blob(run, log.id) for log in kept if log.lines is None}


def _opened(storage: Storage, item: Item, kind: type[T]) -> T:
    return _decoded(storage.keyring.decrypt(item.key, item.value), kind)


def _decoded(data: bytes, kind: type[T], *, packed: bool = False) -> T:
    try:
        return msgspec.msgpack.decode(zlib.decompress(data) if packed else data, type=kind)
    except (ValueError, zlib.error) as error:
        raise StoreError(f"a step's log is damaged, or from a newer cellmesh: {error}") from None
