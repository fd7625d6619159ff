import gc

import pytest

from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.driver import driver
from cellmesh.coordinator.driver.appender import Appender
from cellmesh.coordinator.driver.coordinator import WAKE_EARLY
from cellmesh.coordinator.runs import keys
from cellmesh.journal import entries
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import Untouched
from tests.support.runs import until
from tests.support.upkeep import WAITS


@pytest.fixture(autouse=True)
def quick_to_park(monkeypatch):
    monkeypatch.setattr(driver, "IDLE_SECONDS", 0.02)


async def parked(mesh):
    async def unowned():
        return not await mesh.keys(keys.OWNERS) and not await mesh.keys(keys.LIVE)

    await until(unowned)


async def test_nothing_of_a_parked_run_stays_in_memory(etcd_mesh):
    runs = {await etcd_mesh.start(WAITS) for _ in range(20)}
    await parked(etcd_mesh)

    def forgotten():
        gc.collect()
        return not any(type(each) is Run and each.id in runs for each in gc.get_objects())

    await until(forgotten)
    for number in range(len(runs)):
        await etcd_mesh.client.send("desk", number)
    assert {(await etcd_mesh.finish(run)).status for run in runs} == {"completed"}


@pytest.mark.parametrize("first", ["message", "parking"])
async def test_a_message_that_lands_while_a_run_is_being_parked_wakes_it(etcd_mesh, monkeypatch, first):
    commit, outcomes = Appender.commit, []

    async def racing(self, writes, *conditions):
        if outcomes or not any(isinstance(each, Untouched) for each in conditions):
            return await commit(self, writes, *conditions)
        if first == "message":
            await etcd_mesh.client.send("desk", "just in time")
        outcomes.append(await commit(self, writes, *conditions))
        if first == "parking":
            await etcd_mesh.client.send("desk", "just in time")
        return outcomes[0]

    monkeypatch.setattr(Appender, "commit", racing)
    assert "just in time" in str((await etcd_mesh.run(WAITS)).output)
    assert outcomes == [first == "parking"]


async def test_a_timer_wakes_a_parked_run_and_keeps_its_deadline(etcd_mesh, monkeypatch):
    monkeypatch.setattr(driver, "NEAR_SECONDS", WAKE_EARLY / 1000)
    run = await etcd_mesh.start("nodes: {a: {type: skill, skill: echo, delay: 4s}}")
    [due] = await until(lambda: etcd_mesh.keys(keys.DUE))
    assert (await etcd_mesh.finish(run)).status == "completed"
    bodies = [entries.decode(data) for data, _ in (await etcd_mesh.storage.journal(run)).entries]
    times = {body.kind: body.time for body in bodies}
    assert due == keys.due(times[Kind.START] + 4000, run)
    assert Kind.TAKEOVER in times and times[Kind.TIMER] >= times[Kind.START] + 4000
    assert not await etcd_mesh.keys(keys.DUE)
