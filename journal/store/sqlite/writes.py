"""Every change to the file. Each function is one transaction, made while nothing else uses the connection.

Each SQLite call gives up the GIL and must win it back, so a group takes the same few calls at any size.
"""

import sqlite3
import time
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter

from msgspec import Struct, json

from cellmesh.journal.store.contract import (
    Condition,
    Created,
    Delete,
    DeletePrefix,
    LeaseEnded,
    Modified,
    Put,
    Unavailable,
    Untouched,
    Write,
)
from cellmesh.journal.store.groups import Member, Outcome
from cellmesh.journal.store.sqlite.database import (
    LOCK_WAIT_SECONDS,
    REVISION,
    execute_when_free,
    under,
    writing,
)

LOG_REVISIONS = 2000
"""A process that falls further behind than this lists its watched prefixes again."""
LOG_TRIM_EVERY = 100

JUDGE = f"""
WITH checks (place, kind, name, number) AS (VALUES {{rows}})
SELECT ({REVISION}), json_group_array(place) FROM checks WHERE CASE kind
    WHEN 'created' THEN number != coalesce((SELECT created FROM items WHERE key = name), 0)
    WHEN 'modified' THEN number != coalesce((SELECT modified FROM items WHERE key = name), 0)
    WHEN 'untouched' THEN EXISTS (SELECT 1 FROM items WHERE {under("name")} AND modified > number)
    WHEN 'lease' THEN NOT EXISTS (SELECT 1 FROM leases WHERE id = number)
END"""
PUT = """
INSERT INTO items SELECT column1, ?, ?, column2, column3 FROM (VALUES {rows}) WHERE true ON CONFLICT (key)
DO UPDATE SET modified = excluded.modified, lease = excluded.lease, value = excluded.value"""
CLEARED = f"SELECT items.rowid FROM (VALUES {{rows}}) CROSS JOIN items ON {under('column1')}"

_key, _lease, _row = attrgetter("key"), attrgetter("lease"), attrgetter("key", "lease", "value")


class Logged(Struct, frozen=True):
    revision: int
    keys: list[str]


def commit(connection: sqlite3.Connection, group: list[Member], store: str) -> tuple[list[Outcome], Logged]:
    with writing(connection):
        revision, refused = _judge(connection, group, store)
        puts: list[Put] = []
        deletes: list[Write] = []
        for index, member in enumerate(group):
            if index not in refused:
                puts += member.puts
                if len(member.puts) < len(member.writes):
                    deletes += [write for write in member.writes if type(write) is not Put]
        logged = _apply(connection, revision + 1, puts, deletes) if puts or deletes else Logged(revision, [])
    return [refused.get(index, logged.revision) for index in range(len(group))], logged


def grant(connection: sqlite3.Connection, lease: int, seconds: float) -> None:
    with writing(connection):
        connection.execute("INSERT INTO leases VALUES (?, ?)", (lease, time.monotonic() + seconds))


def renew(connection: sqlite3.Connection, put: Put, modified: int, seconds: float) -> int | None:
    with writing(connection):
        extended = connection.execute(
            "UPDATE leases SET expires = ? WHERE id = ?", (time.monotonic() + seconds, put.lease)
        )
        if not extended.rowcount:
            return None
        revision: int
        found: int | None
        [(revision, found, already_swapped)] = connection.execute(
            f"SELECT ({REVISION}), max(modified), lease = ? AND value = ? FROM items WHERE key = ?",
            (put.lease, put.value, put.key),
        )
        if (found or 0) == modified:
            return _apply(connection, revision + 1, [put]).revision
        return found if already_swapped else None


def end_lease(connection: sqlite3.Connection, lease: int, only_if_expired: bool) -> bool:
    """Expiry is judged under the write lock, so a renewal that got there first wins."""
    with writing(connection):
        ended = connection.execute(
            "DELETE FROM leases WHERE id = ? AND (expires < ? OR NOT ?)",
            (lease, time.monotonic(), only_if_expired),
        )
        if not ended.rowcount:
            return False
        if keys := _delete(connection, "lease = ? AND lease != 0", [lease]):
            [(revision,)] = connection.execute(REVISION)
            _log(connection, revision + 1, keys)
        return True


