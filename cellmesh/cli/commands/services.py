"""`cellmesh services`."""

import typer

from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.options import AsJson, Place

app = typer.Typer()
_group = typer.Typer(help="Choose the folder that has the built-in database and bucket.")
app.add_typer(_group, name="services", rich_help_panel=Panel.MESH)


@command(_group)
async def claim(place: Place, as_json: AsJson = False) -> None:
    """From now on, use the config's `services.folder`, or else the home's. Nothing is copied or deleted."""
    from cellmesh.cell.home.connect import connected, existing_store, store_file
    from cellmesh.cell.home.service_folder import ServiceFolder

    home, config = place.home, place.settings()
    async with existing_store(home, config), connected(home, config) as storage:
        folder = ServiceFolder(storage.store, home.path, config.services.folder, store_file(home, config))
        unused = await folder.take()
    output.answer(
        as_json,
        {"folder": str(folder.path), "unused": unused},
        f"The built-in database and bucket are now those in {folder.path}.",
        *(f"Steps no longer see the files in {where}." for where in unused),
    )
