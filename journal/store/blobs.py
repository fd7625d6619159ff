"""Blobs in a folder, and the rule for names that every blob store keeps.

Paths are text here, since pathlib costs more than the system calls that a small blob takes.
"""

import asyncio
import errno
import os
import re
import secrets
import shutil
import stat
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NoReturn, TypeVar

from cellmesh.journal.store.contract import Full, StoreError, Unavailable

MAX_NAME_LENGTH = 900
NAME_PART = re.compile(r"[A-Za-z0-9._-]{1,255}")
_NAME = re.compile(rf"(?:(?!\.+/){NAME_PART.pattern}/)+")
DRAFTS = "~" + "[0-9a-f]" * 16
"""No blob's name has a '~', so a draft that a crash leaves behind is never read."""

FULL = (errno.ENOSPC, errno.EDQUOT)
AWAY = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.ETIMEDOUT, errno.ENODEV)
"""What a failing disk or a network mount answers."""
GROUP_FOLDER = stat.S_ISGID | stat.S_IWGRP
"""How an operator marks a folder that the users of one group share."""

T = TypeVar("T")


class DraftDeleted(StoreError):
    """Another process has stopped a write to a folder, and nothing was written."""


def checked_name(name: str) -> str:
    if len(name) > MAX_NAME_LENGTH or not _NAME.fullmatch(f"{name}/"):
        raise StoreError(
            f"{name[:MAX_NAME_LENGTH]!r} is not a blob name: use up to {MAX_NAME_LENGTH} letters, digits, "
            "'.', '_' and '-', with '/' between parts, and no part that is only dots"
        )
    return name


class NoBlobs:
    """Of a process that has no blob store. It is empty, and stays so."""

    address = "none"

    async def put(self, *_: object) -> NoReturn:
        raise StoreError("no blob store is named: give a folder or an s3:// address in CELLMESH_BLOBS")

    async def get(self, _: str) -> None:
        return None

    swap = put
    inode = delete = delete_folder = get

    async def occupied(self, folders: Collection[str]) -> set[str]:
        return set()

    async def names(self, folder: str) -> AsyncIterator[str]:
        for name in await self.occupied([folder]):
            yield name


class FolderBlobs:
    def __init__(self, root: Path, home: Path | None = None) -> None:
        """A folder in `home` keeps its address when the home is moved."""
        self._root = root.absolute()
        self.address = os.path.abspath(root)
        if home is not None:
            self.address = self.address.removeprefix(os.path.abspath(home) + os.sep)

    async def inode(self, folder: str) -> int | None:
        return await self._run(folder, _inode)

    async def put(self, name: str, data: bytes) -> None:
        await self._run(name, lambda path: self._write(name, path, data))

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        with suppress(DraftDeleted):
            return await self._run(name, lambda path: self._swap(name, path, old, new))
        return False

    async def get(self, name: str) -> bytes | None:
        return await self._run(name, _read)

    async def delete(self, name: str) -> None:
        await self._run(name, _delete_blob)

    async def delete_folder(self, folder: str) -> None:
        await self._run(folder, _delete_folder)

    async def occupied(self, folders: Collection[str]) -> set[str]:
        if not (names := list(map(checked_name, folders))):
            return set()
        root = str(self._root)
        return await self._run(names[0], lambda _: {name for name in names if _is_folder(f"{root}/{name}")})

    async def names(self, folder: str) -> AsyncIterator[str]:
        for name, is_folder in await self._run(folder, _list):
            if is_folder:
                async for below in self.names(f"{folder}/{name}"):
                    yield below
            else:
                yield f"{folder}/{name}"

    async def delete_drafts(self, folder: str = "") -> None:
        """Those that crashes left behind. A process that is writing one gets `DraftDeleted`."""
        drafts = (self._root / folder).rglob(DRAFTS)
        await asyncio.to_thread(lambda: list(map(_delete, map(str, drafts))))

    async def _run(self, name: str, action: Callable[[str], T]) -> T:
        try:
            return await asyncio.to_thread(action, f"{self._root}/{checked_name(name)}")
        except OSError as error:
            kind = Full if error.errno in FULL else Unavailable if error.errno in AWAY else StoreError
            if isinstance(error, FileNotFoundError):  # Reads and deletions expect that.
                kind = DraftDeleted
            message = f"the blob folder {self._root} failed on {name}: {error.strerror}"
            raise kind(message) from error

    def _write(self, name: str, path: str, data: bytes) -> None:
        folders, mode = self._make_folders(name.split("/")[:-1])
        with _draft(folders[-1], mode) as (draft, file):
            _publish(draft, file, data, path, folders)

    def _swap(self, name: str, path: str, old: bytes | None, new: bytes) -> bool:
        """It takes no lock, which a paused process would keep.

        Each swap makes its draft, deletes those of its rivals, and only then compares. So of any two, one has
        lost its draft, or compares with what the other wrote.
        """
        drafts = _swaps_of(path)
        folders, mode = self._make_folders([*name.split("/")[:-1], os.path.basename(drafts)])
        try:
            with _draft(drafts, mode) as (draft, file):
                _stop_swaps(path, but=draft)
                if is_unchanged := _read(path) == old:
                    _publish(draft, file, new, path, folders[:-1])
                return is_unchanged
        finally:
            with suppress(OSError):
                os.rmdir(drafts)

    def _make_folders(self, parts: list[str]) -> tuple[list[str], int]:
        """Gives them from the root down, or from what was there above it, and their mode.

        One that an earlier release left open to other users is closed on the way.
        """
        folders = [str(self._root)]
        while not os.path.exists(folders[0]):
            folders.insert(0, os.path.dirname(folders[0]))
        if len(folders) > 1:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
        mode = stat.S_ISGID | 0o770 if os.stat(folders[-1]).st_mode & GROUP_FOLDER == GROUP_FOLDER else 0o700
        for part in parts:
            folders.append(folder := f"{folders[-1]}/{part}")
            try:
                os.mkdir(folder, 0o700)
            except FileExistsError:
                os.stat(f"{folder}/")  # It says if that is a file, or has just been deleted.
            except OSError:
                if not _is_folder(folder):
                    raise
            _set_mode(folder, mode)
        return folders, mode


