"""Whether children are the runs that their parents say they are."""

from dataclasses import dataclass

import msgspec

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import ChildNews
from cellmesh.coordinator.core.origin import Ending, Origin, Parent
from cellmesh.dsl.model import Placement, Workflow
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.details import ChildDetail
from cellmesh.journal.reader import Entry


@dataclass(frozen=True, slots=True)
class Outside:
    """What a parent can know of a run."""

    workflow: Workflow
    origin: Origin
    input: bytes | None
    """None if it is redacted."""
    seal: Entry | None


@dataclass(slots=True)
class Launch:
    """A child, as its parent's journal tells of it."""

    parent: str
    origin: Origin
    """The parent's."""
    entry: Entry
    input: bytes | None
    inherited: list[Placement]
    """One, unless redaction leaves it open which node of the same id started the child."""
    ended: Entry | None = None

    @property
    def detail(self) -> ChildDetail:
        return details.read(self.entry, ChildDetail)

    @property
    def seq(self) -> int:
        return (self.ended or self.entry).seq

    @property
    def news(self) -> ChildNews:
        """What the parent recorded with the child's ending."""
        return ChildNews() if self.ended is None else details.read(self.ended, ChildNews)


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
        "label": redacted or theirs.label == detail.label,
        "correlation key": redacted or theirs.correlation == detail.correlation,
        "input": redacted or _same(launch.input or b"", child.input or b""),
    }
    wrong = next((name for name, holds in agreed.items() if not holds), None)
    return wrong and f"the child's {wrong} is not the one that entry {launch.entry.seq} gave it"


def ending_objection(launch: Launch, child: Outside) -> str | None:
    if (ended := launch.ended) is None:
        return None
    if (seal := child.seal) is None:
        return "it says that its child has ended, but the child's journal has no seal"
    if launch.news.seal != seal.hash:
        return "the child's seal is not the one that it recorded"
    if ended.outcome != seal.outcome:
        return f"it says that its child ended as {ended.outcome}, but the child ended as {seal.outcome}"
    told, sealed = ended.record.payload, seal.record.payload
    if told is None or sealed is None:
        return None
    if launch.detail.remote is not None:
        # Only the output crosses from another mesh: its compensations and error text are its own.
        told, sealed = _output(told), _output(sealed)
    return None if _same(told, sealed) else "the child's result is not the one that it recorded"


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
    return None if _spelt(given) == _spelt(decode(child.input)) else "the child was started with other input"


def _output(ending: bytes) -> bytes:
    return _spelt(msgspec.convert(decode(ending), Ending).output)


def _same(one: bytes, other: bytes) -> bool:
    return one == other or _spelt(decode(one)) == _spelt(decode(other))


def _spelt(value: Json) -> bytes:
    """Compared as text, since Python takes `true` for 1."""
    return msgspec.json.encode(value, order="sorted")
