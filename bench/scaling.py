"""Whether ten times the size costs more a step, and how long a takeover takes.

Every figure comes from a fresh process, with that process's peak memory. Every result is checked.
"""

import argparse
import asyncio
import multiprocessing
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import cellmesh
from bench import shapes
from bench.compare.jobs import repeat
from bench.rig import BenchError, Rig, launch, machine, megabytes, print_table, verdict

STEPS, RUNS, IN_FLIGHT = 10, 200, 50
"""The load whose cost is taken beside parked runs, finished runs and more cells."""
TAKEOVER_SECONDS = 5
PATIENCE_SECONDS = 600

Measure = Callable[[Rig, int], Awaitable[float]]


def check(result: object, expected: object) -> None:
    if result != expected:
        raise BenchError(f"a wrong result: {str(result)[:300]}")


async def one_run(rig: Rig, data: shapes.Document, given: object, expected: object) -> float:
    """Its seconds, with the loading of the document."""
    path = shapes.saved(data, rig.folder / "run.json")
    async with cellmesh.open(rig.home, skills=shapes.SKILLS) as mesh:
        await short_runs(rig, mesh, 1, 1)
        started = time.perf_counter()
        result = await shapes.output(mesh, path, given)
        seconds = time.perf_counter() - started
    check(result, expected)
    return seconds


async def short_runs(rig: Rig, mesh: cellmesh.Client, runs: int, at_once: int, steps: int = STEPS) -> float:
    """Seconds a step, after one run that loads the document."""
    path = shapes.saved(shapes.chain(steps), rig.folder / f"chain-{steps}.json")
    check(await shapes.output(mesh, path), steps)
    started = time.perf_counter()
    check(await repeat(lambda: shapes.output(mesh, path), runs, at_once), [steps] * runs)
    return (time.perf_counter() - started) / (runs * steps)


async def chain(rig: Rig, n: int) -> float:
    return await one_run(rig, shapes.chain(n), None, n) / n


async def over(rig: Rig, n: int) -> float:
    return await one_run(rig, shapes.fan_out_over(), {"items": list(range(n))}, sum(range(n + 1))) / n


async def edges(rig: Rig, n: int) -> float:
    return await one_run(rig, shapes.fan_out_edges(n), None, {f"n{x}": x + 1 for x in range(n)}) / n


async def in_flight(rig: Rig, n: int) -> float:
    async with cellmesh.open(rig.home, skills=shapes.SKILLS) as mesh:
        return await short_runs(rig, mesh, max(RUNS, 2 * n), n)


async def parked(rig: Rig, n: int) -> float:
    path = shapes.saved(
        shapes.document({"mail": {"type": "inbox", "agent": "idle"}}, []), rig.folder / "wait.json"
    )
    async with cellmesh.open(rig.home, skills=shapes.SKILLS) as mesh:

        async def park() -> None:
            run = await mesh.start(path)
            while (status := (await mesh.get(run.id)).status) == "running":
                await asyncio.sleep(0.02)
            check(status, "waiting")

        await repeat(park, n, IN_FLIGHT)
        return await short_runs(rig, mesh, RUNS, IN_FLIGHT)


async def finished(rig: Rig, n: int) -> float:
    async with cellmesh.open(rig.home, skills=shapes.SKILLS) as mesh:
        await short_runs(rig, mesh, n - 1, IN_FLIGHT, steps=1)
        return await short_runs(rig, mesh, RUNS, IN_FLIGHT)


async def cells(rig: Rig, n: int) -> float:
    """This process only coordinates, so that every step crosses to another cell at either size."""
    store = rig.etcd()
    rig.cells([f"cell{index}" for index in range(n)], store)
    async with cellmesh.open(rig.home, store=store) as mesh:
        return await short_runs(rig, mesh, RUNS, IN_FLIGHT)


def abandon(home: Path, path: Path, runs: int, pipe: Connection) -> None:
    """Bring runs to their last step, send their ids, and wait to be killed."""

    async def drive() -> None:
        arrivals = asyncio.Semaphore(0)

        async def last(x: int) -> None:
            arrivals.release()
            await asyncio.Event().wait()

        async with cellmesh.open(home, skills=[shapes.add_one, last], slots=runs + 1) as mesh:
            started = await repeat(lambda: mesh.start(path), runs, IN_FLIGHT)
            for _ in started:
                await arrivals.acquire()
            pipe.send([run.id for run in started])
            await asyncio.Event().wait()

    asyncio.run(drive())


