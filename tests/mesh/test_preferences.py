"""A preference outweighs load, between real cells."""

import sys

from tests.support.runs import until


async def test_gpu_steps_wait_for_the_busy_gpu_cell_while_a_cpu_cell_is_idle(cells):
    for cell in (cells.spawn("cpu"), cells.spawn("gpu", "--gpu", "--slots", "1")):
        await cell.ready()
    step = "{type: skill, skill: work, input: {gate: go}, placement: {gpu: true}}"
    plain = "{type: skill, skill: work, delay: 200ms}"
    run = await cells.start(f"nodes: {{one: {step}, two: {step}, three: {step}, plain: {plain}}}")
    await until(lambda: cells.nodes(run, "completed"))
    cells.open_gate("go")

    assert (await cells.finish(run)).output == {"one": "gpu", "two": "gpu", "three": "gpu", "plain": "cpu"}


TIMED_SKILL = """
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
import cellmesh

POOLS = {"thread": ThreadPoolExecutor(1), "process": ProcessPoolExecutor(1)}

def compute():
    until = time.thread_time() + 0.016
    while time.thread_time() < until:
        pass

@cellmesh.skill
def where(how):
    if how == "sleep":
        time.sleep(0.01)
    elif how == "thread":
        POOLS[how].submit(compute).result()
    elif how == "process":
        POOLS[how].submit(time.sleep, 0.016).result()
    return cellmesh.context().cell
"""


async def test_steps_that_are_empty_or_wait_keep_together_and_those_that_work_spread(cells):
    (skills := cells.folder / "timed.py").write_text(TIMED_SKILL)
    for cell in [cells.spawn(name, skills=skills) for name in "ab"]:
        await cell.ready()

    async def cells_by_fan_out(how, passes, placement="{}"):
        step = f"{{type: skill, skill: where, input: {{how: {how}}}, placement: {placement}}}"
        items = f"{{type: parallel, over: '{[0] * 16}', body: {{nodes: {{{how}: {step}}}}}}}"
        body = f"{{nodes: {{all: {items}}}}}"
        each = f"{{type: parallel, over: '{[0] * passes}', max_concurrency: 1, body: {body}}}"
        output = (await cells.finish(await cells.start(f"nodes: {{each: {each}}}"))).output
        return [len({item[how] for item in one["all"]}) for one in output["each"]]

    for how in ("nothing", "sleep") if sys.platform == "linux" else ("nothing",):
        first, *later = await cells_by_fan_out(how, passes=8)
        assert (first, min(later)) == (2, 1), how
    assert await cells_by_fan_out("sleep", passes=5, placement="{gpu: true}") == 5 * [2]
    for how in ("thread", "process"):
        assert await cells_by_fan_out(how, passes=5) == 5 * [2], how
