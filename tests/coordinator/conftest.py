import pytest

from tests.support.upkeep import upkept


@pytest.fixture
async def mesh(tmp_path):
    """On SQLite."""
    async with upkept(tmp_path) as mesh:
        yield mesh


@pytest.fixture
async def etcd_mesh(tmp_path, etcd_address):
    async with upkept(tmp_path, etcd_address) as mesh:
        yield mesh
