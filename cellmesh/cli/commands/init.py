"""Making a mesh."""

from typing import Annotated

import typer

from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.options import AsJson, Place

app = typer.Typer()


@command(app, Panel.MESH)
async def init(
    place: Place,
    levels: Annotated[
        str | None,
        typer.Option(metavar="A,B,C", help="Clearance levels, lowest first. They cannot change later."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a mesh: a root key and a store. A home that has one is left as it is."""
    place.settings()
    made = not place.home.exists
    home = place.home.create(None if levels is None else [level.strip() for level in levels.split(",")])
    async with place.storage() as storage:
        trust = storage.trust
    if as_json:
        root = str(home.root_public_file)
        output.emit(
            {"mesh": trust.mesh, "home": str(home.path), "root": root, "levels": trust.levels, "made": made}
        )
    else:
        output.say(
            f"{'Made' if made else 'Found'} mesh {trust.mesh} in {home.path}",
            f"Clearance levels: {', '.join(trust.levels)}",
            f"Auditors need {home.root_public_file}. Keep root.key to yourself.",
        )
