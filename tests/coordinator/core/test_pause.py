import asyncio
import getpass

import pytest

import cellmesh
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.load import load_file
from cellmesh.executors.machine import Declined
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.records import Kind, Record
from tests.support.runs import opened, until, write
from tests.support.waits import do, site_fixture  # noqa: F401

ASK_THEN_WORK = f"""
nodes:
  first: {do("first", "compensate: " + do("undo"))}
  ask: {{type: human_approval, approvers: [clerk]}}
  work: {do("work")}
edges: [{{from: first, to: ask}}, {{from: ask, to: work}}]
"""


async def paused_before_work(site, run, asking=None):
    asking = asking or run
    await site.step(asking, "approval")
    assert (await site.client.pause(run)).status == "paused"
    await site.reached(asking, "pause")
    await site.client.approve(asking, site.person("clerk"))
    assert (await site.step(asking, "paused")).node == "work"


async def test_a_paused_run_takes_votes_parks_and_outlives_its_cell(site):
    run = await site.start(ASK_THEN_WORK)
    await paused_before_work(site, run)
    await site.client.pause(run)
    await site.reached(run, "vote")
    await site.parked(run)
    await site.restart()
    assert [each.id for each in (await site.client.runs(status="paused")).runs] == [run]
    assert (await site.client.resume(run, keep_paused=True)).status == "paused"
    assert site.calls == ["first"]
    await site.client.acting_for("operator").resume(run)
    assert ((await site.finish(run)).status, site.calls) == ("completed", ["first", "work"])
    switches = [
        (entry.kind, entry.detail) for entry in await site.entries(run) if entry.kind in ("pause", "resume")
    ]
    assert switches == [("pause", {"user": getpass.getuser()}), ("resume", {"by": "operator"})]
    assert (await site.client.pause(run)).status == "completed"


async def test_an_attempt_under_way_finishes_and_a_queued_one_leaves_its_slot_to_other_runs(tmp_path):
    go, began = asyncio.Event(), []
    loop = asyncio.get_running_loop()

    def work(name):
        began.append(name)
        if name == "slow":
            asyncio.run_coroutine_threadsafe(go.wait(), loop).result()

    nodes = {
        name: f"{{type: skill, skill: work, input: {{name: {name}}}}}" for name in ("slow", "queued", "other")
    }
    async with opened(tmp_path, [work], slots=1) as bench:
        run = await bench.start(f"nodes: {{slow: {nodes['slow']}, queued: {nodes['queued']}}}")
        await until(lambda: began)
        await bench.client.pause(run)
        go.set()
        await bench.run(f"nodes: {{other: {nodes['other']}}}")
        await until(lambda: bench.nodes(run, "completed"))
        assert began == ["slow", "other"]
        await bench.client.resume(run)
        assert ((await bench.finish(run)).status, began[2:]) == ("completed", ["queued"])


async def test_a_run_that_is_paused_before_any_cell_took_it_begins_nothing_not_even_in_a_child(site):
    await site.down()
    write(site.folder, f"nodes: {{work: {do('inner')}}}", "child")
    run = await site.start(f"nodes: {{work: {do('outer')}, call: {{type: subgraph, workflow: child.yaml}}}}")
    assert (await site.client.pause(run)).status == "paused"
    await site.up()
    child = await site.child(run)
    await site.parked(run)
    await site.parked(child)
    assert ((await site.client.get(child)).status, site.calls) == ("paused", [])
    await site.client.resume(run)
    assert ((await site.finish(run)).status, sorted(site.calls)) == ("completed", ["inner", "outer"])


@pytest.mark.parametrize(("then", "calls"), [("resume", ["first", "work"]), ("cancel", ["first", "undo"])])
async def test_a_pause_reaches_grandchildren_and_so_does_its_end(site, then, calls):
    write(site.folder, ASK_THEN_WORK, "inner")
    write(site.folder, "nodes: {call: {type: subgraph, workflow: inner.yaml}}", "middle")
    run = await site.start("nodes: {call: {type: subgraph, workflow: middle.yaml}}")
    await paused_before_work(site, run, await site.child(await site.child(run)))
    await getattr(site.client, then)(run)
    await site.finish(run)
    assert site.calls == calls


async def test_a_child_that_was_paused_by_itself_stays_so_when_its_parent_is_taken_over(site):
    write(site.folder, ASK_THEN_WORK, "inner")
    run = await site.start("nodes: {call: {type: subgraph, workflow: inner.yaml}}")
    child = await site.child(run)
    await site.client.pause(run)
    await site.reached(child, "pause")
    await site.client.resume(run)
    await site.reached(child, "resume")
    await site.client.pause(child)
    await site.restart()
    await site.client.set_variable(run, "woken", True)
    await site.reached(run, "variable")
    await site.parked(run)
    assert (await site.client.get(child)).status == "paused"


