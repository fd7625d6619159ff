"""The process in which statements meet SQLite, under an authorizer that keeps them inside one file.

SQLite can cap the memory of a process but not that of a connection, and the cell's own process holds the
store. This file runs as a script and imports nothing of ours, so that it starts quickly.

Each statement is two exchanges: a request and its rows, then the word to commit and how that went.
"""

import marshal
import os
import re
import signal
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

MAX_MEMORY = 256 * 1024**2
STEPS_BETWEEN_CHECKS = 1_000
GRACE_SECONDS = 2
"""Past its deadline. SQLite cannot interrupt a function, such as a search in a long text."""
STALLED = 3
"""The exit status after a rollback because the cell did not answer in time."""
LENGTH_BYTES = 4
WAL_BYTES = 4 * 1024**2
PAGE_BYTES = 4096
RECORD_BYTES = 128
"""What a kept result counts for beyond its own size."""
KEPT_SECONDS = 30 * 24 * 60 * 60

RESULTS = "sqlite_cellmesh_results"
"""By this prefix, listings leave it out as one of SQLite's own, and no table of a user's has the name."""

SETTINGS = (
    f"hard_heap_limit = {MAX_MEMORY}",
    "foreign_keys = ON",
    "trusted_schema = OFF",
    "secure_delete = ON",
    # Outside WAL mode a commit is the removal of its journal, which FULL does not sync.
    "synchronous = EXTRA",
    "fullfsync = ON",
    # See `_checkpoint`.
    "wal_autocheckpoint = 0",
    f"journal_size_limit = {WAL_BYTES}",
)
_FORBIDDEN = {
    sqlite3.SQLITE_ATTACH,
    sqlite3.SQLITE_DETACH,
    sqlite3.SQLITE_TRANSACTION,
    sqlite3.SQLITE_SAVEPOINT,
}
_ROW_ACTIONS = {sqlite3.SQLITE_READ, sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE}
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
_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)|'[^']*'?|`[^`]*`?|\[[^]]*]?|"(?P<name>(?:[^"]++|"")*+)"|(?P<word>\w+)""",
    re.S,
)
_RESOLVED_LATER = re.compile(r"create (temp |temporary )?(view|trigger) ", re.I)


def framed(message: Any) -> bytes:
    data = marshal.dumps(message)
    return len(data).to_bytes(LENGTH_BYTES) + data


def _serve() -> None:
    # Leaving by an exception rolls back. A plain death would leave that to the file's next writer.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    while request := _receive():
        try:
            _transact(**request)
        except MemoryError:
            _send({"error": "", "code": sqlite3.SQLITE_NOMEM})
        except OverflowError as error:
            _send({"error": _too_wide(request["params"]) or str(error), "code": 0})
        except (sqlite3.Error, ValueError) as error:
            _send({"error": str(error), "code": getattr(error, "sqlite_errorcode", 0) & 0xFF})


