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
