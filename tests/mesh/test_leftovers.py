import asyncio
from types import SimpleNamespace

from cellmesh.cell.config import Config
from cellmesh.cell.home.connect import connected
from cellmesh.cell.peers.finished_attempts import has_moved_on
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
                verdicts[body.path[0][0]] = await has_moved_on(storage, job)
    assert verdicts == {"ended": True, "running": False}


async def test_a_long_journal_is_read_back_in_few_pages(tmp_path, monkeypatch):
    began = asyncio.Event()

    async def work(item):
        if item == 199:
            began.set()
            await asyncio.Future()

    text = """
        nodes:
          each:
            type: parallel
            over: input.items
            max_concurrency: 1
            body: {nodes: {one: {type: skill, skill: work, input: {item: "${{ item }}"}}}}
    """
    async with opened(tmp_path, [work]) as bench, connected(bench.home, Config()) as storage:
        run = await bench.start(text, {"items": list(range(200))})
        await began.wait()
        pages, read = [], storage.store.range
        monkeypatch.setattr(storage.store, "range", lambda *a, **k: pages.append(k) or read(*a, **k))
        first = SimpleNamespace(run=run, intent=b"", path=(("each", 0), ("one", None)), attempt=1)
        assert await has_moved_on(storage, first)
    assert 0 < len(pages) <= 4
