"""What metrics and traces add to a step: python -m bench.telemetry

It times a serving cell's observer on the entries of a real chain, one commit to a step.
"""

import asyncio
import os
import statistics
import time
from collections.abc import Sequence

from aiohttp import web

from bench import shapes
from bench.rig import BenchError, Rig, launch, machine, print_table
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime.cell import Cell, embedded_identity
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.telemetry.observer import Observer
from cellmesh.cell.worker.skills import Skills
from cellmesh.coordinator.runs.observer import RunObserver
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.executors.functions.loading import load
from cellmesh.journal.records import Record

STEPS = 300
ROUNDS = 5


class Timed:
    def __init__(self, observer: RunObserver) -> None:
        self._observer, self.resumed, self.seconds = observer, observer.resumed, []

    def committed(self, records: Sequence[Record], seconds: float) -> None:
        began = time.perf_counter()
        self._observer.committed(records, seconds)
        self.seconds.append(time.perf_counter() - began)


async def microseconds(rig: Rig) -> tuple[str, str]:
    """Of the event loop's time for a step: the observer's, and all of it."""
    home, config = Home(rig.home).create(), configure()
    path, timers, totals = shapes.saved(shapes.chain(STEPS), rig.folder / "chain.json"), [], []
    async with connected(home, config) as storage:
        cell = Cell(home, config, storage, embedded_identity(home, config), Skills(load(shapes.add_one)))
        observer, make = Observer(cell), storage.observer

        def timed(run: Summary) -> RunObserver:
            timers.append(Timed(make(run)))
            return timers[-1]

        storage.observer = timed
        async with cell.running():
            client = LocalClient(storage, cell)
            for _ in range(ROUNDS):
                began = time.thread_time()
                if (output := await shapes.output(client, path)) != STEPS:
                    raise BenchError(f"a wrong result: {output}")
                totals.append(time.thread_time() - began)
        await observer.close()
    own = [seconds for timer in timers for seconds in timer.seconds]
    return f"{statistics.median(own) * 1e6:.1f}", f"{statistics.median(totals) / STEPS * 1e6:.0f}"


async def discard(request: web.BaseRequest) -> web.Response:
    await request.read()
    return web.Response()


async def measure() -> None:
    print(machine(), end="\n\n")
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    collector = web.ServerRunner(web.Server(discard))
    await collector.setup()
    await web.TCPSite(collector, "127.0.0.1", 0).start()
    with Rig() as rig:
        rows = [("metrics", *await microseconds(rig))]
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector.addresses[0][1]}"
        rows.append(("metrics and traces", *await microseconds(rig)))
    await collector.cleanup()
    print_table(("on", "median µs for a step", "the event loop's CPU µs for a whole step"), rows)


if __name__ == "__main__":
    launch(lambda: asyncio.run(measure()))
