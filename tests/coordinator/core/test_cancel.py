import asyncio

import pytest

from cellmesh import Conflict, Transient
from cellmesh.coordinator.driver.coordinator import Coordinator
from tests.support.runs import until, write
from tests.support.waits import do, site_fixture  # noqa: F401

HANG = "{type: skill, skill: do, input: {name: hang, hang: true}}"


@pytest.mark.parametrize("cell", ["running", "stopped"])
async def test_cancel_stops_work_that_runs_is_queued_backs_off_sleeps_or_waits(site, cell):
    await site.down()
    await site.up(slots=1)
    site.faults["flaky"] = [Transient()]
    run = await site.start(f"""
    nodes:
      flaky: {do("flaky", "retry: {attempts: 2, backoff: 1h}")}
      hang: {HANG}
      queued: {do("queued")}
      nowhere: {do("nowhere", "placement: {topology: {region: moon}}")}
      later: {do("later", "delay: 1h")}
      ask: {{type: human_approval, approvers: [clerk]}}
      after: {do("after")}
    edges: [{{from: hang, to: after}}]
    """)
    await until(lambda: "hang" in site.calls)
    await site.reached(run, "failed")
    if cell == "stopped":
        await site.down()
    await site.client.cancel(run)
    with pytest.raises(Conflict):
        await site.client.approve(run, site.person("clerk"))
    if cell == "stopped":
        await site.up()
    assert ((await site.finish(run)).status, site.calls) == ("cancelled", ["flaky", "hang"])
    failed = {entry.node: entry.detail["fault"] for entry in await site.entries(run, "failed")}
    assert failed.pop("hang") in ("uncertain", "lost")
    assert failed == {"flaky": "transient", "queued": "stopped", "nowhere": "stopped", "ask": "stopped"}


async def test_a_run_that_is_cancelled_before_any_cell_took_it_does_nothing(site):
    await site.down()
    write(site.folder, f"nodes: {{work: {do('inner')}}}", "child")
    run = await site.start(f"nodes: {{work: {do('outer')}, call: {{type: subgraph, workflow: child.yaml}}}}")
    await site.client.cancel(run)
    await site.up()
    assert ((await site.finish(run)).status, site.calls) == ("cancelled", [])
    assert (await site.client.get(await site.child(run))).status == "cancelled"


async def test_a_late_start_of_a_child_finds_its_cancel(site, monkeypatch):
    begin, held_up = Coordinator.begin, []

    async def never(self, new):
        held_up.append((self, new))
        await asyncio.Event().wait()

    write(site.folder, f"nodes: {{work: {do('inner')}}}", "child")
    monkeypatch.setattr(Coordinator, "begin", never)
    run = await site.start("nodes: {call: {type: subgraph, workflow: child.yaml}}")
    await until(lambda: held_up)
    await site.client.cancel(run)
    assert (await site.finish(run)).status == "cancelled"
    assert not await begin(*held_up[0])
    assert site.calls == []


@pytest.mark.parametrize("cell", ["running", "stopped"])
async def test_cancel_cascades_to_children_and_grandchildren(site, cell):
    write(site.folder, "nodes: {take: {type: inbox, agent: desk}}", "grandchild")
    write(site.folder, "nodes: {call: {type: subgraph, workflow: grandchild.yaml}}", "child")
    run = await site.start("nodes: {call: {type: subgraph, workflow: child.yaml}}")
    child = await site.child(run)
    family = [run, child, await site.child(child)]
    for member in family:
        await site.parked(member)
    if cell == "stopped":
        await site.down()
    await site.client.cancel(run)
    if cell == "stopped":
        await site.up()
    await site.finish(run)
    assert [(await site.client.get(member)).status for member in family] == ["cancelled"] * 3


async def test_cancelling_twice_or_after_the_end_changes_nothing(site):
    run = await site.start(f"nodes: {{hang: {HANG}}}")
    await asyncio.gather(*(site.client.cancel(run) for _ in range(3)))
    await site.finish(run)
    assert len(await site.entries(run, "cancel")) == 1
    ended = await site.run(f"nodes: {{work: {do('work')}}}")
    assert (await site.client.cancel(ended.id)).status == "completed"


async def test_cancel_takes_no_error_edge(site):
    run = await site.start(f"""
    nodes: {{hang: {HANG}, rescue: {do("rescue")}}}
    edges: [{{from: hang, to: rescue, case: error}}]
    """)
    await until(lambda: site.calls)
    await site.client.cancel(run)
    assert ((await site.finish(run)).status, site.calls) == ("cancelled", ["hang"])
