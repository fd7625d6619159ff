import asyncio
import sys
from asyncio.subprocess import PIPE

import pytest

from cellmesh.journal.store.addresses import StoreOptions, open_store
from cellmesh.journal.store.shifted import ShiftedStore
from tests.simulation.store import Connection, Database, SoundWire
from tests.support.etcd import Etcd
from tests.support.needs import ROOT

SIMULATED, SHIFTED = "simulated", "shifted:"


@pytest.fixture
async def connect():
    """Opens stores, and closes them after the test."""
    stores, simulated = [], Database()

    async def opened(address, **options):
        if address == SIMULATED:
            stores.append(Connection(simulated, SoundWire()))
        elif str(address).startswith(SHIFTED):
            stores.append(ShiftedStore(await open_store(address.removeprefix(SHIFTED)), 10**9))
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


@pytest.fixture(params=["sqlite", "etcd", SIMULATED, SHIFTED])
def address(request, tmp_path):
    if request.param in (SIMULATED, SHIFTED):
        if "spawn" in request.fixturenames:
            pytest.skip("no other process can reach this store by its address")
        return SIMULATED if request.param == SIMULATED else f"{SHIFTED}{tmp_path}/store.db"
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
