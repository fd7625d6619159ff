"""The logs and heartbeats of a run's attempts, as they are stored.

While a run's journal is in the store, so is a small record for each attempt that has a log, and for each
step that has sent a heartbeat. A long log is a blob that its record names. When the journal leaves the store
the records become one pack, and the heartbeats go. No record is written after that. A pack is a member of a
volume, or a blob of its own if it has many records or some were erased. That blob stays even if it is empty,
since it tells a restored store of the erasure.

A record is an envelope at its step's level, and the pack is one at its run's.
"""

import os
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Sequence
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import keys, summaries, volumes
from cellmesh.coordinator.runs.batches import (
    PREFIXES_PER_READ,
    Change,
    chunks,
    commit_each,
    get_each,
    limited,
    paced,
)
from cellmesh.coordinator.runs.blobs import BLOBS_AT_ONCE
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.encryption import Cipher
from cellmesh.journal.records import Path
from cellmesh.journal.store.contract import (
    Condition,
    Created,
    Delete,
    DeletePrefix,
    Item,
    Modified,
    Page,
    Put,
    StoreError,
    Untouched,
    Write,
    scan,
)

FOLDER = "logs"
INLINE_BYTES = 4 * 1024
"""The most of one attempt's log, compressed, that the store itself holds."""
VOLUME_RECORDS = 64
"""The most that a pack in a volume is made of."""
_OWN = "pack-"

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
    """Holds the id of the pack's volume, the name of its blob, or nothing if the run had no log to erase."""
    return f"{prefix(run)}pack"


def folder(run: str) -> str:
    return f"{FOLDER}/{run}"


def _blob(run: str, name: str) -> str:
    return f"{folder(run)}/{name}"


def _volume(pack: Item | None) -> str | None:
    return named if pack and volumes.is_id(named := pack.value.decode(errors="replace")) else None


def pack_named_by(item: Item) -> str | None:
    """The pack's own blob, if this is the record of one."""
    run = item.key.removeprefix("log/").partition("/")[0]
    has_blob = item.key == _pack(run) and item.value and not _volume(item)
    return _blob(run, item.value.decode()) if has_blob else None


def is_loose(run: str, first: Page) -> bool:
    """Whether records wait to be packed. `first` is a page under `prefix`."""
    return bool(first.items) and first.items[0].key != _pack(run)


def volume_in(run: str, first: Page) -> str | None:
    """The volume of the pack, if it is in one."""
    return _volume(next((item for item in first.items if item.key == _pack(run)), None))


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
        if not pack.value:
            return []
        if volume := _volume(pack):
            name, owner = volumes.blob_name(volume), pack.key
            data = (await storage.archives.volumes.read(volume) or {}).get(owner)
        else:
            name = owner = _blob(run, pack.value.decode())
            data = await storage.blobs.get(name)
        if data is not None:
            return _decoded(storage.keyring.decrypt(owner, data), list[AttemptLog], packed=True)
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


async def pack_all(storage: Storage, runs: Sequence[Summary]) -> None:
    """As `pack` for each, but into volumes where that can be done."""

    def naming(run: str, volume: str) -> list[Write]:
        return [*_records_deleted(run), Put(_pack(run), volume.encode())]

    async def members() -> AsyncIterator[volumes.Member]:
        for some in chunks(runs, PREFIXES_PER_READ):
            pages = await storage.store.ranges([prefix(run.id) for run in some], limit=VOLUME_RECORDS)
            async for run, page in paced(zip(some, pages, strict=True)):
                if page.more or any(item.key == _pack(run.id) for item in page.items):
                    continue
                if found := [log for item in page.items if (log := log_in(storage, run.id, item))]:
                    data = compressed(sorted(found, key=lambda log: log.began))
                    data = storage.keyring.encrypt(run.level, _pack(run.id), data)
                    yield volumes.Member(_pack(run.id), data, partial(naming, run.id), _as_read(run.id, page))

    packed = await storage.archives.volumes.add(members()) if runs and storage.blobs.named else {}
    await limited(partial(pack, storage), [run.id for run in runs if run.id not in packed], BLOBS_AT_ONCE)
    # A rival that lost may have died. It noted its copy before the pack was named, so this finds it.
    await storage.archives.volumes.discard([run.id for run in runs])


def _as_read(run: str, first: Page) -> list[Condition]:
    still_there = (Modified(item.key, item.modified) for item in first.items[:1])
    return [*still_there, Untouched(prefix(run), first.revision)]


