"""`cellmesh blobs`."""

from typing import Annotated

import typer

from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.commands.recover import note_leases
from cellmesh.cli.options import AsJson, Place
from cellmesh.journal.admin import Act
from cellmesh.journal.store.addresses import open_blobs
from cellmesh.journal.store.contract import StoreError

app = typer.Typer()
_group = typer.Typer(help="Change where the mesh keeps archived runs and large values.")
app.add_typer(_group, name="blobs", rich_help_panel=Panel.MESH)


@command(_group)
async def move(
    address: Annotated[str, typer.Argument(metavar="FOLDER|s3://BUCKET/PREFIX", help="The new blob store.")],
    place: Place,
    others: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="ADDRESS", help="Another place with blobs of the mesh. Repeatable."),
    ] = None,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Move although blobs cannot be found.")
    ] = False,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Take it from another store, which is lost for good.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """With the cells stopped: copy every blob to another blob store, and make that the mesh's."""
    from cellmesh.cell.home import store_copies
    from cellmesh.cell.home.connect import for_repair
    from cellmesh.cell.runtime.recovery import outwait_cells
    from cellmesh.coordinator.ledger import admin_log
    from cellmesh.coordinator.lifecycle import relocation

    target, sources = open_blobs(address, place.home.path), [open_blobs(each) for each in others or ()]
    claim = store_copies.take_over if take_over else store_copies.require_original
    async with for_repair(place.home, place.settings(), store_copies.Copied, take_over=take_over) as storage:
        try:
            await claim(await store_copies.locate(storage.store), target, address)
        except store_copies.OtherCluster as error:  # Its advice would take over the present blob store.
            raise StoreError(
                f"{address} is the blob store of the {error.other}, and nothing was changed: name an empty "
                "folder or prefix. Only if that store is gone for good, give --take-over"
            ) from None
        await outwait_cells(storage.store, note_leases)
        sources.insert(0, storage.blobs.direct)
        record = admin_log.record(storage, Act.MOVE_BLOBS, target.address, {"accept_loss": accept_loss})
        moved = await relocation.move(
            storage.store, sources, target, *record, accept_loss=accept_loss, take_over=take_over
        )
    if as_json:
        output.emit(moved)
    else:
        output.say(
            *(f"run {run} has no bundle, and cannot be read" for run in moved.lost),
            f"Copied {output.count(moved.copied, 'blob')}. The mesh's blob store is now {address}.",
            "Give that address to every cell and client, in CELLMESH_BLOBS or `blobs`, and start the cells.",
            "Nothing was deleted. Retention and redaction do not reach copies at any other address.",
        )
