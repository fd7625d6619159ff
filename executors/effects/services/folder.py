"""Objects as files, closed to other users. A write is whole and on disk before it is reported."""

import asyncio
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from cellmesh.executors.ports import Rejected, Transient
from cellmesh.journal.store.blobs import sync_folder

_T = TypeVar("_T")


class Folder:
    def __init__(self, what: str, root: Path) -> None:
        self._what = what
        self._root = root.resolve()

    async def put(self, key: str, data: bytes) -> None:
        await self._at(key, lambda path: self._write(path, data))

    async def get(self, key: str, limit: int) -> bytes | None:
        def read(path: Path) -> bytes | None:
            if not path.is_file():
                return None
            with path.open("rb") as file:
                return file.read(limit + 1)

        return await self._at(key, read)

    async def size(self, key: str) -> int | None:
        return await self._at(key, lambda path: path.stat().st_size if path.is_file() else None)

    async def page(self, folder: str, after: str, limit: int) -> list[tuple[str, int]]:
        return await self._at(folder, lambda path: list(islice(_walk(path, f"{folder}/", after), limit)))

    async def delete(self, key: str) -> None:
        await self._at(key, self._remove)

    async def _at(self, key: str, act: Callable[[Path], _T]) -> _T:
        def work() -> _T:
            path, own = self._root / key, self._root / key.partition("/")[0]
            if not path.resolve().is_relative_to(own):
                raise Rejected(f"that key of {self._what} leads through a link, out of the tenant's folder")
            # A folder that was left open is closed, unless it is absent or another user's.
            with suppress(OSError):
                mode = stat.S_IMODE(own.stat().st_mode)
                if excess := mode & 0o077 & ~self._folder_mode():
                    own.chmod(mode & ~excess)
            return act(path)

        try:
            return await asyncio.to_thread(work)
        except (FileExistsError, IsADirectoryError, NotADirectoryError):
            raise Rejected(
                f"{self._what} is a folder, so no key can be both an object and a prefix"
            ) from None
        except OSError as error:
            raise Transient(f"{self._what} failed: {error.strerror}") from None

    def _folder_mode(self) -> int:
        """The setgid bit is how a folder is shared with its group, which then has the same rights below."""
        mode = self._root.stat().st_mode
        return 0o700 | (mode & (stat.S_ISGID | stat.S_IRWXG) if mode & stat.S_ISGID else 0)

    def _write(self, path: Path, data: bytes) -> None:
        # No tenant's folder starts with a dot, so none can list a half-written file.
        draft = self._root / f".{uuid4().hex}"
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        mode = self._folder_mode()
        for parent in reversed(path.relative_to(self._root).parents[:-1]):
            with suppress(FileExistsError):
                (self._root / parent).mkdir(0o700)
                (self._root / parent).chmod(mode)
        try:
            with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                draft.chmod(mode & 0o660)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if path.is_dir():
                _prune(path)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        for parent in path.relative_to(self._root).parents:
            sync_folder(self._root / parent)

    def _remove(self, path: Path) -> None:
        if path.is_file():
            path.unlink(missing_ok=True)
            sync_folder(path.parent)


def _prune(path: Path) -> None:
    """Deletes leave their folders, since removing one would race with a write into it."""
    for folder, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


def _walk(path: Path, prefix: str, after: str) -> Iterator[tuple[str, int]]:
    """In the order of whole keys, as S3 lists them, without entering folders that end before `after`."""
    if not path.is_dir():
        return
    with os.scandir(path) as scan:
        entries = {prefix + e.name + ("/" if e.is_dir() else ""): e for e in scan if not e.is_symlink()}
    for key in sorted(entries):
        if not key.endswith("/"):
            if key > after:
                yield key, entries[key].stat().st_size
        elif key > after or after.startswith(key):
            yield from _walk(path / entries[key].name, key, after)
