"""Finds runs among many, and retries all their incidents with a command that is killed and repeated.

python -m bench.bulk [--runs 2000]

Each step is held again as soon as it is retried, so a repeat that did anything twice would show.
"""

import argparse
import asyncio
import signal
import tempfile
import time
from collections import Counter
from typing import Any

import uvloop

import cellmesh
from bench.rig import BenchError, print_table
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.runs import keys
from tests.support.api import document
from tests.support.cli import Cli
from tests.support.runs import until

HELD = document(
    "held",
    metadata={"attributes": {"customer": "${{ input.customer }}"}},
    bad={"type": "conditional", "if": "input.absent", "on_failure": "hold"},
)
COMMAND = ("incident", "retry", "--workflow", "held", "--yes")
OLDEST: dict[str, dict[str, Any]] = {
    "--key": {"key": "key-0"},
    "--attribute": {"attributes": {"customer": 0}},
    "--search": {"search": "#0#"},
}


async def found(mesh: cellmesh.Client, **filters: Any) -> list[str]:
    runs: list[str] = []
    cursor = None
    while True:
        page = await mesh.runs(**filters, limit=1000, cursor=cursor)
        runs += [run.id for run in page.runs]
        if (cursor := page.cursor) is None:
            return runs


async def retries(mesh: cellmesh.Client, run: str) -> int:
    return sum([entry.kind == "operator" async for entry in mesh.journal(run)])


async def measure(count: int) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        cli, seconds = Cli(scratch), []
        async with cellmesh.open(cli.home) as mesh:
            await mesh.publish(HELD)
            runs = [
                (await mesh.start("held", {"customer": n}, key=f"key-{n}", label=f"#{n}#")).id
                for n in range(count)
            ]

            async def all_held() -> bool:
                return len(await found(mesh, status="held")) == count

            await until(all_held)
            for filters in OLDEST.values():
                began = time.perf_counter()
                if await found(mesh, **filters) != runs[:1]:
                    raise BenchError(f"{filters} found other runs")
                seconds.append(time.perf_counter() - began)
            began = time.perf_counter()
            for share in (0.75, 0.5, 0.25):  # The newest go first.
                with cli.spawn(*COMMAND) as process:
                    while not await retries(mesh, runs[int(count * share)]):
                        await asyncio.sleep(0.02)
                    if process.signal(signal.SIGKILL) != -signal.SIGKILL:
                        raise BenchError("the command ended before it was killed: give more runs")
            await asyncio.to_thread(cli, *COMMAND)
            seconds.append(time.perf_counter() - began)
            async with connected(Home(cli.home), configure()) as storage:
                while (await storage.store.range(keys.MAIL, limit=1)).items:
                    await asyncio.sleep(0.1)
            if (counts := Counter([await retries(mesh, run) for run in runs])) != {1: count}:
                raise BenchError(f"the runs, by how often they were retried: {dict(counts)}")
        return seconds


async def main(runs: int) -> None:
    few, many = await measure(runs // 4), await measure(runs)
    names = [*OLDEST, "incident retry, killed 3 times"]
    rows = [
        (name, f"{a:.4f}", f"{b:.4f}", f"{b / a:.1f}") for name, a, b in zip(names, few, many, strict=True)
    ]
    print_table(("seconds", f"{runs // 4:,} runs", f"{runs:,} runs", "ratio"), rows)
    print("every run was retried exactly once")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    uvloop.run(main(**vars(parser.parse_args())))
