"""The skills of test cells. Each writes what it did to a file, which no journal can talk away."""

import asyncio
import json
import os
import time
from pathlib import Path

import cellmesh

FOLDER = Path(os.environ["TEST_MESH_FOLDER"])


def note(event):
    context = cellmesh.context()
    line = {name: getattr(context, name) for name in ("run", "node", "attempt", "cell", "effect_key")}
    with (FOLDER / "effects.jsonl").open("a") as file:
        file.write(json.dumps(line | {"event": event, "time": time.time()}) + "\n")
    return context


@cellmesh.skill
async def work(gate=None, value=None, size=0):
    """Ends once the test has opened its gate. Gives `value` or `size` letters, or else the cell's name."""
    context = note("began")
    try:
        while gate and not (FOLDER / "gates" / gate).exists():
            await asyncio.sleep(0.1)
    except asyncio.CancelledError:
        note("cancelled")
        raise
    note("ended")
    return "x" * size or (context.cell if value is None else value)


@cellmesh.skill
async def hog(gate):
    """An async skill that computes and never awaits."""
    context = note("began")
    while not (FOLDER / "gates" / gate).exists():
        sum(range(100_000))
    return context.cell


@cellmesh.skill
def flaky():
    if note("began").attempt == 1:
        raise cellmesh.Transient("not yet")
