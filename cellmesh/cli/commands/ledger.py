"""Signing the ledger."""

import os
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated

import typer

from cellmesh.cell.home.connect import ledger_identity
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.options import AsJson, Place
from cellmesh.coordinator.runs.storage import Storage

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
    as_json: AsJson = False,
) -> None:
    """Sign the ledger as it stands. An auditor keeps this, to see later that no run has gone or changed."""
    from cellmesh.coordinator.audit.summary import leaves
    from cellmesh.coordinator.ledger import sequencer

    async with own_storage(place) as storage:
        latest = await sequencer.checkpoint(storage, ledger_identity(place.home))
    if file is not None:
        file.write_bytes(latest.note.encode())
    if as_json:
        output.emit({"size": latest.size, "checkpoint": latest.note})
    elif file is None:
        typer.echo(latest.note.encode(), nl=False)  # These very bytes are signed, whatever the locale.
    else:
        output.say(f"Wrote a checkpoint of {leaves(latest.size)} to {file}")
