"""Which cells' folder has the mesh's built-in database and bucket.

The first to use them claims them in the store, and no step opens any other folder.
"""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.home.key_files import HomeError, explained, write_file
from cellmesh.executors.ports import Misplaced, Rejected
from cellmesh.journal.store.contract import Item, Modified, Put, Store

CLAIM = "service-folder"

log = logging.getLogger("cellmesh")


class FolderId(Struct, frozen=True):
    token: str
    """What the folder's file `id` holds. A copy of the folder has the same."""
    inode: int
    """Of that file. It tells a copy from its original, since the two would drift apart."""


class Claim(Struct, frozen=True, omit_defaults=True):
    folder: FolderId
    where: str
    """For messages only."""
    beside_store: bool = False
    """The store is a file next to it, as in a home, so the two are moved and copied together."""
    rivals: dict[str, str] = {}
    """By token, where other folders have files too. While there are any, no folder has all the data."""
    retired: frozenset[str] = frozenset()
    """The tokens of folders whose files an operator has given up."""

    @property
    def obstacle(self) -> str:
        """Why a step cannot start, and the way out."""
        if self.rivals:
            return (
                f"the built-in database and bucket have files in several folders: {self.where}, "
                f"{', '.join(self.rivals.values())}. Gather what you need in one, and run "
                "`cellmesh services claim` with its cell's home and config"
            )
        return (
            f"the built-in database and bucket are in {self.where}, and their steps wait for a "
            "`cellmesh cell` that has that folder, not a copy, and fits their placement. If the folder was "
            "moved or lost, run `cellmesh services claim` with the home and config of its replacement"
        )


def decode(item: Item | None) -> Claim | None:
    return None if item is None else msgspec.json.decode(item.value, type=Claim)


class ServiceFolder:
    def __init__(self, store: Store, home: Path, folder: str | None, store_file: Path | None) -> None:
        self._store, self._store_file = store, store_file
        self.path = Path(folder or home / "services").expanduser().absolute()
        self.identified: Callable[[FolderId | None], None] = lambda folder: None
        """Is told each id that is read, since the folder can be lost or replaced under a running cell."""
        self._warned = ""

    def identify(self, *, create: bool) -> FolderId | None:
        """None if the folder has no id and gets none, as in a read-only home."""
        own = None
        with suppress(HomeError):
            if create or self.path.exists():
                own = self._id()
        self.identified(own)
        return own

    async def announce(self) -> None:
        """When a cell joins: files that the store does not know of are claimed, or dispute the claim."""
        if self._has_files() and (own := self.identify(create=True)) is not None:
            await self._settle(own)

    async def open(self) -> Path:
        """For one step. Raises `Misplaced` unless this folder has all the data."""
        own = self.identify(create=True)
        claim = decode(await self._store.get(CLAIM)) if own is None else await self._settle(own)
        if claim is None:
            raise Rejected(
                f"the built-in database and bucket need to write to {self.path}, and this cell cannot: "
                "set `services.folder` in its config to a folder that outlasts it, or in the Helm chart "
                "`services.size`"
            )
        if claim.folder == own and not claim.rivals:
            return self.path
        if (cause := claim.obstacle) != self._warned:
            self._warned = cause
            log.warning("a step cannot start here: %s", cause)
        raise Misplaced(cause)

    async def take(self) -> list[str]:
        """Make this folder the mesh's, as it is. Gives the places whose files no longer count."""
        own = self._id()
        while True:
            item = await self._store.get(CLAIM)
            others, retired = {}, frozenset[str]()
            if (old := decode(item)) is not None:
                others = old.rivals | {old.folder.token: old.where}
                retired = old.retired.union(others) - {own.token}
                if old.folder == own or own.token in old.rivals:
                    del others[own.token]
            if await self._swap(item, replace(self._claim(own), retired=retired)):
                return list(others.values())

    async def _settle(self, own: FolderId) -> Claim:
        while True:
            item = await self._store.get(CLAIM)
            if (old := decode(item)) is None:
                new = self._claim(own)
            elif old.folder == own or self._came_with_store(old, own):
                # Cells on several hosts may share the folder, and must not take turns to rewrite `where`.
                same = old.folder == own and old.beside_store == self._is_beside_store()
                new = old if same else replace(self._claim(own), rivals=old.rivals, retired=old.retired)
            elif own.token in (old.folder.token, *old.rivals, *old.retired) or not self._has_files():
                new = old
            else:
                new = replace(old, rivals=old.rivals | {own.token: self._claim(own).where})
            if new is old or await self._swap(item, new):
                return new

    def _came_with_store(self, claim: Claim, own: FolderId) -> bool:
        return claim.beside_store and claim.folder.token == own.token and self._is_beside_store()

    async def _swap(self, item: Item | None, claim: Claim) -> bool:
        unchanged = Modified(CLAIM, 0 if item is None else item.modified)
        return await self._store.commit([Put(CLAIM, msgspec.json.encode(claim))], [unchanged]) is not None

    def _claim(self, own: FolderId) -> Claim:
        where = f"{self.path} on {socket.gethostname()}".encode(errors="replace").decode()
        return Claim(own, where, self._is_beside_store())

    def _id(self) -> FolderId:
        file = self.path / "id"
        if not os.path.exists(file):
            write_file(file, os.urandom(16).hex(), replace=False, mode=0o600)
        with explained(f"cannot use {file}"):
            return FolderId(file.read_text(), file.stat().st_ino)

    def _is_beside_store(self) -> bool:
        return (
            self._store_file is not None and self._store_file.resolve().parent == self.path.parent.resolve()
        )

    def _has_files(self) -> bool:
        """A database that was only ever queried is an empty file."""
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if any(file.stat().st_size for file in self.path.glob("data/*.sqlite")):
                return True
        return any(files for _, _, files in os.walk(self.path / "storage"))
