"""A preference outweighs load, between real cells."""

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
import cellmesh

@cellmesh.skill
def where(seconds):
    if seconds:
        time.sleep(seconds)
    return cellmesh.context().cell
"""


async def test_brief_steps_keep_together_and_long_ones_spread(cells):
    (skills := cells.folder / "timed.py").write_text(TIMED_SKILL)
    for cell in [cells.spawn(name, skills=skills) for name in "ab"]:
        await cell.ready()

    async def cells_by_fan_out(seconds, passes):
        step = f"{{type: skill, skill: where, input: {{seconds: {seconds}}}}}"
        items = f"{{type: parallel, over: '[1, 2, 3, 4, 5, 6, 7, 8]', body: {{nodes: {{step: {step}}}}}}}"
        body = f"{{nodes: {{all: {items}}}}}"
        each = f"{{type: parallel, over: '{[0] * passes}', max_concurrency: 1, body: {body}}}"
        output = (await cells.finish(await cells.start(f"nodes: {{each: {each}}}"))).output
        return [{item["step"] for item in one["all"]} for one in output["each"]]

    first, *later = await cells_by_fan_out(0, passes=8)
    assert first == {"a", "b"} and min(map(len, later)) == 1
    assert (await cells_by_fan_out(0.02, passes=2))[-1] == {"a", "b"}
