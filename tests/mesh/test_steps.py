"""Steps on other cells, placed by the ladder."""

import asyncio

import pytest

from cellmesh import Conflict, Status
from cellmesh.cell.service.local_client import LocalClient
from tests.support.runs import opened, until, write

ON_B = "placement: {topology: {zone: b}}"


async def driven_by_a(cells, text, *flags, **options):
    """`a` has no skills and owns the run before `b`, which has them, joins."""
    a = await cells.add("a", skills=None, **options)
    run = await cells.start(text)
    await cells.coordinator(run)
    return run, a, await cells.add("b", "--topology", "zone=b", *flags, **options)


async def test_a_step_with_no_eligible_cell_says_why_and_starts_when_one_joins(cells):
    a = await cells.add("a")
    await cells.add("b", "--topology", "zone=b", skills=None)
    run = await cells.start(f"nodes: {{one: {{type: skill, skill: work, {ON_B}}}}}")

    why = "0 of 2 cells fit: 1 without the skill 'work', 1 topology"
    assert (await cells.step(run, "unplaced")).why == why
    coordinator = await cells.coordinator(run)
    await coordinator.says(why)
    await cells.add("c", "--topology", "zone=b")
    assert (await cells.finish(run)).output == {"one": "c"}
    assert coordinator.log.count(why) == 1
    assert await a.status("/readyz") == 200


async def test_a_step_whose_cell_dies_is_placed_elsewhere_under_the_same_effect_key(cells):
    run, _, b = await driven_by_a(cells, "nodes: {one: {type: skill, skill: work, input: {gate: one}}}")
    await cells.effect(cell="b")
    await cells.add("c")
    b.kill()
    cells.open_gate("one")

    assert (await cells.finish(run)).output == {"one": "c"}
    assert len({effect["effect_key"] for effect in cells.effects()}) == 1
    assert [(e.cell, e.detail["fault"]) for e in await cells.entries(run, "failed")] == [("b", "lost")]


async def test_cancel_stops_remote_queued_backing_off_and_delayed_work(cells):
    text = """
        nodes:
          backing_off: {type: skill, skill: flaky, retry: {attempts: 2, backoff: 1h}}
          running: {type: skill, skill: work, input: {gate: never}, delay: 1s}
          queued: {type: skill, skill: work, input: {gate: never}, delay: 2s}
          delayed: {type: skill, skill: work, delay: 1h}
    """
    run, _, _ = await driven_by_a(cells, text, "--slots", "1")
    await until(lambda: cells.nodes(run, "failed"))
    running = await cells.effect(node="running")
    await cells.step(run, "queued")
    await cells.client.cancel(run)

    assert (await cells.finish(run)).status is Status.CANCELLED
    assert (await cells.effect("cancelled"))["effect_key"] == running["effect_key"]
    assert sorted(effect["node"] for effect in cells.effects()) == ["backing_off", "running"]


async def test_a_run_cancelled_before_any_cell_took_it_starts_nothing(cells):
    run = await cells.start("nodes: {one: {type: skill, skill: work}}")
    await cells.client.cancel(run)
    await cells.add("a")

    assert (await cells.finish(run)).status is Status.CANCELLED
    assert cells.effects() == []


async def test_a_wide_fan_out_keeps_within_the_slots_of_a_peer(cells):
    text = """
        nodes:
          each:
            type: parallel
            over: input.items
            body: {nodes: {one: {type: skill, skill: work, input: {value: "${{ item }}"}}}}
    """
    await cells.add("a", skills=None)
    run = await cells.start(text, {"items": list(range(300))})
    await cells.coordinator(run)
    await cells.add("b", "--slots", "4")

    assert (await cells.finish(run)).output == {"each": [{"one": n} for n in range(300)]}
    placed = most = 0
    for entry in await cells.entries(run):
        if entry.cell == "b":
            placed += {"executing": 1, "completed": -1}.get(entry.kind, 0)
            most = max(most, placed)
    assert most == 4
    assert len(cells.effects()) == 300


async def test_an_embedded_cell_sends_steps_and_the_same_start_at_two_cells_is_one_run(cells, tmp_path):
    await cells.add("b")
    flow = write(tmp_path, "nodes: {one: {type: skill, skill: work}}")
    async with opened(tmp_path) as one, opened(tmp_path) as other:
        clients = [one.client, other.client, LocalClient(cells.storage)]
        for key in map(str, range(10)):
            runs = await asyncio.gather(*(client.start(flow, {"n": 1}, key=key) for client in clients))
            assert len({run.id for run in runs}) == 1
            assert (await cells.finish(runs[0].id)).output == {"one": "b"}
        with pytest.raises(Conflict):
            await other.client.start(flow, {"n": 2}, key="0")
    assert len(cells.effects()) == 10


