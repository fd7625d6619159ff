"""No skill costs a cell its life or its lease, and no worker outlives either."""

import os
import signal
import sys

from tests.support.runs import until
from tests.support.workers import UNRULY, faults, survivors

TWICE = "retry: {attempts: 2, backoff: 1ms}"
DEATHS = ["segfault", "exit", *(["memory"] if sys.platform == "linux" else [])]
EXPECTED = {
    **{f"die, input: {{how: {how}, times: 1}}": "survived" for how in DEATHS},
    "fork": "parent",
    "squares": [0, 1, 4, 9],
    "give_up_on_child": -signal.SIGTERM,
    "echo, input: {value: 1}": 1,
}


def one(step):
    return f"nodes: {{a: {{type: skill, skill: {step}}}}}"


async def test_skills_that_die_hang_fork_or_leak_cost_no_cell_no_lease_and_no_other_run(etcd_cells):
    cells = etcd_cells
    started = await cells.several("ab", skills=UNRULY, lease=3)
    leases = {name: member.lease for name, member in (await cells.members()).items()}
    locked = await cells.start(one(f"hang, input: {{how: lock, times: 1}}, timeout: 2s, {TWICE}"))
    runs = [await cells.start(one(step)) for step in EXPECTED]
    assert [(await cells.finish(run)).output["a"] for run in runs] == list(EXPECTED.values())
    on_a = ", placement: {topology: {zone: a}}"
    leaky = await cells.run(one("leak, input: {threads: 2049}" + on_a))
    assert (await cells.run(one("pid" + on_a))).output != leaky.output
    assert (await cells.finish(locked)).output == {"a": []}
    assert {name: member.lease for name, member in (await cells.members()).items()} == leases
    assert [await cell.status("/readyz") for cell in started] == [200, 200]


async def test_a_worker_that_holds_the_lock_ends_with_the_lease_and_with_the_cell(etcd_cells):
    cells, hanging = etcd_cells, etcd_cells.folder / "hanging"
    cell = await cells.add("a", skills=UNRULY, lease=2)
    run = await cells.start(one("hang, input: {how: lock}"))
    await until(hanging.exists)
    assert len(survivors(cells.folder)) == 3
    hanging.unlink()
    cell.freeze()
    await until(lambda: not survivors(cells.folder))
    cell.thaw()
    await until(hanging.exists)
    assert ("a", "lost") in await faults(cells, run)
    os.kill(cell.process.pid, signal.SIGKILL)
    await until(lambda: not survivors(cells.folder))


async def test_a_step_goes_to_a_peer_when_its_cell_can_no_longer_load_the_skills(cells):
    files = {name: cells.folder / f"steps_{name}.py" for name in "ab"}
    for name, file in files.items():
        file.write_text(
            "import os, cellmesh\nassert not os.path.exists(__file__ + '.broken'), 'private'\n"
            f"@cellmesh.skill(process=True)\ndef work():\n    return {name!r}\n"
        )
    cheap = await cells.add("a", skills=files["a"], config={"cost": 0.1})
    await cells.add("b", skills=files["b"])
    files["a"].with_suffix(".py.broken").touch()
    first = await cells.run(one("work"))
    assert (first.output, await faults(cells, first.id)) == ({"a": "b"}, [("a", "unstarted")])
    await cheap.says("the skill 'work' cannot start")
    assert "private" not in cheap.log
