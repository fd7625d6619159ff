"""Statements on SQLite, under an authorizer that keeps them inside one file."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from threading import Event

from cellmesh.dsl.values import MAX_BYTES, Json, encode
from cellmesh.executors.effects.config import Database
from cellmesh.executors.effects.services.rows import Rows, Statement, overdue
from cellmesh.executors.ports import Rejected, Transient

MAX_BUILT_IN_PAGES = 1024**3 // 4096
STEPS_BETWEEN_CHECKS = 1_000

_FORBIDDEN = {
    sqlite3.SQLITE_ATTACH,
    sqlite3.SQLITE_DETACH,
    sqlite3.SQLITE_TRANSACTION,
    sqlite3.SQLITE_SAVEPOINT,
}
_PRAGMAS = {
    "table_info",
    "table_xinfo",
    "table_list",
    "index_list",
    "index_info",
    "foreign_key_list",
    "data_version",
}
_MODULES = {"fts5", "rtree"}
_FORBIDDEN_FUNCTIONS = {"load_extension", "fts3_tokenizer"}


def run(
    what: str, path: Path, database: Database, statement: Statement, writes: bool, built_in: bool, stop: Event
) -> Json:
    seconds = database.timeout_seconds
    deadline = time.monotonic() + seconds
    mode = "ro" if database.read_only else "rwc" if writes or built_in else "rw"
    try:
        address = f"{path.as_uri()}?mode={mode}"
        with closing(sqlite3.connect(address, timeout=seconds, isolation_level=None, uri=True)) as connection:
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
            connection.executescript(
                "PRAGMA foreign_keys=ON; PRAGMA trusted_schema=OFF; PRAGMA synchronous=FULL"
            )
            if built_in:
                connection.execute(f"PRAGMA max_page_count={MAX_BUILT_IN_PAGES}")
            connection.execute("BEGIN IMMEDIATE" if writes else "PRAGMA query_only=ON")
            connection.set_progress_handler(
                lambda: stop.is_set() or time.monotonic() > deadline, STEPS_BETWEEN_CHECKS
            )
            connection.set_authorizer(_authorize)
            rows = Rows(what, database)
            with closing(connection.execute(statement.sql, _bound(statement.params))) as cursor:
                columns = [column[0] for column in cursor.description or ()]
                for values in cursor:
                    rows.add(columns, values)
            connection.set_authorizer(None)
            changed = connection.execute("SELECT changes()").fetchone()[0] if writes else None
            if stop.is_set():
                raise Transient(f"the statement on {what} was cancelled")
            connection.commit()
            return rows.result(changed)
    except (sqlite3.Error, OverflowError, ValueError, MemoryError) as error:
        raise _verdict(what, database, error) from None


def _bound(params: Json) -> Json:
    def scalar(value: Json) -> Json:
        return encode(value).decode() if isinstance(value, dict | list) else value

    if isinstance(params, dict):
        return {key: scalar(value) for key, value in params.items()}
    return [scalar(value) for value in params or ()]


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    denied = (
        action in _FORBIDDEN
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() not in _PRAGMAS)
        or (action == sqlite3.SQLITE_CREATE_VTABLE and str(second).lower() not in _MODULES)
        or (action == sqlite3.SQLITE_FUNCTION and str(second).lower() in _FORBIDDEN_FUNCTIONS)
    )
    return sqlite3.SQLITE_DENY if denied else sqlite3.SQLITE_OK


def _verdict(what: str, database: Database, error: Exception) -> Exception:
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_INTERRUPT:
            return overdue(what, database)
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
            return Transient(f"{what} is locked by another writer")
        case sqlite3.SQLITE_AUTH:
            return Rejected(
                f"{what} forbids this: a statement cannot attach a file, set a pragma or end its transaction"
            )
        case sqlite3.SQLITE_READONLY:
            return Rejected(
                f"{what} is open for reading only: a change needs the op execute and a writable file"
            )
        case sqlite3.SQLITE_CANTOPEN:
            return Rejected(f"{what} cannot be opened: check that {database.sqlite} exists on this cell")
    return Rejected(f"{what} refused the statement: {error}")