@pytest.mark.parametrize("then", ["resume", "cancel"])
async def test_a_run_that_fails_while_paused_compensates_once_the_pause_ends(site, then):
    run = await site.start(ASK_THEN_WORK)
    await site.step(run, "approval")
    await site.client.pause(run)
    await site.client.reject(run, site.person("clerk"))
    assert (await site.step(run, "paused")).node == "first/compensate"
    assert site.calls == ["first"]
    await getattr(site.client, then)(run)
    assert ((await site.finish(run)).status, site.calls) == ("refused", ["first", "undo"])


@pytest.mark.parametrize(
    ("then", "status", "launches"), [("resume", "failed", 2), ("cancel", "cancelled", 1)]
)
async def test_a_child_is_not_launched_again_during_a_pause(site, then, status, launches):
    write(site.folder, "nodes: {ask: {type: inbox, link: true, end: failed}}", "child")
    call = "{type: subgraph, workflow: child.yaml, relaunch: {attempts: 2, backoff: 1ms}}"
    run = await site.start(f"nodes: {{call: {call}}}")
    child = await site.child(run)
    await site.reached(child, "waiting")
    await site.client.pause(run)
    await site.client.signal(child)
    await site.step(run, "paused")
    assert len(await site.entries(run, "child")) == 1
    await getattr(site.client, then)(run)
    if then == "resume":
        await site.reached(second := await site.child(run, 2), "waiting")
        await site.client.signal(second)
    assert ((await site.finish(run)).status, len(await site.entries(run, "child"))) == (status, launches)


async def test_time_goes_on_while_a_run_is_paused(site):
    await site.down()
    run = await site.start(f"metadata: {{name: flow, timeout: 200ms}}\nnodes: {{work: {do('work')}}}")
    await site.client.pause(run)
    await site.up()
    assert ((await site.finish(run)).status, site.calls) == ("failed", [])


def test_a_journal_cannot_place_an_attempt_of_a_paused_run(tmp_path):
    workflow = load_file(write(tmp_path, f"nodes: {{work: {do('work')}}}"), NODE_TYPES)
    origin = Origin(workflow="flow", digest=workflow.digest)
    run = Run("r", Plan(workflow, origin, ()), origin.start(workflow, {}, 1, bytes(16)))
    run.advance()
    executing = Record(Kind.EXECUTING, 3, (("work", None),), 1, cell="a")
    run.apply(Record(Kind.PAUSE, 2))
    with pytest.raises(Declined):
        run.apply(executing)
    run.apply(Record(Kind.RESUME, 2))
    run.advance()
    run.apply(executing)
    assert run.take().records[-1] is executing


async def test_pauses_in_quick_succession_lose_and_repeat_no_step(site):
    step = "{type: skill, skill: do, delay: 5ms, input: {name: '${{ input.item }}'}}"
    write(site.folder, f"nodes: {{one: {step}}}", "child")
    body = "{nodes: {call: {type: subgraph, workflow: child.yaml, input: {item: '${{ item }}'}}}}"
    each = f"{{type: parallel, over: input, max_concurrency: 4, body: {body}}}"
    run = await site.start(f"nodes: {{each: {each}}}", [*range(24)])
    for _ in range(12):
        await site.client.pause(run)
        await site.client.resume(run)
    assert ((await site.finish(run)).status, sorted(site.calls)) == ("completed", [*range(24)])


async def test_a_variable_and_a_resume_count_while_a_message_and_its_timeout_wait_for_a_cell(site, later):
    run = await site.start("""
        metadata: {name: flow, output: "${{ vars.note }}"}
        nodes:
          wait: {type: inbox, agent: desk, timeout: 1h}
          after: {type: skill, skill: do, input: {name: after}}
        edges: [{from: wait, to: after}]
    """)
    await site.reached(run, "waiting")
    await site.client.pause(run)
    await site.down()
    await site.client.send("desk", None)
    later(hours=2)
    await site.client.set_variable(run, "note", "set")
    await site.client.resume(run)
    await site.up()
    assert ((await site.finish(run)).output, site.calls) == ("set", ["after"])


async def test_a_refusal_that_rests_on_an_overdue_timeout_stays_true(site, later):
    run = await site.start("""
        nodes:
          wait: {type: inbox, agent: desk, timeout: 1h}
          link: {type: inbox, link: true}
    """)
    await site.reached(run, "waiting")
    await site.down()
    await site.client.send("desk", None)
    later(hours=2)
    with pytest.raises(cellmesh.Conflict):
        await site.client.signal(run, None)
    await site.up()
    assert (await site.finish(run)).status == "failed"
