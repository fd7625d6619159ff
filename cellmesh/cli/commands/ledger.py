"""Signing the ledger."""

import os
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated

import typer

from cellmesh.cell.home.connect import ledger_identity
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson, Place
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import checkpoints

app = typer.Typer()


def own_storage(place: Place) -> AbstractAsyncContextManager[Storage]:
    """For what no cell offers. The mesh here may well be another than the one at CELLMESH_URL."""
    if os.environ.get("CELLMESH_URL") and not place.store:
        output.note(f"This goes to the store of the mesh in {place.home.path}, and not to CELLMESH_URL.")
    return place.storage()


@command(app, Panel.AUDIT)
async def checkpoint(
    place: Place,
    file: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: standard output.")
    ] = None,
    verifier_key: Annotated[
        bool,
        typer.Option("--verifier-key", help="Print only the ledger's key, in the form that witnesses take."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Sign the ledger as it stands. An auditor keeps this, to see later that no run has gone or changed."""
    from cellmesh.coordinator.audit.summary import leaves
    from cellmesh.coordinator.ledger import attesting

    if verifier_key:
        await _print_key(place, as_json)
        return
    async with own_storage(place) as storage:
        done = await attesting.checkpoint(storage, ledger_identity(place.home), place.settings().ledger)
    latest = done.latest
    if file is not None:
        file.write_bytes(latest.note.encode())
    if as_json:
        output.emit({"size": latest.size, "checkpoint": latest.note, "unattested": done.faults})
    elif file is None:
        typer.echo(latest.note.encode(), nl=False)  # These very bytes are signed, whatever the locale.
    else:
        output.say(f"Wrote a checkpoint of {leaves(latest.size)} to {file}")
    for fault in done.faults:
        output.note(f"cellmesh: {fault}")
    if done.faults:
        raise typer.Exit(Exit.BAD)


async def _print_key(place: Place, as_json: bool) -> None:
    """The home's own, or else the one with which a cell signs."""
    from cellmesh.coordinator.ledger import sequencer

    trust = place.home.trust()
    if (identity := ledger_identity(place.home)) is not None:
        certificate = identity.certificate
    else:
        async with own_storage(place) as storage:
            certificate = trust.check((await sequencer.checkpoint(storage, None)).certificate)
    origin = checkpoints.origin(trust.mesh)
    key = checkpoints.verifier_key(origin, certificate.public)
    if as_json:
        output.emit({"origin": origin, "verifier_key": key})
    else:
        output.say(key)
