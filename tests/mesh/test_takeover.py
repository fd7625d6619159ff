"""A run outlives its coordinator."""

from datetime import UTC, datetime, timedelta

from cellmesh import Status
from tests.support.runs import until

THREE_STEPS = """
nodes:
  first: {type: skill, skill: work}
  second: {type: skill, skill: work, input: {gate: second}}
  third: {type: skill, skill: work}
edges: [{from: first, to: second}, {from: second, to: third}]
"""


def starts(cells, run):
    return [(effect["node"], effect["cell"]) for effect in cells.effects(run=run)]


async def signers(cells, run):
    return [entry.cell for entry in await cells.entries(run) if entry.kind in ("start", "takeover")]


async def test_after_kill_9_a_peer_repeats_only_the_step_in_flight(etcd_cells):
    cells = etcd_cells
    a = await cells.add("a", "--cost", "0", lease=4)
    run = await cells.start(THREE_STEPS)
    await cells.effect(node="second")
    await cells.add("b")
    a.kill()
    cells.open_gate("second")

    assert (await cells.finish(run)).output == {"third": "b"}
    assert starts(cells, run) == [("first", "a"), ("second", "a"), ("second", "b"), ("third", "b")]
    assert len({effect["effect_key"] for effect in cells.effects(node="second")}) == 1
    assert await signers(cells, run) == ["a", "b"]


async def test_after_sigterm_a_peer_takes_the_run_and_the_running_step_is_not_repeated(etcd_cells):
    cells = etcd_cells
    a = await cells.add("a", "--cost", "0", config={"drain_seconds": 600})
    run = await cells.start(THREE_STEPS)
    await cells.effect(node="second")
    b = await cells.add("b")
    a.terminate()

    assert await cells.coordinator(run, other_than=a) is b
    assert (await a.status("/healthz"), await a.status("/readyz")) == (200, 503)
    cells.open_gate("second")
    assert (await cells.finish(run)).status is Status.COMPLETED
    assert await a.exit_status() == 0
    assert starts(cells, run) == [("first", "a"), ("second", "a"), ("third", "b")]
    assert await signers(cells, run) == ["a", "b"]


async def test_a_cell_with_no_peer_journals_its_running_step_before_it_stops(cells):
    a = await cells.add("a", config={"drain_seconds": 600})
    run = await cells.start(THREE_STEPS)
    await cells.effect(node="second")
    a.terminate()
    await a.says("is draining")
    cells.open_gate("second")

    assert await a.exit_status() == 0
    assert await cells.nodes(run, "completed") == ["first", "second"]
    await a.spawn().ready()
    await cells.finish(run)
    assert [node for node, _ in starts(cells, run)] == ["first", "second", "third"]


async def test_a_step_that_outlasts_the_drain_limit_runs_again_elsewhere(cells):
    a = await cells.add("a", "--cost", "0", config={"drain_seconds": 1})
    run = await cells.start(THREE_STEPS)
    await cells.effect(node="second")
    await cells.add("b")
    a.terminate()

    assert await a.exit_status() == 0
    await cells.effect(node="second", cell="b")
    cells.open_gate("second")
    assert (await cells.finish(run)).status is Status.COMPLETED


async def test_the_new_coordinator_collects_a_step_that_a_third_cell_ran(cells):
    a = await cells.add("a", skills=None)
    run = await cells.start(THREE_STEPS)
    await cells.coordinator(run)
    others = [cells.spawn("b", skills=None), cells.spawn("c")]
    for cell in others:
        await cell.ready()
    await cells.effect(node="second")
    a.kill()
    cells.open_gate("second")

    assert (await cells.finish(run)).status is Status.COMPLETED
    assert starts(cells, run) == [("first", "c"), ("second", "c"), ("third", "c")]
    assert await cells.nodes(run, "failed") == []


async def test_a_frozen_coordinator_wakes_to_neither_append_nor_dispatch(etcd_cells):
    cells = etcd_cells
    a = await cells.add("a", "--cost", "0", lease=4)
    run = await cells.start(THREE_STEPS)
    await cells.effect(node="second")
    await cells.add("b")
    a.freeze()
    await cells.effect(node="second", cell="b")
    cells.open_gate("second")  # So the step that `a` holds ends the moment it wakes.
    await cells.finish(run)
    journal = await cells.entries(run)
    a.thaw()
    await a.says("has joined again")

    assert await cells.entries(run) == journal
    assert starts(cells, run) == [("first", "a"), ("second", "a"), ("second", "b"), ("third", "b")]
    later = await cells.run("nodes: {only: {type: skill, skill: work}}")
    assert later.output == {"only": "a"}


async def test_a_delay_a_backoff_and_a_timeout_keep_their_deadlines_across_a_takeover(cells):
    a = await cells.add("a")
    run = await cells.start("""
        nodes:
          delayed: {type: skill, skill: work, delay: 4s}
          backing_off: {type: skill, skill: flaky, retry: {attempts: 2, backoff: 4s}}
          unanswered: {type: inbox, agent: nobody, timeout: 4s}
          after: {type: skill, skill: work}
        edges: [{from: unanswered, to: after, case: timeout}]
    """)
    await until(lambda: cells.nodes(run, "failed"))
    a.kill()
    began, wait = (await cells.entries(run))[0].time, timedelta(seconds=4)
    await until(lambda: datetime.now(UTC) > began + wait / 2)
    await cells.add("b")
    await cells.finish(run)

    fired = {entry.node: entry.time for entry in await cells.entries(run, "timer")}
    takeover = (await cells.entries(run, "takeover"))[0].time
    assert fired.keys() == {"delayed", "backing_off", "unanswered"}
    # A wait that began again with the takeover could not have ended before `takeover + wait`.
    assert all(began + wait <= time < takeover + wait for time in fired.values())
