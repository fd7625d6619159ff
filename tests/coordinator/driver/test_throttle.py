"""A run whose result waits for room in the store."""

import asyncio

import cellmesh
from cellmesh.journal.store.contract import Space
from cellmesh.journal.store.sqlite.store import SqliteStore
from tests.support.runs import opened, until

DOCUMENT = """
nodes:
  large: {type: skill, skill: large}
  small: {type: skill, skill: small}
"""


async def test_it_goes_on_once_there_is_room_though_another_step_has_ended_meanwhile(tmp_path, monkeypatch):
    used, is_held = 50_000, asyncio.Event()

    async def space(store):
        return Space(used, 100_000)

    @cellmesh.skill
    def large():
        return "x" * 20_000

    @cellmesh.skill
    async def small():
        await is_held.wait()

    async def has_been_held():
        return (await bench.client.get(run)).status == "held"

    monkeypatch.setattr(SqliteStore, "space", space)
    async with opened(tmp_path, [large, small]) as bench:
        run = await bench.start(DOCUMENT)
        await until(has_been_held)
        is_held.set()
        assert await until(lambda: bench.nodes(run, "completed")) == ["small"]
        used = 0
        assert (await bench.finish(run)).status == "completed"
