"""Pausing a run, and running one again."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from cellmesh.cell.client.errors import Conflict
from cellmesh.cell.client.views import Run
from cellmesh.cli import output, reports, workflows
from cellmesh.cli.client import Client, Target
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.embedded import Equipment, session
from cellmesh.cli.initiators import As, stated
from cellmesh.cli.options import AsJson, Key, RunId

app = typer.Typer()


@command(app, Panel.RUNS)
async def pause(
    run: RunId,
    target: Target,
    lift: Annotated[
        bool, typer.Option("--lift", help="End the pause, for the mesh's cells to go on.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Let no further step of a run or its children begin. Steps under way finish."""
    from cellmesh.cell.runtime.recovery import RESTORED

    async with target.client() as mesh:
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
    run: RunId,
    equipment: Equipment,
    target: Target,
    node: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="NODE", help="Run this node and all after it anew. One item: each[66]/bill."
        ),
    ] = None,
    document: Annotated[
        str | None, typer.Option(metavar="FILE|NAME", help="A mended document. Default: the old run's.")
    ] = None,
    key: Key = None,
    again: Annotated[
        bool,
        typer.Option("--again", help="Even if it was rerun before. That repeats effects."),
    ] = False,
    person: As = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Leave it to the mesh's cells and print its id, as with --url.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run an ended run again, reusing the results that still stand. Approvals are asked again."""
    where = None if document is None else workflows.source(document)

    async def begin(mesh: Client) -> Run:
        with stated(person) as initiator:
            return await mesh.rerun(run, node, workflow=where, key=key, again=again, **initiator)

    if detach or target.address is not None or target.tenant is not None:
        async with target.client() as mesh:
            found = await begin(mesh)
        if as_json:
            output.emit(reports.summary(found))
        else:
            output.say(found.id)
        return
    settings = equipment.settings(target)
    target.home.trust()
    async with (
        equipment.started(settings) as skills,
        session(target, equipment, settings, skills, as_json) as here,
    ):
        asked = datetime.now(UTC).replace(microsecond=0)
        found = await begin(here.mesh)
        await here.add(found, new=found.started >= asked)
