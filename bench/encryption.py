"""What encryption costs in steps a second.

    python -m bench.encryption [--pairs 9]

cellmesh cannot run without encryption, so this patches it out of its own process: a run then has no data key
to make, store or read, and its journal is stored as it is. The two sides take turns, each on a SQLite store
of its own. They are compared by the CPU time of the process, which leaves out waits for the disk.
"""

import argparse
import asyncio
import gc
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cellmesh
from bench import shapes
from bench.compare.jobs import Job, Shape, repeat
from bench.compare.workloads import CHAIN, RUNS
from bench.rig import BenchError, Rig, launch, machine, print_table, verdict
from cellmesh.coordinator.runs import data_keys, starts
from cellmesh.journal.encryption import Cipher

TARGET = 0.1
JOBS = {
    RUNS.title: RUNS.job,
    CHAIN.title: CHAIN.job,
    "500 runs of one step, 50 in flight": Job(Shape.CHAIN, 1, runs=500, in_flight=50),
}


class NoCipher(Cipher):
    def encrypt(self, name: str, data: bytes) -> bytes:
        return data

    decrypt = encrypt


@contextmanager
def in_clear() -> Iterator[None]:
    key, prepare = NoCipher(bytes(32)), starts.prepare

    async def read(*_: object) -> Cipher:
        return key

    def prepare_without_key(*given: Any, **options: Any) -> starts.NewRun:
        new = prepare(*given, **options)
        del new.writes[0]
        return new

    def refuse(_: Cipher, name: str, data: bytes) -> bytes:
        raise BenchError(f"{name} was encrypted on the side that is to have no encryption")

    with (
        patch.multiple(data_keys, make=lambda *_: (key, None), read=read),
        patch.object(starts, "prepare", prepare_without_key),
        patch.object(Cipher, "encrypt", refuse),
    ):
        yield


async def cpu_seconds(folder: Path, job: Job, *, encrypted: bool) -> float:
    path = shapes.saved(shapes.chain(job.steps), folder / "chain.json")
    with nullcontext() if encrypted else in_clear():
        async with cellmesh.open(folder / f"home-{encrypted}", skills=shapes.SKILLS) as mesh:
            await shapes.output(mesh, path)
            gc.collect()
            began = time.process_time()
            outputs = await repeat(partial(shapes.output, mesh, path), job.runs, job.in_flight)
            seconds = time.process_time() - began
    if outputs != job.expected:
        raise BenchError(f"a wrong result: {outputs[0]}")
    return seconds


async def row(job: Job, pairs: int) -> list[str]:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with Rig() as rig:
        for pair in range(pairs):
            for encrypted in sorted(seconds, reverse=pair % 2 == 1):
                seconds[encrypted].append(await cpu_seconds(rig.folder, job, encrypted=encrypted))
    costs = [1 - without / with_it for without, with_it in zip(*seconds.values(), strict=True)]
    rates = (f"{job.runs * job.steps / statistics.median(each):,.0f}" for each in seconds.values())
    cost = statistics.median(costs)
    return [*rates, f"{cost:.1%}", f"{min(costs):.0%} to {max(costs):.0%}", verdict(cost < TARGET)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=9, help="of samples, for each workload")
    pairs = parser.parse_args().pairs
    print(machine(), end="\n\n")
    header = ["workload", "steps a CPU second, in clear", "encrypted", "median cost", "range", "under 10%"]
    print_table(header, ([title, *asyncio.run(row(job, pairs))] for title, job in JOBS.items()))


if __name__ == "__main__":
    launch(main)
