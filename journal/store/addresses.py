"""From an address to a store. A back end is imported only when an address names it."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from cellmesh.journal.store.contract import Blobs, Store, StoreError
from cellmesh.journal.store.options import StoreOptions

__all__ = ["StoreOptions", "lacks_scheme", "open_blobs", "open_store", "sqlite_file"]

NO_OPTIONS = StoreOptions()
_MEANT_FOR_ETCD = re.compile(r"etcds?:|[^/]*:\d+(?:[,/]|$)")


async def open_store(address: str, options: StoreOptions = NO_OPTIONS) -> Store:
    """Open a file path, `sqlite:PATH`, or `etcd://HOST:PORT,HOST:PORT/NAMESPACE` (`etcds://` for TLS)."""
    if address.startswith(("etcd://", "etcds://")):
        from cellmesh.journal.store.etcd.store import open_etcd

        return await open_etcd(address, options)
    if (file := sqlite_file(address)) is None or not address.removeprefix("sqlite:"):
        raise StoreError(
            f"{_kind(address)} is not a store: use a file path, sqlite:PATH, etcd://HOST:PORT or etcds://HOST:PORT"
        )
    if lacks_scheme(address) and not os.path.exists(file):
        raise StoreError(
            "the store's address would make a new SQLite file, but looks like that of a server: write "
            "etcd://HOST:PORT, or sqlite:PATH if a file is meant"
        )
    from cellmesh.journal.store.sqlite.store import open_sqlite

    return await open_sqlite(file)


def lacks_scheme(address: str) -> bool:
    """Whether an `address` without `://` looks more like that of etcd than like a path."""
    return not address.startswith("sqlite:") and _MEANT_FOR_ETCD.match(address) is not None


def sqlite_file(address: str) -> Path | None:
    """Give the file that a store's `address` names, or None if it names a server."""
    return None if "://" in address else Path(address.removeprefix("sqlite:")).expanduser()


def open_blobs(address: str, home: Path | None = None) -> Blobs:
    """Open a folder, or `s3://BUCKET/PREFIX` with the settings in the AWS_* variables."""
    if address.startswith("s3://"):
        if not find_spec("obstore"):
            raise StoreError("S3 needs the s3 extra: in a clone of cellmesh, run `pip install '.[s3]'`")
        from cellmesh.journal.store.s3 import S3Blobs

        return S3Blobs(address)
    if not address or "://" in address:
        raise StoreError(f"{_kind(address)} is not a blob store: use a folder or s3://BUCKET/PREFIX")
    from cellmesh.journal.store.blobs import FolderBlobs

    return FolderBlobs(Path(address).expanduser(), home)


def _kind(address: str) -> str:
    """The rest of the address is not shown, since it may hold a password."""
    scheme, separator, _ = address.partition("://")
    return f"an address that starts with {scheme + separator!r}" if separator else "an empty path"