async def pack(storage: Storage, run: str, erase: Collection[str] | None = None) -> None:
    """Move the records of an ended run to the blob store, but for the ids to `erase`. Safe to repeat."""
    store, blobs = storage.store, storage.blobs
    while (first := await store.range(prefix(run), limit=1)).items or erase is not None:
        old = await store.get(_pack(run))
        if old is not None and erase is None:
            return
        logs = await read_logs(storage, run)
        kept = [log for log in logs if log.id not in (erase or ())]
        # Listed before the commit, so a rival's pack is among them only if that rival is about to lose.
        unwanted = set() if erase is None else await _blobs_but(storage, run, old, kept)
        name = _OWN + os.urandom(8).hex() if logs or (old and old.value) else ""
        if name:
            found = await summaries.read(store, run)
            level = found[0].level if found else storage.trust.levels[-1]
            data = storage.keyring.encrypt(level, _blob(run, name), compressed(kept))
            await (blobs.deposit if blobs.named else blobs.put)(_blob(run, name), data)
        writes = _records_deleted(run)
        if name or (first.items and erase is not None):
            writes.append(Put(_pack(run), name.encode()))
        if await store.commit([*writes, *volumes.dropping(run, _volume(old))], _as_read(run, first)):
            for each in unwanted:
                await blobs.delete(each)
            if erase is not None:
                await storage.archives.volumes.discard([run])
            return
        if name:
            await blobs.delete(_blob(run, name))


async def own_packs(storage: Storage) -> dict[str, str]:
    """By run, a pack that is a blob of its own and is newer than what a restored store names."""
    found: defaultdict[str, list[str]] = defaultdict(list)
    async for blob in storage.blobs.direct.names(FOLDER):
        run, _, name = blob.removeprefix(f"{FOLDER}/").partition("/")
        if name.startswith(_OWN):
            found[run].append(name)
    named = await get_each(storage.store, list(map(_pack, found)))
    return {
        run: names[0]
        for (run, names), item in zip(found.items(), named, strict=True)
        if item is None or item.value not in map(str.encode, names)
    }


async def restore(storage: Storage, run: str, name: str, *unchanged: Condition) -> None:
    """Name the pack that an ended run got after the backup: one of `own_packs`, or a volume that has one."""
    old, writes = (
        await storage.store.get(_pack(run)),
        [*_records_deleted(run), Put(_pack(run), name.encode())],
    )
    if not volumes.is_id(name):
        await storage.store.commit([*writes, *volumes.dropping(run, _volume(old))], unchanged)
    elif old is None:
        writes.append(Delete(volumes.copies(run) + name))
        await storage.store.commit(writes, [Created(_pack(run), 0), *unchanged])


def removal(run: str, first: Page) -> Change:
    """What deletes the records of a run. Its `folder` and `Volumes.purge` are left to the caller."""
    dropping = volumes.dropping(run, volume_in(run, first))
    return Change([DeletePrefix(prefix(run)), *dropping], [Untouched(prefix(run), first.revision)])


async def remove(storage: Storage, runs: Sequence[str]) -> None:
    """Delete the records of these runs, and what volumes hold for them. Safe to repeat."""
    left = runs
    while left:
        pages = await storage.store.ranges(list(map(_pack, left)))
        revisions = await commit_each(storage.store, list(map(removal, left, pages)))
        left = [run for run, revision in zip(left, revisions, strict=True) if revision is None]
    await storage.archives.volumes.discard(runs)


async def _blobs_but(storage: Storage, run: str, pack: Item | None, kept: Sequence[AttemptLog]) -> set[str]:
    """With any that a crash left behind, which no record names."""
    found = {each async for each in storage.blobs.direct.names(folder(run))}
    if pack is not None and (name := pack_named_by(pack)):
        found.add(name)  # With no blob store named, the store has it.
    return found - {_blob(run, log.id) for log in kept if log.lines is None}


def _opened(storage: Storage, item: Item, kind: type[T]) -> T:
    return _decoded(storage.keyring.decrypt(item.key, item.value), kind)


def _decoded(data: bytes, kind: type[T], *, packed: bool = False) -> T:
    try:
        return msgspec.msgpack.decode(zlib.decompress(data) if packed else data, type=kind)
    except (ValueError, zlib.error) as error:
        raise StoreError(f"a step's log is damaged, or from a newer cellmesh: {error}") from None
