"""Running workflows in this process."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cellmesh.cell.client.mocks import mock_file
from cellmesh.cell.client.requests import MAX_PAGE
from cellmesh.cell.client.views import Run
from cellmesh.cell.config import Config, ConfigError
from cellmesh.cell.service.runs.requirements import checked_input, refuse_two_person
from cellmesh.cell.worker.skills import Skills
from cellmesh.cli import fitness, output, workflows
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.equipment import Equipment
from cellmesh.cli.initiators import As, stated
from cellmesh.cli.options import AsJson, Input, Key, Place, Source, json_value
from cellmesh.coordinator.runs import summaries
from cellmesh.dsl.faults import choices, quoted
from cellmesh.executors.effects.config import load_secrets
from cellmesh.executors.machine import EffectKind
from cellmesh.placement.ladder import DEFAULT_LEVELS, Candidate
from cellmesh.startup import importing

if TYPE_CHECKING:
    from cellmesh.cell.client.client import Client

app = typer.Typer()


@command(app, Panel.RUNS)
async def run(
    file: Source,
    equipment: Equipment,
    place: Place,
    input: Input = None,
    key: Key = None,
    person: As = None,
    mock: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Mocks for its effects, to test the document.")
    ] = None,
    skip_time: Annotated[
        bool,
        typer.Option("--skip-time", help="Jump over waits, as a test. Skills that have no mock really run."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a workflow here, with no server, and print its output. Ctrl-C leaves it resumable."""
    settings, where = equipment.settings(place), workflows.source(file)
    workflow = await workflows.read(place, where)
    needs = workflows.needs(place, where, workflow)
    if isinstance(where, Path):
        output.warn(*workflows.warnings(workflow))
    given = checked_input(workflow, json_value(input, "--input"))
    with stated(person) as initiator:
        if person is None and mock is None:
            refuse_two_person(workflow)
    kinds = [*EffectKind] if mock is None else []
    if mock is not None:
        from cellmesh.coordinator.mocks import mock_table

        mock_table(mock_file(mock).text, str(mock), workflow)
    async with equipment.started(settings) as skills:
        with importing():  # Only now, so that the workers load meanwhile.
            from cellmesh.cell.service.runs.views import moment
            from cellmesh.cli.embedded import session

        if not place.home.exists:
            load_secrets(settings)
            fitness.check(
                workflow,
                needs,
                [await _first_cell(settings, skills)],
                DEFAULT_LEVELS,
                [EffectKind.SKILL] if kinds else [],
            )
            place.home.create()
        async with session(place, equipment, settings, skills, as_json, skip_time=skip_time) as here:
            fitness.check(workflow, needs, await here.cells(), here.cell.storage.trust.levels, kinds)
            asked = moment(here.cell.storage.clock.now())
            found = await here.mesh.start(
                where if isinstance(where, str) else workflow, given, key=key, mock=mock, **initiator
            )
            await here.add(found, new=found.started >= asked)


@command(app, Panel.RUNS)
async def resume(
    equipment: Equipment,
    place: Place,
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Default: every unfinished run that `recover` has not held."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Go on with runs that were interrupted, or are named and paused. No completed step runs again."""
    from cellmesh.cell.runtime.recovery import RESTORED
    from cellmesh.cli.embedded import session

    settings = equipment.settings(place)
    if not runs and not place.home.exists:
        output.note(f"nothing to resume: there is no mesh in {place.home.path}")
        return
    place.home.trust()
    async with (
        equipment.started(settings) as skills,
        session(place, equipment, settings, skills, as_json) as here,
    ):
        storage, cells = here.cell.storage, await here.cells()
        found = (
            [await here.mesh.get(each) for each in dict.fromkeys(runs)]
            if runs
            else await _unfinished(here.mesh)
        )
        if not found:
            output.note("nothing to resume: every run has ended")
        for each in found:
            stored = None if each.status.final else await summaries.read(storage.store, each.id)
            if not runs and stored and stored[0].hold == RESTORED:
                output.note(f"run {each.id} stays held: {RESTORED}")
            elif storage.marks.noticed and stored and stored[0].hold == RESTORED:
                here.give_up(each, RESTORED)  # Whoever named it did not know of the restore.
            elif problem := stored and fitness.misfit(stored[0].need, cells, storage.trust.levels):
                here.give_up(each, problem)
            else:
                await here.add(each, new=False)
                await here.mesh.resume(each.id, keep_paused=not runs)


async def _first_cell(settings: Config, skills: Skills) -> Candidate:
    """The embedded cell as a new home would certify it."""
    clearance = settings.clearance or DEFAULT_LEVELS[-1]
    if clearance not in DEFAULT_LEVELS:
        raise ConfigError(
            f"{quoted(clearance)} is not a clearance level: {choices(clearance, DEFAULT_LEVELS)}"
        )
    offers = frozenset(f"{EffectKind.SKILL}:{name}" for name in await skills.loaded())
    return Candidate("", offers, settings.topology or {}, clearance, code=skills.code())


async def _unfinished(mesh: "Client") -> list[Run]:
    """Oldest first. A child comes along with its parent."""
    found: dict[str, Run] = {}
    cursor = None
    while True:
        page = await mesh.runs(live=True, limit=MAX_PAGE, cursor=cursor)
        found |= {each.id: each for each in page.runs}
        if (cursor := page.cursor) is None:
            break
    return sorted(
        (each for each in found.values() if each.parent not in found), key=lambda each: each.started
    )
