"""What worker processes give and cost: two cores, no-op steps, and the start of `cellmesh run`."""

import argparse
import asyncio
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import uvloop

import cellmesh
from bench import shapes, startup
from bench.rig import BenchError, Rig, launch, machine, print_table, verdict

IN_FLIGHT = 50


@dataclass(frozen=True)
class Load:
    """So many runs at once of a chain, on so many workers. With none, the skills are in this process."""

    runs: int
    steps: int
    workers: int
    skill: str = "add_one"


async def measured(load: Load) -> tuple[float, float]:
    """Steps a second, and the microseconds of processor time that a step costs this process."""
    chain = shapes.chain(load.steps)
    for node in chain["nodes"].values():
        node["skill"] = load.skill
    with Rig() as rig:
        path = shapes.saved(chain, rig.folder / "chain.yaml")
        skills = [shapes.__file__] if load.workers else [shapes]
        async with cellmesh.open(rig.home, skills=skills, workers=load.workers or None) as mesh:
            await shapes.output(mesh, path)
            began, used = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
            outputs = await asyncio.gather(*(shapes.output(mesh, path) for _ in range(load.runs)))
            seconds, now = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF)
    if outputs != [load.steps] * load.runs:
        raise BenchError(f"a wrong result: {outputs}")
    steps = load.runs * load.steps
    return steps / seconds, (now.ru_utime + now.ru_stime - used.ru_utime - used.ru_stime) / steps * 1e6


def compared(title: str, base: Load, other: Load, target: float, repeats: int, run: Callable) -> list[str]:
    """The two take turns, so that other load on the host weighs on both alike."""
    pairs = [(run(measured(base)), run(measured(other))) for _ in range(repeats)]
    ratio = statistics.median(second[0] / first[0] for first, second in pairs)
    sides = [tuple(map(statistics.median, zip(*side, strict=True))) for side in zip(*pairs, strict=True)]
    shown = [f"{rate:,.0f} ({cpu:,.0f} µs)" for rate, cpu in sides]
    return [title, *shown, f"{ratio:.2f}", f"{target}", verdict(ratio >= target)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--repeats", type=int, default=7, help="pairs of samples (default: 7)")
    parser.add_argument("--loop", choices=["asyncio", "uvloop"], default="asyncio")
    options = parser.parse_args()
    run = uvloop.run if options.loop == "uvloop" else asyncio.run
    print(f"{machine()}\n")
    cases = [
        ("CPU-bound, one worker and two", Load(8, 5, 1, "grind"), Load(8, 5, 2, "grind"), 1.8),
        (
            f"{IN_FLIGHT} in flight, here and in a worker",
            Load(IN_FLIGHT, 100, 0),
            Load(IN_FLIGHT, 100, 1),
            0.85,
        ),
        ("a chain, here and in a worker", Load(1, 1000, 0), Load(1, 1000, 1), 0.75),
    ]
    header = ["steps a second (the cell's CPU for each)", "first", "second", "ratio", "target", ""]
    print_table(header, (compared(*case, options.repeats, run) for case in cases))
    print_table(["what", "measured", "limit", ""], startup.command_rows(options.repeats))


if __name__ == "__main__":
    launch(main)
