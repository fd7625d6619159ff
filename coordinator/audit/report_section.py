"""The part of the report's page that tells of one run."""

from collections.abc import Iterator

import msgspec
from markupsafe import Markup

from cellmesh.coordinator.audit.drawing import drawing, step_state
from cellmesh.coordinator.audit.elements import join, labelled, left_out, moment, small, table, tag
from cellmesh.coordinator.audit.timeline import EVENTS, Attempt, AuditedRun, Undoing, Vote
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import Actor, AttemptDetail, MigrationDetail
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.core.requests import Action
from cellmesh.dsl.values import Json, NotJson, decode
from cellmesh.executors.details import ChildDetail, VoteDetail
from cellmesh.journal.reader import Entry
from cellmesh.journal.records import Kind, path_text

_SUBSTITUTED = {"mock": "None: a result from a mock file", "reused": "Reused from the earlier run"}
_NO_INITIATOR = "Whoever started it was not kept from voting in it."
_PASSED_DOWN = (Kind.CANCEL, Kind.PAUSE, Kind.RESUME, Kind.SUBSTITUTES)


def section(timeline: AuditedRun, undoing: Undoing, first: bool, passed: bool) -> Iterator[Markup]:
    origin, last = timeline.origin, timeline.last
    yield tag("h2", "The run: " if first else "Child run: ", timeline.workflow.name)
    if timeline.workflow.description:
        yield tag("p", timeline.workflow.description)
    if not passed:
        yield tag("p", tag("mark", "Not to be relied on", css="bad"), " This is what the record claims.")
    table_entry = next((each for each in timeline.events if each.kind is Kind.SUBSTITUTES), None)
    asked = details.read(table_entry, Actor) if table_entry and origin.rerun else Actor()
    sealed = last.kind is Kind.SEAL
    yield labelled(
        {
            "Result": tag("mark", last.outcome, css="good" if last.outcome == "completed" else "bad")
            if sealed
            else passed and tag("mark", "not ended", css="warn"),
            "Started": join(moment(timeline.start.time), " UTC"),
            "Ended": sealed and join(moment(last.time), " UTC"),
            "Mocked": origin.is_test and tag("mark", "a test, with mocks or a moved clock", css="warn"),
            "Rerun of": origin.rerun and tag("code", origin.rerun.run),
            "Started by": origin.initiator
            or join(
                tag("mark", "no initiator was named", css="warn"),
                " ",
                small(timeline.votes and _NO_INITIATOR),
            ),
            "Through": origin.caller,
            "Rerun by": ", ".join(origin.rerun_by) or asked.by,
            "Rerun through": asked.caller,
            "Label": origin.label,
            "Tenant": origin.tenant,
            "First coordinator": timeline.start.coordinator,
            "Run": tag("code", timeline.run),
            "Document fingerprint": tag("code", timeline.workflow.digest.hex()),
            "Migrated from": timeline.counts[Kind.MIGRATE]
            and join(origin.workflow, " ", tag("code", origin.digest.hex())),
        }
    )
    yield tag("h3", "The path taken")
    if (picture := drawing(timeline, undoing)) is None:
        yield tag("p", "This workflow has too many steps to draw.")
    else:
        yield tag("small", "Thick arrows were followed. Dashed arrows and boxes were not.")
        yield tag("div", picture, css="wide")
    if timeline.votes:
        yield tag("h3", "Who approved what")
        yield table(("Person", "Vote", "On what", "Proof", "When (UTC)"), map(_vote, timeline.votes))
        yield from left_out(len(timeline.votes), timeline.counts[Kind.VOTE])
    yield tag("h3", "Where each step ran")
    yield table(("Step", "Result", "Cell", "Evidence", "Began (UTC)"), map(_attempt, timeline.attempts))
    yield from left_out(len(timeline.attempts), timeline.counts[Kind.INTENT])
    yield tag("h3", "Takeovers and other events")
    if timeline.events:
        events = ((_event(each, origin), moment(each.time)) for each in timeline.events)
        yield table(("What happened", "When (UTC)"), events)
        yield from left_out(len(timeline.events), sum(timeline.counts[kind] for kind in EVENTS))
    else:
        yield tag("p", "None: one cell coordinated throughout, and no operator stepped in.")
    if timeline.wakes:
        times = "once" if timeline.wakes == 1 else f"{timeline.wakes:,} times"
        yield tag("p", small(f"The same cell took the run up again {times}, after a wait or a restart."))


