"""A trace goes on from a snapshot as it would from the whole journal."""

from types import SimpleNamespace

from cellmesh.cell.telemetry.counts import Counts
from cellmesh.cell.telemetry.observer import _RunObserver
from cellmesh.cell.telemetry.traces import RunTrace
from cellmesh.coordinator.driver import driver, snapshotter
from tests.support.api import document, served
from tests.support.runs import until

HEAR = {"type": "inbox", "agent": "desk"}
LOOP = {"type": "climb", "max_iterations": 9, "until": "state.hear == 7", "body": {"nodes": {"hear": HEAR}}}


async def test_a_woken_run_reads_only_its_tail_and_its_spans_keep_their_parents(tmp_path, monkeypatch):
    def pieces(run, first=0):
        firsts.append(first)
        return read(run, first)

    monkeypatch.setattr(driver, "IDLE_SECONDS", 0.02)
    monkeypatch.setattr(snapshotter, "WHEN_PARKING", 1)
    spans, firsts = [], []
    traces = SimpleNamespace(cell="api", send=lambda _, span: spans.append(span))
    traces.of = lambda run: RunTrace(traces, run, 1)
    async with served(tmp_path) as site:
        storage, client, read = site.storage, site.local(), site.storage.pieces
        storage.observer = lambda run: _RunObserver(storage, Counts(named=False), traces, run)
        run = (await client.start(document("loop", loop=LOOP))).id
        await until(lambda: site.cell.owned_run(run) is None)
        monkeypatch.setattr(storage, "pieces", pieces)
        for number in range(8):
            await client.send("desk", number)
            await until(lambda: len(spans) > number and site.cell.owned_run(run) is None)  # noqa: B023
    *passes, loop, whole = spans
    assert firsts and 0 not in firsts
    assert [(span.name, span.parent) for span in passes] == [("hear", loop.id)] * 8
    assert loop.parent == whole.id and loop.start <= passes[0].start
