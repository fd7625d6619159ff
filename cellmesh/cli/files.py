"""The files that commands read and write, which hold users' data."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cellmesh.cell.client.errors import Invalid


@contextmanager
def private_file(path: Path) -> Iterator[BinaryIO]:
    """Only its owner can read it, and a failure leaves the earlier file. A pipe or device stays as is."""
    if path.exists() and not path.is_file():
        with path.open("wb") as file:
            yield file
        return
    if not path.parent.is_dir():
        raise Invalid(f"cannot write {path}: there is no folder {path.parent}")
    path = path.resolve()
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    except OSError as error:
        raise Invalid(f"cannot write {path}: {error.strerror}") from None
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def begins_with(path: Path, *magics: bytes) -> bool:
    """A pipe is not looked into, since it can be read only once."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(max(map(len, magics))).startswith(magics)
