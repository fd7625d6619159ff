"""`cellmesh.File`, as a skill sees it: a local file. Its cell moves the content before and after the call."""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import msgspec

from cellmesh.dsl.values import Json
from cellmesh.executors.file_references import MAX_NAME_BYTES, Reference, is_file_name, reference
from cellmesh.executors.functions.marks import context, current


class File:
    """A file of any size that a skill returns, or takes through a parameter with this hint.

    The journal holds only its name, size and hash. It can be given to whatever takes a path.
    """

    __slots__ = ("_path", "_reference")

    def __init__(self, path: str | os.PathLike[str], *, name: str | None = None) -> None:
        """Take a copy of a file as it is now. `name` is what later steps see, by default its own.

        Raises `OSError` if it cannot be read. `File.create` spares the copy.
        """
        self._allot(Path(path).name if name is None else name)
        shutil.copyfile(path, self._path)

    @classmethod
    def create(cls, name: str) -> Self:
        """Give a new empty file with this `name`, to write through `open` or `path` and then return."""
        file = cls.__new__(cls)
        file._allot(name)
        file._path.touch()
        return file

    @property
    def path(self) -> Path:
        """Where it is on this machine, until the attempt ends. It is the attempt's own copy."""
        return self._path

    @property
    def name(self) -> str:
        """Its name, without a folder."""
        return self._reference.name

    @property
    def size(self) -> int:
        """In bytes."""
        return self._reference.size if self._is_stored() else self._path.stat().st_size

    @property
    def sha256(self) -> str:
        """In hexadecimal. For a file that this step has written, it reads the whole file."""
        if self._reference.sha256 is not None and self._is_stored():
            return self._reference.sha256
        with self._path.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        """Open it in a `mode`, with the `options` of the built-in `open`. Text is UTF-8 by default."""
        return self._path.open(mode, **(options if "b" in mode else {"encoding": "utf-8", **options}))

    def __fspath__(self) -> str:
        return str(self._path)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"<cellmesh.File {self.name!r}>"

    def __cellmesh_to_json__(self) -> Json:
        if self._is_stored():
            return msgspec.to_builtins(self._reference)
        # One that was made on another thread, or for an earlier attempt, is not in this attempt's folder.
        here = self._path == context().folder / self._reference.place
        file = self if here else File(self._path)
        return msgspec.to_builtins(Reference(file._reference.id, self.name, file.size))

    @classmethod
    def __cellmesh_from_json__(cls, value: Json) -> Self:
        if (found := reference(value)) is None or found.sha256 is None:
            raise ValueError("expected a File that an earlier step returned")
        file = cls.__new__(cls)
        file._reference, file._path = found, Path(context().scratch, found.place)
        return file

    def _allot(self, name: str) -> None:
        if not isinstance(name, str) or not is_file_name(name):
            raise ValueError(
                f"{name!r} is not a file's name: give one of up to {MAX_NAME_BYTES} bytes, with no '/'"
            )
        folder = context().folder if current.get(None) else Path(tempfile.mkdtemp(prefix="cellmesh-"))
        self._reference = Reference(os.urandom(16).hex(), name, 0)
        self._path = folder / self._reference.place
        self._path.parent.mkdir(0o700, parents=True)

    def _is_stored(self) -> bool:
        """It came from the blob store and is unchanged: the cell sets the time of such a file to 0."""
        if self._reference.sha256 is None:
            return False
        with suppress(FileNotFoundError):
            return self._path.stat().st_mtime_ns == 0
        return True
