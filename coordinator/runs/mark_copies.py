"""Where high-water marks are kept: in files on the cell's machine, and in the mesh's blob store.

A file is written after every commit without a sync, so it outlives the process. `save` syncs it, and copies
it to the blob store, which outlives the machine and serves cells that have no writable disk.
"""

import asyncio
import logging
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.blobs import MeshBlobs
from cellmesh.journal.store.contract import StoreError

SIZE = 252
"""Of a mark without its checksum. One size, so that one write replaces it."""
SUPERSEDED_AFTER = 7 * 24 * 60 * 60 * 1000
"""A cell deletes the marks that are this much older than its own. Their cells may be gone."""
CHANGES = "changes"
"""Beside the marks on a machine: the changes of callers, people and remotes that were seen there."""

log = logging.getLogger("cellmesh")


class Mark(Struct, frozen=True, array_like=True):
    generation: int
    run: str
    segment: str
    """The key that the append made."""
    time: int


class MarkCopies:
    def __init__(
        self, blobs: MeshBlobs | None, store_id: str = "0", folders: Sequence[Path] = (), branch: str = ""
    ) -> None:
        """Copies of one store have one id. Each has a `branch` of its own, as it has a blob store."""
        self._blobs, self._prefix = blobs, f"marks/{store_id}"
        self._folders = [folder / (store_id + branch) for folder in folders]
        self._name: str | None = None
        self._files: list[int] = []
        self._unsaved: Mark | None = None
        self._pruned = False

    def open(self, cell: str) -> None:
        if self._name is not None:
            return
        self._name = keys.tag(cell)
        for folder in self._folders:
            with suppress(OSError):  # A home may be read-only.
                self._files.append(_open(folder / self._name))
        if not self._files and self._blobs is None:
            log.warning("a restored store would go unnoticed: name a blob store, or make the home writable")

    def close(self) -> None:
        self._name = None
        while self._files:
            os.close(self._files.pop())

    def write(self, mark: Mark) -> None:
        self._unsaved = mark
        for file in self._files:
            with suppress(OSError):  # An older mark is still true.
                os.pwrite(file, _pack(mark), 0)

    async def save(self) -> None:
        if (mark := self._unsaved) is None or self._name is None:
            return
        for file in list(self._files):
            try:
                await asyncio.to_thread(os.fsync, file)
            except OSError as error:
                raise StoreError(f"a file in {self._folders[0].parent} failed: {error.strerror}") from None
        if self._blobs is not None and await self._blobs.writable():
            await self._blobs.direct.put(f"{self._prefix}/{self._name}", _pack(mark))
            if not self._pruned:
                for name, other in (await self._in_blobs()).items():
                    if other.time < mark.time - SUPERSEDED_AFTER:
                        await self._blobs.direct.delete(name)
                self._pruned = True
        if self._unsaved is mark:
            self._unsaved = None

    async def save_apart(self, name: str, mark: Mark) -> None:
        """A mark that is no cell's own."""
        for folder in self._folders:
            with suppress(OSError), open(_open(folder / name), "wb") as file:
                file.write(_pack(mark))
        if self._blobs is not None and await self._blobs.is_seen():
            await self._blobs.direct.put(f"{self._prefix}/{name}", _pack(mark))

    def note_change(self, key: str, serial: int) -> None:
        for folder in self._folders:
            with suppress(OSError), open(_open(folder / CHANGES, os.O_APPEND), "wb") as file:
                file.write(f"\n{key} {serial}".encode())

    def noted_changes(self) -> dict[str, int]:
        """By key, the highest serial."""
        noted: dict[str, int] = {}
        for folder in self._folders:
            with suppress(OSError):
                for line in (folder / CHANGES).read_text(errors="replace").splitlines():
                    with suppress(ValueError):
                        key, serial = line.split()
                        noted[key] = max(noted.get(key, 0), int(serial))
        return noted

    def local(self) -> list[Mark]:
        found = []
        for file in [file for folder in self._folders for file in folder.glob("*") if file.name != CHANGES]:
            with suppress(OSError):  # It may be another user's.
                found.append(_unpack(file.read_bytes()))
        return [mark for mark in found if mark is not None]

    async def shared(self) -> list[Mark]:
        return list((await self._in_blobs()).values())

    async def _in_blobs(self) -> dict[str, Mark]:
        if self._blobs is None:
            return {}
        blobs = self._blobs.direct
        names = [name async for name in blobs.names(self._prefix)]
        return {name: mark for name in names if (mark := _unpack(await blobs.get(name) or b""))}


def _open(file: Path, flags: int = 0) -> int:
    for folder in (file.parent.parent, file.parent):
        folder.mkdir(0o700, exist_ok=True)
    return os.open(file, os.O_WRONLY | os.O_CREAT | flags, 0o600)


def _pack(mark: Mark) -> bytes:
    body = msgspec.json.encode(mark).ljust(SIZE)
    return body + zlib.crc32(body).to_bytes(4)


def _unpack(data: bytes) -> Mark | None:
    """None for one that a power cut has left empty or torn."""
    body, checksum = data[:SIZE], data[SIZE:]
    return msgspec.json.decode(body, type=Mark) if zlib.crc32(body).to_bytes(4) == checksum else None
