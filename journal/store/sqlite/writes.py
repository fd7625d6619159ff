"""Every change to the file. Each function is one transaction, and runs on the store's writer thread.

Each SQLite call gives up the GIL and must win it back, so a group takes the same few calls at any size.
"""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct, json

from cellmesh.journal.store.contract import (
    Condition,
    Created,
    Delete,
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
SELECT ({REVISION}), json_group_array(json_array(place, kind)) FROM checks WHERE CASE kind
    WHEN 'created' THEN number != coalesce((SELECT created FROM items WHERE key = name), 0)
    WHEN 'modified' THEN number != coalesce((SELECT modified FROM items WHERE key = name), 0)
    WHEN 'untouched' THEN EXISTS (SELECT 1 FROM items WHERE {under("name")} AND modified > number)
    WHEN 'lease' THEN NOT EXISTS (SELECT 1 FROM leases WHERE id = number)
END"""
PUT = """
INSERT INTO items VALUES {rows} ON CONFLICT (key)
DO UPDATE SET modified = excluded.modified, lease = excluded.lease, value = excluded.value"""
CLEARED = f"SELECT items.rowid FROM (VALUES {{rows}}) CROSS JOIN items ON {under('column1')}"


class Logged(Struct, frozen=True):
    revision: int
    keys: list[str]


def commit(connection: sqlite3.Connection, group: list[Member], store: str) -> tuple[list[Outcome], Logged]:
    with writing(connection):
        revision, refused = _judge(connection, group, store)
        writes = [
            write for index, member in enumerate(group) if index not in refused for write in member.writes
        ]
        logged = _apply(connection, revision + 1, writes) if writes else Logged(revision, [])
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
    # The commits of one cell share some conditions, and each is judged once.
    askers: defaultdict[Condition | int, list[int]] = defaultdict(list)
    for index, member in enumerate(group):
        for condition in member.conditions:
            askers[condition].append(index)
        for write in member.writes:
            if isinstance(write, Put) and write.lease:
                askers[write.lease].append(index)
    checks: list[int | str] = []
    for place, asked in enumerate(askers):
        if isinstance(asked, Modified):
            checks += (place, "modified", asked.key, asked.revision)
        elif isinstance(asked, Created):
            checks += (place, "created", asked.key, asked.revision)
        elif isinstance(asked, Untouched):
            checks += (place, "untouched", asked.prefix, asked.since)
        else:
            checks += (place, "lease", "", asked)
    statement = JUDGE.format(rows=_rows("(?,?,?,?)", len(askers))) if checks else f"SELECT ({REVISION}), '[]'"
    [(revision, failures)] = connection.execute(statement, checks)
    refused: dict[int, Outcome] = {}
    members = list(askers.values())
    for place, kind in json.decode(failures):
        for index in members[place]:
            if kind == "lease":
                refused.setdefault(index, LeaseEnded(f"{store} refuses a write on a lease that has ended"))
            else:
                refused[index] = None
    return revision, refused


def _apply(connection: sqlite3.Connection, revision: int, writes: Sequence[Write]) -> Logged:
    puts: list[int | str | bytes] = []
    keys, deleted, cleared = [], [], []
    for write in writes:
        if isinstance(write, Put):
            keys.append(write.key)
            puts += (write.key, revision, revision, write.lease, write.value)
        elif isinstance(write, Delete):
            deleted.append(write.key)
        else:
            cleared.append(write.prefix)
    if puts:
        connection.execute(PUT.format(rows=_rows("(?,?,?,?,?)", len(keys))), puts)
    if deleted:
        connection.execute(f"DELETE FROM items WHERE key IN ({_rows('?', len(deleted))})", deleted)
        keys += deleted
    if cleared:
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
