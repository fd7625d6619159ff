"""A home that cannot be written, such as a mounted backup, can be read."""

import os
import stat
import subprocess

import pytest

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.store.contract import Put, ReadOnly
from tests.support.runs import opened

FLOW = "nodes: {check: {type: conditional, if: 'true'}}"


@pytest.mark.parametrize("copied", ["closed", "in use", "in use, without the index"])
async def test_a_read_only_home_shows_its_runs_and_refuses_a_change(tmp_path, monkeypatch, copied):
    copy = tmp_path / "copy"
    async with opened(tmp_path) as bench:
        run = (await bench.run(FLOW)).id
        bench.home.enroll(Purpose.PERSON, "ann", act=Act.ENROLL)  # Its record has yet to reach the store.
        if copied != "closed":
            subprocess.run(["cp", "-R", bench.home.path, copy], check=True)
    if copied == "closed":
        subprocess.run(["cp", "-R", bench.home.path, copy], check=True)
    elif copied != "in use":
        (copy / "store.db-shm").unlink()
    subprocess.run(["chmod", "-R", "a-w", copy], check=True)
    if os.geteuid() == 0:  # Root may write whatever the mode says.
        monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & stat.S_IWUSR))
    files = set(copy.glob("store.db*"))
    try:
        async with connected(Home(copy), configure()) as storage:
            client = LocalClient(storage)
            assert [each.id for each in (await client.runs()).runs] == [run]
            assert (await client.verify(run)).verdict == "complete"
            with pytest.raises(ReadOnly, match="is read-only"):
                await storage.store.commit([Put("key", b"")])
            assert set(copy.glob("store.db*")) == files
    finally:
        subprocess.run(["chmod", "-R", "u+w", copy], check=True)
