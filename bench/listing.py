"""How long a page of runs takes as runs pile up: python -m bench.listing [STORE ADDRESS]"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from typing import Any

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.core.ids import run_id
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.runs import summaries
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.store.contract import Put, Write

EPOCH = 1_800_000_000_000
FILTERS: list[dict[str, Any]] = [{}, {"status": "failed"}, {"workflow": "flow-3"}, {"label": "rare"}]


def record(number: int) -> list[Write]:
    """Only what listing reads. The failed and the labelled runs are among the oldest."""
    old = number < 100
    summary = Summary(
        format=1,
        id=run_id(EPOCH + number, os.urandom(10)),
        workflow=f"flow-{number % 10}",
        status=Status.FAILED if old else Status.COMPLETED,
        started=EPOCH + number,
        ended=EPOCH + number,
        caller=f"caller-{number % 3}",
        label="rare" if old else None,
    )
    return summaries.writes(None, summary)


async def main(home: Home, store: str | None) -> None:
    size = sum(len(put.key) + len(put.value) for put in record(0) if isinstance(put, Put))
    print(f"a labelled run's summary and indexes: {size} bytes")
    async with connected(home, configure(store=store)) as storage:
        client, made = LocalClient(storage), 0
        for total in (1_000, 100_000):
            for first in range(made, total, 500):
                tens = (range(ten, ten + 10) for ten in range(first, first + 500, 10))
                await asyncio.gather(
                    *(storage.store.commit([w for n in ten for w in record(n)]) for ten in tens)
                )
            made = total
            for filters in FILTERS:
                times = []
                for _ in range(21):
                    began = time.perf_counter()
                    page = await client.runs(**filters)
                    times.append(1000 * (time.perf_counter() - began))
                print(f"{total:>7,} runs, {filters}: {len(page.runs)} in {statistics.median(times):.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Home(folder).create(), sys.argv[1] if sys.argv[1:] else None))
