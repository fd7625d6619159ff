"""A run shows an approval as soon as its mail leads there, which may be before the journal has it."""

import asyncio

from cellmesh.coordinator.driver.driver import Driver
from tests.support.runs import opened

DOCUMENT = """
nodes:
  hear: {type: inbox, link: true}
  sign: {type: human_approval, approvers: [ann]}
edges: [{from: hear, to: sign}]
"""


async def test_a_vote_waits_for_the_coordinator_to_reach_the_approval(tmp_path, monkeypatch):
    read_mail = Driver._read_mail

    async def slowly(driver):
        await asyncio.sleep(0.3)
        await read_mail(driver)

    monkeypatch.setattr(Driver, "_read_mail", slowly)
    async with opened(tmp_path) as bench:
        run = await bench.start(DOCUMENT)
        signal = asyncio.create_task(bench.client.signal(run, "go"))
        await bench.step(run, "approval")
        await bench.client.approve(run, "ann")
        await signal
        assert (await bench.finish(run)).status == "completed"
