"""How far past its critical path a recorded task graph ends, when every task has a slot.

A graph is JSON: `tasks`, each with `id`, `parents` and `seconds`. A task sleeps for its scaled duration and
gives its earliest finish, which is checked. The run's time counts from its start in the journal; loading and
checking the document come before that, and are shown beside it.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Callable
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import cellmesh
from bench import shapes
from bench.rig import ROOT, BenchError, Rig, launch, machine, print_table, verdict

RECORDED = ROOT.parent / "shared/data/graphs"
ALLOWED = 0.05
MICROSECONDS = 1_000_000


@cellmesh.skill(name="task")
def blocking_task(duration: int, after: list[int]) -> int:
    time.sleep(duration / MICROSECONDS)
    return max(after, default=0) + duration


@cellmesh.skill(name="task")
async def async_task(duration: int, after: list[int]) -> int:
    await asyncio.sleep(duration / MICROSECONDS)
    return max(after, default=0) + duration


def finishes(parents: dict[str, list[str]], durations: dict[str, int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name in TopologicalSorter(parents).static_order():
        found[name] = max((found[parent] for parent in parents[name]), default=0) + durations[name]
    return found


def document(parents: dict[str, list[str]], durations: dict[str, int]) -> shapes.Document:
    """Its output is a map of the tasks that nothing follows."""
    nodes = {
        name: shapes.step(
            "task",
            duration=durations[name],
            after=[shapes.expression(f"nodes[{json.dumps(parent)}]") for parent in sources],
        )
        for name, sources in parents.items()
    }
    data = shapes.document(nodes, [(parent, name) for name, sources in parents.items() for parent in sources])
    del data["metadata"]["output"]
    return data


async def row(file: Path, critical_seconds: float, skill: Callable[..., Any]) -> list[str]:
    tasks = json.loads(file.read_bytes())["tasks"]
    parents = {task["id"]: task["parents"] for task in tasks}
    recorded = {task["id"]: round(task["seconds"] * MICROSECONDS) for task in tasks}
    scale = critical_seconds * MICROSECONDS / max(finishes(parents, recorded).values())
    durations = {name: round(duration * scale) for name, duration in recorded.items()}
    followed = {parent for sources in parents.values() for parent in sources}
    expected = {name: end for name, end in finishes(parents, durations).items() if name not in followed}
    with Rig() as rig:
        path = shapes.saved(document(parents, durations), rig.folder / "graph.json")
        async with cellmesh.open(rig.home, skills=[skill], slots=len(tasks)) as mesh:
            asked = time.time()
            run = await mesh.wait((await mesh.start(path)).id)
            seconds, loading = time.time() - run.started.timestamp(), run.started.timestamp() - asked
    if run.output != expected:
        raise BenchError(f"a wrong result for {file.name}: it ended {run.status}, with the error {run.error}")
    overshoot = seconds / critical_seconds - 1
    figures = [f"{len(tasks):,}", f"{loading:.2f}", f"{seconds:.2f}", f"{overshoot:.1%}"]
    return [file.stem, *figures, verdict(overshoot <= ALLOWED)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: those in ../shared/data/graphs")
    parser.add_argument("--seconds", type=float, default=10, help="of the critical path (default: 10)")
    parser.add_argument("--async-skill", action="store_true", help="sleep on the event loop, not on threads")
    options = parser.parse_args()
    if not (files := options.files or sorted(RECORDED.glob("*.json"))):
        raise BenchError(f"there are no graphs in {RECORDED}: name some files")
    skill = async_task if options.async_skill else blocking_task
    print(f"{machine()}\n")
    print_table(
        ["graph", "tasks", "loading, s", "run, s", f"past {options.seconds:g} s", f"within {ALLOWED:.0%}"],
        (asyncio.run(row(file, options.seconds, skill)) for file in files),
    )


if __name__ == "__main__":
    launch(main)