def forget_history(connection: sqlite3.Connection) -> None:
    """Empty the log of keys, the free pages and the write-ahead log. It keeps other writers out meanwhile."""
    with writing(connection):
        [(revision,)] = connection.execute(REVISION)
        connection.execute("DELETE FROM log")
        _log(connection, revision + 1, [])
    execute_when_free(connection, "VACUUM")
    # Without a wait for the write lock it would go on without it, which checkpoints.py avoids.
    connection.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_SECONDS * 1000}")
    try:
        if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
            raise Unavailable("a long read of another process keeps the store's old values: repeat this")
    finally:
        connection.execute("PRAGMA busy_timeout = 0")


def _judge(connection: sqlite3.Connection, group: list[Member], store: str) -> tuple[int, dict[int, Outcome]]:
    """The store's revision, and the outcome of each member that must not be applied."""
    # The commits of one cell share some conditions, and each is judged once. A number stands for a lease.
    asked: dict[Condition | int, None] = {}
    for member in group:
        asked |= dict.fromkeys(chain(member.conditions, filter(None, map(_lease, member.puts))))
    checks: list[int | str] = []
    for place, each in enumerate(asked):
        if type(each) is Modified:
            checks += (place, "modified", each.key, each.revision)
        elif type(each) is Created:
            checks += (place, "created", each.key, each.revision)
        elif isinstance(each, Untouched):
            checks += (place, "untouched", each.prefix, each.since)
        elif isinstance(each, int):
            checks += (place, "lease", "", each)
    statement = JUDGE.format(rows=_rows("(?,?,?,?)", len(asked))) if checks else f"SELECT ({REVISION}), '[]'"
    [(revision, failures)] = connection.execute(statement, checks)
    refused: dict[int, Outcome] = {}
    if failures != "[]":
        failed = set(map(list(asked).__getitem__, json.decode(failures)))
        for index, member in enumerate(group):
            if not failed.isdisjoint(member.conditions):
                refused[index] = None
            elif not failed.isdisjoint(map(_lease, member.puts)):
                refused[index] = LeaseEnded(f"{store} refuses a write on a lease that has ended")
    return revision, refused


def _apply(
    connection: sqlite3.Connection, revision: int, puts: Sequence[Put], deletes: Sequence[Write] = ()
) -> Logged:
    keys: list[str] = list(map(_key, puts))
    if puts:
        values = [revision, revision, *chain.from_iterable(map(_row, puts))]
        connection.execute(PUT.format(rows=_rows("(?,?,?)", len(puts))), values)
    if not deletes:
        return _log(connection, revision, keys)
    if deleted := [write.key for write in deletes if type(write) is Delete]:
        connection.execute(f"DELETE FROM items WHERE key IN ({_rows('?', len(deleted))})", deleted)
        keys += deleted
    if cleared := [write.prefix for write in deletes if type(write) is DeletePrefix]:
        keys += _delete(connection, f"rowid IN ({CLEARED.format(rows=_rows('(?)', len(cleared)))})", cleared)
    return _log(connection, revision, keys)


def _delete(connection: sqlite3.Connection, where: str, values: Sequence[int | str]) -> list[str]:
    [(keys,)] = connection.execute(f"SELECT json_group_array(key) FROM items WHERE {where}", values)
    connection.execute(f"DELETE FROM items WHERE {where}", values)
    return json.decode(keys, type=list[str])


def _log(connection: sqlite3.Connection, revision: int, keys: list[str]) -> Logged:
    connection.execute("INSERT INTO log VALUES (?, ?)", (revision, json.encode(keys)))
    if revision % LOG_TRIM_EVERY == 0:
        connection.execute("DELETE FROM log WHERE revision <= ?", (revision - LOG_REVISIONS,))
    return Logged(revision, keys)


def _rows(row: str, count: int) -> str:
    return ",".join([row] * count)
