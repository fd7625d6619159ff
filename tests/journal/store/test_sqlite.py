"""What is particular to the SQLite store."""

import asyncio
import os
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import pytest

from cellmesh.journal.store.contract import (
    Created,
    DeletePrefix,
    Full,
    Put,
    StoreError,
    Unavailable,
    Untouched,
)
from cellmesh.journal.store.sqlite import database, writes
from cellmesh.journal.store.sqlite import store as sqlite_store
from tests.support.needs import ROOT
from tests.support.stores import Mirror, keys_under


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new földer?" / "store#1.db"


async def on_writer(store, statement):
    return await asyncio.wrap_future(store.submit(lambda writer: writer.execute(statement).fetchall()))


async def test_every_commit_is_synced_to_a_write_ahead_log(connect, path):
    store = await connect(f"sqlite:{path}")
    assert await on_writer(store, "SELECT * FROM pragma_journal_mode, pragma_synchronous") == [("wal", 2)]


@pytest.fixture
def on_the_loop(monkeypatch):
    """For each transaction that holds commits. However slow the machine, each counts as quick."""
    made, commit = [], writes.commit

    def noted(*arguments):
        made.append(threading.current_thread() is threading.main_thread())
        return commit(*arguments)

    monkeypatch.setattr(writes, "commit", noted)
    monkeypatch.setattr(sqlite_store, "QUICK_SECONDS", 60)
    return made


async def until_on_the_loop(store, on_the_loop):
    while not (on_the_loop and on_the_loop[-1]):
        await store.commit([Put("lone", b"")])
        await asyncio.sleep(0.001)
    on_the_loop.clear()


async def test_only_small_lone_commits_are_made_on_the_loop(connect, path, on_the_loop):
    store = await connect(path)
    await until_on_the_loop(store, on_the_loop)
    await store.commit([Put("large", bytes(sqlite_store.LONE_BYTES))])
    assert on_the_loop == [False]
    await until_on_the_loop(store, on_the_loop)
    for _ in range(2):
        await asyncio.gather(*(store.commit([Put(key, b"")]) for key in "abc"))
    assert on_the_loop == [True, False, False]


async def test_the_loop_does_not_wait_for_the_write_lock(connect, path, on_the_loop):
    store = await connect(path)
    await until_on_the_loop(store, on_the_loop)
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        sent = store.commit([Put("a", b"")])
    assert await sent and on_the_loop == [False]


async def test_after_a_slow_sync_commits_go_to_the_thread(connect, path, on_the_loop, monkeypatch):
    store = await connect(path)
    await until_on_the_loop(store, on_the_loop)
    monkeypatch.setattr(sqlite_store, "QUICK_SECONDS", 0)
    for _ in range(3):
        await store.commit([Put("a", b"")])
        await asyncio.sleep(0.001)
    assert on_the_loop == [True, False, False]


async def test_no_statement_numbers_its_parameters(connect, path, monkeypatch):
    """Python 3.12.0 to 3.12.3 take those for names, and warn. Ubuntu 24.04 has 3.12.3."""
    statements = []

    class Noting(sqlite3.Connection):
        def execute(self, statement, *values):
            statements.append(statement)
            return super().execute(statement, *values)

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Noting))
    store = await connect(path)
    await store.commit([Put("a/1", b"")], [Untouched("a/", 1)])
    for after, reverse in (None, False), ("a/0", False), ("a/2", True):
        assert len((await store.range("a/", after=after, reverse=reverse)).items) == 1
    assert len((await store.ranges(["a/"]))[0].items) == len((await anext(store.watch("a/"))).items) == 1
    assert statements and not [each for each in statements if re.search(r"\?\d", each)]


async def test_a_place_that_cannot_have_a_write_ahead_log_is_refused(connect, tmp_path, monkeypatch):
    real = sqlite3.connect

    def without_shared_memory(path, **options):
        return real(f"{path.as_uri()}?vfs=unix-dotfile", uri=True, **options)

    monkeypatch.setattr(sqlite3, "connect", without_shared_memory)
    with pytest.raises(StoreError, match="cannot have a write-ahead log"):
        await connect(tmp_path / "store.db")


