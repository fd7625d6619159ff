"""Other users of the host cannot open a SQLite store."""

import os
import sqlite3
import stat
from contextlib import closing

import pytest

from cellmesh.journal.store.contract import Put, StoreError


@pytest.fixture(autouse=True, params=[0o022, 0o000], ids=oct)
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def modes(folder):
    return {
        "lock" if path.name.isdigit() else path.name: stat.S_IMODE(path.stat().st_mode) & 0o777
        for path in folder.rglob("*")
    }


def everything(file, folder):
    files = dict.fromkeys(("store.db", "store.db-wal", "store.db-shm", "lock"), file)
    return files | {"store.db-leases": folder}


async def test_a_new_store_is_its_owners_alone(tmp_path, connect):
    store = await connect(tmp_path / "new/store.db")
    await store.commit([Put("key", b"payload", (await store.grant(5)).id)])
    assert modes(tmp_path) == everything(0o600, 0o700) | {"new": 0o700}


@pytest.mark.parametrize(
    ("before", "after"), [((0o644, 0o755), (0o600, 0o700)), ((0o664, 0o775), (0o660, 0o770))]
)
async def test_a_store_that_all_could_read_is_closed_when_it_is_opened(tmp_path, connect, before, after):
    first = await connect(tmp_path / "store.db")
    await (await first.grant(5)).revoke()
    for path in tmp_path.iterdir():
        path.chmod(before[path.is_dir()])
    await (await connect(tmp_path / "store.db")).grant(5)
    assert modes(tmp_path) == everything(*after)


async def test_a_store_that_was_given_to_a_group_stays_open_to_it(tmp_path, connect):
    await (await connect(tmp_path / "store.db")).close()
    (tmp_path / "store.db").chmod(0o660)
    await (await connect(tmp_path / "store.db")).grant(5)
    assert modes(tmp_path) == everything(0o660, 0o770)


async def test_another_programs_database_keeps_its_mode(tmp_path, connect):
    with closing(sqlite3.connect(tmp_path / "theirs.db")) as theirs:
        theirs.execute("CREATE TABLE things (name)")
    with pytest.raises(StoreError, match="another program's"):
        await connect(tmp_path / "theirs.db")
    assert modes(tmp_path) == {"theirs.db": 0o644}
