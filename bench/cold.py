"""What finished runs leave in a real etcd once their records are cold, and what moving and reading them cost.

python -m bench.cold [--runs 10000]
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

import uvloop

from bench.footprint import file_size, stored
from cellmesh.coordinator.lifecycle.cold_records import RUNS_PER_STEP
from tests.support.etcd import Etcd
from tests.support.runs import write
from tests.support.upkeep import ECHO, upkept

AT_ONCE = 50


async def seconds(work: Awaitable[object]) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def main(runs: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, Etcd(Path(scratch, "etcd")) as etcd:
        async with upkept(Path(scratch), etcd.address) as mesh:
            client, document, numbers = mesh.client, write(mesh.folder, ECHO), iter(range(runs))
            ids: dict[int, str] = {}

            async def keep_running() -> None:
                for number in numbers:
                    run = await client.start(document, {"value": number}, correlation=f"order-{number}")
                    ids[number] = (await client.wait(run.id)).id

            async def report(stage: str) -> None:
                size, file = (await stored(mesh.store.hot)).total(), await asyncio.to_thread(file_size, etcd)
                print(f"{stage}: {size / runs:,.1f} bytes of keys and values a run")
                print(f"  and {file / runs:,.0f} bytes a run of etcd's file")
                reads = {
                    "a run by its id": client.get(ids[runs // 3]),
                    "by its correlation key": client.runs(correlation=f"order-{2 * runs // 3}"),
                    "a page of 50": client.runs(limit=50, cursor=ids[runs // 2]),
                }
                for what, read in reads.items():
                    print(f"  {what}: {await seconds(read) * 1000:.0f} ms")

            made = await seconds(asyncio.gather(*(keep_running() for _ in range(AT_ONCE))))
            await mesh.checkpoint()
            await mesh.archive()
            await report("archived")
            moving = await seconds(mesh.store.mover.move(0, runs // -(-runs // RUNS_PER_STEP)))
            await report("cold")
            await mesh.store.mover.purge()
            blocks = sum(
                file.stat().st_size for name, file in mesh.blobs().items() if name.startswith("cold/")
            )
            print(f"{blocks // runs:,} bytes a run of blocks")
            print(f"{runs / made:,.0f} runs/s")
            print(f"{runs / moving:,.0f} moved/s, {made / moving:.1f} times as fast as they ran")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    uvloop.run(main(**vars(parser.parse_args())))
