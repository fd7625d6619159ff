"""What encryption costs in steps a second.

    python -m bench.encryption [--pairs 50]

cellmesh cannot run without encryption, so this patches it out of its own process: a run then has no data key
to make, store or read, and its journal is stored as it is. The two sides take turns, each on a SQLite store
of its own. They are compared by the CPU time of the process, which leaves out waits for the disk.
"""

import argparse
import asyncio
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
from bench.rig import BenchError, Rig, launch, machine, print_table, verdict
from cellmesh.coordinator.runs import data_keys, starts
from cellmesh.journal.encryption import Cipher

TARGET = 0.1
JOBS = {
    "runs of 10 steps, 50 in flight": Job(Shape.CHAIN, 10, runs=50, in_flight=50),
    "a chain of 50": Job(Shape.CHAIN, 50),
    "runs of one step, 50 in flight": Job(Shape.CHAIN, 1, runs=50, in_flight=50),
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


async def cpu_seconds(folder: Path, job: Job, pairs: int) -> dict[bool, list[float]]:
    """Of each sample, by whether it was encrypted. They are short, since a machine's speed drifts."""
    path = shapes.saved(shapes.chain(job.steps), folder / "chain.json")
    seconds: dict[bool, list[float]] = {False: [], True: []}
    async with (
        cellmesh.open(folder / "clear", skills=shapes.SKILLS) as clear,
        cellmesh.open(folder / "encrypted", skills=shapes.SKILLS) as usual,
    ):
        for pair in range(1 + pairs):
            for encrypted in sorted(seconds, reverse=pair % 2 == 1):
                work = partial(shapes.output, usual if encrypted else clear, path)
                with nullcontext() if encrypted else in_clear():
                    began = time.process_time()
                    outputs = await repeat(work, job.runs, job.in_flight)
                    seconds[encrypted].append(time.process_time() - began)
                if outputs != job.expected:
                    raise BenchError(f"a wrong result: {outputs[0]}")
    return {side: samples[1:] for side, samples in seconds.items()}  # The first warmed it up.


def row(job: Job, pairs: int) -> list[str]:
    with Rig() as rig:
        seconds = asyncio.run(cpu_seconds(rig.folder, job, pairs))
    costs = [1 - without / with_it for without, with_it in zip(*seconds.values(), strict=True)]
    rates = (f"{job.runs * job.steps / statistics.median(each):,.0f}" for each in seconds.values())
    low, cost, high = statistics.quantiles(costs)
    return [*rates, f"{cost:.1%}", f"{low:.0%} to {high:.0%}", verdict(cost < TARGET)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=50, help="of samples, for each workload")
    pairs = parser.parse_args().pairs
    print(machine(), end="\n\n")
    header = [
        "workload",
        "in clear, steps/CPU s",
        "encrypted",
        "median cost",
        "quartiles",
        "under 10%",
    ]
    print_table(header, ([title, *row(job, pairs)] for title, job in JOBS.items()))


if __name__ == "__main__":
    launch(main)
