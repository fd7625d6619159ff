"""What a client meets at a cell that has just been restarted."""

import pytest

import cellmesh
from tests.support.cells import mesh
from tests.support.needs import free_port


async def test_a_cell_that_waits_for_its_store_tells_clients_to_try_again(tmp_path):
    async with mesh(tmp_path) as cells:
        cell = cells.spawn("a", "--store", f"etcd://127.0.0.1:{free_port()}")
        await cell.says("waiting for the store")
        assert (await cell.status("/healthz"), await cell.status("/readyz")) == (200, 503)
        async with cellmesh.connect(cell.url, client_id="shop", client_secret="unchecked") as client:
            with pytest.raises(cellmesh.Unavailable, match="waiting for its store"):
                await client.runs()
