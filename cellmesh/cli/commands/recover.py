"""What follows a restore from a backup."""

from typing import Annotated

import typer

from cellmesh.cell.client.errors import Invalid
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson, Place
from cellmesh.journal.store.addresses import open_blobs

app = typer.Typer()


def note_leases(cells: list[str]) -> None:
    output.note(f"Waiting for the leases of {', '.join(cells)} to end.")


@command(app, Panel.MESH)
async def recover(
    place: Place,
    take_over: Annotated[
        bool,
        typer.Option("--take-over", help="Take the blob store from an etcd cluster that is gone."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """After a restore, before any cell starts: hold unfinished runs, and take back what was done since."""
    from cellmesh.cell.home import records, seals, store_copies
    from cellmesh.cell.home.connect import blobs_address, for_repair, ledger_identity
    from cellmesh.cell.runtime import recovery
    from cellmesh.cell.service import adoption
    from cellmesh.coordinator.ledger import sequencer
    from cellmesh.coordinator.ledger.tiles import Tree

    home, config = place.home, place.settings()
    # The runs get their leaves first, since one that a revoked key signed must come before its revocation.
    async with for_repair(home, config, *[store_copies.OtherCluster] * take_over) as storage:
        done = await recovery.recover(storage, note_leases, seals.kept(home))
        if take_over:
            this, address = await store_copies.locate(storage.store), blobs_address(home, config)[0]
            await store_copies.take_over(this, open_blobs(address, home.path), address)
        await records.deliver(home.records_folder, storage)
        if storage.trust.revocations and home.root_key_file.exists():
            tree = Tree(storage, await sequencer.checkpoint(storage, ledger_identity(home)))
            for each in (await adoption.outlast(storage, tree, storage.trust)).lapsed:
                output.note(f"The {each} counts no more: add it again if it is yours.")
    if as_json:
        output.emit(done)
    else:
        output.say(
            *(f"held {run}" for run in done.held),
            *done.remarks(),
            f"Took back {output.count(len(done.admin_records), 'admin record')}, with what each did.",
            f"Recovered {output.count(len(done.recovered), 'run')} from the archive.",
            f"Held {output.count(len(done.held), 'unfinished run')}.",
            "Start the cells. Check what each held run did after the backup, then `cellmesh release RUN`.",
        )
    if done.refused:
        raise typer.Exit(Exit.BAD)


@command(app, Panel.MESH)
async def release(
    place: Place,
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Each with its children.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every run that `recover` held.")] = False,
    as_json: AsJson = False,
) -> None:
    """Let cells go on with held runs, as after `recover`. Steps that the backup lacks run again."""
    from cellmesh.cell.runtime import recovery

    if bool(runs) == everything:
        raise Invalid("name the runs to release, or give --all")
    async with place.storage() as storage:
        released = await recovery.release(storage, set(runs) if runs else None)
    output.answer(as_json, {"released": released}, f"Released {output.count(len(released), 'run')}.")
