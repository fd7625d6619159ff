"""Signing the ledger, and auditing a mesh against it."""

import os
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.home.connect import ledger_identity
from cellmesh.cell.home.key_files import read_revocations, read_trust
from cellmesh.cli import output
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson, Place
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.checkpoints import MAX_NOTE_SIZE, is_checkpoint

if TYPE_CHECKING:
    from cellmesh.coordinator.audit.period import Audit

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
        output.say(f"Wrote a checkpoint of {_leaves(latest.size)} to {file}")


@command(app, Panel.AUDIT)
def audit(
    export: Annotated[Path, typer.Argument(metavar="EXPORT", help="From `cellmesh export --all`.")],
    root: Annotated[
        Path, typer.Option(metavar="FILE", help="The mesh's root.pub, with revocations beside it.")
    ],
    since: Annotated[
        Path | None, typer.Option(metavar="CHECKPOINT", help="A checkpoint that you kept from earlier.")
    ] = None,
    revocations: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Revocations that you hold. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Verify every run of an export, offline, and list those that are missing or changed."""
    from cellmesh.coordinator.audit import period

    trust = read_trust(root).knowing(each for path in revocations or () for each in read_revocations(path))
    kept = None
    if since is not None:
        with since.open("rb") as file:
            kept = file.read(MAX_NOTE_SIZE + 1).decode(errors="replace")
        if not is_checkpoint(kept):
            raise Invalid(f"{since} is not a checkpoint: give a file from `cellmesh checkpoint -o FILE`")
    with export.open("rb") as file:
        found = period.audit(file, trust, kept)
    if as_json:
        output.emit(found)
    else:
        output.say(*_lines(found))
    if found.verdict is not period.Outcome.COMPLETE:
        raise typer.Exit(Exit.BAD)


def _lines(found: "Audit") -> list[str]:
    if found.problem is not None:
        return [f"{found.verdict}: {found.problem}"]
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in found.bundles.items())
    runs = output.count(found.runs, "run")
    lines = [
        f"{found.verdict}: {runs} of mesh {found.mesh}, against {_leaves(found.leaves)}",
        f"Bundles: {verdicts or 'none'}",
        "Without --since, a ledger that was rolled back or written anew is not noticed."
        if found.since is None
        else f"The ledger continues the {_leaves(found.since)} of the checkpoint that you kept.",
    ]
    lines += [f"missing     {run}" for run in found.missing]
    lines += [f"changed     {run}" for run in found.changed]
    for each in found.invalid:
        where = "" if each.seq is None else f" entry {each.seq}"
        lines.append(f"invalid     {each.run or 'a bundle'}{where} ({each.rule}): {each.message}")
    for gone in found.removed:
        lines.append(f"removed     {gone.run} by retention, {_day(gone.time)}")
    lines += [f"redacted    {run}" for run in found.redacted]
    return lines + [f"unanchored  {run}" for run in found.unanchored]


def _leaves(count: int) -> str:
    return "1 leaf" if count == 1 else f"{count:,} leaves"


def _day(time: int) -> str:
    try:
        return f"{datetime.fromtimestamp(time / 1000, UTC):%Y-%m-%d}"
    except (ValueError, OverflowError, OSError):
        return f"at the impossible time {time}"