async def test_an_embedded_cell_takes_no_step_of_another_cell(cells, tmp_path):
    await cells.add("a", skills=None)
    run = await cells.start("nodes: {one: {type: skill, skill: only_embedded}}")
    await cells.coordinator(run)
    calls = []

    def only_embedded():
        calls.append(1)

    async with opened(tmp_path, [only_embedded]) as embedded:
        await embedded.run("nodes: {one: {type: skill, skill: only_embedded}}")
    assert calls == [1]
    assert await cells.nodes(run, "executing") == []


async def test_an_async_skill_that_never_awaits_costs_no_lease_and_no_answer(cells):
    text = "nodes: {hog: {type: skill, skill: hog, input: {gate: enough}}}"
    run, a, b = await driven_by_a(cells, text, lease=4)
    await cells.effect(node="hog")
    lease = (await cells.members())["b"].lease
    await cells.run("nodes: {outlast_the_lease: {type: conditional, if: 'true', delay: 5s}}")

    assert await b.status("/readyz") == 200
    assert (await cells.members())["b"].lease == lease
    cells.open_gate("enough")
    assert (await cells.finish(run)).output == {"hog": "b"}
    assert len(cells.effects()) == 1
    assert "cannot be reached" not in a.log


async def test_when_http_is_cut_the_store_carries_jobs_and_receipts_and_nothing_runs_twice(etcd_cells):
    cells = etcd_cells
    text = """
        nodes:
          arrived: {type: skill, skill: work, input: {gate: cut}, on_crash: hold}
          large: {type: skill, skill: work, input: {size: 2000000}, on_crash: hold}
          echo: {type: skill, skill: work, input: {value: "${{ nodes.large }}"}, on_crash: hold}
        edges: [{from: arrived, to: large}, {from: large, to: echo}]
    """
    run, a, b = await driven_by_a(cells, text, "--cost", "0", relayed=True)
    await cells.effect(node="arrived")
    b.peer_relay.cut(replies_only=True)
    cells.open_gate("cut")

    assert (await cells.finish(run)).output == {"echo": "x" * 2_000_000}
    assert [effect["node"] for effect in cells.effects()] == ["arrived", "large", "echo"]
    assert "cell b cannot be reached" in a.log

    b.peer_relay.heal()
    await a.says("cell b can be reached again")


async def test_a_cell_that_cannot_be_reached_gets_no_new_work(cells):
    text = """
        nodes:
          first: {type: skill, skill: work, input: {gate: cut}}
          second: {type: skill, skill: work}
        edges: [{from: first, to: second}]
    """
    run, a, b = await driven_by_a(cells, text, "--cost", "0", relayed=True)
    await cells.effect(node="first", cell="b")
    await cells.add("dearer")
    b.peer_relay.close()
    await a.says("cell b cannot be reached")
    cells.open_gate("cut")

    assert (await cells.finish(run)).output == {"second": "dearer"}
    assert len(cells.effects()) == 2


async def test_a_timeout_stops_a_step_on_another_cell(cells):
    text = "nodes: {slow: {type: skill, skill: work, input: {gate: never}, timeout: 3s}}"
    run, _, _ = await driven_by_a(cells, text)

    assert "timeout" in (await cells.finish(run)).error
    await until(lambda: len(cells.effects("cancelled")) == len(cells.effects()))
    assert [entry.cell for entry in await cells.entries(run, "failed")] == ["b"]


async def test_a_compensation_that_a_child_left_is_bound_by_all_that_bound_its_step(cells):
    await cells.add("a", "--topology", "zone=a", "--cost", "0")
    await cells.add("b", "--topology", "zone=b")
    undone = "{type: skill, skill: work, compensate: {type: skill, skill: work}}"
    write(cells.folder, f"nodes: {{act: {undone}}}", "leaf")
    call = "type: subgraph, workflow: leaf.yaml"
    write(cells.folder, f"nodes: {{inner: {{{call}, {ON_B}}}}}", "middle")
    text = f"""
        nodes:
          free: {{{call}}}
          direct: {{{call}, {ON_B}}}
          each: {{type: parallel, over: "[1]", body: {{nodes: {{held: {{{call}}}}}}}, {ON_B}}}
          outer: {{type: subgraph, workflow: middle.yaml}}
          stop: {{type: join, strategy: all, end: failed}}
        edges: [{{from: free, to: stop}}, {{from: direct, to: stop}}, {{from: each, to: stop}},
                {{from: outer, to: stop}}]
    """
    run = await cells.run(text)
    placed = await cells.entries(run.id, "executing")
    assert {entry.node: entry.cell for entry in placed if entry.node.endswith("compensate")} == {
        "free/act/compensate": "a",
        "direct/act/compensate": "b",
        "each[0]/held/act/compensate": "b",
        "outer/inner/act/compensate": "b",
    }
