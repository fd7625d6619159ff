"""Whether starts slow down as one cell drives more runs, on an etcd with auth and a user who is not root.

python -m bench.leases [RUNS]    # 5,000 by default

For each put on a lease, etcd checks the user's right to every key on that lease. Inside a transaction it does
so only from 3.4.44, 3.5.30 and 3.6.11. So a plain put on the cell's lease is timed too: it shows on any
release what those add to each key that a start puts on the lease.
"""

import asyncio
import os
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import aetcd
import uvloop

import cellmesh
from bench.rig import BenchError, Rig, etcd_program

SAMPLES = 100
FEW = 100
"""More than a cell has slots, so that new steps queue on both cells."""
AT_ONCE = 100
FLOW = "cellmesh: 1\nmetadata: {name: busy}\nnodes: {one: {type: skill, skill: busy}}\n"
LOGIN = (
    "user add root:root",
    "user grant-role root root",
    "user add cell:cell",
    "role add cell",
    "role grant-permission cell --prefix readwrite mesh-",
    "user grant-role cell cell",
    "auth enable",
)


@cellmesh.skill
async def busy() -> None:
    await asyncio.Event().wait()


async def medians_ms(calls: list[Callable[[], Awaitable[object]]]) -> list[float]:
    """The calls take turns, so that other load on the host weighs on all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(SAMPLES):
        for call, its in zip(calls, times, strict=True):
            started = time.perf_counter()
            await call()
            its.append(time.perf_counter() - started)
    return [statistics.median(its) * 1000 for its in times]


async def measure(rig: Rig, runs: int) -> None:
    address = rig.etcd()
    server, flow = urlsplit(address), rig.folder / "busy.yaml"
    flow.write_text(FLOW)
    for command in LOGIN:
        rig.run(Path(etcd_program()).with_name("etcdctl"), f"--endpoints={server.netloc}", *command.split())
    os.environ.update(CELLMESH_STORE_USER="cell", CELLMESH_STORE_PASSWORD="cell")
    async with (
        cellmesh.open(rig.folder / "few", skills=[busy], store=f"{address}/mesh-few") as few,
        cellmesh.open(rig.folder / "many", skills=[busy], store=f"{address}/mesh-many") as many,
        aetcd.Client(server.hostname, server.port, username="cell", password="cell") as etcd,
    ):
        for mesh, wanted in ((few, FEW), (many, runs)):
            for started in range(0, wanted, AT_ONCE):
                await asyncio.gather(*(mesh.start(flow) for _ in range(min(AT_ONCE, wanted - started))))
        cells = [(await mesh.cells())[0] for mesh in (few, many)]
        if cells[1].runs != runs:
            raise BenchError(f"the cell drives {cells[1].runs} runs, not {runs}")
        leases = [int(cell.lease) for cell in cells]
        keys = [len((await etcd.get_lease_info(lease)).keys) for lease in leases]
        puts = await medians_ms([partial(etcd.put, b"mesh-%d" % lease, b"", lease=lease) for lease in leases])
        starts = await medians_ms([partial(mesh.start, flow) for mesh in (few, many)])
    for cell, count, start, put in zip(cells, keys, starts, puts, strict=True):
        print(f"{cell.runs:,} runs: {count:,} keys on the lease, a start {start:.2f} ms, a put {put:.2f} ms")
    print(f"ratio: a start {starts[1] / starts[0]:.2f}, a put on the lease {puts[1] / puts[0]:.2f}")


def main(runs: str = "5000") -> None:
    with Rig() as rig:
        uvloop.run(measure(rig, int(runs)))


if __name__ == "__main__":
    main(*sys.argv[1:])
