"""`cellmesh admin schedules`."""

from typing import Annotated

import typer

from cellmesh.cell.client.schedules import CatchUp, Firing, Overlap, Schedule
from cellmesh.cli import output
from cellmesh.cli.client import Target
from cellmesh.cli.commands import command
from cellmesh.cli.options import AsJson, json_value

app = typer.Typer(help="Workflows that the mesh starts by the clock.")

Name = Annotated[str, typer.Argument(help="The schedule's name.")]


@command(app)
async def add(
    name: Name,
    target: Target,
    workflow: Annotated[str, typer.Option(metavar="NAME", help="A published workflow.")],
    cron: Annotated[str, typer.Option(metavar="'M H D M W'", help="Such as '30 9 * * mon-fri'.")],
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="Such as Europe/Paris.")] = "UTC",
    given: Annotated[
        str | None, typer.Option("--input", metavar="JSON|@FILE", help="A template that sees `due`.")
    ] = None,
    overlap: Annotated[Overlap, typer.Option(help="If an earlier run has not ended.")] = Overlap.SKIP,
    catch_up: Annotated[CatchUp, typer.Option(help="Of times missed with no cell up.")] = CatchUp.LAST,
    as_json: AsJson = False,
) -> None:
    """Add a schedule, or replace the one of this name. Any serving cell starts its runs."""
    template = json_value(given, "--input")
    async with target.client() as mesh:
        saved = await mesh.save_schedule(
            name, workflow, cron, timezone=timezone, input=template, overlap=overlap, catch_up=catch_up
        )
    _show([saved], as_json)


@command(app)
async def list_(target: Target, as_json: AsJson = False) -> None:
    """List the tenant's schedules, each with its next due time and what came of its last."""
    async with target.client() as mesh:
        _show(await mesh.schedules(), as_json)


@command(app)
async def remove(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Remove a schedule. The runs that it has started go on."""
    async with target.client() as mesh:
        await mesh.remove_schedule(name)
    output.answer(as_json, {"removed": name}, f"removed the schedule {name}")


def _show(schedules: list[Schedule], as_json: bool) -> None:
    if as_json:
        output.emit(schedules)
        return
    rows = (
        (
            *(each.name, each.workflow, each.cron, each.timezone, each.overlap, each.catch_up),
            "never" if each.next is None else output.when(each.next),
            _last(each.last),
        )
        for each in schedules
    )
    output.table(("name", "workflow", "cron", "zone", "overlap", "catch up", "next", "last"), rows)


def _last(last: Firing | None) -> str:
    return "-" if last is None else last.run or f"skipped {output.when(last.due)}: {last.skipped}"
