"""Telling a user how a run ended, or what it waits for and which command answers it."""

import json
import shlex
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from cellmesh.cell.client.errors import NotFound
from cellmesh.cell.client.views import Run, Step, StepState
from cellmesh.cli import output
from cellmesh.cli.client import Client
from cellmesh.coordinator.core.origin import Status

MAX_FAMILY = 20
"""Runs of one family that are looked into for what they wait for."""
MAX_DETAILS = 300
MAX_WAITS = 20
"""Waiting steps that are described."""


def summary(run: Run) -> dict[str, object]:
    marks = {"mock": True} if run.mock else {}
    ending = {"withheld": run.withheld} if run.withheld else {"output": run.output, "error": run.error}
    return {"run": run.id, "status": run.status, **ending, **marks}


def has_output(run: Run) -> bool:
    """One that completed has an error if its output was redacted or lost. Null would pass for a result."""
    return run.status is Status.COMPLETED and not (run.withheld or (run.error and run.output is None))


def standing(run: Run) -> str:
    return f"{run.status} (mocked)" if run.mock else run.status


def is_bad(run: Run) -> bool:
    return run.status.final and run.status is not Status.COMPLETED


def result(run: Run, as_json: bool, remark: str = "") -> None:
    """Only the output goes to standard output, so that it can be piped."""
    output.note(f"run {run.id} {'' if run.status.final else 'is '}{standing(run)}{remark}")
    if run.error:
        output.note(*(f"  {line}" for line in run.error.split("\n")))
    if count := run.tolerated_count:
        failures = "1 failure was" if count == 1 else f"{count:,} failures were"
        output.note(f"  {failures} tolerated: see `cellmesh show {run.id}`")
    if run.withheld:
        output.note(f"  only its status is shown: {run.withheld}")
    if as_json:
        output.emit(summary(run))
    elif has_output(run):
        output.say(*output.pretty(run.output))


async def waits(mesh: Client, run: Run) -> list[tuple[str, Step]]:
    """The steps of a run and of its children that no cell is working on, each with its run."""
    found: list[tuple[str, Step]] = []
    pending, room = deque([run]), MAX_FAMILY
    while pending:
        member = pending.popleft()
        for step in member.steps:
            if step.state not in (StepState.RUNNING, StepState.QUEUED):
                found.append((member.id, step))
            if step.child is not None and room > 0:
                room -= 1
                # A child may be on another mesh, or not made yet.
                with suppress(NotFound):
                    pending.append(await mesh.get(step.child))
    return found


def describe(run: str, step: Step, flags: Sequence[str]) -> list[str]:
    timeout = step.deadline is not None and step.state is not StepState.SLEEPING
    until = f" (times out at {output.when(step.deadline)})" if timeout and step.deadline else ""
    held = "is held: " if step.state is StepState.HELD else ""
    child = "" if step.child_status is None else f", whose status is {step.child_status}"
    lines = [f"{step.node}: {held}{step.why}{child}{until}"]
    if (beat := step.heartbeat) is not None:
        details = "" if beat.details is None else f": {json.dumps(beat.details, ensure_ascii=False)}"
        shown = details if len(details) <= MAX_DETAILS else f"{details[:MAX_DETAILS]}..."
        lines.append(f"  last heartbeat at {output.when(beat.time)}, in attempt {beat.attempt}{shown}")
    return lines + [f"  {shlex.join(['cellmesh', *words])}" for words in _answers(run, step, flags)]


def describe_all(steps: Sequence[tuple[str, Step]], flags: Sequence[str]) -> list[str]:
    lines = [line for run, step in steps[:MAX_WAITS] for line in describe(run, step, flags)]
    return lines + ([f"and {len(steps) - MAX_WAITS:,} more"] if len(steps) > MAX_WAITS else [])


def _answers(run: str, step: Step, flags: Sequence[str]) -> list[list[str]]:
    match step.state:
        case StepState.APPROVAL:
            return [[verb, run, step.node, "--as", "PERSON", *flags] for verb in ("approve", "reject")]
        case StepState.PAUSED:
            return [["pause", run, "--lift", *flags]]
        case StepState.HELD:
            more = {"supply": ["--output", "JSON"]}
            return [
                ["incident", run, act, "--node", step.node, *more.get(act, ()), *flags]
                for act in step.actions
            ]
        case StepState.MESSAGE if step.agent is not None and step.agent.startswith("-"):
            return [["send", *flags, "--", step.agent, "JSON"]]
        case StepState.MESSAGE if step.agent is not None:
            return [["send", step.agent, "JSON", *flags]]
    return []
