"""A step that begins after a deadline does not end before its timer fires, which an auditor would refuse."""

import asyncio

import cellmesh
from cellmesh.coordinator.driver.driver import CALLS_PER_COMMIT, Driver
from cellmesh.coordinator.driver.subscriptions import Subscriptions
from tests.support.runs import opened, until
from tests.support.skills import echo


async def test_a_long_queue_of_calls_does_not_starve_a_timer(tmp_path, later):
    @cellmesh.skill
    async def dawdle():
        later(hours=2)
        return list(range(4 * CALLS_PER_COMMIT))

    async with opened(tmp_path, [dawdle, echo], slots=4 * CALLS_PER_COMMIT) as bench:
        run = await bench.run("""
        nodes:
          later: {type: skill, skill: echo, delay: 1h}
          items: {type: skill, skill: dawdle}
          each: {type: parallel, over: nodes.items, body: {nodes: {item: {type: skill, skill: echo}}}}
        edges: [{from: items, to: each}]
        """)
        (timer,) = await bench.entries(run.id, "timer")
        ends = await bench.entries(run.id, "completed")
        assert [entry.node for entry in ends if entry.seq < timer.seq] == ["items"]


async def test_a_timer_behind_an_inboxs_last_look_fires_as_soon_as_that_ends(tmp_path, later, monkeypatch):
    claiming, working, offered = asyncio.Event(), asyncio.Event(), asyncio.Event()
    claim, offer, commit = Subscriptions._claim, Subscriptions._offer, Driver._commit

    async def claim_once_working(self, item):
        claiming.set()
        await working.wait()
        return await claim(self, item)

    async def offer_and_tell(self, *arguments):
        offered.set()
        return await offer(self, *arguments)

    async def commit_until_message_and_report_are_queued(self):
        await commit(self)
        if (request := self.run.request_at((("work", None),))) and request.placed:
            monkeypatch.setattr(Driver, "_commit", commit)
            await until(lambda: len(self._agenda.calls) >= 2)

    @cellmesh.skill
    async def dawdle():
        await claiming.wait()
        later(hours=2)

    @cellmesh.skill
    async def work():
        working.set()
        await offered.wait()

    monkeypatch.setattr(Subscriptions, "_claim", claim_once_working)
    monkeypatch.setattr(Subscriptions, "_offer", offer_and_tell)
    monkeypatch.setattr(Driver, "_commit", commit_until_message_and_report_are_queued)
    async with opened(tmp_path, [dawdle, work, echo]) as bench:
        await bench.client.send("desk", "in time")
        run = await bench.run("""
        nodes:
          take: {type: inbox, agent: desk, timeout: 30m}
          later: {type: skill, skill: echo, delay: 1h}
          dawdle: {type: skill, skill: dawdle}
          work: {type: skill, skill: work}
        edges: [{from: dawdle, to: work}]
        """)
        order = [(entry.kind, entry.node) for entry in await bench.entries(run.id)]
        wanted = [("executing", "work"), ("message", "take"), ("timer", "later"), ("completed", "work")]
        assert [entry for entry in order if entry in wanted] == wanted
