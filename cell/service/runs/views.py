"""Runs, steps and entries as clients see them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any, assert_never

from msgspec.structs import replace

from cellmesh.cell.client.views import Entry, Run, Step, StepState
from cellmesh.cell.service.calls import Call
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import AttemptDetail, TimerKind
from cellmesh.coordinator.core.origin import Ending, Status
from cellmesh.coordinator.core.requests import (
    ChildRequest,
    EffectRequest,
    Incident,
    RemoteChildRequest,
    Request,
    WaitRequest,
    remote_child_text,
)
from cellmesh.coordinator.runs import attributes, room
from cellmesh.coordinator.runs.attributes import Attributes
from cellmesh.coordinator.runs.loading import Loaded
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.executors.details import ApprovalWait
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Locked
from cellmesh.journal.entries import Body
from cellmesh.journal.records import path_text
from cellmesh.placement.ladder import Candidate, choose

MAX_STEPS = 1000
"""Live steps that a view of a run lists."""


def moment(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


async def run_view(
    call: Call, summary: Summary, ending: Ending | None = None, steps: Sequence[Step] = ()
) -> Run:
    if withheld := call.withheld(summary):
        ending, steps = None, ()
    (initiator, rerun_by), labels = call.people(summary), await call.labels(summary)
    found = await attributes_of(call, summary)
    return Run(
        id=summary.id,
        workflow=summary.workflow,
        status=summary.status,
        ending=summary.ending,
        started=moment(summary.started),
        ended=None if summary.ended is None else moment(summary.ended),
        output=ending and ending.output,
        error=ending.error if ending else summary.hold or (room.HELD if summary.throttled else None),
        label=labels.label,
        correlation=labels.correlation,
        attributes=dict(found.values),
        attribute_faults=dict(found.faults),
        caller=summary.caller,
        initiator=initiator,
        parent=summary.parent,
        mock=summary.mock,
        rerun_of=summary.rerun_of,
        rerun_by=rerun_by,
        migrations=summary.migrations,
        steps=tuple(steps),
        tolerated=ending.tolerated if ending else (),
        tolerated_count=ending.tolerated_count if ending else 0,
        usage=ending.usage if ending else {},
        withheld=withheld,
    )


async def attributes_of(call: Call, run: Summary) -> Attributes:
    """None of a run whose payloads are withheld, or damaged."""
    if run.attributes is not None and not call.withheld(run):
        with suppress(Locked, Malformed):
            return await attributes.read(call.storage, run)
    return attributes.NONE


def entry_view(body: Body, coordinator: str, with_initiators: bool) -> Entry:
    detail, code = body.detail, None
    if detail and "code" in detail:
        code = details.read(body, AttemptDetail).code
        detail = {key: value for key, value in detail.items() if key != "code"} or None
    if detail and not with_initiators:
        detail = {key: value for key, value in detail.items() if key not in ("initiator", "rerun_by")}
    return Entry(
        seq=body.seq,
        kind=body.kind,
        time=moment(body.time),
        node=path_text(body.path) or None,
        path=body.path,
        attempt=body.attempt or None,
        cell=body.cell or coordinator,
        epoch=body.epoch,
        outcome=body.outcome,
        input_hash=body.input_hash.hex() if body.input_hash else None,
        output_hash=body.output_hash.hex() if body.output_hash else None,
        detail=_textual(detail),
        code=code,
    )


def _textual(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _textual(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_textual(item) for item in value]
    return value.hex() if isinstance(value, bytes) else value


def steps_of(
    loaded: Loaded,
    cells: Sequence[Candidate],
    levels: Sequence[str],
    children: Mapping[str, Status],
    handles: bool,
    limited: Mapping[int, str],
) -> list[Step]:
    """Those that need a person come first. `limited` says, by request, which limit a step waits for."""
    run = loaded.run
    requests = sorted(run.requests(), key=lambda request: isinstance(request, EffectRequest))[:MAX_STEPS]
    steps = []
    for request in requests:
        due = run.deadline(request.path)
        if isinstance(request, EffectRequest) and request.placed and request.supervision.timeout:
            due = request.placed.time + request.supervision.timeout  # At the earliest: its cell times it.
        place: dict[str, Any] = {
            "node": path_text(request.path),
            "path": request.path,
            "attempt": request.attempt,
        }
        deadline = None if due is None else moment(due)
        step = Step(**place, deadline=deadline, **_standing(request, loaded, cells, levels))
        if step.state is StepState.QUEUED:
            step = replace(step, why=limited.get(request.id, step.why))
        elif isinstance(request, ChildRequest | RemoteChildRequest) and request.detail.run in children:
            step = replace(step, child_status=children[request.detail.run])
        elif handles and isinstance(request, WaitRequest) and request.subscription is None:
            step = replace(step, handle=run.handle(request.path))
        steps.append(step)
    for path in islice(run.deferred(), MAX_STEPS - len(steps)):
        why = "waits for the run to be resumed"
        steps.append(Step(node=path_text(path), path=path, attempt=0, state=StepState.PAUSED, why=why))
    for path in islice(run.unfunded(), MAX_STEPS - len(steps)):
        why = "waits for its share of a budget, which other requests or child runs have reserved"
        steps.append(Step(node=path_text(path), path=path, attempt=0, state=StepState.QUEUED, why=why))
    for timer in run.timers():
        if timer.kind in (TimerKind.DELAY, TimerKind.BACKOFF, TimerKind.SLEEP) and len(steps) < MAX_STEPS:
            until = moment(timer.deadline)
            why = f"{timer.kind} until {until:%Y-%m-%d %H:%M:%S} UTC"
            place = {"node": path_text(timer.path), "path": timer.path, "attempt": timer.attempt}
            steps.append(Step(**place, state=StepState.SLEEPING, why=why, deadline=until))
    return steps


def _standing(
    request: Request, loaded: Loaded, cells: Sequence[Candidate], levels: Sequence[str]
) -> dict[str, Any]:
    match request:
        case EffectRequest():
            if (placed := request.placed) is not None:
                return {
                    "state": StepState.RUNNING,
                    "why": f"was started on {placed.cell}",
                    "cell": placed.cell,
                }
            need, origin = (
                loaded.run.need(request),
                loaded.run.origin,
            )
            choice = choose(need.asked_by(origin.tenant, origin.workflow), cells, levels)
            if choice.ranked:
                return {"state": StepState.QUEUED, "why": "waits for a free slot"}
            return {"state": StepState.UNPLACED, "why": choice.summary()}
        case RemoteChildRequest():
            doing = "cancels" if request.stopping else "waits for"
            there = {"remote": request.remote, "remote_run": request.remote_run}
            child = remote_child_text(request.detail, request.remote, request.remote_run)
            return {"state": StepState.CHILD, "why": f"{doing} {child}", **there}
        case ChildRequest():
            return {
                "state": StepState.CHILD,
                "why": f"waits for the child run {request.detail.run}",
                "child": request.detail.run,
            }
        case Incident():
            why = request.cause.error
            if loaded.run.may_have_acted(request) and "may have taken effect" not in why:
                why += " (the step may have taken effect: look whether it did before you retry it)"
            return {
                "state": StepState.HELD,
                "why": why,
                "actions": tuple(map(str, request.actions)),
                "incident": request.id,
            }
        case WaitRequest() as wait:
            state = StepState.APPROVAL if isinstance(wait.detail, ApprovalWait) else StepState.MESSAGE
            agent = wait.subscription.agent if wait.subscription else None
            return {"state": state, "why": awaited(request), "shown": wait.shown, "agent": agent}
        case _:
            assert_never(request)


def awaited(wait: WaitRequest) -> str:
    if isinstance(wait.detail, ApprovalWait):
        return f"waits for {wait.detail.quorum} of {', '.join(wait.detail.approvers)} to approve"
    return f"waits for a message to {wait.subscription.agent}" if wait.subscription else "waits for a signal"
