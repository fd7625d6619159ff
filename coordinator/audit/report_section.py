"""The part of the report's page that tells of one run."""

from collections.abc import Iterator

import msgspec

from cellmesh.coordinator.audit.drawing import drawing, standing
from cellmesh.coordinator.audit.markup import Html, facts, join, moment, table, tag
from cellmesh.coordinator.audit.timeline import EVENTS, Attempt, Timeline, Vote
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import Actor, AttemptDetail
from cellmesh.dsl.values import Json, NotJson, decode
from cellmesh.executors.details import ChildDetail, VoteDetail
from cellmesh.journal.reader import Entry
from cellmesh.journal.records import Kind, path_text

_HAPPENED = {
    Kind.TAKEOVER: "The cell {coordinator} took over as coordinator",
    Kind.MESSAGE: "A message arrived for {step}",
    Kind.HELD: "{step} was held for an operator",
    Kind.OPERATOR: "{by} chose “{outcome}” for {step}",
    Kind.VARIABLE: "Variables were set from outside the run",
    Kind.CANCEL: "The run was cancelled",
    Kind.CHILD: "{step} started the child run {run}",
    Kind.CHILD_ENDED: "The child run of {step} ended as {outcome}",
    Kind.PAUSE: "{by} paused the run",
    Kind.RESUME: "{by} resumed the run",
    Kind.SUBSTITUTES: "The run was given results that take the place of its steps",
}
_SUBSTITUTED = {"mock": "None: a stand-in from a mock file", "reused": "Reused from the earlier run"}


def section(timeline: Timeline, first: bool, passed: bool) -> Iterator[Html]:
    origin, last = timeline.origin, timeline.last
    yield tag("h2", "The run: " if first else "Child run: ", origin.workflow)
    if timeline.workflow.description:
        yield tag("p", timeline.workflow.description)
    if not passed:
        yield tag("p", tag("mark", "Not to be relied on", css="bad"), " This is what the record claims.")
    table_entry = next((each for each in timeline.events if each.kind is Kind.SUBSTITUTES), None)
    asked = details.read(table_entry, Actor) if table_entry and origin.rerun else Actor()
    sealed = last.kind is Kind.SEAL
    yield facts(
        {
            "Result": tag("mark", last.outcome, css="good" if last.outcome == "completed" else "bad")
            if sealed
            else passed and tag("mark", "not ended", css="warn"),
            "Started": join(moment(timeline.start.time), " UTC"),
            "Ended": sealed and join(moment(last.time), " UTC"),
            "Mocked": origin.mock and tag("mark", "no effect was performed", css="warn"),
            "Rerun of": origin.rerun and tag("code", origin.rerun.run),
            "Started by": origin.initiator,
            "Through": origin.caller,
            "Rerun by": ", ".join(origin.rerun_by) or asked.by,
            "Rerun through": asked.caller,
            "Label": origin.label,
            "Tenant": origin.tenant,
            "First coordinator": timeline.start.coordinator,
            "Run": tag("code", timeline.run),
            "Document fingerprint": tag("code", origin.digest.hex()),
        }
    )
    yield tag("h3", "The path taken")
    if (picture := drawing(timeline)) is None:
        yield tag("p", "This workflow has too many steps to draw.")
    else:
        yield tag("small", "Thick arrows were followed. Dashed arrows and boxes were not.")
        yield tag("div", Html(picture), css="wide")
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
            ("What happened", "When (UTC)"), ((_event(each), moment(each.time)) for each in timeline.events)
        )
        yield from _cut(len(timeline.events), sum(timeline.counts[kind] for kind in EVENTS))
    else:
        yield tag("p", "None: one cell coordinated throughout, and no operator stepped in.")


def _cut(shown: int, total: int) -> Iterator[Html]:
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
        return "; ".join(f"{name}: {_spelt(each)}" for name, each in value.items())
    return _spelt(value)


def _spelt(value: Json) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _vote(vote: Vote) -> tuple[object, ...]:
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
        moment(entry.time),
    )


def _small(lines: list[str]) -> Iterator[Html]:
    return (tag("small", line) for line in lines)


def _attempt(attempt: Attempt) -> tuple[object, ...]:
    intent, placed, closed = attempt.intent, attempt.placed, attempt.closed
    tone, words = standing(closed or intent)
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
        moment((placed or intent).time),
    )


def _event(entry: Entry) -> str:
    child = details.read(entry, ChildDetail) if entry.kind is Kind.CHILD else None
    return _HAPPENED[entry.kind].format(
        coordinator=entry.coordinator,
        step=path_text(entry.path),
        outcome=entry.outcome,
        by=details.read(entry, Actor).by or "An operator",
        run=child and (f"on {child.remote}" if child.remote else child.run),
    )
