"""A `data` service loses no commit to SQLite's WAL-reset race, on a file that an application writes too."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from cellmesh.executors.effects.config import Database
from cellmesh.executors.effects.services import sqlite_process
from cellmesh.executors.effects.services.rows import Statement
from cellmesh.executors.effects.services.sqlite import Sqlite
from tests.support.paused_checkpoints import is_sound, library, pausing

pytestmark = pytest.mark.skipif(library() is None, reason="this Python hides SQLite's functions")

LARGE = 900_000
"""Five values of this size fill the log."""


async def test_commits_during_a_data_services_checkpoint_are_kept(tmp_path, monkeypatch):
    path, acknowledged = tmp_path / "data.db", []
    application = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    application.executescript("PRAGMA journal_mode = WAL; CREATE TABLE rows (value)")
    one_at_a_time = asyncio.Lock()

    async def commit(size=1):
        async with one_at_a_time:
            await asyncio.to_thread(application.execute, "INSERT INTO rows VALUES (zeroblob(?))", (size,))
        acknowledged.append(size)

    async with pausing(tmp_path, sqlite_process.__file__, commit) as (script, pauses):
        monkeypatch.setattr(sqlite_process, "__file__", str(script))
        service, database = Sqlite(), Database(sqlite=str(path))
        for size in (5 * LARGE, 2):
            insert = Statement(sql="INSERT INTO rows VALUES (zeroblob(?))", params=[size])
            await service.run("the database", path, database, insert, writes=True, built_in=False)
            acknowledged.append(size)
        await service.close()
    assert pauses
    for _ in range(6):
        await commit(LARGE)
    application.close()

    assert is_sound(path)
    with closing(sqlite3.connect(path)) as connection:
        kept = [size for (size,) in connection.execute("SELECT length(value) FROM rows")]
    assert sorted(kept) == sorted(acknowledged)
