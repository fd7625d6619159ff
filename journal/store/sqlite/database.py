"""The file: its schema, its connections and what their errors mean."""

import os
import sqlite3
import time
from pathlib import Path

from cellmesh.journal.store.contract import Full, ReadOnly, StoreError, Unavailable
from cellmesh.journal.store.sqlite import modes

APPLICATION_ID = int.from_bytes(b"cmsh")
SCHEMA_VERSION = 1
OLDEST_SQLITE = (3, 32)
"""Before it a statement could have only 999 parameters, too few for a group of commits."""
LOCK_WAIT_SECONDS = 5
LOCK_RETRY_SECONDS = 0.0005
"""SQLite's own wait backs off to 100 ms, which would let one busy process starve the others."""
WAL_BYTES = 4 * 1024 * 1024
"""A longer log is due for a checkpoint. It is cut back to this when it restarts."""

SETTINGS = (
    "synchronous = FULL",
    # Without this, macOS leaves a commit in the drive's cache.
    "fullfsync = ON",
    f"journal_size_limit = {WAL_BYTES}",
    # See checkpoints.py.
    "wal_autocheckpoint = 0",
)
SCHEMA = (
    # With a rowid, new values are appended side by side whatever their keys, and dirty few pages.
    """CREATE TABLE items (
        key TEXT NOT NULL UNIQUE, created INTEGER NOT NULL, modified INTEGER NOT NULL,
        lease INTEGER NOT NULL, value BLOB NOT NULL)""",
    "CREATE INDEX leased ON items (lease) WHERE lease != 0",
    # `expires` is on the host's monotonic clock. No lease outlives a reboot, since its file lock does not.
    "CREATE TABLE leases (id INTEGER PRIMARY KEY, expires REAL NOT NULL)",
    # The keys (a JSON array) that each recent revision changed. The last row is the store's revision.
    "CREATE TABLE log (revision INTEGER PRIMARY KEY, keys BLOB NOT NULL)",
    "INSERT INTO log VALUES (1, '[]')",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)
REVISION = "SELECT max(revision) FROM log"


def under(prefix: str) -> str:
    """SQL for the keys under a prefix, itself given in SQL. No UTF-8 text holds the byte 0xff."""
    return f"key >= {prefix} AND key < {prefix} || x'ff'"


def is_busy(error: sqlite3.Error) -> bool:
    return _code(error) == sqlite3.SQLITE_BUSY


def _code(error: sqlite3.Error) -> int:
    # Errors of the Python module, such as the use of a closed connection, have no code.
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def explained(path: Path, error: Exception) -> StoreError:
    if isinstance(error, StoreError):
        return error
    if isinstance(error, sqlite3.Error):
        match _code(error):
            case sqlite3.SQLITE_FULL:
                return Full(f"the store {path} cannot grow: its disk is full; free some space")
            case sqlite3.SQLITE_BUSY:
                return Unavailable(
                    f"the store {path} has been locked for {LOCK_WAIT_SECONDS} s; "
                    "look for a process that is stopped in the middle of a write"
                )
            case sqlite3.SQLITE_IOERR:
                return Unavailable(f"the store {path} failed: {error}; check the disk and its quota")
    return StoreError(f"the store {path} cannot be used: {error}")


def writing(connection: sqlite3.Connection, seconds: float | None = None) -> sqlite3.Connection:
    """For `with`. If it lacks the write lock, it waits `seconds` for that, or else the usual time."""
    if not connection.in_transaction:
        execute_when_free(connection, "BEGIN IMMEDIATE", seconds)
    return connection


def lock_at_once(connection: sqlite3.Connection) -> bool:
    """Take the write lock for the next `writing`, if that needs no wait."""
    try:
        connection.execute("BEGIN IMMEDIATE")
    except sqlite3.Error:
        return False
    return True


def execute_when_free(
    connection: sqlite3.Connection, statement: str, seconds: float | None = None
) -> list[tuple[int | str, ...]]:
    deadline = time.monotonic() + (seconds or LOCK_WAIT_SECONDS)
    while True:
        try:
            return connection.execute(statement).fetchall()
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() > deadline:
                raise
        time.sleep(LOCK_RETRY_SECONDS)


def connect_reader(path: Path) -> sqlite3.Connection:
    """It syncs as the writer does, since it may be the one to make a checkpoint."""
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode=rw", uri=True, isolation_level=None, timeout=LOCK_WAIT_SECONDS
    )
    try:
        for setting in SETTINGS:
            connection.execute(f"PRAGMA {setting}").fetchall()
    except BaseException:
        connection.close()
        raise
    return connection


def is_read_only(path: Path) -> bool:
    """A writer needs the file, and room beside it for the log unless that is there."""
    beside = path if os.path.exists(f"{path}-wal") else path.parent
    return path.is_file() and not (os.access(path, os.W_OK) and os.access(beside, os.W_OK))


def connect_read_only(path: Path) -> sqlite3.Connection:
    """It makes no file. A store with no log, or no index of that, has no writer either, and needs no lock."""
    has_log, has_index = (os.path.exists(f"{path}-{ending}") for ending in ("wal", "shm"))
    how = "&immutable=1" if not has_log else "" if has_index else "&vfs=unix-none"
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode=ro{how}", uri=True, isolation_level=None, check_same_thread=False
    )
    try:
        if not has_index:  # SQLite then keeps the index in memory.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        if _is_new(connection, path):
            raise ReadOnly(f"the store {path} is read-only and empty: check its address")
    except BaseException:
        connection.close()
        raise
    return connection


def connect_writer(path: Path) -> sqlite3.Connection:
    """Creates the store if it is new. Other processes may be doing the same."""
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise StoreError(
            f"the store {path} needs SQLite {'.'.join(map(str, OLDEST_SQLITE))} or later, "
            f"and this Python has {sqlite3.sqlite_version}; use a newer Python, or etcd"
        )
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    modes.create(path)
    connection = sqlite3.connect(
        path, isolation_level=None, timeout=0, check_same_thread=False, cached_statements=256
    )
    try:
        new = _is_new(connection, path)
        modes.restrict(path, *(Path(f"{path}-{ending}") for ending in ("wal", "shm", "leases")))
        for setting in SETTINGS:
            execute_when_free(connection, f"PRAGMA {setting}")
        # Where it cannot switch, SQLite raises nothing and answers with the mode that it keeps.
        if execute_when_free(connection, "PRAGMA journal_mode = WAL") != [("wal",)]:
            raise StoreError(f"the store {path} cannot have a write-ahead log; keep it on a local disk")
        if new:
            with writing(connection):
                if _is_new(connection, path):
                    for statement in SCHEMA:
                        connection.execute(statement)
    except BaseException:
        connection.close()
        raise
    return connection


def _is_new(connection: sqlite3.Connection, path: Path) -> bool:
    [(application, version, tables)] = execute_when_free(
        connection,
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version",
    )
    if not tables:
        return True
    if application != APPLICATION_ID:
        raise StoreError(f"the store {path} is another program's database; name a different file")
    if version != SCHEMA_VERSION:
        raise StoreError(
            f"the store {path} has format {version}, and this cellmesh reads format {SCHEMA_VERSION}; "
            "upgrade cellmesh"
        )
    return False
