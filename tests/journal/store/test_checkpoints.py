"""The store loses no acknowledged commit to SQLite's WAL-reset race."""

import asyncio
import sys
from itertools import count

import pytest

from cellmesh.journal.store.contract import Put, scan
from tests.support.paused_checkpoints import is_sound, library, pausing

pytestmark = pytest.mark.skipif(library() is None, reason="this Python hides SQLite's functions")

LARGE = 900_000
"""Five values of this size fill the log."""
WRITER = f"""
import asyncio, sys
from cellmesh.journal.store.addresses import open_store
from cellmesh.journal.store.contract import Put

async def main():
    store = await open_store(sys.argv[1])
    for number in range(int(sys.argv[2])):
        await store.commit([Put(f"theirs/{{number}}", bytes({LARGE}))])
    await store.close()

asyncio.run(main())
"""


@pytest.mark.parametrize(("their_commits", "place"), [(5, "before"), (1, "closing")])
async def test_commits_during_a_peers_checkpoint_are_kept(tmp_path, connect, their_commits, place):
    path, stores, numbers, acknowledged = tmp_path / "store.db", [], count(), set()
    await (await connect(path)).close()

    async def commit(size=1):
        key = f"ours/{next(numbers)}"
        stores.append(await connect(path))
        await stores[-1].commit([Put(key, bytes(size))])
        acknowledged.add(key)

    (tmp_path / "writer.py").write_text(WRITER)
    async with pausing(tmp_path, tmp_path / "writer.py", commit) as (script, pauses):
        peer = await asyncio.create_subprocess_exec(sys.executable, script, path, str(their_commits))
        assert await peer.wait() == 0
    assert pauses[0] == place
    for _ in range(6):
        await commit(LARGE)
    for store in stores:
        await store.close()

    assert is_sound(path)
    kept = {item.key async for item in scan(await connect(path), "")}
    assert kept == acknowledged | {f"theirs/{number}" for number in range(their_commits)}


async def test_the_log_stays_short_while_two_stores_write(tmp_path, connect):
    stores, longest = [await connect(tmp_path / "store.db") for _ in range(2)], 0
    for number in range(40):
        await stores[number % 2].commit([Put("key", bytes([number]) * LARGE)])
        longest = max(longest, (tmp_path / "store.db-wal").stat().st_size)
    assert longest < 20 * LARGE


async def test_the_log_stays_short_when_every_process_writes_only_once(tmp_path, connect):
    await connect(tmp_path / "store.db")
    for number in range(30):
        store = await connect(tmp_path / "store.db")
        await store.commit([Put("key", bytes([number]) * (LARGE // 3))])
        await store.close()
    assert (tmp_path / "store.db-wal").stat().st_size < 6 * LARGE
