"""Against a real etcd whose quota is small."""

import os

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home import doctor
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.telemetry.gauges import Backlogs
from cellmesh.journal.store.addresses import StoreOptions, open_store
from cellmesh.journal.store.contract import DeletePrefix, Full, Put, Unavailable
from cellmesh.journal.store.etcd import gauge
from cellmesh.journal.store.etcd.endpoint import Endpoint
from tests.support.etcd import Etcd
from tests.support.runs import until, write
from tests.support.skills import COMMON
from tests.support.upkeep import ECHO, WAITS, upkept

QUOTA = 16 * 2**20
FLAGS = [f"--quota-backend-bytes={QUOTA}", "--backend-batch-interval=10ms"]
LOOP = """
nodes:
  book: {type: skill, skill: echo, input: {value: 1}, compensate: {type: skill, skill: undo}}
  loop:
    type: climb
    max_iterations: %d
    until: iteration == %d
    body: {output: 0, nodes: {grow: %s}}
edges: [{from: book, to: loop}]
"""
FAN_OUT = """
nodes:
  each:
    type: parallel
    over: input.items
    body:
      nodes:
        a: {type: skill, skill: noise, input: {size: 500000}, compensate: {type: skill, skill: undo}}
"""
WITH_EFFECTS = "{type: skill, skill: noise}"
WITHOUT = "{type: parallel, over: [], body: {nodes: {a: {type: parallel}}}}"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("small"), flags=FLAGS) as etcd:
        yield etcd


@pytest.fixture
async def crowded(small, tmp_path):
    """Half of the room is taken, and there is no blob store to take anything off it."""
    calls = []

    def noise(size=8_000):
        calls.append(cellmesh.context().effect_key)
        return os.urandom(size).hex()

    def undo():
        calls.append("undone")

    async with upkept(
        tmp_path, f"{small.address}/{tmp_path.name[-20:]}", [*COMMON, noise, undo], None
    ) as mesh:
        for number in range(8):
            await mesh.store.commit([Put(f"filler/{number}", os.urandom(500_000))])
        mesh.calls = calls
        yield mesh
    small.control("del", "--prefix", "")
    small.control("compact", "--physical", str(small.status()["header"]["revision"]))
    assert not small.control("alarm", "list")
    small.control("defrag")


async def held(mesh, run):
    async def found():
        now = await mesh.client.get(run)
        assert not now.status.final, now
        return now.status == "held" and now

    return await until(found)


@pytest.mark.parametrize("body", [WITH_EFFECTS, WITHOUT])
async def test_a_run_that_would_fill_the_store_is_held_and_can_be_cancelled(crowded, small, body):
    waiting = await crowded.start(WAITS, key="early")
    run = await crowded.start(LOOP % (100_000, 100_000, body))
    assert "near its quota" in (await held(crowded, run)).error
    # A compaction may copy every page, and the copies count.
    assert 2 * small.status()["dbSizeInUse"] < 0.9 * QUOTA
    for number in range(100, 200):
        if small.status()["dbSizeInUse"] > 0.33 * QUOTA:
            break
        await crowded.store.commit([Put(f"filler/{number}", os.urandom(300_000))])
    client = LocalClient(crowded.storage)  # Its store has written, and so measures again at once.

    with pytest.raises(Full, match=r"of its quota of 16 MiB, and takes no new runs"):
        await client.start(write(crowded.folder, ECHO), {"value": 1})
    with pytest.raises(Full, match="no new messages"):
        await client.send("desk", 1)
    assert (await client.start(write(crowded.folder, WAITS), key="early")).id == waiting
    findings = await doctor.examine(crowded.home, configure(crowded.folder / "upkept.json"))
    assert any(each.health == "bad" and "of its quota" in each.text for each in findings)
    gauges = {each.name: each.samples[0].value for each in await Backlogs(crowded.store).read()}
    assert gauges["cellmesh_store_used_bytes"] > 0.65 * QUOTA and gauges["cellmesh_runs_held"] == 1

    for each in (run, waiting):
        await crowded.client.cancel(each)
        assert (await crowded.finish(each)).status == "cancelled"
    assert crowded.calls.count("undone") == 1


async def test_a_held_run_goes_on_by_itself_and_repeats_no_effect(crowded):
    run = await crowded.start(LOOP % (140, 140, WITH_EFFECTS))
    await held(crowded, run)
    await crowded.store.commit([DeletePrefix("filler/")])
    await crowded.store.forget_history()
    ended = await crowded.finish(run)
    assert (ended.status, ended.error) == ("completed", None)
    assert len(crowded.calls) == len(set(crowded.calls)) == 140


async def test_results_in_hand_that_would_pass_the_quota_wait_and_do_not_stop_a_cancel(crowded):
    run = await crowded.start(FAN_OUT, {"items": [1] * 40})
    await held(crowded, run)
    await crowded.client.cancel(run)
    assert (await crowded.finish(run)).status == "cancelled"
    assert crowded.calls.count("undone") == len(crowded.calls) / 2


async def test_what_it_writes_counts_while_etcd_gives_no_figure(crowded, monkeypatch):
    async def unanswered(*_):
        raise Unavailable("too slow")

    store, before = crowded.store, await crowded.store.space()
    await store.commit([Put("more", os.urandom(200_000))])
    with monkeypatch.context() as patch:
        patch.setattr(Endpoint, "call", unanswered)
        patch.setattr(gauge.Gauge, "_metrics", lambda *_: {})
        patch.setattr(gauge, "LAG_SECONDS", 0)
        patch.setattr(gauge, "FRESH_SECONDS", 0)
        assert min([(await store.space()).used for _ in range(3)]) > before.used


async def test_the_quota_is_read_over_tls_by_a_user_who_is_not_root(tmp_path):
    with Etcd(tmp_path, tls=True, flags=FLAGS) as etcd:
        etcd.require_login("cell", "password")
        store = await open_store(etcd.address, StoreOptions(**etcd.options, user="cell", password="password"))
        space = await store.space()
        await store.close()
    assert space.quota == QUOTA and 0 < space.used < QUOTA / 10
