"""Moving a live run to another document."""

from collections import Counter
from typing import Annotated

import typer

from cellmesh.cell.client.bulk import Verb
from cellmesh.cell.client.migration import Migration, MigrationOutcome
from cellmesh.cli import bulk, fitness, output, workflows
from cellmesh.cli.client import Target
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.filters import Filters
from cellmesh.cli.options import AsJson, By

app = typer.Typer()

_HEADLINES = {
    MigrationOutcome.MIGRATED: "now follows",
    MigrationOutcome.UNCHANGED: "already follows",
    MigrationOutcome.POSSIBLE: "can move to",
    MigrationOutcome.REFUSED: "cannot move to",
}


@command(app, Panel.RUNS)
async def migrate(
    filters: Filters,
    target: Target,
    to: Annotated[str, typer.Option(metavar="NAME|FILE", help="The new document.")],
    run: bulk.OneRun = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would change, or why it is refused.")
    ] = False,
    operator: By = None,
    yes: bulk.Yes = False,
    as_json: AsJson = False,
) -> None:
    """Move a live run to a new document. What is done stays done, and waits go on."""
    bulk.require_one(run, filters)
    async with target.client() as mesh:
        await fitness.warn(mesh, workflows.source(to))
        if run is None:
            acting, given = mesh.acting_for(operator), {"to": workflows.source(to), "dry_run": dry_run}
            outcomes, _ = await bulk.act(acting, Verb.MIGRATE, filters, yes or dry_run, as_json, **given)
            changes = Counter(
                line for each in outcomes for moved in each.answers for line in moved["changes"]
            )
            for line, runs in changes.most_common():
                output.note(f"  in {output.count(runs, 'run')}: {line}")
            bulk.exit_by(outcomes)
            return
        found = await mesh.migrate(run, workflows.source(to), dry_run=dry_run, operator=operator)
    output.answer(as_json, found, *_lines(found))
    if found.outcome is MigrationOutcome.REFUSED:
        raise typer.Exit(Exit.BAD)


def _lines(found: Migration) -> list[str]:
    headline = f"run {found.run} {_HEADLINES[found.outcome]} {found.workflow} ({found.digest[:12]})"
    return [headline, *(f"  {line}" for line in (*found.changes, *found.refusals))]
