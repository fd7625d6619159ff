"""What a finished run leaves in a real etcd, and whether the ledger, the archiver and the sweep keep up.

python -m bench.footprint [--runs 20000] [--seconds 30] [--blob-latency 0.03] [--logs] [--cold]

First each job works alone through a backlog. Then all work on the loop of a cell that is under full load.
"""

import argparse
import asyncio
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import mean, quantiles
from typing import Any, cast
from unittest.mock import patch

import uvloop

import cellmesh
from bench.rig import print_table
from cellmesh.cell.home.connect import ledger_identity
from cellmesh.coordinator.ledger.sequencer import keep_sequencing, move_full_tiles
from cellmesh.coordinator.lifecycle.archive import keep_archiving
from cellmesh.coordinator.lifecycle.cold_records import RUNS_PER_STEP
from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import clock, keys, volumes
from cellmesh.coordinator.runs.background import exhaust, repeatedly
from cellmesh.journal.certificates import Identity
from cellmesh.journal.store.contract import Blobs, Store, scan
from tests.support.etcd import Etcd
from tests.support.runs import write
from tests.support.upkeep import Upkeep, upkept

AT_ONCE = 50
NAMESPACE = "cellmesh/"
WINDOW_SECONDS = 3
"""For which the sweep under load keeps a run."""
FLOW = "nodes: {say: {type: skill, skill: say, input: '${{ input }}'}}"


@cellmesh.skill
def say(value: int, logs: bool) -> int:
    if logs:
        raise cellmesh.Rejected("its traceback is a log")
    return value