def _payload(entry: Entry | None) -> dict[str, Json]:
    try:
        value = decode((entry and entry.record.payload) or b"null")
    except NotJson:
        return {}
    return value if isinstance(value, dict) else {}


def _plain(value: Json) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {_as_text(each)}" for name, each in value.items())
    return _as_text(value)


def _as_text(value: Json) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _vote(vote: Vote[Entry]) -> tuple[object, ...]:
    entry, asked, said = vote.entry, _payload(vote.waiting), _payload(vote.entry)
    detail = details.read(entry, VoteDetail)
    shown = [_plain(asked[key]) for key in ("description", "show") if asked.get(key) is not None]
    if vote.waiting is not None and vote.waiting.redacted:
        shown = ["What was shown is redacted"]
    remarks = [f"“{_plain(said[key])}”" for key in ("comment", "answers") if said.get(key)]
    return (
        join(detail.voter, tag("small", ", ".join(detail.roles))),
        join(
            tag("mark", entry.outcome, css="good" if entry.outcome == "approved" else "bad"), small(*remarks)
        ),
        join(_plain(asked.get("title") or path_text(entry.path)), small(*shown)),
        "Their own signature" if entry.prover else "The coordinator's word",
        moment(entry.time),
    )


def _attempt(attempt: Attempt[Entry]) -> tuple[object, ...]:
    intent, placed, closed = attempt.intent, attempt.placed, attempt.closed
    tone, words = step_state(closed or intent)
    if placed is None:
        cell, evidence = "", ""
    elif closed and (substitute := details.read(closed, AttemptDetail).substitute):
        cell, evidence = "", _SUBSTITUTED[substitute]
    elif placed.cell is None:
        cell, evidence = placed.coordinator, "A decision of the workflow"
    elif closed is None:
        cell, evidence = placed.cell, ""
    else:
        cell, evidence = (
            placed.cell,
            "The cell's signed receipt" if closed.prover else "The coordinator's word",
        )
    certified = closed and closed.prover
    if certified is None and placed is not None and cell == placed.coordinator:
        certified = placed.signer
    labels = []
    if certified and cell:
        held = (f"{label} {value}" for label, value in certified.topology.items())
        labels = [", ".join((*held, f"cleared for {certified.clearance}"))]
    code = closed and details.read(closed, AttemptDetail).code
    return (
        join(path_text(intent.path), small(intent.attempt > 1 and f"attempt {intent.attempt}")),
        tag("mark", words[:40], css=tone),
        join(cell, small(*labels)),
        join(evidence, small(code and f"Code {code}")),
        moment((placed or intent).time),
    )


def _event(entry: Entry, origin: Origin) -> Markup:
    actor, step = details.read(entry, Actor), path_text(entry.path)
    by = actor.by or actor.caller or (actor.user and f"The user {actor.user}") or "Someone who is not named"
    notes = []
    text, child = EVENTS[entry.kind], None
    if entry.kind is Kind.CHILD:
        started = details.read(entry, ChildDetail)
        child = f"on {started.remote}" if started.remote else started.run
    elif entry.kind is Kind.MIGRATE:
        moved = details.read(entry, MigrationDetail)
        notes = [f"From {moved.previous.hex()}", f"To {moved.digest.hex()}, named {moved.workflow}"]
    elif entry.kind is Kind.OPERATOR and entry.outcome == Action.SUPPLY:
        text, notes = "{by} supplied the output of {step}, which the step did not produce", [_value(entry)]
    elif entry.kind is Kind.VARIABLE:
        by, notes = f"The child run of {step}" if step else by, [_value(entry)]
    elif entry.kind is Kind.SUBSTITUTES and origin.rerun and not origin.mock:
        text = "{by} ran the run {run} again, reusing its results"
        child, notes = origin.rerun.run, [f"Anew from {origin.rerun.node}"] * bool(origin.rerun.node)
    if origin.parent is not None and entry.kind in _PASSED_DOWN and actor == Actor():
        by = "Its parent, or someone who is not named,"
    sentence = text.format(coordinator=entry.coordinator, step=step, outcome=entry.outcome, by=by, run=child)
    return join(sentence, small(*notes, actor.by and actor.caller and f"Through {actor.caller}"))


def _value(entry: Entry) -> str:
    """As JSON, so that 5 and "5" differ."""
    payload = entry.record.payload
    return "The value is redacted" if entry.redacted else (payload or b"null").decode(errors="replace")
