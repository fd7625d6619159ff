import asyncio
import subprocess
import sys

import pytest

import cellmesh
from tests.support.api import QUICK, served


def test_every_public_name_is_there_but_none_is_loaded_before_it_is_used():
    assert all(getattr(cellmesh, name) for name in cellmesh.__all__)
    code = "import cellmesh, sys; cellmesh.evaluate('1', {}); sys.exit('cellmesh.coordinator' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_blocking_twin_has_every_method():
    def public(kind):
        return {name for name in vars(kind) if not name.startswith("_")}

    assert public(cellmesh.BlockingClient) == public(cellmesh.Client)


def use(session):
    with session as mesh:
        run = mesh.start(QUICK, {"n": 1})
        assert list(mesh.follow(run.id))[-1].run.output == {"n": 1}
        with pytest.raises(cellmesh.NotFound):
            mesh.get("absent")


async def test_with_gives_the_blocking_twin_of_either_client(tmp_path):
    await asyncio.to_thread(use, cellmesh.open(tmp_path / "own"))
    async with served(tmp_path) as site:
        await asyncio.to_thread(use, cellmesh.connect(site.url, **await site.credentials("shop")))


def test_a_secret_is_not_sent_in_clear_beyond_loopback():
    with pytest.raises(cellmesh.Invalid, match="https"):
        cellmesh.connect("http://cell.invalid", client_id="shop", client_secret="secret")
