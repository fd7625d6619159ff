"""Erasing one customer."""

import sys
from functools import partial
from typing import Annotated

import typer

from cellmesh.cell.client.erasure import Erased
from cellmesh.cell.client.errors import Invalid
from cellmesh.cli import output
from cellmesh.cli.client import Target
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson

app = typer.Typer()


@command(app, Panel.AUDIT)
async def erase(
    target: Target,
    correlation: Annotated[
        str | None, typer.Option(metavar="KEY", help="The runs with this correlation key.")
    ] = None,
    label: Annotated[str | None, typer.Option(metavar="TEXT", help="Or those with this label.")] = None,
    inbox: Annotated[
        list[str] | None, typer.Option(metavar="AGENT", help="Also every message in this inbox. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask. Needed without a terminal.")] = False,
    as_json: AsJson = False,
) -> None:
    """Erase one customer's ended runs, with their children, reruns, logs, files, labels and messages."""
    if (correlation is None) == (label is None):
        raise Invalid("give either --correlation or --label")
    if not (dry_run or yes or sys.stdin.isatty()):
        raise Invalid("this erases for good: give --yes, or --dry-run to see what would go")
    async with target.client() as mesh:
        ask = partial(mesh.erase, correlation=correlation, label=label, inboxes=inbox or ())
        if not (dry_run or yes):
            output.confirm(f"Erase {_counted(await ask(dry_run=True))} for good?")
        erased = await ask(dry_run=dry_run)
    if as_json:
        output.emit(erased)
    else:
        _tell(erased)
    if not erased.complete:
        raise typer.Exit(Exit.BAD)


def _tell(erased: Erased) -> None:
    output.say(f"{'Would erase' if erased.dry_run else 'Erased'} {_counted(erased)}")
    for run in erased.runs:
        output.say(f"run {run}")
    for run in erased.copies:
        output.say(f"run {run}: only the copies")
    for note in erased.notes:
        output.note(note)
    for run in erased.live:
        output.say(f"Not erased: the run {run} has not ended: wait for it, or cancel it")
    for cause in erased.left:
        output.say(f"Not erased: {cause}")
    if not erased.complete:
        output.say("The erasure is incomplete: repeat it once that is mended")


def _counted(erased: Erased) -> str:
    copies = f", and the copies in {output.count(len(erased.copies), 'other run')}" if erased.copies else ""
    return f"{output.count(len(erased.runs), 'run')} and {output.count(erased.messages, 'message')}{copies}"