def _transact(
    address: str,
    sql: str,
    params: Any,
    writes: bool,
    seconds: float,
    patience: float,
    max_pages: int,
    max_rows: int,
    max_bytes: int,
    key: bytes | None,
    max_kept: int,
) -> None:
    """With a `key`, the word to commit is the bytes to keep under it, which a repeat is given instead."""
    with closing(sqlite3.connect(address, timeout=seconds, isolation_level=None, uri=True)) as connection:
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        for setting in SETTINGS:
            connection.execute(f"PRAGMA {setting}").fetchall()
        connection.execute("BEGIN IMMEDIATE" if writes else "PRAGMA query_only=ON")
        if key is not None:
            _allow(connection, max_pages + 2 * max_kept // PAGE_BYTES)
            if (kept := _recall(connection, key)) is not None:
                connection.rollback()  # Sending may block.
                _send({"kept": kept})
                return
            _allow(connection, max_pages + _kept_bytes(connection) // PAGE_BYTES)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, max_bytes)
        deadline = time.monotonic() + seconds  # The wait for another writer has a limit of its own.
        connection.set_progress_handler(lambda: time.monotonic() > deadline, STEPS_BETWEEN_CHECKS)
        connection.set_authorizer(_authorize)
        signal.setitimer(signal.ITIMER_REAL, seconds + GRACE_SECONDS)
        try:
            with closing(connection.execute(_strict(connection, sql, params), params)) as cursor:
                columns = [column[0] for column in cursor.description or ()]
                rows = list(_until_too_many(cursor, max_rows, max_bytes))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        connection.set_authorizer(None)
        connection.set_progress_handler(None, 0)
        changed = connection.execute("SELECT changes()").fetchone()[0] if writes else None
        if word := _ask({"columns": columns, "rows": rows, "changed": changed}, patience if writes else 0):
            if key is not None:  # It has room of its own, so that a full database can still be emptied.
                _allow(connection, max_pages + 2 * max_kept // PAGE_BYTES)
                _keep(connection, key, word, max_kept)
            connection.commit()
            _send({})
            if writes:
                _checkpoint(connection, address)


def _strict(connection: sqlite3.Connection, sql: str, params: Any) -> str:
    """The statement to run. SQLite takes an unknown "name" for a string, but never an unknown `name`.

    The respelling is only prepared, since it would show in the names of columns and in the schema. A view
    or trigger is stored respelt, since its names are not looked up until it is used.
    """
    if '"' not in sql:
        return sql
    names = set()

    def respell(token: re.Match[str]) -> str:
        if token["name"] is None:
            return token[0]
        names.add(name := token["name"].replace('""', '"'))
        return " `" + name.replace("`", "``") + "` "

    words = [token for token in _TOKEN.finditer(sql) if token["word"]][:3]
    opening = "".join(f"{word[0]} " for word in words).lower()
    respelt = _TOKEN.sub(respell, sql[words[0].start() :]) if words else ""
    if not names or opening.startswith("explain "):
        return sql
    if _RESOLVED_LATER.match(opening):
        return respelt
    try:
        connection.execute(f"EXPLAIN {respelt}", params).close()
    except sqlite3.OperationalError as error:
        if str(error).removeprefix("no such column: ") in names:
            error.args = (f"{error}. Correct the name, or write a string in 'single quotes'",)
        raise
    return sql


def _too_wide(params: Any) -> str | None:
    for name, value in params.items() if isinstance(params, dict) else enumerate(params, 1):
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            return f"the parameter {name!r} does not fit SQLite's 64-bit integers: pass it as text"
    return None


def _ask(message: Any, seconds: float) -> Any:
    """A frozen cell must not keep the write lock from the cell that takes over, and commit afterwards."""
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(STALLED))
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        _send(message)
        return _receive()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _allow(connection: sqlite3.Connection, pages: int) -> None:
    connection.execute(f"PRAGMA max_page_count = {pages}").fetchall()


def _recall(connection: sqlite3.Connection, key: bytes) -> Any:
    """`upto` is the size of all results ever kept, up to and with this one."""
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [RESULTS]).fetchall():
        if sys.version_info >= (3, 12):
            connection.setconfig(sqlite3.SQLITE_DBCONFIG_DEFENSIVE, False)
        connection.execute("PRAGMA writable_schema = ON")
        connection.execute(f"CREATE TABLE {RESULTS} (upto INTEGER PRIMARY KEY, key UNIQUE, time, result)")
        connection.execute("PRAGMA writable_schema = OFF")
    found = connection.execute(f"SELECT result FROM {RESULTS} WHERE key = ?", [key]).fetchall()
    return found[0][0] if found else None


def _kept_bytes(connection: sqlite3.Connection) -> int:
    last = f"(SELECT max(upto) FROM {RESULTS})"
    found = connection.execute(f"SELECT {last} - upto + length(result) FROM {RESULTS} ORDER BY upto LIMIT 1")
    return sum(size for (size,) in found)


def _keep(connection: sqlite3.Connection, key: bytes, result: bytes, max_kept: int) -> None:
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_MEMORY)
    [(upto,)] = connection.execute(f"SELECT coalesce(max(upto), 0) FROM {RESULTS}")
    upto, now = upto + len(result) + RECORD_BYTES, int(time.time())
    young = f"SELECT upto FROM {RESULTS} WHERE upto > ? AND time > ? ORDER BY upto LIMIT 1"
    connection.execute(
        f"DELETE FROM {RESULTS} WHERE upto < coalesce(({young}), ?)",
        [upto - max_kept, now - KEPT_SECONDS, upto],
    )
    connection.execute(f"INSERT INTO {RESULTS} VALUES (?, ?, ?, ?)", [upto, key, now, result])


def _checkpoint(connection: sqlite3.Connection, address: str) -> None:
    """Of a file in WAL mode, with every writer kept out, as journal/store/sqlite/checkpoints.py explains.

    One that fails, or finds the lock taken, is left to the next write.
    """
    with suppress(sqlite3.Error, OSError, MemoryError):
        [(_, _, file), *_] = connection.execute("PRAGMA database_list")
        if os.stat(f"{file}-wal").st_size > WAL_BYTES:
            with closing(sqlite3.connect(address, timeout=0, uri=True)) as second:
                for setting in SETTINGS:
                    second.execute(f"PRAGMA {setting}").fetchall()
                connection.execute("PRAGMA busy_timeout = 0")
                connection.execute("BEGIN IMMEDIATE")
                second.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


def _until_too_many(cursor: sqlite3.Cursor, max_rows: int, max_bytes: int) -> Iterator[Any]:
    """Ends with the first value that is past a limit, for the cell to refuse."""
    for count, row in enumerate(cursor, 1):
        kept = []
        for value in row:
            kept.append(value if max_bytes >= 0 else None)
            max_bytes -= len(value) if isinstance(value, str | bytes) else 1
        yield kept
        if count > max_rows or max_bytes < 0:
            return


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    denied = (
        action in _FORBIDDEN
        or (action in _ROW_ACTIONS and first == RESULTS)
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() not in _PRAGMAS)
        or (action == sqlite3.SQLITE_CREATE_VTABLE and str(second).lower() not in _MODULES)
        or (action == sqlite3.SQLITE_FUNCTION and str(second).lower() in _FORBIDDEN_FUNCTIONS)
    )
    return sqlite3.SQLITE_DENY if denied else sqlite3.SQLITE_OK


def _receive() -> Any:
    """None once the cell has gone."""
    data = sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(LENGTH_BYTES)))
    return marshal.loads(data) if data else None


def _send(message: Any) -> None:
    sys.stdout.buffer.write(framed(message))
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
