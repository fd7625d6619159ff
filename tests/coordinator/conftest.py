import secrets

import pytest

from tests.support.etcd import Etcd
from tests.support.upkeep import upkept


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def etcd_address(etcd):
    return f"{etcd.address}/{secrets.token_hex(4)}"


@pytest.fixture
async def mesh(tmp_path):
    """On SQLite."""
    async with upkept(tmp_path) as mesh:
        yield mesh


@pytest.fixture
async def etcd_mesh(tmp_path, etcd_address):
    async with upkept(tmp_path, etcd_address) as mesh:
        yield mesh
