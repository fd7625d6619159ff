"""A cell whose key is revoked stops, and says so to whoever waits on it."""

import asyncio

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home import rotation
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.journal.certificates import Purpose, Untrusted
from tests.support.api import LINK


@pytest.mark.tampers
async def test_waits_and_streams_end_with_the_cause_when_the_embedded_cells_key_is_revoked(tmp_path):
    async def follow():
        async for _ in mesh.follow(run.id):
            begun.set()

    home, begun = Home(tmp_path), asyncio.Event()
    with pytest.raises(Untrusted, match="revoked"):
        async with cellmesh.open(tmp_path) as mesh, asyncio.timeout(20):
            run = await mesh.start(LINK)
            pending = asyncio.gather(mesh.wait(run.id), follow(), return_exceptions=True)
            await begun.wait()
            async with connected(home, configure()) as storage:
                for certificate in rotation.revocable(home, Purpose.CELL, "local", retired_only=False):
                    await revocations.publish(storage, rotation.revoke(home, certificate, 0)[0])
            ends = [*await pending, *await asyncio.gather(mesh.wait(run.id), return_exceptions=True)]
            kept, cells = await mesh.get(run.id), await mesh.cells()
    assert [type(end) for end in ends] == [Untrusted] * 3
    assert not kept.status.final and cells == []
