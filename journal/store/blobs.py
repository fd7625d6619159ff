"""Blobs in a folder, and the rule for names that every blob store keeps."""

import asyncio
import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from cellmesh.journal.store.contract import Full, StoreError, Unavailable

MAX_NAME_LENGTH = 900
NAME_PART = re.compile(r"[A-Za-z0-9._-]{1,255}")

FULL = (errno.ENOSPC, errno.EDQUOT)
AWAY = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.ETIMEDOUT, errno.ENODEV)
"""What a failing disk or a network mount answers."""
GROUP_FOLDER = stat.S_ISGID | stat.S_IWGRP
"""How an operator marks a folder that the users of one group share."""

T = TypeVar("T")


def checked_name(name: str) -> str:
    parts = name.split("/")
    if len(name) > MAX_NAME_LENGTH or not all(
        NAME_PART.fullmatch(part) and part.strip(".") for part in parts
    ):
        raise StoreError(
            f"{name[:MAX_NAME_LENGTH]!r} is not a blob name: use up to {MAX_NAME_LENGTH} letters, digits, "
            "'.', '_' and '-', with '/' between parts, and no part that is only dots"
        )
    return name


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
        await self._run(name, lambda path: self._write(path, data))

    async def get(self, name: str) -> bytes | None:
        return await self._run(name, _read)

    async def delete(self, name: str) -> None:
        await self._run(name, _delete)

    async def delete_folder(self, folder: str) -> None:
        await self._run(folder, _delete_folder)

    async def names(self, folder: str) -> AsyncIterator[str]:
        for name, is_folder in await self._run(folder, _list):
            if is_folder:
                async for below in self.names(f"{folder}/{name}"):
                    yield below
            else:
                yield f"{folder}/{name}"

    async def delete_drafts(self, folder: str = "") -> None:
        """Those that crashes have left behind. A process that is writing there fails."""
        drafts = (self._root / folder).rglob("~" + "[0-9a-f]" * 16)
        await asyncio.to_thread(lambda: list(map(_delete, drafts)))

    async def _run(self, name: str, action: Callable[[Path], T]) -> T:
        try:
            return await asyncio.to_thread(action, self._root / checked_name(name))
        except OSError as error:
            kind = Full if error.errno in FULL else Unavailable if error.errno in AWAY else StoreError
            message = f"the blob folder {self._root} failed on {name}: {error.strerror}"
            raise kind(message) from error

    def _write(self, path: Path, data: bytes) -> None:
        existing = next(folder for folder in (self._root, *self._root.parents) if folder.exists())
        mode = self._make_folders(path.parent)
        # No blob's name has a '~', so a draft that a crash leaves behind is never read.
        draft = path.with_name(f"~{secrets.token_hex(8)}")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                _set_mode(draft, mode & 0o666)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        # Also the folders that were there: another writer may have just made them, and not yet synced.
        for folder in path.parents:
            _sync(folder)
            if folder == existing:
                break

    def _make_folders(self, last: Path) -> int:
        """Gives their mode. One that an earlier release left open to other users is closed on the way."""
        folder = self._root
        if not folder.exists():
            folder.mkdir(0o700, parents=True, exist_ok=True)
        mode = stat.S_ISGID | 0o770 if folder.stat().st_mode & GROUP_FOLDER == GROUP_FOLDER else 0o700
        for part in last.relative_to(folder).parts:
            folder /= part
            folder.mkdir(0o700, exist_ok=True)
            _set_mode(folder, mode)
        return mode


def _set_mode(path: Path, mode: int) -> None:
    if stat.S_IMODE(path.stat().st_mode) != mode:
        # It may be another user's, or on a mount that fixes the modes itself.
        with suppress(OSError):
            path.chmod(mode)


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino or None
    except (FileNotFoundError, NotADirectoryError):
        return None


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None


def _list(path: Path) -> list[tuple[str, bool]]:
    try:
        with os.scandir(path) as found:
            return [(each.name, each.is_dir()) for each in found if NAME_PART.fullmatch(each.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _delete(path: Path) -> None:
    with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
        path.unlink()
        _sync(path.parent)


def _delete_folder(path: Path) -> None:
    while path.is_dir():
        # Another process may be deleting it too.
        with suppress(FileNotFoundError):
            shutil.rmtree(path)
            _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
