"""Commits that were reported as failed, and reach the store after their sender has moved on."""

import asyncio

import pytest

import cellmesh
from cellmesh.cell.home import connect
from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.contract import Delete, Put, Unavailable
from tests.support.runs import opened, until

WAITS_THEN_WORKS = """
nodes:
  wait: {type: inbox, link: true}
  work: {type: skill, skill: work}
edges: [{from: wait, to: work}]
"""


class Delaying:
    """A real store. The first commit that `picks` chooses fails once told to, and lands once told to."""

    def __init__(self):
        self.store, self.picks, self.delayed = None, lambda writes: False, None
        self.fail = asyncio.Event()

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def commit(self, writes, conditions=()):
        if self.delayed is None and self.picks(writes):
            self.delayed = writes, conditions
            await self.fail.wait()
            raise Unavailable("no answer in time")
        return await self.store.commit(writes, conditions)

    async def land(self):
        return await self.store.commit(*self.delayed)


@pytest.fixture
def store(monkeypatch):
    delaying, open_store = Delaying(), connect.open_store

    async def open_delaying(*arguments):
        delaying.store = await open_store(*arguments)
        return delaying

    monkeypatch.setattr(connect, "open_store", open_delaying)
    return delaying


def parks(writes):
    return any(isinstance(write, Delete) and write.key.startswith(keys.LIVE) for write in writes)


async def test_a_late_park_does_not_strand_a_run_that_has_gone_on(tmp_path, store):
    working, finish = asyncio.Event(), asyncio.Event()

    @cellmesh.skill
    async def work():
        working.set()
        await finish.wait()

    async def has_mail():
        return (await store.range(keys.MAIL)).items

    store.picks = parks
    async with opened(tmp_path, [work]) as bench:
        run = await bench.start(WAITS_THEN_WORKS)
        await until(lambda: store.delayed)
        signal = asyncio.create_task(bench.client.signal(run))
        await until(has_mail)
        store.fail.set()
        await asyncio.gather(signal, working.wait())
        landed = await store.land()
        finish.set()
        assert landed is None
        assert (await bench.finish(run)).status == "completed"


async def test_a_late_append_does_not_land_again_once_its_segment_has_left_the_store(tmp_path, store):
    working, finish = asyncio.Event(), asyncio.Event()

    @cellmesh.skill
    async def work():
        working.set()
        await finish.wait()

    def segments(writes):
        return [write.key for write in writes if getattr(write, "key", "").startswith("journal/")]

    async with opened(tmp_path, [work]) as bench:
        run = await bench.start(WAITS_THEN_WORKS)
        store.picks = segments
        store.fail.set()
        await asyncio.gather(bench.client.signal(run), working.wait())
        segment = await store.get(*segments(store.delayed[0]))
        await store.commit([Delete(segment.key)])
        landed = await store.land()
        await store.commit([Put(segment.key, segment.value)])
        finish.set()
        assert landed is None
