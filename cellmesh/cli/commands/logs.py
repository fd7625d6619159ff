"""What a run's steps left beside their results: logs, replies and files."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cellmesh.cell.client.errors import Conflict, Invalid, NotFound
from cellmesh.cli import output
from cellmesh.cli.client import Target
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.options import AsJson, RunId
from cellmesh.cli.replies import ReplyPrinter
from cellmesh.coordinator.core.origin import Status
from cellmesh.dsl.values import Json, NotJson, decode
from cellmesh.executors.file_references import references
from cellmesh.journal.records import Kind

app = typer.Typer()


@command(app, Panel.RUNS)
async def logs(
    run: RunId,
    target: Target,
    node: Annotated[
        str | None, typer.Argument(metavar="[NODE]", help="Only this step, by id or path.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run has ended.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what the steps of a run printed, logged and raised. With --json, a line for each line."""
    last = None
    async with target.client() as mesh:
        async for line in mesh.logs(run, node, follow):
            heading = f"{line.node}, attempt {line.attempt} on {line.cell}:"
            if as_json:
                output.emit(line)
            else:
                text = f"  {output.when(line.time)}  {line.source:<9}  {line.text.expandtabs()}"
                output.say(*([] if heading == last else [heading]), text.rstrip())
            last = heading
    if last is None:
        output.note(f"no logs: {node or 'the run'} has printed, logged and raised nothing, or was redacted")


@command(app, Panel.RUNS)
async def follow(run: RunId, target: Target, as_json: AsJson = False) -> None:
    """Show what a run's models write, as they write it, until it has ended. With --json, every event."""
    printer = ReplyPrinter(sys.stdout)
    async with target.client() as mesh:
        async for event in mesh.follow(run, replies=True):
            if as_json:
                output.emit(event)
            elif event.piece is not None:
                printer.show(event.piece)
            if (ended := event.run) is not None:
                printer.end_line()
                output.note(f"run {run} {ended.status}{f': {ended.error}' if ended.error else ''}")
                if ended.status is not Status.COMPLETED:
                    raise typer.Exit(Exit.BAD)


@command(app, Panel.RUNS)
async def download(
    run: RunId,
    target: Target,
    node: Annotated[
        str | None, typer.Argument(metavar="[NODE]", help="The path of a step. Default: the run's output.")
    ] = None,
    to: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write.")] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save the files that a run or one of its steps returned, each checked against its hash."""
    async with target.client() as mesh:
        if node is not None:
            results = [each.text for each in await mesh.payloads(run, node) if each.kind is Kind.COMPLETED]
            value = _parsed(results[-1] if results else None)
        elif (found := await mesh.get(run)).withheld or not found.status.final:
            raise Conflict(found.withheld or f"the run {run} is {found.status}: wait for it, or name a step")
        else:
            value = found.output
        files = dict(references(value))
        if not files:
            raise NotFound(f"the output of {node or 'the run'} has no file: name a step that returned one")
        names = [file.name for file in files]
        paths = [
            to / (file.name if names.count(file.name) == 1 else f"{file.id}/{file.name}") for file in files
        ]
        if not force and (taken := next((path for path in paths if path.exists()), None)):
            raise Invalid(f"{taken} exists: give --force to replace it, or another folder with --to")
        for path, source in zip(paths, files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            await mesh.download(run, source, path)
            if not as_json:
                output.say(f"Wrote {path}: {source['size']:,} bytes")
    if as_json:
        output.emit({"run": run, "files": list(map(str, paths))})


def _parsed(text: str | None) -> Json:
    try:
        return decode(text or "null")
    except NotJson:
        raise Conflict("the step's output is too long to show: put its files in the run's output") from None
