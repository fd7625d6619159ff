"""`cellmesh store`."""

from pathlib import Path
from typing import Annotated

import typer

from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.commands.recover import note_leases
from cellmesh.cli.options import AsJson, Place

app = typer.Typer()
_group = typer.Typer(help="Change where the mesh keeps its live runs, such as from SQLite to etcd.")
app.add_typer(_group, name="store", rich_help_panel=Panel.MESH)


@command(_group)
async def move(
    address: Annotated[str, typer.Argument(metavar="PATH|etcd://HOST:PORT", help="An empty store.")],
    place: Place,
    as_json: AsJson = False,
) -> None:
    """With the cells stopped: copy everything to an empty store, and close the old one for good."""
    from cellmesh.cell.home.connect import blobs_address, existing_store, for_repair, store_file
    from cellmesh.cell.home.key_files import write_file
    from cellmesh.cell.runtime import store_move
    from cellmesh.coordinator.runs.marker import Left
    from cellmesh.journal.store.addresses import StoreOptions, open_store, sqlite_file

    home, config = place.home, place.settings()
    async with existing_store(home, config), for_repair(home, config, Left) as storage:
        target = await open_store(address, StoreOptions.from_environment())
        if file := sqlite_file(address):  # It is given to processes in other folders.
            address = str(file.absolute())
        try:
            moved = await store_move.move(storage, target, address, note_leases)
        finally:
            await target.close()
    if (old := store_file(home, config)) and old.resolve() == Path(home.store_address).resolve():
        write_file(home.moved_file, address, replace=True)
    blobs, named = blobs_address(home, config)
    output.answer(
        as_json,
        moved,
        f"Copied {output.count(moved.keys, 'key')}. The mesh's store is now {address}.",
        "Give that address to every cell and client, in CELLMESH_STORE or `store`, and start the cells.",
        *[f"Give them the blob store too, which is still {blobs}, in CELLMESH_BLOBS or `blobs`."] * named,
        "Erasure and retention do not reach the old store. Delete it once the new one is backed up.",
    )
