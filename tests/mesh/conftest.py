import os

import pytest

from tests.support.cells import mesh
from tests.support.etcd import Etcd


@pytest.fixture(scope="module")
def lone_etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
async def cells(tmp_path):
    async with mesh(tmp_path) as cells:
        yield cells


@pytest.fixture
async def etcd_cells(tmp_path, lone_etcd):
    async with mesh(tmp_path, f"{lone_etcd.address}/{os.urandom(4).hex()}") as cells:
        yield cells
