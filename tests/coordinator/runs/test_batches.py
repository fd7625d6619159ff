import asyncio
from types import SimpleNamespace

import pytest

from cellmesh.coordinator.runs import batches


@pytest.mark.parametrize("workers", [1, 4, 16])
@pytest.mark.parametrize("busy", [0.001, 0.02])
async def test_paced_work_shares_a_busy_loop_however_many_do_it(monkeypatch, workers, busy):
    spent = {"paced": 0.0, "other": 0.0}
    monkeypatch.setattr(batches, "time", SimpleNamespace(monotonic=lambda: sum(spent.values())))

    async def work():
        async for _ in batches.paced(range(8000 // workers)):
            spent["paced"] += 0.0001

    working = asyncio.gather(*(work() for _ in range(workers)))
    while not working.done():
        spent["other"] += busy
        await asyncio.sleep(0)
    assert 0.25 < spent["paced"] / sum(spent.values()) < 0.6


async def test_gentle_work_leaves_most_of_a_busy_loop_to_others(monkeypatch):
    spent = {"paced": 0.0, "other": 0.0}
    monkeypatch.setattr(batches, "time", SimpleNamespace(monotonic=lambda: sum(spent.values())))

    async def sleep(seconds):
        spent["other"] += max(seconds, 0.006)

    monkeypatch.setattr(batches.asyncio, "sleep", sleep)

    async def share():
        spent.update(paced=0.0, other=0.0)
        async for _ in batches.paced(range(8000)):
            spent["paced"] += 0.0001
        return spent["paced"] / sum(spent.values())

    with batches.gently():
        assert await share() == pytest.approx(0.25, abs=0.02)
    assert await share() == pytest.approx(0.5, abs=0.02)
