"""Pausing a run, and running one again."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

import typer

from cellmesh.cell.client.bulk import Outcome, Verb
from cellmesh.cell.client.errors import Conflict
from cellmesh.cell.client.views import Run
from cellmesh.cli import bulk, output, reports, workflows
from cellmesh.cli.client import Client, Target
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.embedded import session
from cellmesh.cli.equipment import Equipment
from cellmesh.cli.filters import Filters
from cellmesh.cli.initiators import As, stated
from cellmesh.cli.options import AsJson

app = typer.Typer()


@command(app, Panel.RUNS)
async def pause(
    filters: Filters,
    target: Target,
    run: bulk.OneRun = None,
    lift: Annotated[
        bool, typer.Option("--lift", help="End the pause, for the mesh's cells to go on.")
    ] = False,
    yes: bulk.Yes = False,
    as_json: AsJson = False,
) -> None:
    """Let no further step of a run or its children begin. Steps under way finish."""
    from cellmesh.cell.runtime.recovery import RESTORED

    bulk.require_one(run, filters)
    async with target.client() as mesh:
        if run is None:
            await bulk.finish(mesh, Verb.RESUME if lift else Verb.PAUSE, filters, yes, as_json)
            return
        if lift and (await mesh.get(run)).error == RESTORED:
            raise Conflict(f"run {run} stays held: {RESTORED}")
        found = await (mesh.resume(run) if lift else mesh.pause(run))
    if as_json:
        output.emit(reports.summary(found))
    elif found.status.final:
        output.say(f"run {run} has ended as {found.status}")
    elif lift:
        output.say(f"run {run} is not paused any more")
    else:
        output.say(f"run {run} is paused. `cellmesh resume` or `cellmesh pause --lift` lets it go on")


@command(app, Panel.RUNS)
async def rerun(
    filters: Filters,
    equipment: Equipment,
    target: Target,
    run: bulk.OneRun = None,
    node: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="NODE", help="Run this node and all after it anew. One item: each[66]/bill."
        ),
    ] = None,
    document: Annotated[
        str | None, typer.Option(metavar="FILE|NAME", help="A mended document. Default: the old run's.")
    ] = None,
    again: Annotated[
        bool,
        typer.Option("--again", help="Even if it was rerun before. That repeats effects."),
    ] = False,
    person: As = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Leave it to the mesh's cells and print its id, as with --url.")
    ] = False,
    yes: bulk.Yes = False,
    as_json: AsJson = False,
) -> None:
    """Run an ended run again, reusing the results that still stand. Approvals are asked again.

    Beside the id of a run, --key is the key of the new run: the same key gives the same rerun.
    """
    bulk.require_one(run, filters if run is None else replace(filters, key=None))
    where = None if document is None else workflows.source(document)
    detach = detach or target.address is not None or target.tenant is not None

    async def begin(mesh: Client, run: str) -> Run:
        with stated(person) as initiator:
            return await mesh.rerun(run, node, workflow=where, key=filters.key, again=again, **initiator)

    outcomes: list[Outcome] = []
    made: list[str] = []
    if run is None:
        async with target.client() as mesh:
            with stated(person) as who:
                given = {"node": node, "workflow": where, "again": again, "anonymous": who["anonymous"]}
                acting = mesh.acting_for(who["initiator"])
                outcomes, earlier = await bulk.act(acting, Verb.RERUN, filters, yes, as_json, **given)
            made = [new for old in earlier if not detach for new in (await mesh.get(old)).reruns[-1:]]
    elif detach:
        async with target.client() as mesh:
            found = await begin(mesh, run)
        output.answer(as_json, reports.summary(found), found.id)
    made += [answer["run"] for each in outcomes for answer in each.answers]
    if not detach and (run or made):
        settings = equipment.settings(target)
        target.home.trust()
        async with (
            equipment.started(settings) as skills,
            session(target, equipment, settings, skills, as_json) as here,
        ):
            if run is not None:
                asked = datetime.now(UTC).replace(microsecond=0)
                found = await begin(here.mesh, run)
                await here.add(found, new=found.started >= asked)
            for each in made:
                await here.add(await here.mesh.get(each), new=True)
                here.cell.want(each)
    bulk.exit_by(outcomes)
