"""`cellmesh upgrade`."""

from typing import Annotated

import typer

from cellmesh.cell.home.connect import blobs_address, existing_store, store_file
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.commands.recover import note_leases
from cellmesh.cli.options import AsJson, Place
from cellmesh.journal.store.addresses import open_blobs

app = typer.Typer()


@command(app, Panel.MESH)
async def upgrade(
    place: Place,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Go on past what is missing or damaged.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """With the cells stopped and root.key at hand: bring a mesh of an earlier format up to this one."""
    from cellmesh.cell.upgrade import upgrade as upgrading

    home, config = place.home, place.settings()
    address, named = blobs_address(home, config)
    async with existing_store(home, config) as store:
        done = await upgrading.upgrade(
            home, store, open_blobs(address, home.path), note_leases, named=named, accept_loss=accept_loss
        )
    if not done.upgraded:
        return output.answer(as_json, done, "The store is up to date.")
    etcd = "compact it, " if done.history_kept else ""
    return output.answer(
        as_json,
        done,
        *(f"lost: {what}" for what in done.lost),
        f"Upgraded the mesh, and converted {output.count(done.items, 'item')}.",
        f"Back up {home.level_keys_file} with root.key. Without it, nothing in the mesh can be read.",
        f"The certificates in {home.path} now carry level keys: give every other home its .cert file again.",
        *(
            [
                f"etcd's files still hold old values in clear. To be rid of them, {etcd}defragment it and "
                "restore a snapshot, as docs/guides/rolling-upgrade.md says."
            ]
            if store_file(home, config) is None
            else []
        ),
    )
