"""What parked runs add to a serving cell's memory and idle CPU, on a real etcd. Linux only.

python -m bench.parked [--runs 100000] [--idle 30]
"""

import argparse
import asyncio
import os
import tempfile
from pathlib import Path

import uvloop

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.contract import Store, scan
from tests.support.cli import Cli
from tests.support.etcd import Etcd
from tests.support.runs import write

DOCUMENT = "nodes: {hear: {type: inbox, agent: desk, timeout: 30d}}"
WARM_UP = 100
AT_ONCE = 100
AWAKE = 1000
"""Starts pause above this many runs that are not parked yet, so that the cell is not measured in a flood."""


def megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def park(client: LocalClient, store: Store, document: Path, count: int) -> None:
    for first in range(0, count, AT_ONCE):
        await asyncio.gather(*(client.start(document) for _ in range(min(AT_ONCE, count - first))))
        while (await store.range(keys.LIVE, limit=AWAKE)).more:
            await asyncio.sleep(0.1)
    for unsettled in keys.LIVE, keys.LEAVES:
        while (await store.range(unsettled, limit=1)).items:
            await asyncio.sleep(0.5)
    await asyncio.sleep(5)  # For the ledger's checkpoint and tiles.


async def main(runs: int, idle: float) -> None:
    with tempfile.TemporaryDirectory() as scratch, Etcd(Path(scratch, "etcd")) as etcd:
        cli = Cli(scratch, CELLMESH_STORE=etcd.address)
        home, document = Home(cli.home).create(), write(Path(scratch), DOCUMENT)
        with cli.spawn("cell", "--name", "bench", "--listen", "127.0.0.1:0") as cell:
            async with connected(home, configure(store=etcd.address)) as storage:
                pid, sizes = cell.popen.pid, []
                for count in WARM_UP, runs:
                    await park(LocalClient(storage), storage.store, document, count)
                    before = cpu_seconds(pid)
                    await asyncio.sleep(idle)
                    share = (cpu_seconds(pid) - before) / idle
                    sizes.append(megabytes(pid))
                    parked = sum([1 async for _ in scan(storage.store, keys.DUE)])
                    print(
                        f"{parked:>9,} parked: {sizes[-1]:.1f} MB resident, {share:.2%} of a core when idle"
                    )
                print(f"{runs:,} parked runs added {sizes[1] - sizes[0]:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--idle", type=float, default=30, help="seconds over which idle CPU is measured")
    uvloop.run(main(**vars(parser.parse_args())))