async def takeover(rig: Rig, steps: int, runs: int) -> float:
    """Seconds from opening a cell on the home of one that got kill -9, until every run has ended."""
    data = shapes.chain(steps)
    data["nodes"][f"n{steps - 1}"]["skill"] = "last"
    context = multiprocessing.get_context("spawn")
    reading, writing = context.Pipe(duplex=False)
    first = context.Process(
        target=abandon, args=(rig.home, shapes.saved(data, rig.folder / "run.json"), runs, writing)
    )
    with writing:
        first.start()
    try:
        ids = await asyncio.to_thread(reading.recv)
    finally:
        first.kill()
        first.join()

    def last(x: int) -> int:
        return x + 1

    opening = cellmesh.open(rig.home, skills=[shapes.add_one, last])
    started = time.perf_counter()
    async with opening as mesh:
        results = [(await mesh.wait(run)).output for run in ids]
        seconds = time.perf_counter() - started
    check(results, [steps] * runs)
    return seconds


async def takeover_long(rig: Rig, n: int) -> float:
    return await takeover(rig, n, 1)


async def takeover_many(rig: Rig, n: int) -> float:
    return await takeover(rig, 3, n)


@dataclass(frozen=True)
class Case:
    measure: Measure
    title: str
    size: int

    @property
    def name(self) -> str:
        return self.measure.__name__.replace("_", "-")


GROWTH = [
    Case(chain, "steps in a chain", 1000),
    Case(over, "items of a fan-out by `over`", 1000),
    Case(edges, "branches of a fan-out by edges", 1000),
    Case(in_flight, "runs in flight", 50),
    Case(parked, "parked runs", 1000),
    Case(finished, "finished runs", 1000),
    Case(cells, "cells on etcd (the memory is the coordinator's)", 1),
]
TAKEOVERS = [Case(takeover_long, "steps of one run", 10_000), Case(takeover_many, "runs of 3 steps", 1000)]


def measured(measure: Measure, n: int) -> tuple[float, float]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the rig is cleared away.
    with Rig() as rig:
        try:
            seconds = asyncio.run(asyncio.wait_for(measure(rig, n), PATIENCE_SECONDS))
        except TimeoutError:
            raise BenchError(f"{measure.__name__} at {n:,} did not end in {PATIENCE_SECONDS} s") from None
    return seconds, megabytes(os.getpid(), peak=True)


def in_fresh_process(measure: Measure, n: int, repeats: int) -> tuple[float, float]:
    """The seconds and megabytes of the median sample."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return sorted(pool.submit(measured, measure, n).result() for _ in range(repeats))[repeats // 2]


def main() -> None:
    names = [case.name for case in GROWTH + TAKEOVERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--cases", nargs="+", choices=names, default=names)
    parser.add_argument("-r", "--repeats", type=int, default=1, help="samples of each figure (default: 1)")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    options = parser.parse_args()

    def chosen(cases: list[Case]) -> list[tuple[Case, int]]:
        return [(case, max(case.size // options.shrink, 1)) for case in cases if case.name in options.cases]

    def growth_rows() -> Iterator[list[str]]:
        for case, n in chosen(GROWTH):
            small, large = (in_fresh_process(case.measure, size, options.repeats) for size in (n, 10 * n))
            figures = [f"{seconds * 1000:.3f} ms, {peak:.0f} MB" for seconds, peak in (small, large)]
            yield [case.title, f"{n:,}", *figures, f"{large[0] / small[0]:.2f}"]

    def takeover_rows() -> Iterator[list[str]]:
        for case, n in chosen(TAKEOVERS):
            seconds, peak = in_fresh_process(case.measure, n, options.repeats)
            outcome = verdict(seconds < TAKEOVER_SECONDS) if n == case.size else ""
            yield [f"{n:,} {case.title}", f"{seconds:.2f}", f"{peak:.0f}", outcome]

    print(f"{machine()}\n")
    if chosen(GROWTH):
        print_table(["what grows", "N", "a step, and peak memory, at N", "at 10 N", "ratio"], growth_rows())
    if chosen(TAKEOVERS):
        print_table(["takeover of", "s", "peak MB", f"under {TAKEOVER_SECONDS} s"], takeover_rows())


if __name__ == "__main__":
    launch(main)
