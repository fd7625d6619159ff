"""Starting and looking at runs as a client. A cell elsewhere does the work."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from cellmesh.cell.client.bulk import Verb
from cellmesh.cell.client.client import read_document
from cellmesh.cell.client.requests import MAX_PAGE
from cellmesh.cell.client.views import Entry, Run, StepState
from cellmesh.cell.service.runs.requirements import checked_input, refuse_two_person
from cellmesh.cli import bulk, fitness, output, reports, roles, workflows
from cellmesh.cli.client import Target
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.errors import Exit
from cellmesh.cli.filters import Filters
from cellmesh.cli.initiators import As, stated
from cellmesh.cli.options import AsJson, Input, Key, RunId, Source, json_value
from cellmesh.coordinator.audit.timeline import ENDINGS, Timeline
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import AttemptDetail
from cellmesh.coordinator.core.origin import Status
from cellmesh.dsl.data import read_data
from cellmesh.dsl.faults import DocumentError
from cellmesh.executors.usage import decimal

SHOWN_STEPS = 30
"""The latest steps that `show` lists."""

app = typer.Typer()


@command(app, Panel.RUNS)
async def publish(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A workflow, or the terms of a contract.")],
    target: Target,
    contract: Annotated[
        str | None, typer.Option(metavar="NAME", help="Publish the file as the contract of this name.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Publish a workflow under its name, for `start` and for subgraphs. Runs keep what they started with."""
    if contract is not None:
        terms = read_data(file)
        async with target.client(create=True) as mesh:
            await mesh.publish_contract(contract, terms)
        if as_json:
            output.emit({"contract": contract})
        else:
            output.say(f"published the contract {contract}")
        return
    workflow = None
    if not target.exists:  # A document that is refused must not make a home.
        workflows.needs(target, file, workflow := await workflows.read(target, file), published=True)
    async with target.client(create=True) as mesh:
        workflow = workflow or await read_document(mesh, file)
        definition = await mesh.publish(workflow)
    with suppress(DocumentError):  # The file, which gives a warning its line, may have changed since.
        output.warn(*workflows.warnings(workflow), *await roles.warnings(target, file, workflow))
    if as_json:
        output.emit(definition)
    else:
        output.say(f"published {definition.name} ({definition.digest[:12]})")


