import asyncio
import gc
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta

import pytest
from hypothesis import HealthCheck, settings

from cellmesh.__main__ import THRESHOLDS
from cellmesh.coordinator.runs import clock
from tests.support.etcd import Etcd
from tests.support.needs import ROOT
from tests.support.replays import replay_homes
from tests.support.runs import opened
from tests.support.skills import COMMON

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
gc.set_threshold(*THRESHOLDS)

LOOK_INTO_THE_STORE = (
    "bench",
    "cell",
    "compatibility",
    "coordinator",
    "deploy",
    "fixtures",
    "limits",
    "mesh",
)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would visit all the modules and tests.


@pytest.fixture(autouse=True)
def journals_replay(request):
    wanted = "tmp_path" in request.fixturenames and not request.node.get_closest_marker("tampers")
    folder = request.getfixturevalue("tmp_path") if wanted else None
    yield
    if folder is not None and any(folder.rglob("store.db")):
        with ThreadPoolExecutor(1) as thread:  # This thread's event loop is pytest-asyncio's.
            thread.submit(asyncio.run, replay_homes(folder)).result()


@pytest.fixture
def no_upkeep(monkeypatch):
    """An embedded cell in the test's process leaves runs in the store, however slow the test is."""
    monkeypatch.setattr("cellmesh.embedded.kept_up", lambda *_: nullcontext())


@pytest.fixture(autouse=True)
def upkeep_by_folder(request):
    """A module in those folders that wants the upkeep overrides `no_upkeep`."""
    if request.path.relative_to(ROOT / "tests").parts[0] in LOOK_INTO_THE_STORE:
        request.getfixturevalue("no_upkeep")


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    """Tests share it, so one that stops or changes a server starts its own."""
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def etcd_address(etcd):
    return f"{etcd.address}/{secrets.token_hex(4)}"


@pytest.fixture
async def bench(tmp_path):
    """An embedded cell with the common skills."""
    async with opened(tmp_path, COMMON) as bench:
        yield bench


@pytest.fixture
def later(monkeypatch):
    """Moves the wall clock ahead, as in `later(hours=2)`. Moves add up."""

    def move(**span):
        now, ahead = clock.now, timedelta(**span) // timedelta(milliseconds=1)
        monkeypatch.setattr(clock, "now", lambda: now() + ahead)

    return move
