"""A client whose store goes away."""

import asyncio

import pytest

import cellmesh
from cellmesh.cell.client import client
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from tests.support.api import LINK
from tests.support.etcd import Etcd


async def test_a_wait_with_a_timeout_ends_though_the_store_is_away(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "LAST_LOOK_SECONDS", 0.2)
    with Etcd(tmp_path / "etcd") as etcd:
        async with connected(Home(tmp_path / "home").create(), configure(store=etcd.address)) as storage:
            mesh = LocalClient(storage)
            run = await mesh.start(LINK)
            etcd.kill()
            with pytest.raises(cellmesh.Unavailable, match="check its store"):
                await asyncio.wait_for(mesh.wait(run.id, timeout=0.1), 30)
