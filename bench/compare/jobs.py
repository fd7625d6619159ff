"""How the harness and a side talk: a JSON line describing the side, then a line each way for every job.

The peers import this in their own environments, so it uses the standard library alone.
"""

import asyncio
import json
import os
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class Shape(StrEnum):
    CHAIN = "chain"
    FAN_OUT = "fan-out"


@dataclass(frozen=True)
class Job:
    shape: Shape
    steps: int
    runs: int = 1
    in_flight: int = 1
    rate: float = 0
    """If set, so many runs start each second however many are in flight, and each is timed."""

    @property
    def expected(self) -> list[int]:
        """A chain adds one to zero `steps` times. A fan-out adds one to 0, 1, 2 ... and sums them."""
        return [self.steps if self.shape == Shape.CHAIN else sum(range(1, self.steps + 1))] * self.runs


def serve(description: str, run: Callable[[Job], object]) -> None:
    """For an engine with a blocking interface. `run` makes one run of the job, and gives its result."""
    _say(description)
    for line in sys.stdin:
        job = Job(**json.loads(line))
        with ThreadPoolExecutor(job.in_flight) as pool:
            started = time.perf_counter()
            results = list(pool.map(run, [job] * job.runs))
            _say([time.perf_counter() - started, results])


async def serve_async(
    description: str, run: Callable[[Job], Awaitable[object]], prepare: Callable[[Job], object] | None = None
) -> None:
    """`prepare` is called before each job, and is not timed."""
    _say(description)
    while line := await asyncio.to_thread(sys.stdin.readline):
        job = Job(**json.loads(line))
        if prepare:
            prepare(job)
        work, started = partial(run, job), time.perf_counter()
        if job.rate:
            timed = await asyncio.gather(*(_at(started + n / job.rate, work) for n in range(job.runs)))
            _say(list(zip(*timed, strict=True)))
        else:
            results = await repeat(work, job.runs, job.in_flight)
            _say([time.perf_counter() - started, results])


async def _at(due: float, work: Callable[[], Awaitable[T]]) -> tuple[float, T]:
    """Timed from when it was due, so that a late start counts as waiting."""
    await asyncio.sleep(due - time.perf_counter())
    result = await work()
    return time.perf_counter() - due, result


async def repeat(work: Callable[[], Awaitable[T]], times: int, in_flight: int) -> list[T]:
    turns = iter(range(times))

    async def lane() -> list[T]:
        return [await work() for _ in turns]

    return [
        result for results in await asyncio.gather(*(lane() for _ in range(in_flight))) for result in results
    ]


def _say(message: object) -> None:
    """On a descriptor of its own, since engines print."""
    with open(int(os.environ["BENCH_REPLIES"]), "w", closefd=False) as replies:
        print(json.dumps(message), file=replies)


def database_settings(sqlite: bool, ask: Callable[[str], Any]) -> str:
    """`ask` gives the one value of a query, on a connection of the engine's own."""
    if sqlite:
        synchronous = ["OFF", "NORMAL", "FULL", "EXTRA"][ask("PRAGMA synchronous")]
        version, mode = ask("SELECT sqlite_version()"), ask("PRAGMA journal_mode")
        return f"SQLite {version} (journal_mode={mode}, synchronous={synchronous})"
    version, fsync, commit = (
        ask(f"SHOW {name}") for name in ("server_version", "fsync", "synchronous_commit")
    )
    return f"PostgreSQL {version} (fsync={fsync}, synchronous_commit={commit})"