@contextmanager
def _draft(folder: str, mode: int) -> Iterator[tuple[str, BinaryIO]]:
    path = f"{folder}/~{secrets.token_hex(8)}"
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            _set_mode(path, mode & 0o666)
            yield path, file
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _publish(draft: str, file: BinaryIO, data: bytes, path: str, folders: list[str]) -> None:
    with file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
    # Also the folders that were there: another writer may have just made them, and not yet synced.
    for folder in reversed(folders):
        sync_folder(folder)


def _swaps_of(path: str) -> str:
    """The folder for the drafts of a blob's swaps."""
    parent, _, name = path.rpartition("/")
    return f"{parent}/~{zlib.crc32(name.encode()):08x}"


def _stop_swaps(path: str, but: str | None = None) -> bool:
    """Whether the blob had any, under way or left by a crash."""
    folder = _swaps_of(path)
    try:
        drafts = {f"{folder}/{name}" for name in os.listdir(folder) if name.startswith("~")}
    except (FileNotFoundError, NotADirectoryError):
        return False
    for draft in drafts:
        if draft != but:
            _delete(draft)
    with suppress(OSError):
        os.rmdir(folder)
    return bool(drafts)


def _set_mode(path: str, mode: int) -> None:
    if stat.S_IMODE(os.stat(path).st_mode) != mode:
        # It may be another user's, or on a mount that fixes the modes itself.
        with suppress(OSError):
            os.chmod(path, mode)


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino or None
    except (FileNotFoundError, NotADirectoryError):
        return None


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None


def _list(path: str) -> list[tuple[str, bool]]:
    try:
        with os.scandir(path) as found:
            return [(each.name, each.is_dir()) for each in found if NAME_PART.fullmatch(each.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _delete(path: str) -> None:
    with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
        os.unlink(path)
        sync_folder(os.path.dirname(path))


def _delete_blob(path: str) -> None:
    _delete(path)
    while _stop_swaps(path) or os.path.isfile(path):  # A swap may have compared just before.
        _delete(path)


def _delete_folder(path: str) -> None:
    while _is_folder(path):
        # Another process may be deleting it too.
        with suppress(FileNotFoundError):
            shutil.rmtree(path)
            sync_folder(os.path.dirname(path))


def _is_folder(path: str) -> bool:
    """Unlike `os.path.isdir`, it does not take a failing disk for a folder that is gone."""
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def sync_folder(folder: str | Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
