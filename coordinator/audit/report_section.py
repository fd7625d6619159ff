"""The part of the report's page that tells of one run."""

from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec
from markupsafe import Markup

from cellmesh.coordinator.audit.drawing import drawing, step_state
from cellmesh.coordinator.audit.elements import join, table, tag
from cellmesh.coordinator.audit.timeline import EVENTS, Attempt, AuditedRun, Vote
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import Actor, AttemptDetail, MigrationDetail
from cellmesh.dsl.values import Json, NotJson, decode
from cellmesh.executors.details import ChildDetail, VoteDetail
from cellmesh.journal.reader import Entry
from cellmesh.journal.records import Kind, path_text

_SUBSTITUTED = {"mock": "None: a result from a mock file", "reused": "Reused from the earlier run"}


def section(timeline: AuditedRun, first: bool, passed: bool) -> Iterator[Markup]:
    origin, last = timeline.origin, timeline.last
    yield tag("h2", "The run: " if first else "Child run: ", timeline.workflow.name)
    if timeline.workflow.description:
        yield tag("p", timeline.workflow.description)
    if not passed:
        yield tag("p", tag("mark", "Not to be relied on", css="bad"), " This is what the record claims.")
    table_entry = next((each for each in timeline.events if each.kind is Kind.SUBSTITUTES), None)
    asked = details.read(table_entry, Actor) if table_entry and origin.rerun else Actor()
    sealed = last.kind is Kind.SEAL
    yield _facts(
        {
            "Result": tag("mark", last.outcome, css="good" if last.outcome == "completed" else "bad")
            if sealed
            else passed and tag("mark", "not ended", css="warn"),
            "Started": join(_time(timeline.start.time), " UTC"),
            "Ended": sealed and join(_time(last.time), " UTC"),
            "Mocked": origin.is_test and tag("mark", "a test, with mocks or a moved clock", css="warn"),
            "Rerun of": origin.rerun and tag("code", origin.rerun.run),
            "Started by": origin.initiator,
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
    if (picture := drawing(timeline)) is None:
        yield tag("p", "This workflow has too many steps to draw.")
    else:
        yield tag("small", "Thick arrows were followed. Dashed arrows and boxes were not.")
        yield tag("div", picture, css="wide")
    if timeline.votes:
        yield tag("h3", "Who approved what")
        yield table(("Person", "Vote", "On what", "Proof", "When (UTC)"), map(_vote, timeline.votes))
        yield from _cut(len(timeline.votes), timeline.counts[Kind.VOTE])
    yield tag("h3", "Where each step ran")
    yield table(("Step", "Result", "Cell", "Evidence", "Began (UTC)"), map(_attempt, timeline.attempts))
    yield from _cut(len(timeline.attempts), timeline.counts[Kind.INTENT])
    yield tag("h3", "Takeovers and other events")
    if timeline.events:
        yield table(
            ("What happened", "When (UTC)"), ((_event(each), _time(each.time)) for each in timeline.events)
        )
        yield from _cut(len(timeline.events), sum(timeline.counts[kind] for kind in EVENTS))
    else:
        yield tag("p", "None: one cell coordinated throughout, and no operator stepped in.")


def _facts(pairs: dict[str, object]) -> Markup:
    return tag("dl", *(join(tag("dt", name), tag("dd", value)) for name, value in pairs.items() if value))


def _time(milliseconds: int) -> str:
    try:
        return tag("time", f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%d %H:%M:%S}")
    except (ValueError, OverflowError, OSError):
        return "after the year 9999"


def _cut(shown: int, total: int) -> Iterator[Markup]:
    if total > shown:
        yield tag("p", tag("small", f"These are the first {shown:,} of {total:,}. All were checked."))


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
            tag("mark", entry.outcome, css="good" if entry.outcome == "approved" else "bad"), *_small(remarks)
        ),
        join(_plain(asked.get("title") or path_text(entry.path)), *_small(shown)),
        "Their own signature" if entry.prover else "The coordinator's word",
        _time(entry.time),
    )


def _small(lines: list[str]) -> Iterator[Markup]:
    return (tag("small", line) for line in lines)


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
    return (
        join(path_text(intent.path), *_small([f"attempt {intent.attempt}"] * (intent.attempt > 1))),
        tag("mark", words[:40], css=tone),
        join(cell, *_small(labels)),
        evidence,
        _time((placed or intent).time),
    )


def _event(entry: Entry) -> str:
    child = details.read(entry, ChildDetail) if entry.kind is Kind.CHILD else None
    moved = details.read(entry, MigrationDetail) if entry.kind is Kind.MIGRATE else None
    return EVENTS[entry.kind].format(
        document=moved and f"{moved.workflow}, with the fingerprint {moved.digest.hex()}",
        coordinator=entry.coordinator,
        step=path_text(entry.path),
        outcome=entry.outcome,
        by=details.read(entry, Actor).by or (moved and moved.caller) or "An operator",
        run=child and (f"on {child.remote}" if child.remote else child.run),
    )
