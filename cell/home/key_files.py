"""Reading and writing the small files that hold keys, certificates and revocations."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from cellmesh.journal import revocations
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import SIGNATURE_SIZE, Malformed
from cellmesh.journal.keys import Form, Key, all_from_text, split_text
from cellmesh.journal.records import Signed

MAX_FILE_SIZE = 256 * 1024
MAX_REVOCATIONS_FILE_SIZE = 16 * 1024 * 1024
DRAFT = ".draft-"
REVOKED = "revoked"

T = TypeVar("T")


class HomeError(Exception):
    """A home, or a file of keys or certificates, cannot be used. The message says which, and why."""


def read_trust(path: str | os.PathLike[str]) -> Trust:
    """Give the root at `path`, with its revocations from beside it and `revoked/`. Raises `HomeError`."""
    path = Path(path)
    if (trust := read_file(path, Trust)) is None:
        raise HomeError(f"there is no file {path}: give the root.pub of the mesh")
    for folder in {path.parent, path.resolve().parent}:
        for file in (*_revocations_in(folder), *_revocations_in(folder / REVOKED)):
            with explained(f"cannot use {file}"):
                for signed in read_revocations(file):
                    # An auditor may keep the files of several meshes together.
                    if revocations.parse(signed[0]).mesh == trust.mesh:
                        trust.revoke(signed)
    return trust


def _revocations_in(folder: Path) -> list[Path]:
    """A folder that cannot be read must not pass for an empty one, as it would with `glob`."""
    try:
        return sorted(folder / name for name in os.listdir(folder) if name.endswith(".revocation"))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise HomeError(
            f"cannot look for revocations in {folder}: {error.strerror}. "
            "Get access, or copy root.pub and the revocations to a folder of your own"
        ) from None


def certificates_in_text(text: bytes) -> list[bytes]:
    """A `.cert` file may end with its holder's level keys."""
    return all_from_text(Form.CERTIFICATE, split_text(Form.SEALED_LEVEL_KEYS, text)[0])


def read_revocations(path: Path) -> list[Signed]:
    found = read_file(path, partial(all_from_text, Form.REVOCATION), MAX_REVOCATIONS_FILE_SIZE)
    if found is None:
        raise HomeError(f"there is no file {path}: give one that `cellmesh revoke` wrote")
    return [(data[:-SIGNATURE_SIZE], data[-SIGNATURE_SIZE:]) for data in found]


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HomeError(
            f"{what}: {error.strerror}. Fix that, or set CELLMESH_HOME to another folder"
        ) from None
    except (Malformed, Untrusted, UnicodeError) as error:
        raise HomeError(f"{what}: {error}") from None


def read_file(path: Path, parse: Callable[[bytes], T], limit: int = MAX_FILE_SIZE) -> T | None:
    with explained(f"cannot use {path}"):
        try:
            with path.open("rb") as file:
                text = file.read(limit + 1)
        except FileNotFoundError:
            return None
        if len(text) > limit:
            raise Malformed(f"it is over {limit:,} bytes, so it is no key or certificate")
        return parse(text)


def key_at(path: Path) -> Key:
    """The key in a file, which is made if there is none. Of racing processes the first one's key stays."""
    if not os.path.lexists(path):
        write_file(path, Key.generate().to_text(), replace=False, mode=0o600)
    key = read_file(path, Key.from_text)
    if key is None:
        raise HomeError(f"{path} is a link to a file that does not exist: mend or remove it")
    return key


def write_file(path: Path, text: str, *, replace: bool, mode: int = 0o644) -> None:
    """All of the file or none of it, and durable on return."""
    with explained(f"cannot write {path}"):
        _make_folder(path.parent)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=DRAFT)
        try:
            with open(descriptor, "wb") as file:
                os.chmod(draft, mode)
                file.write(text.encode())
                file.flush()
                os.fsync(descriptor)
            if replace:
                os.replace(draft, path)
            else:
                with suppress(FileExistsError):
                    os.link(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _sync(path.parent)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        _sync(path.parent)


def _sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
