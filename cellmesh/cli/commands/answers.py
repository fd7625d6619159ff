"""Answering a run that waits: votes, messages, and what to do about an incident."""

import shlex
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated
from urllib.parse import unquote

import typer

from cellmesh.cell.client.bulk import Outcome, Verb
from cellmesh.cell.client.errors import Conflict, Invalid, NotFound
from cellmesh.cell.client.views import Run, Step, StepState
from cellmesh.cell.home.folder import Home
from cellmesh.cli import bulk, output
from cellmesh.cli.client import Client, Target
from cellmesh.cli.commands import Panel, command
from cellmesh.cli.filters import Filters
from cellmesh.cli.options import AsJson, By, RunId, json_value
from cellmesh.coordinator.core.ids import RUN_ID
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.core.requests import Action
from cellmesh.dsl import faults
from cellmesh.dsl.values import Json
from cellmesh.journal.certificates import Identity, Purpose

MAX_CHOICES = 20
"""Steps or people that an error lists."""

NODE_HELP = "The node's id or path. Needed when several steps wait."
NodeName = Annotated[str | None, typer.Argument(metavar="[NODE]", help=NODE_HELP, show_default=False)]
Voter = Annotated[
    str | None, typer.Option("--as", metavar="NAME", help="Whose key signs. Default: the home's only person.")
]
Comment = Annotated[str, typer.Option(metavar="TEXT", help="Kept with the vote.", show_default=False)]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="At a terminal, do not ask before signing.")]

app = typer.Typer()


@command(app, Panel.ANSWERS)
async def approve(
    run: RunId,
    target: Target,
    node: NodeName = None,
    voter: Voter = None,
    comment: Comment = "",
    answers: Annotated[
        str | None, typer.Option(metavar="JSON", help="Answers to the approval's form, or @FILE.")
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Show what a run asks to have approved, and sign a vote for it."""
    given, person = json_value(answers, "--answers"), _person(target.home, voter)
    async with target.client() as mesh:
        asker, step = await _the_step(mesh, run, node, StepState.APPROVAL)
        _present(asker, step, None if yes else f"Approve as {person.name}?")
        await mesh.approve(asker.id, person, node=step.node, comment=comment, answers=given)
    _voted(asker, step, person, "approved", as_json)


@command(app, Panel.ANSWERS)
async def reject(
    run: RunId,
    target: Target,
    node: NodeName = None,
    voter: Voter = None,
    comment: Comment = "",
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Sign a vote against what a run asks to have approved. One rejection rejects."""
    person = _person(target.home, voter)
    async with target.client() as mesh:
        asker, step = await _the_step(mesh, run, node, StepState.APPROVAL)
        _present(asker, step, None if yes else f"Reject as {person.name}?")
        await mesh.reject(asker.id, person, node=step.node, comment=comment)
    _voted(asker, step, person, "rejected", as_json)


@command(app, Panel.ANSWERS)
async def send(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="Whose inbox.")],
    message: Annotated[str, typer.Argument(metavar="JSON", help="The message, or @FILE.")],
    target: Target,
    message_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="A second message with this id is dropped.")
    ] = None,
    clearance: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="No lower step takes it. Default: the lowest.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add a message to an agent's inbox, where it stays until an `inbox` node takes it."""
    body = json_value(message, "the message")
    async with target.client(create=True) as mesh:
        fresh = await mesh.send(agent, body, id=message_id, clearance=clearance)
    if as_json:
        output.emit({"agent": agent, "id": message_id, "sent": fresh})
    else:
        output.say(f"Sent to {agent}" if fresh else f"{message_id} was sent to {agent} before: not repeated")


