"""Who is in the mesh, and where the ladder would put a step."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from cellmesh.cell.client.inspection import LiveCell, Ruling
from cellmesh.cli import output
from cellmesh.cli.client import Target
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson
from cellmesh.placement.ladder import describe_offer

app = typer.Typer()


@command(app, Panel.MESH)
async def cells(target: Target, as_json: AsJson = False) -> None:
    """List the live cells, with what their certificates say."""
    async with target.client() as mesh:
        live = await mesh.cells()
    if as_json:
        output.emit([msgspec.structs.asdict(cell) | {"state": _state(cell)} for cell in live])
    elif not live:
        output.say("No cell is running. Start one with `cellmesh cell`, or several with `cellmesh dev`.")
    else:
        rows = []
        for cell in live:
            labels = ",".join(f"{key}={value}" for key, value in cell.topology.items())
            skills = sum(offer.startswith("skill:") for offer in cell.offers)
            load = f"{cell.busy}/{cell.slots}"
            rows.append([cell.name, _state(cell), cell.url, load, skills, cell.clearance, labels])
        output.table(["name", "state", "url", "busy", "skills", "clearance", "topology"], rows)


@command(app, Panel.MESH)
async def explain(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A workflow document.")],
    node: Annotated[str, typer.Argument(metavar="NODE", help="A node's id.")],
    target: Target,
    as_json: AsJson = False,
) -> None:
    """Say which of the serving cells would get a node now, and why. Exit 1 if none would."""
    async with target.client() as mesh:
        rulings = await mesh.explain_document(file, node)
    if as_json:
        steps = [
            msgspec.structs.asdict(each) | {"chosen": next(iter(_fitting(each)), None)} for each in rulings
        ]
        output.emit({"node": node, "steps": steps})
    else:
        for ruling in rulings:
            output.say(*_heading(node, ruling))
            for cell in ruling.cells:
                output.say("", f"{cell.name}: excluded by {cell.excluded}" if cell.excluded else cell.name)
                output.say(*(f"  {'yes' if r.met else 'no ':3}  {r.rung:9}  {r.text}" for r in cell.reasons))
    if not all(map(_fitting, rulings)):
        raise typer.Exit(Exit.BAD)


def _state(cell: LiveCell) -> str:
    return "embedded" if cell.url is None else "draining" if cell.draining else "ready"


def _fitting(ruling: Ruling) -> list[str]:
    return [cell.name for cell in ruling.cells if cell.excluded is None]


def _heading(node: str, ruling: Ruling) -> list[str]:
    offer, fitting = ruling.offer, _fitting(ruling)
    what = (
        "only decides, so it runs on the run's coordinator"
        if offer is None
        else f"needs {describe_offer(offer)}"
    )
    lines = [f"{node} {what}. {ruling.summary}"]
    if offer is not None and fitting:
        if len(fitting) == 1 or ruling.decided_by:
            rung = f", on the rung {ruling.decided_by}" if ruling.decided_by else ""
            lines.append(f"It would go to {fitting[0]}{rung}.")
        else:
            lines.append(f"The best are level: the run's coordinator if it is one, else {fitting[0]}.")
    return lines