@command(app, Panel.RUNS)
async def start(
    file: Source,
    target: Target,
    input: Input = None,
    key: Key = None,
    person: As = None,
    label: Annotated[str | None, typer.Option(metavar="TEXT", help="Shown in lists of runs.")] = None,
    correlation: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A key that several runs may share.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Start a run for the mesh's cells to take, and print its id."""
    where, given = workflows.source(file), json_value(input, "--input")
    workflow = None
    with stated(person) as initiator:
        if not target.exists:
            workflow = await workflows.read(target, where)
            workflows.needs(target, where, workflow)
            checked_input(workflow, given)
            if person is None:
                refuse_two_person(workflow)
        async with target.client(create=True) as mesh:
            if isinstance(where, Path):
                workflow = workflow or await read_document(mesh, where)
                output.warn(*workflows.warnings(workflow))
            await fitness.warn(mesh, workflow or where)
            run = await mesh.start(
                workflow or where, given, key=key, label=label, correlation=correlation, **initiator
            )
    if as_json:
        output.emit(reports.summary(run))
    else:
        output.say(run.id)
    if reports.is_bad(run):
        output.note(f"this key's run ended as {run.status}: use a new key to try again")
        raise typer.Exit(Exit.BAD)


@command(app, Panel.RUNS)
async def wait(
    run: RunId,
    target: Target,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="Give up after this long, with status 1.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until a run has ended, and print its output."""
    async with target.client() as mesh:
        found = await mesh.wait(run, timeout)
        waits = await reports.waits(mesh, found)
    reports.result(found, as_json)
    if waits:
        output.note(*reports.describe_all(waits, target.flags()))
    if found.status is not Status.COMPLETED:
        raise typer.Exit(Exit.BAD)


@command(app, Panel.RUNS)
async def cancel(
    filters: Filters, target: Target, run: bulk.OneRun = None, yes: bulk.Yes = False, as_json: AsJson = False
) -> None:
    """Cancel a run and its children, or all the runs that pass the filters. What they did is compensated."""
    bulk.require_one(run, filters)
    async with target.client() as mesh:
        if run is None:
            await bulk.finish(mesh, Verb.CANCEL, filters, yes, as_json)
            return
        found = await mesh.cancel(run)
    if as_json:
        output.emit(reports.summary(found))
    elif found.status is Status.CANCELLED:
        output.say(f"run {run} is cancelled")
    elif found.status.final:
        output.say(f"run {run} had already ended as {found.status}")
    else:
        output.say(f"run {run} is being cancelled. A cell ends it: if none is running, use `cellmesh resume`")


@command(app, Panel.RUNS)
async def runs(
    filters: Filters,
    target: Target,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=MAX_PAGE, help="How many to list.")] = 50,
    cursor: Annotated[str | None, typer.Option(metavar="TEXT", help="Go on from an earlier page.")] = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    found: list[Run] = []
    where, further = filters.where(), None
    if target.exists:
        async with target.client() as mesh:
            while len(found) < limit:
                page = await mesh.runs(**where, limit=limit - len(found), cursor=further or cursor)
                found += page.runs
                if (further := page.cursor) is None:
                    break
    if as_json:
        output.emit({"runs": [_record(run) for run in found], "cursor": further})
    elif found:
        rows = [
            (run.id, run.workflow, reports.standing(run), output.when(run.started), run.label)
            for run in found
        ]
        output.table(("run", "workflow", "status", "started", "label"), rows)
        if further is not None:
            output.note(f"there are more: add --cursor {further}")
    else:
        output.note("no runs" if target.exists else f"no runs: there is no mesh in {target.home.path}")


@command(app, Panel.RUNS)
async def show(run: RunId, target: Target, as_json: AsJson = False) -> None:
    """Show a run: its steps so far, what it waits for and why, or how it ended."""
    timeline = Timeline[Entry](SHOWN_STEPS)
    async with target.client() as mesh:
        found = await mesh.get(run)
        waits = await reports.waits(mesh, found)
        async for entry in mesh.journal(run):
            timeline.see(entry)
    counts = {kind.value: count for kind, count in timeline.counts.items() if kind in ENDINGS}
    if as_json:
        output.emit(_record(found) | {"counts": counts})
        return
    output.say(*_facts(found))
    if latest := timeline.endings:
        tally = ", ".join(f"{number:,} {kind}" for kind, number in counts.items())
        cut = f" (the last {len(latest)})" if sum(counts.values()) > len(latest) else ""
        output.say("", f"Steps: {tally}{cut}")
        rows = [(each.node, each.kind, each.outcome, each.attempt, _where(each)) for each in latest]
        output.table(("node", "ended", "outcome", "attempt", "cell"), rows)
    if found.usage:
        output.say("", "Usage:")
        used = [
            (
                model,
                *(f"{count:,}" for count in (each.requests, each.input_tokens, each.output_tokens)),
                "no prices" if each.cost is None else decimal(each.cost),
            )
            for model, each in sorted(found.usage.items())
        ]
        output.table(("model", "requests", "input tokens", "output tokens", "cost"), used)
    if found.tolerated_count:
        output.say("", "Tolerated failures:")
        failures = [(each.node, each.outcome, each.error) for each in found.tolerated]
        output.table(("node", "outcome", "error"), failures)
        if more := found.tolerated_count - len(failures):
            output.say(f"and {more:,} more")
    busy = [(run, step) for step in found.steps if step.state in (StepState.RUNNING, StepState.QUEUED)]
    for title, steps in (("Under way:", busy), ("Waiting:", waits)):
        if steps:
            output.say("", title, *reports.describe_all(steps, target.flags()))
    if reports.has_output(found):
        output.say("", "Output:", *output.pretty(found.output))


@command(app, Panel.AUDIT)
async def journal(run: RunId, target: Target, as_json: AsJson = False) -> None:
    """List the entries of a run's journal. With --json, a line for each."""
    rows = []
    async with target.client() as mesh:
        async for entry in mesh.journal(run):
            if as_json:
                output.emit(entry)
            else:
                time = f"{output.when(entry.time)}.{entry.time.microsecond // 1000:03}"
                rows.append(
                    (entry.seq, time, entry.kind, entry.node, entry.attempt, entry.outcome, _where(entry))
                )
    if not as_json:
        output.table(("seq", "time", "kind", "node", "attempt", "outcome", "cell"), rows)


def _where(entry: Entry) -> str:
    substitute = details.read(entry, AttemptDetail).substitute
    return f"({substitute})" if substitute else entry.cell


def _record(run: Run) -> dict[str, object]:
    """`run` is the id's name in every command's JSON."""
    return {"run": run.id, **msgspec.to_builtins(run)}


def _facts(run: Run) -> list[str]:
    facts = {
        "run": run.id,
        "workflow": run.workflow,
        "status": run.status,
        "mocked": run.mock and "yes: a test, with mocks or a moved clock",
        "migrated": run.migrations and output.count(run.migrations, "time"),
        "rerun of": run.rerun_of,
        "reruns": ", ".join(run.reruns),
        "started": output.when(run.started),
        "ended": run.ended and output.when(run.ended),
        "label": run.label,
        "correlation": run.correlation,
        "attributes": ", ".join(f"{name}={value}" for name, value in run.attributes.items()),
        "not computed": "; ".join(f"{name}: {fault}" for name, fault in run.attribute_faults.items()),
        "initiator": run.initiator,
        "rerun by": ", ".join(run.rerun_by),
        "parent": run.parent,
        "error": run.error,
        "undelivered": run.undelivered,
    }
    return [f"{name:<12} {fact}" for name, fact in facts.items() if fact]
