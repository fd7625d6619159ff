"""`cellmesh admin schedules`."""

from datetime import datetime
from typing import Annotated

import typer

from cellmesh.cell.client.schedules import CatchUp, Firing, Overlap, Schedule
from cellmesh.cli import output, reports
from cellmesh.cli.client import Target
from cellmesh.cli.commands import command
from cellmesh.cli.errors import Exit
from cellmesh.cli.filters import moment
from cellmesh.cli.options import AsJson, Key, json_value
from cellmesh.dsl.expr.zones import time_zone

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
    """Add a schedule, or replace the one of this name. Any cell starts its runs."""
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
async def pause(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Let a schedule start no runs until it is resumed. The runs that it has started go on."""
    async with target.client() as mesh:
        _show([await mesh.pause_schedule(name)], as_json)


@command(app)
async def resume(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Let a paused schedule go on from its next due time. `backfill` starts the times in between."""
    async with target.client() as mesh:
        _show([await mesh.resume_schedule(name)], as_json)


@command(app)
async def trigger(name: Name, target: Target, key: Key = None, as_json: AsJson = False) -> None:
    """Start a run of a schedule now, even if it is paused, and print its id."""
    async with target.client() as mesh:
        run = await mesh.trigger_schedule(name, key)
    output.answer(as_json, reports.summary(run), run.id)


@command(app)
async def backfill(
    name: Name,
    target: Target,
    since: Annotated[str, typer.Option(metavar="TIME", help="Such as 2026-03-01, in its time zone, or 7d.")],
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Not included. Default: now.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the times.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start a run for each time in a range that was due and has had no run. Safe to repeat."""
    async with target.client() as mesh:
        named = next((each.timezone for each in await mesh.schedules() if each.name == name), "UTC")
        zone = time_zone(named)
        end = None if until is None else moment(until, "--until", zone)
        firings = await mesh.backfill_schedule(name, moment(since, "--since", zone), end, dry_run=dry_run)
    if as_json:
        output.emit(firings)
    elif firings:
        rows = ((_local(each.due, named), each.run, each.skipped) for each in firings)
        output.table(("due", "run", "skipped"), rows)
    started = output.count(sum(each.skipped is None for each in firings), "run")
    output.note(
        f"{'would start' if dry_run else 'started'} {started} for {output.count(len(firings), 'due time')}"
    )
    if any(each.skipped and not each.run for each in firings):
        raise typer.Exit(Exit.BAD)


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
            "paused" if each.paused else "never" if each.next is None else _local(each.next, each.timezone),
            _last(each.last, each.timezone),
        )
        for each in schedules
    )
    output.table(("name", "workflow", "cron", "zone", "overlap", "catch up", "next", "last"), rows)


def _local(due: datetime, zone: str) -> str:
    """On the schedule's clocks, as its cron expression is."""
    return due.astimezone(time_zone(zone)).isoformat()


def _last(last: Firing | None, zone: str) -> str:
    return "-" if last is None else last.run or f"skipped {_local(last.due, zone)}: {last.skipped}"
