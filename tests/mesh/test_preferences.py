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
