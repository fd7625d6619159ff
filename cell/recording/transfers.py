"""Moving files between an attempt's folder and the blob store, whose credentials only the cell has."""

import asyncio
import hashlib
from collections.abc import Collection
from contextlib import aclosing
from pathlib import Path
from typing import Any

import msgspec

from cellmesh.coordinator.runs import files
from cellmesh.coordinator.runs.files import FileError
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.dsl.values import Json
from cellmesh.executors.file_references import MAX_FILES, Reference, references


class Transfers:
    """Each method raises `FileError`, `StoreError` and `OSError`."""

    def __init__(self, storage: Storage, tenant: str, runs: Collection[str], folder: Path) -> None:
        """`runs` are those that hold each file: the attempt's own, and the topmost above it."""
        self._storage, self._tenant, self._runs, self._folder = storage, tenant, runs, folder

    async def fetch(self, arguments: Json) -> None:
        """Put each file that the arguments name in its place, checked against its hash."""
        for file in _named(arguments, stored=True):
            await self._download(file)

    async def store(self, output: Json, arguments: Json) -> None:
        """Upload each new or changed file that the output names, and complete its reference in place."""
        given = {file.place: file for file in _named(arguments, stored=True)}
        for file, maps in _named(output, stored=False).items():
            path, stored = self._folder / file.place, given.get(file.place)
            if stored is None or not await asyncio.to_thread(_has_content, path, stored):
                stored = await files.upload(self._storage, self._tenant, self._runs, path)
            for each in maps:
                each.update(msgspec.to_builtins(stored))

    async def _download(self, file: Reference) -> None:
        if not await retrying(
            lambda: files.hold(self._storage, self._tenant, self._runs, files.name_of(file.id))
        ):
            raise FileError(
                f"the file {file.name!r} is not in this mesh: it was erased or deleted with its run, or it "
                "belongs to another tenant or mesh. Run the step that made it again"
            )
        path, hashed = self._folder / file.place, hashlib.sha256()
        for folder in (self._folder.parent, self._folder, path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with await asyncio.to_thread(lambda: path.open("wb")) as target:

            def write(data: bytes) -> None:
                hashed.update(data)
                target.write(data)

            async with aclosing(files.parts(self._storage, file)) as parts:
                async for data in parts:
                    await asyncio.to_thread(write, data)
        if hashed.hexdigest() != file.sha256:
            raise FileError(
                f"the file {file.name!r} does not have the hash that the journal holds: restore "
                f"{files.FOLDER}/{files.name_of(file.id)} in the blob store from a backup"
            )


def _has_content(path: Path, file: Reference) -> bool:
    """A size and a time would not tell: `cp -p` and many other tools keep both."""
    if path.stat().st_size != file.size:
        return False
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest() == file.sha256


def _named(value: Json, *, stored: bool) -> dict[Reference, list[dict[str, Any]]]:
    found: dict[Reference, list[dict[str, Any]]] = {}
    for file, source in references(value):
        if (file.sha256 is not None) == stored:
            found.setdefault(file, []).append(source)
    if len(found) > MAX_FILES:
        raise FileError(
            f"{len(found):,} files are past the limit of {MAX_FILES:,} for one step: archive them"
        )
    return found
