"""The skills of the cells, which are the same before and after. Each notes what it did in a file."""

import asyncio
import json
import os
from pathlib import Path

import cellmesh

FOLDER = Path(os.environ["UPGRADE_FOLDER"])


def _note(event: str) -> bool:
    """Gives whether the mesh has been upgraded."""
    step, upgraded = cellmesh.context(), (FOLDER / "upgraded").exists()
    with (FOLDER / "effects.jsonl").open("a") as file:
        file.write(json.dumps([step.effect_key, event, upgraded]) + "\n")
    return upgraded


@cellmesh.skill
async def work(value: object = None, slow: bool = False) -> object:
    """A slow one does not end before the upgrade."""
    if not _note("began") and slow:
        await asyncio.Event().wait()
    _note("ended")
    return value


@cellmesh.skill
def flaky() -> str:
    if not _note("began"):
        raise cellmesh.Transient("not before the upgrade")
    return "mended"


@cellmesh.skill
def refuse() -> None:
    raise cellmesh.Rejected("sold out")


@cellmesh.skill
def where() -> str:
    return cellmesh.context().cell
