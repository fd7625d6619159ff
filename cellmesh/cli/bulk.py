"""A command that is given filters in place of a run: it counts, asks, acts and reports."""

import sys
import time
from typing import Annotated, Any

import typer

from cellmesh.cell.client.bulk import Outcome, Verb
from cellmesh.cell.client.errors import Invalid
from cellmesh.cli import output
from cellmesh.cli.client import Client
from cellmesh.cli.errors import Exit
from cellmesh.cli.filters import PANEL, Filters

PROGRESS_SECONDS = 1.0

OneRun = Annotated[str | None, typer.Argument(metavar="[RUN]", help="The id of a run, or else give filters.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Act on them without asking.", rich_help_panel=PANEL)]


def require_one(run: str | None, filters: Filters) -> None:
    if (run is None) != bool(filters.where()):
        raise Invalid("give either the id of a run or filters, such as --workflow NAME or --status held")


async def act(
    mesh: Client, verb: Verb, filters: Filters, yes: bool, as_json: bool, /, **arguments: Any
) -> tuple[list[Outcome], list[str]]:
    """Gives the outcomes, and the runs that were seen to before an interruption."""
    selection = await mesh.select(verb, filters.where(), **arguments)
    total, refused = len(selection.runs), 0
    output.note(f"{output.count(total, 'run')} to {verb}")
    if selection.earlier:
        output.note(f"Before an interruption this command saw to {len(selection.earlier):,} more.")
    if total and not yes:
        if not sys.stdin.isatty():
            raise Invalid(f"nothing was done: add --yes to {verb} {output.count(total, 'run')}")
        output.confirm("Go on?")
    seen, said = 0, time.monotonic()

    def progress(outcome: Outcome) -> None:
        nonlocal seen, said, refused
        seen += 1
        if outcome.field == "anonymous":
            raise Invalid(outcome.error or "", outcome.field)
        if outcome.error is not None:
            refused += 1
            first, *rest = outcome.error.split("\n")
            output.note(f"run {outcome.run}: {first}", *(f"  {line}" for line in rest))
        if time.monotonic() - said >= PROGRESS_SECONDS:
            said = time.monotonic()
            output.note(f"{seen:,} of {total:,}")

    try:
        outcomes = await mesh.apply(selection, progress)
    except BaseException:
        output.note(f"Stopped after {seen:,} of {total:,}. Repeat the command to do the rest.")
        raise
    done = sum(each.done and each.error is None for each in outcomes)
    good = "possible" if arguments.get("dry_run") else "done"
    counts = {good: done, "refused": refused, "skipped": total - done - refused}
    tally = ", ".join(f"{number:,} {name}" for name, number in counts.items() if number or name == good)
    output.answer(as_json, {**counts, "outcomes": outcomes}, tally)
    return outcomes, selection.earlier


async def finish(
    mesh: Client, verb: Verb, filters: Filters, yes: bool, as_json: bool, /, **arguments: Any
) -> None:
    """For a command that has nothing to do afterwards."""
    exit_by((await act(mesh, verb, filters, yes, as_json, **arguments))[0])


def exit_by(outcomes: list[Outcome]) -> None:
    if any(each.error is not None for each in outcomes):
        raise typer.Exit(Exit.BAD)
