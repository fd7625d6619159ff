"""Whether children are the runs that their parents say they are.

Payloads are compared by fingerprint, since those of all the children would not fit in memory.
"""

from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import ChildNews
from cellmesh.coordinator.core.origin import Ending, Origin, Parent
from cellmesh.dsl.model import Placement, Workflow
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.details import ChildDetail
from cellmesh.journal.encoding import digest
from cellmesh.journal.reader import Entry


@dataclass(frozen=True, slots=True)
class End:
    """A seal, or a parent's record of one. The fingerprints are None if it is redacted."""

    entry: Entry
    result: bytes | None
    output: bytes | None

    @staticmethod
    def of(entry: Entry) -> "End":
        if (payload := entry.record.payload) is None:
            return End(entry, None, None)
        result = decode(payload)
        return End(bare(entry), fingerprint(result), fingerprint(msgspec.convert(result, Ending).output))


@dataclass(frozen=True, slots=True)
class Outside:
    """What a parent can know of a run."""

    workflow: Workflow
    origin: Origin
    input: bytes | None
    """Its fingerprint. None if it is redacted."""
    seal: End | None


@dataclass(slots=True)
class Launch:
    """A child, as its parent's journal tells of it."""

    parent: str
    origin: Origin
    """The parent's."""
    entry: Entry
    input: bytes | None
    """Its fingerprint. For a remote child the JSON itself, to which that mesh adds defaults."""
    inherited: list[Placement]
    """One, unless redaction leaves it open which node of the same id started the child."""
    ended: End | None = None

    @property
    def detail(self) -> ChildDetail:
        return details.read(self.entry, ChildDetail)

    @property
    def seq(self) -> int:
        return (self.entry if self.ended is None else self.ended.entry).seq

    @property
    def news(self) -> ChildNews:
        """What the parent recorded with the child's ending."""
        return ChildNews() if self.ended is None else details.read(self.ended.entry, ChildNews)


def start_objection(launch: Launch, child: Outside) -> str | None:
    detail, ours, theirs = launch.detail, launch.origin, child.origin
    followed, redacted = tuple(detail.live_variables), launch.input is None or child.input is None
    agreed = {
        "document": theirs.digest == detail.digest,
        "parent": theirs.parent == Parent(launch.parent, launch.entry.path, launch.entry.attempt, followed),
        "format": theirs.format == ours.format,
        "tenant": theirs.tenant == ours.tenant,
        "caller": theirs.caller == ours.caller,
        "initiator": theirs.initiator == detail.initiator,
        "list of who reran it": theirs.rerun_by == tuple(detail.rerun_by),
        "claim to be published": theirs.published == ours.published,
        "mark of a mocked run": (theirs.mock, theirs.moved_clock) == (ours.mock, ours.moved_clock),
        "earlier run": theirs.rerun == ours.rerun,
        "inherited placement": theirs.inherited in launch.inherited,
        "budget": theirs.budget == detail.budget,
        "label": redacted or theirs.label == detail.label,
        "correlation key": redacted or theirs.correlation == detail.correlation,
        "input": redacted or launch.input == child.input,
    }
    wrong = next((name for name, holds in agreed.items() if not holds), None)
    return wrong and f"the child's {wrong} is not the one that entry {launch.entry.seq} gave it"


def ending_objection(launch: Launch, child: Outside) -> str | None:
    if (ended := launch.ended) is None:
        return None
    if (seal := child.seal) is None:
        return "it says that its child has ended, but the child's journal has no seal"
    if launch.news.seal != seal.entry.hash:
        return "the child's seal is not the one that it recorded"
    if (said := ended.entry.outcome) != seal.entry.outcome:
        return f"it says that its child ended as {said}, but the child ended as {seal.entry.outcome}"
    # Only the output crosses from another mesh: its compensations and error text are its own.
    told, sealed = (
        (ended.result, seal.result) if launch.detail.remote is None else (ended.output, seal.output)
    )
    agree = told is None or sealed is None or told == sealed
    return None if agree else "the child's result is not the one that it recorded"


def remote_start_objection(launch: Launch, child: Outside) -> str | None:
    """The other mesh chooses the tenant and the version of the document, and fills in defaults."""
    named = launch.detail.workflow or child.origin.workflow
    if named != child.origin.workflow:
        return f"it asked for the workflow {named!r}, but the child ran {child.origin.workflow!r}"
    if launch.input is None or child.input is None:
        return None
    given = decode(launch.input)
    given = {} if given is None else given
    if child.workflow.inputs is not None:
        given = child.workflow.inputs.with_defaults(given)
    return None if fingerprint(given) == child.input else "the child was started with other input"


def bare(entry: Entry) -> Entry:
    return replace(entry, record=replace(entry.record, payload=None, objects=()))


def fingerprint(value: Json) -> bytes:
    """Of its text, since Python takes `true` for 1."""
    return digest(msgspec.json.encode(value, order="sorted"))
