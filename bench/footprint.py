"""What a finished run leaves in a real etcd, and how fast runs are sequenced, archived and deleted.

python -m bench.footprint [--runs 20000]
"""

import argparse
import asyncio
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable
from pathlib import Path

import uvloop

from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import clock
from cellmesh.journal.store.contract import Store, scan
from tests.support.etcd import Etcd
from tests.support.runs import write
from tests.support.upkeep import ECHO, upkept

AT_ONCE = 50
NAMESPACE = "cellmesh/"


async def stored(store: Store) -> Counter[str]:
    sizes: Counter[str] = Counter()
    async for item in scan(store, ""):
        sizes[item.key.partition("/")[0]] += len(NAMESPACE + item.key) + len(item.value)
    return sizes


def file_size(etcd: Etcd) -> int:
    etcd.control("compact", "--physical", "--command-timeout=120s", str(etcd.status()["header"]["revision"]))
    etcd.control("defrag", "--command-timeout=120s")
    return int(etcd.status()["dbSize"])


async def main(runs: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, Etcd(Path(scratch, "etcd")) as etcd:
        async with upkept(Path(scratch), etcd.address) as mesh:
            document, numbers = write(mesh.folder, ECHO), iter(range(runs))

            async def keep_running() -> None:
                for number in numbers:
                    run = await mesh.client.start(document, {"value": number}, key=f"order-{number}")
                    await mesh.client.wait(run.id)

            async def report(stage: str) -> None:
                sizes = await stored(mesh.store)
                parts = ", ".join(
                    f"{name} {size // runs}" for name, size in sizes.most_common() if size >= runs
                )
                print(f"{stage}: {sizes.total() // runs:,} bytes of keys and values a run ({parts})")
                print(
                    f"  and {await asyncio.to_thread(file_size, etcd) // runs:,} bytes a run of etcd's file"
                )

            async def timed(what: str, count: int, work: Awaitable[object]) -> float:
                started = time.perf_counter()
                await work
                print(f"{(rate := count / (time.perf_counter() - started)):,.0f} {what}/s")
                return rate

            made = await timed("runs", runs, asyncio.gather(*(keep_running() for _ in range(AT_ONCE))))
            await report("finished")
            await timed("leaves", 2 * runs, mesh.checkpoint())
            await timed("archives", runs, mesh.archive())
            await report("archived")
            later = clock.now() + 8 * DAY
            await timed("start keys deleted", runs, sweep(mesh.storage, Retention(), later))
            await report("after the start keys' window")
            removal = sweep(mesh.storage, Retention(finished_run_days=7), later)
            print(f"  {await timed('runs deleted', runs, removal) / made:.2f} times as fast as they ran")
            await mesh.checkpoint()
            await report("after the runs' window")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    uvloop.run(main(**vars(parser.parse_args())))
