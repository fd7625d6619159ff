"""`on_crash: hold` on a step that is stopped from above, and then asked for again."""

import asyncio

import cellmesh
from tests.support.runs import opened

STOPPED_BY_A_NEIGHBOUR = """
nodes:
  each:
    type: parallel
    over: "[1]"
    retry: {attempts: 2, backoff: 1ms}
    body:
      output: ${{ nodes.pay }}
      nodes:
        pay: {type: skill, skill: pay, on_crash: hold}
        check: {type: skill, skill: check}
"""


async def test_retrying_a_container_does_not_repeat_a_step_of_unknown_outcome_without_an_operator(tmp_path):
    payments, checks, paying = [], [], asyncio.Event()

    @cellmesh.skill
    async def pay():
        payments.append(cellmesh.context().effect_key)
        paying.set()
        if len(payments) == 1:
            await asyncio.Event().wait()
        return "paid"

    @cellmesh.skill
    async def check():
        await paying.wait()
        checks.append(None)
        if len(checks) == 1:
            raise cellmesh.Transient("not yet")

    async with opened(tmp_path, [pay, check]) as bench:
        run = await bench.start(STOPPED_BY_A_NEIGHBOUR)
        held = await bench.step(run, "held")
        assert (held.node, len(payments)) == ("each[0]/pay", 1)
        await bench.client.resolve(run, "retry")
        assert (await bench.finish(run)).output == {"each": ["paid"]}
        assert payments == [payments[0]] * 2
