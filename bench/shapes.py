"""The documents and skills that the benchmarks run. Every step adds one to a number."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import cellmesh

Document = dict[str, Any]


@cellmesh.skill
def add_one(x: int) -> int:
    return x + 1


@cellmesh.skill
def add_one_on(x: int, cell: str) -> int:
    if cellmesh.context().cell != cell:
        raise cellmesh.Rejected(f"this step ran on {cellmesh.context().cell}, and belongs on {cell}")
    return x + 1


@cellmesh.skill
def grind(x: int) -> int:
    """Some tens of milliseconds with the interpreter lock held."""
    sum(n * n for n in range(1_000_000))
    return x + 1


@cellmesh.skill
def pause(x: int) -> int:
    time.sleep(0.02)
    return x + 1


@cellmesh.skill
def compute(x: int) -> int:
    """Two milliseconds of processor time, and a pause."""
    until = time.thread_time() + 0.002
    while time.thread_time() < until:
        pass
    return pause(x)


@cellmesh.skill
def total(values: list[int]) -> int:
    return sum(values)


SKILLS = (add_one, total)


def expression(text: str) -> str:
    return "${{ " + text + " }}"


def step(skill: str, **arguments: object) -> Document:
    return {"type": "skill", "skill": skill, "input": arguments}


def document(nodes: Document, edges: Iterable[tuple[str, str]]) -> Document:
    """Its output is that of its last node."""
    return {
        "cellmesh": 1,
        "metadata": {"name": "bench", "output": expression(f"nodes.{next(reversed(nodes))}")},
        "nodes": nodes,
        "edges": [{"from": source, "to": target} for source, target in edges],
    }


def chain(steps: int, cells: Sequence[str] = ()) -> Document:
    """Gives `steps`. With `cells`, the steps go to them in turn."""
    nodes = {}
    for n in range(steps):
        x = expression(f"nodes.n{n - 1}") if n else 0
        if cells:
            cell = cells[n % len(cells)]
            nodes[f"n{n}"] = step("add_one_on", x=x, cell=cell) | {"placement": {"topology": {"zone": cell}}}
        else:
            nodes[f"n{n}"] = step("add_one", x=x)
    return document(nodes, pairwise(nodes))


def fan_out_over() -> Document:
    """Gives the sum of its input's `items`, each plus one."""
    body = {"nodes": {"add": step("add_one", x=expression("item"))}, "output": expression("nodes.add")}
    nodes = {
        "each": {"type": "parallel", "over": "input.items", "body": body},
        "sum": step("total", values=expression("nodes.each")),
    }
    return document(nodes, pairwise(nodes))


def fan_out_edges(width: int) -> Document:
    """Gives a map of `n0` to 1, `n1` to 2, and so on."""
    branches = {f"n{n}": step("add_one", x=n) for n in range(width)}
    nodes = {"split": {"type": "parallel"}, **branches, "all": {"type": "join", "strategy": "all"}}
    return document(nodes, [edge for name in branches for edge in (("split", name), (name, "all"))])


def saved(data: Document, path: Path) -> Path:
    path.write_text(json.dumps(data))
    return path


async def output(mesh: cellmesh.Client, path: Path, input: Any = None) -> Any:
    """Of a new run. One that does not complete gives its status and error, which no check accepts."""
    run = await mesh.wait((await mesh.start(path, input=input)).id)
    return run.output if run.status == "completed" else f"{run.status}: {run.error}"