@command(app, Panel.ANSWERS)
async def signal(
    target: Target,
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Or else give --correlation.")] = None,
    correlation: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Signal the live runs with this correlation key.")
    ] = None,
    message: Annotated[str | None, typer.Option(metavar="JSON", help="The message, or @FILE.")] = None,
    node: Annotated[str | None, typer.Option("--node", metavar="NODE", help=NODE_HELP)] = None,
    outcome: Annotated[str | None, typer.Option(metavar="NAME", help="One of the step's outcomes.")] = None,
    context: Annotated[str | None, typer.Option(metavar="JSON", help="It must match the step's.")] = None,
    signal_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="With --correlation: it reaches no run twice.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give a message to the `inbox` step of a run that waits on a link."""
    body, stated = json_value(message, "--message"), json_value(context, "--context")
    async with target.client() as mesh:
        if run is not None and correlation is None and signal_id is None:
            await mesh.signal(run, body, node, outcome, stated)
            outcomes = [Outcome(run, done=True)]
        elif run is None and correlation is not None:
            outcomes = await mesh.signal_all(
                correlation=correlation,
                message=body,
                node=node,
                outcome=outcome,
                context=stated,
                id=signal_id,
            )
        else:
            raise Invalid("give either the id of a run, or --correlation and perhaps --id")
    lines = (
        f"run {each.run}: {each.error or ('signalled' if each.done else 'skipped')}" for each in outcomes
    )
    output.answer(as_json, {"outcomes": outcomes}, *lines)
    bulk.exit_by(outcomes)


@command(app, Panel.ANSWERS)
async def incident(
    filters: Filters,
    target: Target,
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Or else give filters.")] = None,
    action: Annotated[Action | None, typer.Argument(metavar="[ACTION]", help=", ".join(Action))] = None,
    node: Annotated[str | None, typer.Option("--node", metavar="NODE", help=NODE_HELP)] = None,
    attempt: Annotated[
        int | None,
        typer.Option("--attempt", metavar="N", help="Only if the step is held after this attempt."),
    ] = None,
    supplied: Annotated[
        str | None,
        typer.Option("--output", metavar="JSON", help="For `supply`: the step's output, or @FILE."),
    ] = None,
    operator: By = None,
    yes: bulk.Yes = False,
    as_json: AsJson = False,
) -> None:
    """List the steps that are held for an operator or, given an action and a run or filters, resolve them."""
    if (
        action is None
        and run is not None
        and (run in list(Action) or (filters.where() and not RUN_ID.fullmatch(run)))
    ):
        if run not in list(Action):
            raise Invalid(f"{faults.quoted(run)} is not an action: {faults.choices(run, list(Action))}")
        action, run = Action(run), None
    if run is not None or action is not None:
        bulk.require_one(run, filters)
    if (action is Action.SUPPLY) != (supplied is not None):
        raise Invalid("`supply` and --output go together: `cellmesh incident RUN supply --output JSON`")
    given = json_value(supplied, "--output")
    async with target.client() as mesh:
        if action is None:
            _list([found async for found in _incidents(mesh, run, filters)], target, as_json)
            return
        if run is None:
            acting, arguments = (
                mesh.acting_for(operator),
                {"action": action.value, "node": node, "output": given, "attempt": attempt},
            )
            await bulk.finish(acting, Verb.RESOLVE, filters, yes, as_json, **arguments)
            return
        held, step = await _the_step(mesh, run, node, StepState.HELD)
        await mesh.resolve(
            held.id,
            action,
            node=step.node,
            output=given,
            attempt=attempt,
            incident=step.incident,
            operator=operator,
        )
    output.answer(
        as_json,
        {"run": held.id, "node": step.node, "action": action},
        f"Resolved {step.node} of run {held.id} with {action}",
    )


def _person(home: Home, name: str | None) -> Identity:
    if name is not None:
        return home.person_identity(name)
    folder = home.file(Purpose.PERSON, "anyone", ".key").parent
    names = sorted(unquote(key.stem) for key in folder.glob("*.key") if key.with_suffix(".cert").exists())
    if len(names) == 1:
        return home.person_identity(names[0])
    if names:
        raise Invalid(f"say who votes with --as: one of {', '.join(names[:MAX_CHOICES])}")
    raise Invalid(f"nobody in {home.path} can sign a vote: run `cellmesh enroll --person NAME --role ROLE`")


