"""Shares and limits between real cells on etcd, with each run at a coordinator of its own."""

from collections import Counter

from tests.support.runs import until


def fan_out(coordinator, gates):
    """Its steps run on the cell `w`, and each ends when its gate is opened."""
    return f"""
    nodes:
      each:
        type: parallel
        over: {gates}
        body: {{nodes: {{one: {{type: skill, skill: work, input: {{gate: "${{{{ item }}}}"}}}}}}}}
    metadata: {{name: flow, placement: {{topology: {{zone: [{coordinator}, w]}}}}}}
    """


async def start_at(cells, cell, gates):
    """The cell has no skills, and the worker has not joined yet."""
    run = await cells.start(fan_out(cell.name, gates))
    assert await cells.coordinator(run) is cell
    return run


def running(cells):
    return Counter(each["run"] for each in cells.effects()) - Counter(
        each["run"] for each in cells.effects("ended")
    )


async def test_runs_of_different_coordinators_share_a_cells_slots(etcd_cells):
    cells = etcd_cells
    a, b = await cells.several("ab", skills=None)
    first = await start_at(cells, a, ["go"] * 4 + ["never"] * 20)
    second = await start_at(cells, b, ["go"] * 4 + ["never"] * 20)
    await cells.add("w", "--topology", "zone=w", "--slots", "4")
    await until(lambda: len(cells.effects()) == 4)
    for run in first, second:  # Both coordinators have seen the worker.
        await until(lambda: _is_running(cells, run))  # noqa: B023
    cells.open_gate("go")
    await until(lambda: running(cells) == {first: 2, second: 2})
    # The others wait at their coordinators, where no timeout runs.
    for run in first, second:
        await until(lambda: _placed_have_begun(cells, run))  # noqa: B023


async def _is_running(cells, run):
    return (await cells.client.get(run)).status == "running"


async def _placed_have_begun(cells, run):
    placed = [entry for entry in await cells.entries(run, "executing") if entry.cell == "w"]
    return len(placed) == len(cells.effects(run=run))


async def test_a_concurrency_limit_holds_through_the_deaths_of_a_coordinator_and_a_worker(etcd_cells):
    cells, config = etcd_cells, {"skill_policy": {"limits": {"work": {"concurrency": 2}}}}
    a, b = await cells.several("ab", skills=None, lease=2)
    holder = await start_at(cells, a, ["first", "never"])
    waiter = await start_at(cells, b, ["never"] * 3)
    await cells.client.pause(waiter)
    w = await cells.add("w", "--topology", "zone=w", config=config, lease=2)
    await until(lambda: running(cells) == {holder: 2})
    await cells.client.resume(waiter)
    assert "2 at a time across the mesh" in (await cells.step(waiter, "queued")).why

    a.kill()  # Its steps go on, so they keep their permits.
    await cells.coordinator(holder, other_than=a)
    assert running(cells) == {holder: 2}
    cells.open_gate("first")
    await until(lambda: running(cells) == {holder: 1, waiter: 1})
    assert len(cells.effects()) == 3

    w.kill()  # No cell is left that could coordinate the holder.
    await cells.add("other", "--topology", "zone=b", config=config)
    await until(lambda: len(cells.effects(cell="other", run=waiter)) == 2)
