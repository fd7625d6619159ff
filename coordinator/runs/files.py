"""Files in the blob store, and the runs that hold them. A file is deleted when its last holder lets go.

A file is kept in parts of one size, so no process needs more than a few of them in memory. Its record and
first holder are written before its first part, so whatever a crash leaves behind belongs to some run.

A file's id is a secret that only payloads hold. Its key derives from the id, and the stores know it by a
hash of the id, its name. So whoever may read a reference may read the file, and nobody else.
"""

import asyncio
import hashlib
import hmac
import os
from collections import deque
from collections.abc import AsyncGenerator, Collection, Iterable
from pathlib import Path

from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.starts import NewRun
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.executors.file_references import Reference, ids_in
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Cipher
from cellmesh.journal.store.contract import Created, Delete, Put, Untouched, Write, scan

FOLDER = "files"
PART_BYTES = 4 * 1024 * 1024
MAX_FILE_BYTES = 1024**4
PARTS_AT_ONCE = 3
HOLDS_AT_ONCE = 64


class FileError(Exception):
    """A file cannot be stored or read, and trying again would not help."""


def name_of(id: str) -> str:
    return keys.tag("file name", id)


def _cipher(id: str) -> Cipher:
    return Cipher(hmac.digest(id.encode(), b"file key", "sha256"))


def _record(file: str) -> str:
    """Holds a tag of the file's tenant. No run can take a hold once it is gone."""
    return f"file/{file}"


def _holders(file: str) -> str:
    return f"file-holder/{file}/"


def holds_of(run: str) -> str:
    return f"run-file/{run}/"


def _part(file: str, number: int) -> str:
    return f"{FOLDER}/{file}/{number:06d}"


def _holding(file: str, runs: Iterable[str]) -> list[Write]:
    return [Put(key, b"") for run in runs for key in (_holders(file) + run, holds_of(run) + file)]


async def upload(storage: Storage, tenant: str, runs: Collection[str], path: Path) -> Reference:
    """Store a local file for these runs. It waits out an outage. Raises `FileError` and `OSError`."""
    if not await retrying(storage.blobs.shared):
        raise FileError(
            "a File needs a blob store that the whole mesh shares: "
            "give every cell the same folder or s3:// address in CELLMESH_BLOBS"
        )
    id, hashed, size = os.urandom(16).hex(), hashlib.sha256(), 0
    file, cipher = name_of(id), _cipher(id)
    with await asyncio.to_thread(lambda: path.open("rb")) as source:
        if (length := os.fstat(source.fileno()).st_size) > MAX_FILE_BYTES:
            raise FileError(f"the file is {length:,} bytes, past the limit of {MAX_FILE_BYTES:,}: split it")
        await retrying(lambda: register(storage, tenant, runs, file))

        def read() -> bytes:
            hashed.update(data := source.read(PART_BYTES))
            return data

        async def put(name: str, data: bytes) -> None:
            data = cipher.encrypt(name, data)
            await retrying(lambda: storage.blobs.place(name, data))

        puts: deque[asyncio.Task[None]] = deque()
        try:
            while data := await asyncio.to_thread(read):
                puts.append(asyncio.create_task(put(_part(file, size // PART_BYTES), data)))
                size += len(data)
                if len(puts) == PARTS_AT_ONCE:
                    await puts.popleft()
            while puts:
                await puts.popleft()
        finally:
            for task in puts:
                task.cancel()
            await asyncio.gather(*puts, return_exceptions=True)
    if not await retrying(lambda: is_known(storage, file)):
        await storage.blobs.delete_folder(f"{FOLDER}/{file}")
        raise FileError("its run ended while the file was being stored")
    return Reference(id, path.name, size, hashed.hexdigest())


async def register(storage: Storage, tenant: str, runs: Collection[str], file: str) -> None:
    """Write the record of a file, which is new or which a restored store does not know."""
    await storage.store.commit([Put(_record(file), keys.tag(tenant).encode()), *_holding(file, runs)])


async def hold(storage: Storage, tenant: str, runs: Collection[str], file: str) -> bool:
    """Keep a file for as long as these runs name it. False if the tenant has no such file."""
    store = storage.store
    record = await store.get(_record(file))
    if record is None or record.value != keys.tag(tenant).encode():
        return False
    new = [run for run in runs if not await is_held(storage, run, file)]
    return not new or bool(await store.commit(_holding(file, new), [Created(record.key, record.created)]))


async def hold_named(storage: Storage, new: NewRun) -> None:
    """For a new run whose input, or whose results to reuse, name the files of other runs."""
    records, run = filter(None, (new.start, new.substitutes)), new.summary
    named = sorted({name_of(id) for record in records for id in ids_in(record.payload or b"")})
    for start in range(0, len(named), HOLDS_AT_ONCE):
        some = named[start : start + HOLDS_AT_ONCE]
        await asyncio.gather(*(hold(storage, run.tenant, [run.id], file) for file in some))


async def is_known(storage: Storage, file: str) -> bool:
    return await storage.store.get(_record(file)) is not None


async def is_held(storage: Storage, run: str, file: str) -> bool:
    return await storage.store.get(_holders(file) + run) is not None


async def held_by(storage: Storage, run: str) -> set[str]:
    return {item.key.removeprefix(holds_of(run)) async for item in scan(storage.store, holds_of(run))}


async def release(storage: Storage, run: str, file: str) -> None:
    """Safe to repeat. The key by which `held_by` finds the file goes last, so a crash loses no work."""
    store = storage.store
    await store.commit([Delete(_holders(file) + run)])
    while not (holders := await store.range(_holders(file), limit=1)).items:
        if await store.commit([Delete(_record(file))], [Untouched(_holders(file), holders.revision)]):
            await storage.blobs.delete_folder(f"{FOLDER}/{file}")
            break
    await store.commit([Delete(holds_of(run) + file)])


async def read_part(storage: Storage, id: str, number: int) -> bytes | None:
    """None past the end. Raises `Malformed`."""
    data = await storage.blobs.get(name := _part(name_of(id), number))
    return None if data is None else _cipher(id).decrypt(name, data)


async def parts(storage: Storage, file: Reference) -> AsyncGenerator[bytes, None]:
    """The content. It waits out an outage, and reads ahead."""

    async def get(number: int) -> bytes:
        try:
            data = await retrying(lambda: read_part(storage, file.id, number))
        except Malformed as error:
            raise FileError(f"the file {file.name!r} cannot be read: {error}") from None
        if data is None:
            raise storage.blobs.lacks(_part(name_of(file.id), number))
        return data

    gets: deque[asyncio.Task[bytes]] = deque()
    try:
        for number in range(-(-file.size // PART_BYTES)):
            gets.append(asyncio.create_task(get(number)))
            if len(gets) == PARTS_AT_ONCE:
                yield await gets.popleft()
        while gets:
            yield await gets.popleft()
    finally:
        for task in gets:
            task.cancel()
        await asyncio.gather(*gets, return_exceptions=True)
