"""What erasing a customer takes, on SQLite, and the memory of a fan-out whose results are large.

python -m bench.erasure [--runs 1000] [--store-megabytes 200] [--fan-out-megabytes 64]
"""

import argparse
import asyncio
import os
import resource
import time

import cellmesh
from bench.rig import BenchError, Rig, machine, print_table
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.journal.store.contract import Put

MAKE = {"type": "skill", "skill": "make", "input": {"size": "${{ input.size }}"}}
ONE = {"cellmesh": 1, "metadata": {"name": "one"}, "nodes": {"make": MAKE}}
FAN = {"type": "parallel", "over": "input.items", "body": {"nodes": {"make": MAKE}}}
FAN_OUT = {"cellmesh": 1, "metadata": {"name": "fan"}, "nodes": {"fan": FAN}}


def make(size: int) -> str:
    return os.urandom(size // 2).hex()


async def fan_out(rig: Rig, megabytes: int) -> list[str]:
    async with cellmesh.open(rig.folder / "fan", skills=[make]) as mesh:
        began = time.perf_counter()
        run = await mesh.wait((await mesh.start(FAN_OUT, {"size": 1_000_000, "items": [0] * megabytes})).id)
        seconds = time.perf_counter() - began
    if run.status != "completed" or len(run.output["fan"]) != megabytes:
        raise BenchError(f"the fan-out is {run.status}: {run.error}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return [
        f"A fan-out gives {megabytes} MB as its run's output, in {peak:,.0f} MB of memory",
        f"{seconds:.1f}",
    ]


async def erasure(rig: Rig, runs: int, megabytes: int) -> list[list[str]]:
    async with (
        cellmesh.open(rig.home, skills=[make]) as mesh,
        connected(Home(rig.home), configure()) as storage,
    ):
        for _ in range(runs):
            await mesh.wait((await mesh.start(ONE, {"size": 100}, correlation="customer")).id)
        for thousand in range(megabytes):
            puts = [Put(f"filler/{thousand}/{number}", os.urandom(1000)) for number in range(1000)]
            await asyncio.gather(*(storage.store.commit(puts[at : at + 100]) for at in range(0, 1000, 100)))
        began = time.perf_counter()
        erased = await mesh.erase(correlation="customer")
        done = time.perf_counter()
        await storage.store.forget_history()
        rewritten = time.perf_counter()
    if not erased.complete or len(erased.runs) != runs:
        raise BenchError(f"{len(erased.runs)} of {runs} runs were erased")
    return [
        [f"Erasing {runs:,} runs from a store of {megabytes} MB", f"{done - began:.1f}"],
        ["Of that, rewriting the file, while writers wait", f"{rewritten - done:.1f}"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--store-megabytes", type=int, default=200)
    parser.add_argument("--fan-out-megabytes", type=int, default=64)
    given = parser.parse_args()
    with Rig() as rig:
        rows = [asyncio.run(fan_out(rig, given.fan_out_megabytes))]
        rows += asyncio.run(erasure(rig, given.runs, given.store_megabytes))
    print(machine())
    print_table(["case", "seconds"], rows)


if __name__ == "__main__":
    main()
