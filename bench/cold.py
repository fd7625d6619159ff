"""What finished runs leave in a real etcd once their records are cold, and what that costs.

python -m bench.cold [--runs 10000] [--blob-latency 0.03]
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import uvloop

from bench.footprint import delay, measured, report_size, require_gone
from bench.rig import print_table
from cellmesh.coordinator.lifecycle.cold_records import RUNS_PER_STEP
from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import clock, keys
from tests.support.etcd import Etcd
from tests.support.runs import write
from tests.support.upkeep import ECHO, Upkeep, upkept

AT_ONCE = 50


async def make_runs(mesh: Upkeep, runs: int, ids: list[str]) -> None:
    document, numbers = write(mesh.folder, ECHO), iter(range(runs))

    async def keep_running() -> None:
        for number in numbers:
            run = await mesh.client.start(document, {"value": number}, correlation=f"order-{number}")
            ids.append((await mesh.client.wait(run.id)).id)

    await asyncio.gather(*(keep_running() for _ in range(AT_ONCE)))


async def report_reads(mesh: Upkeep, ids: list[str]) -> None:
    reads = {
        "a run by its id": mesh.client.get(ids[len(ids) // 4]),
        "by its correlation key": mesh.client.runs(correlation=f"order-{3 * len(ids) // 4}"),
        "a page of 50": mesh.client.runs(limit=50, cursor=ids[len(ids) // 2]),
    }
    for what, read in reads.items():
        print(f"  {what}: {(await measured(read))[0] * 1000:.0f} ms")


async def main(runs: int, blob_latency: float) -> None:
    with tempfile.TemporaryDirectory() as scratch, Etcd(Path(scratch, "etcd")) as etcd:
        async with upkept(Path(scratch), etcd.address) as mesh:
            store, ids = mesh.store, list[str]()
            jobs = {"making runs": await measured(make_runs(mesh, runs, ids))}
            await mesh.checkpoint()
            await mesh.archive()
            await report_size("archived", mesh, etcd, runs)
            await report_reads(mesh, ids)
            if blob_latency:
                delay(mesh.storage.blobs.direct, blob_latency)
            jobs["moving"] = await measured(store.mover.move(0, min(runs, RUNS_PER_STEP)))
            await report_size("cold", mesh, etcd, runs)
            await report_reads(mesh, ids)
            await store.mover.purge()
            blocks = [file for name, file in mesh.blobs().items() if name.startswith("cold/")]
            print(f"  {sum(file.stat().st_size for file in blocks) // runs:,} bytes a run of blocks")

            async def delete() -> None:
                await sweep(mesh.storage, Retention(finished_run_days=7), clock.now() + 8 * DAY)
                await store.mover.flush()

            jobs["deleting cold runs"] = await measured(delete())
            await require_gone(mesh, keys.RUNS)
    made, made_cpu, _ = jobs["making runs"]
    print_table(
        ["", "runs/s", "rate / making", "CPU / making", "p99 wait for the loop, ms"],
        (
            [job, f"{runs / took:,.0f}", f"{made / took:.1f}", f"{cpu / made_cpu:.2f}", f"{1000 * wait:.0f}"]
            for job, (took, cpu, wait) in jobs.items()
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=10_000, help=f"a multiple of {RUNS_PER_STEP}, or fewer")
    parser.add_argument("--blob-latency", type=float, default=0, help="seconds added to each call for a blob")
    uvloop.run(main(**vars(parser.parse_args())))