async def _steps(mesh: Client, run: str, state: StepState) -> AsyncIterator[tuple[Run, Step]]:
    """Of a run and of the children that it waits for: people know the run that they started."""
    family = [await mesh.get(run)]
    for member in family:
        for step in member.steps:
            if step.state is state:
                yield member, step
            elif step.child is not None:
                # The child may be on another mesh, or not made yet.
                with suppress(NotFound):
                    family.append(await mesh.get(step.child))


async def _the_step(mesh: Client, run: str, node: str | None, state: StepState) -> tuple[Run, Step]:
    steps = [found async for found in _steps(mesh, run, state)]
    named = [(each, step) for each, step in steps if node in (None, step.node, step.path[-1][0])]
    if node is not None:
        named = [(each, step) for each, step in named if each.id == run] or named
    if len(named) == 1:
        return named[0]
    choices = ", ".join(
        step.node if each.id == run else f"{step.node} of run {each.id}"
        for each, step in (named or steps)[:MAX_CHOICES]
    )
    what = "an approval" if state is StepState.APPROVAL else "an operator"
    if named:
        raise Invalid(f"several steps wait for {what}: name one of {choices}")
    if steps:
        raise Conflict(f"the run {run} does not wait for {what} at {node!r}, but at {choices}")
    status = (await mesh.get(run)).status
    raise Conflict(
        f"the run {run} does not wait for {what} (its status is {status}): see `cellmesh show {run}`"
    )


def _present(run: Run, step: Step, question: str | None) -> None:
    shown: dict[str, Json] = step.shown or {}
    output.note(f"{run.workflow}: {step.node} {step.why}")
    for key in ("title", "description", "show", "form"):
        if (value := shown.get(key)) is not None:
            first, *rest = value.splitlines() or [""] if isinstance(value, str) else output.pretty(value)
            output.note(f"  {key}: {first}", *(f"    {line}" for line in rest))
    if question is not None and sys.stdin.isatty():
        output.confirm(question)


def _voted(run: Run, step: Step, person: Identity, vote: str, as_json: bool) -> None:
    if as_json:
        output.emit(
            {"run": run.id, "node": step.node, "voter": person.name, "vote": vote, "shown": step.shown}
        )
    else:
        output.say(f"{person.name} {vote} {step.node} of run {run.id}")


async def _incidents(mesh: Client, run: str | None, filters: Filters) -> AsyncIterator[tuple[Run, Step]]:
    if run is not None:
        async for found in _steps(mesh, run, StepState.HELD):
            yield found
        return
    cursor = None
    while True:
        page = await mesh.incidents(**filters.where(), cursor=cursor)
        for held in page.runs:
            for step in held.steps:
                yield held, step
            if held.status is Status.HELD and held.error:
                output.note(f"The run {held.id} is held as a whole, until `cellmesh release`: {held.error}")
        if (cursor := page.cursor) is None:
            return


def _list(incidents: list[tuple[Run, Step]], target: Target, as_json: bool) -> None:
    header = ("run", "workflow", "node", "actions", "attempt", "error")
    rows = [
        (run.id, run.workflow, step.node, step.actions, step.attempt, step.why) for run, step in incidents
    ]
    if as_json:
        output.emit({"incidents": [dict(zip(header, row, strict=True)) for row in rows]})
    elif rows:
        output.table(header, [(*row[:3], ",".join(row[3]), str(row[4]), row[5]) for row in rows])
        output.note(
            f"Resolve one with: {shlex.join(['cellmesh', 'incident', 'RUN', 'ACTION', *target.flags()])}"
        )
    else:
        output.say("No open incidents")