def delay(blobs: Blobs, seconds: float) -> None:
    """Make each call wait, as one to a distant S3 does."""

    def delayed(call: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def later(*given: Any) -> Any:
            await asyncio.sleep(seconds)
            return await call(*given)

        return later

    for name in "put", "swap", "get", "delete", "delete_folder", "occupied":
        setattr(blobs, name, delayed(getattr(blobs, name)))


async def stored(store: Store) -> Counter[str]:
    sizes: Counter[str] = Counter()
    async for item in scan(store, ""):
        sizes[item.key.partition("/")[0]] += len(NAMESPACE + item.key) + len(item.value)
    return sizes


def file_size(etcd: Etcd) -> int:
    etcd.control("compact", "--physical", "--command-timeout=120s", str(etcd.status()["header"]["revision"]))
    etcd.control("defrag", "--command-timeout=120s")
    return int(etcd.status()["dbSize"])


async def report_size(stage: str, mesh: Upkeep, etcd: Etcd, runs: int) -> None:
    sizes = await stored(mesh.store.hot)
    parts = ", ".join(f"{name} {size // runs}" for name, size in sizes.most_common() if size >= runs)
    print(f"{stage}: {sizes.total() // runs:,} bytes of keys and values a run ({parts})")
    print(f"  and {await asyncio.to_thread(file_size, etcd) // runs:,} bytes a run of etcd's file")


async def report_reads(mesh: Upkeep, ids: list[str]) -> None:
    reads = {
        "a run by its id": mesh.client.get(ids[len(ids) // 4]),
        "by its start key": mesh.client.runs(key=f"order-{3 * len(ids) // 4}"),
        "a page of 50": mesh.client.runs(limit=50, cursor=ids[len(ids) // 2]),
    }
    for what, read in reads.items():
        print(f"  {what}: {(await measured(read))[0] * 1000:.0f} ms")


async def make_runs(mesh: Upkeep, numbers: Iterator[int], logs: bool, ids: list[str]) -> None:
    document = write(mesh.folder, FLOW)

    async def keep_running() -> None:
        for number in numbers:
            run = await mesh.client.start(document, {"value": number, "logs": logs}, key=f"order-{number}")
            ids.append((await mesh.client.wait(run.id)).id)

    await asyncio.gather(*(keep_running() for _ in range(AT_ONCE)))


async def measured(work: Awaitable[object]) -> tuple[float, float, float]:
    """Its seconds, this process's CPU seconds, and the p99 of how long the loop kept a timer waiting."""
    waits = [0.0, 0.0]

    async def tick() -> None:
        while True:
            due = time.perf_counter() + 0.005
            await asyncio.sleep(0.005)
            waits.append(time.perf_counter() - due)

    ticking, began, used = asyncio.create_task(tick()), time.perf_counter(), time.process_time()
    await work
    ticking.cancel()
    p99 = quantiles(waits, n=100, method="inclusive")[-1]
    return time.perf_counter() - began, time.process_time() - used, p99


async def require_gone(mesh: Upkeep, *prefixes: str) -> None:
    if left := [item.key for page in await mesh.store.ranges(prefixes) for item in page.items]:
        raise SystemExit(f"a job left {left[0]} behind")


async def alone(mesh: Upkeep, etcd: Etcd, runs: int, logs: bool, cold: bool) -> None:
    ids: list[str] = []
    jobs = {"making runs": await measured(make_runs(mesh, islice(count(), runs), logs, ids))}
    await report_size("finished", mesh, etcd, runs)
    jobs["the ledger"] = await measured(mesh.checkpoint())
    await move_full_tiles(mesh.storage)
    jobs["archiving"] = await measured(mesh.archive())
    await require_gone(mesh, keys.SEALED)
    await report_size("archived", mesh, etcd, runs)
    later, store = clock.now() + 8 * DAY, mesh.storage.store
    if cold:
        await report_reads(mesh, ids)
        step = partial(store.mover.move, 0, min(runs, RUNS_PER_STEP))
        jobs["moving records out"] = await measured(exhaust(step))
        await report_size("cold", mesh, etcd, runs)
        await report_reads(mesh, ids)
        await store.mover.purge()
        blocks = [file for name, file in mesh.blobs().items() if name.startswith("cold/")]
        print(f"  {sum(file.stat().st_size for file in blocks) // runs:,} bytes a run of blocks")
    jobs["deleting start keys"] = await measured(sweep(mesh.storage, Retention(), later))
    await report_size("after the start keys' window", mesh, etcd, runs)

    async def delete_runs() -> None:
        await sweep(mesh.storage, Retention(finished_run_days=7), later)
        await store.mover.flush()

    jobs["deleting runs"] = await measured(delete_runs())
    await require_gone(mesh, keys.RUNS, keys.START_KEYS, keys.SEALED, volumes.COPIES)
    await mesh.checkpoint()
    await report_size("after the runs' window", mesh, etcd, runs)
    made, made_cpu, _ = jobs["making runs"]
    print_table(
        [
            "alone",
            "runs/s",
            "rate / making",
            "CPU / making",
            "p99 wait for the loop, ms",
        ],
        (
            [job, f"{runs / took:,.0f}", f"{made / took:.1f}", f"{cpu / made_cpu:.2f}", f"{1000 * wait:.0f}"]
            for job, (took, cpu, wait) in jobs.items()
        ),
    )


async def under_load(mesh: Upkeep, seconds: float, logs: bool) -> None:
    """A backlog is shown as the wait of its first key, which grows without end if a job falls behind."""
    storage, session, end, made = mesh.storage, await mesh.session(), time.monotonic() + seconds, 0
    windows = Retention(finished_run_days=WINDOW_SECONDS * 1000 / DAY)
    queues = {"the ledger": [keys.LEAVES], "archiving": list(keys.SHARES), "deleting runs": [keys.RUNS]}
    samples: dict[str, list[tuple[int, float]]] = {job: [] for job in queues}
    seen: list[tuple[int, float]] = []  # When the store had each revision, which dates a key.

    def numbers() -> Iterator[int]:
        nonlocal made
        while time.monotonic() < end:
            yield -(made := made + 1)

    async def sample() -> None:
        for job, prefixes in queues.items():
            pages, now = await storage.store.ranges(prefixes), time.monotonic()
            seen.append((pages[-1].revision, now))
            first = min((item.created for page in pages for item in page.items), default=seen[-1][0])
            samples[job].append((made, now - next(at for revision, at in seen if revision >= first)))

    jobs = [
        asyncio.create_task(job)
        for job in (
            keep_sequencing(storage, session, cast(Identity, ledger_identity(mesh.home))),
            keep_archiving(storage, session),
            repeatedly("retention", 1, lambda: sweep(storage, windows, clock.now())),
            repeatedly("sampling", 0.25, sample),
        )
    ]
    await make_runs(mesh, numbers(), logs, [])
    for job in jobs:
        job.cancel()
    for outcome in await asyncio.gather(*jobs, return_exceptions=True):
        if isinstance(outcome, Exception):
            raise outcome
    print(f"under full load, with runs kept for {WINDOW_SECONDS} s: {made / seconds:,.0f} runs/s")
    rows = []
    for name, found in samples.items():
        thirds = [[age for at, age in found if n * made <= 3 * at < (n + 1) * made] for n in (1, 2)]
        middle, last = map(mean, thirds)
        rows.append([name, f"{middle:.1f}", f"{last:.1f}", f"{last / max(middle, 0.25):.2f}"])
    print_table(["the wait of the first in line for", "middle third, s", "last third, s", "ratio"], rows)


async def main(runs: int, seconds: float, blob_latency: float, logs: bool, cold: bool) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        Etcd(Path(scratch, "etcd")) as etcd,
        patch("cellmesh.embedded.kept_up", lambda *_: nullcontext()),  # Each job is begun and timed here.
    ):
        async with upkept(Path(scratch), etcd.address, [say]) as mesh:
            mesh.storage = mesh.client._transport._cell.storage  # Jobs queue their commits with the runs'.
            if blob_latency:
                delay(mesh.storage.blobs.direct, blob_latency)
            if runs:
                await alone(mesh, etcd, runs, logs, cold)
            if seconds:
                await under_load(mesh, seconds, logs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=20_000, help="in the backlog")
    parser.add_argument("--seconds", type=float, default=30, help="of full load")
    parser.add_argument("--blob-latency", type=float, default=0, help="seconds added to each call for a blob")
    parser.add_argument("--logs", action="store_true", help="each run has a log")
    parser.add_argument("--cold", action="store_true", help="records leave the store first, and are read")
    uvloop.run(main(**vars(parser.parse_args())))
