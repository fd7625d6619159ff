import asyncio
from types import SimpleNamespace

from cellmesh.cell.config import Config
from cellmesh.cell.connect import connected
from cellmesh.cell.peers.leftovers import has_moved_on
from cellmesh.journal import entries
from cellmesh.journal.encoding import digest
from tests.support.runs import opened


async def test_a_live_run_has_moved_on_from_an_attempt_only_when_its_end_is_journalled(tmp_path):
    began = asyncio.Event()

    async def work(stay):
        if stay:
            began.set()
            await asyncio.Future()

    async with opened(tmp_path, [work]) as bench, connected(bench.home, Config()) as storage:
        run = await bench.start("""
            nodes:
              ended: {type: skill, skill: work, input: {stay: false}}
              running: {type: skill, skill: work, input: {stay: true}}
            edges: [{from: ended, to: running}]
        """)
        await began.wait()
        verdicts = {}
        for data in [data async for piece in storage.pieces(run) for data, _ in piece.entries]:
            if (body := entries.decode(data)).kind == "intent":
                job = SimpleNamespace(run=run, intent=digest(data), path=body.path, attempt=body.attempt)
                verdicts[body.path[0][0]] = await has_moved_on(storage.store, job)
    assert verdicts == {"ended": True, "running": False}
