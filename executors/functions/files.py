"""`cellmesh.File`, as a skill sees it: a local file. Its cell moves the content before and after the call."""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self
from weakref import WeakSet

import msgspec

from cellmesh.dsl.values import Json
from cellmesh.executors.file_references import MAX_NAME_BYTES, Reference, is_file_name, reference
from cellmesh.executors.functions.marks import context, current


class File:
    """A file of any size that a skill returns, or takes through a parameter with this hint.

    The journal holds only its name, size and hash. It can be given to whatever takes a path.
    """

    __slots__ = ("_opened", "_path", "_reference")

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
        return self._reference.size if self._is_gone() else self._flushed().stat().st_size

    @property
    def sha256(self) -> str:
        """In hexadecimal. It reads the whole file."""
        if self._reference.sha256 is not None and self._is_gone():
            return self._reference.sha256
        with self._flushed().open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        """Open it in a `mode`, with the `options` of the built-in `open`. Text is UTF-8 by default."""
        opened = self._path.open(mode, **(options if "b" in mode else {"encoding": "utf-8", **options}))
        self._opened.add(opened)
        return opened

    def __fspath__(self) -> str:
        return str(self._path)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"<cellmesh.File {self.name!r}>"

    def __cellmesh_to_json__(self) -> Json:
        """It has no hash: the cell finds out from the content whether a file is one that it has."""
        if self._is_gone():
            return msgspec.to_builtins(self._reference)
        # One that was made on another thread, or for an earlier attempt, is not in this attempt's folder.
        here = self._path == context().folder / self._reference.place
        file = self if here else File(self._flushed())
        return msgspec.to_builtins(Reference(file._reference.id, self.name, file.size))

    @classmethod
    def __cellmesh_from_json__(cls, value: Json) -> Self:
        found = reference(value)
        if found is None or not (found.sha256 or Path(context().scratch, found.place).exists()):
            raise ValueError("expected a File that an earlier step returned")
        file = cls.__new__(cls)
        file._reference, file._path, file._opened = found, Path(context().scratch, found.place), WeakSet()
        return file

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(
            lambda value: value if isinstance(value, cls) else cls.__cellmesh_from_json__(value),
            serialization=core_schema.plain_serializer_function_ser_schema(
                cls.__cellmesh_to_json__, when_used="json"
            ),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a process that it is sent to, has the same path and none of its open files."""
        return _restored, (type(self), self._path, self._reference)

    def _allot(self, name: str) -> None:
        if not isinstance(name, str) or not is_file_name(name):
            raise ValueError(
                f"{name!r} is not a file's name: give one of up to {MAX_NAME_BYTES} bytes, with no '/'"
            )
        folder = context().folder if current.get(None) else Path(tempfile.mkdtemp(prefix="cellmesh-"))
        self._reference = Reference(os.urandom(16).hex(), name, 0)
        self._opened: WeakSet[IO[Any]] = WeakSet()
        self._path = folder / self._reference.place
        self._path.parent.mkdir(0o700, parents=True)

    def _flushed(self) -> Path:
        """What was written through `open` counts, also if the skill has not closed it."""
        for each in list(self._opened):
            with suppress(ValueError):  # It is closed.
                each.flush()
        return self._path

    def _is_gone(self) -> bool:
        """It came from the blob store, and its local copy is no longer there."""
        return self._reference.sha256 is not None and not self._path.exists()


def _restored(cls: type[File], path: Path, found: Reference) -> File:
    file = cls.__new__(cls)
    file._path, file._reference, file._opened = path, found, WeakSet()
    return file
