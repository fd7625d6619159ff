"""Checking what a cell depends on."""

from typing import Annotated

import typer

from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson, Place

app = typer.Typer()


@command(app, Panel.MESH)
async def doctor(
    place: Place,
    name: Annotated[str | None, typer.Option(help="The cell to check for. Default: the host's name.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check the store, the blob store, certificates, peers and the clock. Exit status 1 if any is bad."""
    from cellmesh.cell.home.doctor import Health, examine

    findings = await examine(place.home, place.settings(name=name))
    if as_json:
        output.emit({"findings": findings})
    else:
        output.table(
            ("health", "part", "finding"), [(each.health, each.part, each.text) for each in findings]
        )
    if any(each.health is Health.BAD for each in findings):
        raise typer.Exit(Exit.BAD)
