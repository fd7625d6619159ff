import asyncio
import sys
from asyncio.subprocess import PIPE

import pytest

from cellmesh.journal.store.addresses import StoreOptions, open_store
from tests.simulation.store import Connection, Database, SoundWire
from tests.support.etcd import Etcd
from tests.support.needs import ROOT

SIMULATED = "simulated"


@pytest.fixture
async def connect():
    """Opens stores, and closes them after the test."""
    stores, simulated = [], Database()

    async def opened(address, **options):
        if address == SIMULATED:
            stores.append(Connection(simulated, SoundWire()))
        else:
            stores.append(await open_store(str(address), StoreOptions(**options)))
        return stores[-1]

    yield opened
    for store in stores:
        await store.close()


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@pytest.fixture(params=["sqlite", "etcd", SIMULATED])
def address(request, tmp_path):
    if request.param == SIMULATED:
        if "spawn" in request.fixturenames:
            pytest.skip("no other process can reach the simulated store")
        return SIMULATED
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return f"{request.getfixturevalue('etcd').address}/{tmp_path.name}"


@pytest.fixture
async def spawn():
    """Starts a role of tests/support/store_process.py, and kills it after the test."""
    processes = []

    async def started(*arguments):
        command = [sys.executable, "-W", "ignore", "-m", "tests.support.store_process", *map(str, arguments)]
        processes.append(
            await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        )
        return processes[-1]

    yield started
    for process in processes:
        if process.returncode is None:
            process.kill()
        process.stdin.close()
        await process.communicate()