async def test_a_sqlite_that_is_too_old_is_named(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(StoreError, match=r"needs SQLite 3\.32 or later"):
        await connect(tmp_path / "store.db")


async def test_many_may_create_the_file_at_once(connect, tmp_path):
    for attempt in range(10):
        stores = await asyncio.gather(*(connect(tmp_path / f"{attempt}.db") for _ in range(6)))
        claims = await asyncio.gather(*(store.commit([Put("a", b"")], [Created("a", 0)]) for store in stores))
        assert sum(claim is not None for claim in claims) == 1
        await asyncio.gather(*(store.close() for store in stores))


async def test_a_dead_holder_is_noticed_long_before_expiry_though_its_child_lives(spawn, connect, path):
    holder = await spawn("hold_long_and_fork", path, "owner")
    assert await holder.stdout.readline() == b"holding\n"
    async with Mirror(await connect(path), "") as mirror:
        assert mirror.values == {"owner": b""}
        holder.kill()
        await mirror.reaches({})
    holder.stdin.close()
    await holder.wait()


async def test_a_dead_holders_keys_are_gone_for_whoever_opens_the_store_next(spawn, connect, path):
    holder = await spawn("hold", path, "owner")
    assert await holder.stdout.readline() == b"holding\n"
    holder.kill()
    await holder.wait()
    assert await (await connect(path)).get("owner") is None
    assert list(path.with_name(f"{path.name}-leases").iterdir()) == []


async def test_a_late_lease_that_no_peer_reaped_goes_on(connect, path):
    store = await connect(path)
    lease = await store.grant(3)
    epoch = await store.commit([Put("owner", b"", lease.id)])
    await on_writer(store, "UPDATE leases SET expires = 0")
    await store.reap()
    assert await store.commit([Put("other", b"", lease.id)], [Created("owner", epoch)])
    assert lease.renew("owner", b"", epoch)
    assert await keys_under(await connect(path), "") == ["other", "owner"]


async def test_the_log_is_bounded_and_a_watcher_behind_it_lists_again(connect, path, monkeypatch):
    monkeypatch.setattr(writes, "LOG_REVISIONS", 10)
    store, peer = await connect(path), await connect(path)
    await peer.commit([Put("w/gone", b"")])
    lease = await peer.grant(60)
    async with Mirror(store, "w/") as mirror:
        # Renewals need no event loop, so the watcher's process sees none of this until it is over.
        peer.commit([DeletePrefix("w/")])
        revision = 0
        for _ in range(150):
            revision = lease.renew("member", b"", revision)
        await mirror.reaches({})
        assert mirror.listings == 2
    assert (await on_writer(store, "SELECT count(*) FROM log"))[0][0] <= 10 + writes.LOG_TRIM_EVERY


async def test_work_follows_the_request_and_not_the_size_of_the_store(connect, path):
    store = await connect(path)

    async def instructions():
        counted = []
        for connection in (store._connection, store._reader._connection):
            connection.set_progress_handler(lambda: counted.append(1), 1)
        await store.commit([Put("x", b""), DeletePrefix("n/")], [Untouched("m/", 0), Created("y", 0)])
        for reverse in (False, True):
            await store.range("k/", after="k/5", limit=1, reverse=reverse)
        await (await store.grant(5)).revoke()
        for connection in (store._connection, store._reader._connection):
            connection.set_progress_handler(None, 1)
        return len(counted)

    await store.commit([Put(f"k/{n}", b"") for n in range(10)])
    small = await instructions()
    await asyncio.gather(*(store.commit([Put(f"k/{n}/{m}", b"") for m in range(100)]) for n in range(100)))
    assert await instructions() < 2 * small


async def test_a_writer_stuck_with_the_lock_blocks_no_read_and_hangs_no_commit(connect, path, monkeypatch):
    store = await connect(path)
    lease = await store.grant(0.3)
    revision = await store.commit([Put("a", b"1", lease.id)])
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0.3)
    with closing(sqlite3.connect(path)) as stuck:
        stuck.execute("BEGIN IMMEDIATE")
        commits = asyncio.gather(
            *(store.commit([Put("b", b"")]) for _ in range(1000)), return_exceptions=True
        )
        assert (await store.get("a")).value == b"1"
        with pytest.raises(Unavailable):
            lease.renew("a", b"2", revision)
        assert all(isinstance(error, Unavailable) and "locked" in str(error) for error in await commits)
    assert await store.commit([Put("b", b"")])


async def test_a_full_file_refuses_commits_and_loses_nothing(connect, path):
    store = await connect(path)
    await store.commit([Put("a", b"kept")])
    await on_writer(store, "PRAGMA max_page_count = 20")
    with pytest.raises(Full, match="disk is full"):
        await store.commit([Put("a", b"lost"), Put("b", bytes(500_000))])
    assert (await store.get("a")).value == b"kept"
    await on_writer(store, "PRAGMA max_page_count = 100000")
    assert await store.commit([Put("b", bytes(500_000))])


async def test_a_write_that_the_system_refuses_is_reported_and_the_store_goes_on(spawn, connect, path):
    output, _ = await (await spawn("outgrow", path, "k")).communicate()
    acknowledged, kind, message = output.decode().split(" ", 2)
    assert kind == "Unavailable" and "quota" in message
    assert set(await keys_under(await connect(path), "")) == {
        "after",
        *(f"k/{n}" for n in range(int(acknowledged))),
    }


async def test_a_file_that_is_not_our_store_is_refused_and_left_alone(connect, tmp_path):
    (tmp_path / "text").write_text("not a database\n" * 100)
    await (await connect(tmp_path / "newer")).close()
    for name, statement in {"foreign": "CREATE TABLE t (a)", "newer": "PRAGMA user_version = 99"}.items():
        with closing(sqlite3.connect(tmp_path / name)) as connection:
            connection.execute(statement)
    for name, cause in {
        "text": "not a database",
        "foreign": "another program's",
        "newer": "format 99",
    }.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=cause):
            await connect(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    for unusable in (tmp_path, tmp_path / "text" / "store.db"):
        with pytest.raises(StoreError, match="cannot be used"):
            await connect(unusable)


def test_no_other_back_end_is_imported(path):
    script = (
        "import asyncio, sys; from cellmesh.journal.store.addresses import *;"
        "open_blobs(sys.argv[1]); asyncio.run(open_store(sys.argv[1]));"
        "print({'grpc', 'obstore', 'sqlite3'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], cwd=ROOT) == b"{'sqlite3'}\n"


async def test_a_read_only_store_notices_a_writer_that_came_later(tmp_path, monkeypatch):
    async def write(value):
        writer = await sqlite_store.open_sqlite(path)
        await writer.commit([Put("key", value)])
        await writer.close()

    path = tmp_path / "store.db"
    await write(b"old")
    os.utime(path, (0, 1))
    with monkeypatch.context() as patched:  # Root may write whatever the mode.
        patched.setattr(sqlite_store, "is_read_only", lambda path: True)
        reader = await sqlite_store.open_sqlite(path)
    try:
        assert (await reader.get("key")).value == b"old"
        await write(b"new")
        for read in (reader.get, reader.range):
            with pytest.raises(StoreError, match="has changed since it was opened"):
                await read("key")
    finally:
        await reader.close()
