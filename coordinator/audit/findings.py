"""What an audit reports."""

from enum import Enum, StrEnum
from typing import assert_never

from msgspec import Struct

from cellmesh.journal.records import Kind
from cellmesh.journal.verify import Problem, RunReport, Verdict


class Rule(StrEnum):
    """The rules that replay adds to those of the journal's reader."""

    DOCUMENT = "document"
    SCHEMA = "schema"
    DETAIL = "detail"
    DECISION = "decision"
    VOTE = "vote"
    QUORUM = "quorum"
    PLACEMENT = "placement"
    CODE = "code"
    COORDINATOR = "coordinator"
    TIMER = "timer"
    CHILD = "child"
    MIGRATION = "migration"
    TIME = "time"


class Word(Enum):
    """What only the coordinator signed, and nothing else in a bundle can confirm."""

    CLOCK = "the time of every entry"
    ORIGIN = "the input, the tenant, and who started the run"
    PUBLISHED = "that an admin published the document, which lets it declassify data"
    PARENT = "what the run took over from its parent, which is not in the bundle"
    RESULT = "the results of steps that the coordinator ran itself"
    LOSS = "that an attempt was lost or cut short, with no receipt from its cell"
    VOTE = "the name, roles and proof of identity of a voter who did not sign"
    MESSAGE = "the messages that arrived, and that none was held back"
    OPERATOR = "what an operator did about an incident, and when the run was paused"
    MIGRATE = "who moved the run to another document, and that they were an admin"
    ZONE = "rules of a time zone that are not those installed here"
    VARIABLE = "variables that were set from outside"
    CANCEL = "that someone cancelled the run"
    LATE = "that it was too busy to act on a deadline in time"
    MOCK = "the mocks that took the place of effects"
    REUSED = "that the results which a rerun reused are those of the earlier run"
    REMOTE = "how a child run on another mesh ended"


class Reliance(Struct, frozen=True):
    run: str
    about: str
    """The name of a `Word`, in lower case."""
    text: str
    entries: tuple[int, ...]


class Unchecked(Struct, frozen=True):
    """A decision that was not derived again, because a payload before it is redacted."""

    run: str
    seq: int
    kind: Kind
    node: str
    outcome: str | None


class Remote(Struct, frozen=True):
    """A child run on another mesh."""

    parent: str
    seq: int
    """The parent's `child_ended` entry, or its `child` entry until then."""
    remote: str
    mesh: str | None
    run: str | None
    followed: bool


class Report(Struct, frozen=True):
    """What `verify` found: its `verdict`, the first `problem`, and what it could not check."""

    verdict: Verdict
    mesh: str
    anchored: bool
    """Every run of the report has its place in a signed checkpoint of its mesh's ledger."""
    runs: tuple[RunReport, ...]
    """Those that passed every check: the run, its children, then the remote children that were followed."""
    problem: Problem | None
    on_word: tuple[Reliance, ...]
    unchecked: tuple[Unchecked, ...]
    remotes: tuple[Remote, ...]
    absent: tuple[str, ...]
    """Local children that have not ended and are not in the bundle."""


def decision_text(kind: Kind) -> str | None:
    """What the core decided in an entry of this kind. None for a kind that records no decision."""
    match kind:
        case Kind.INTENT:
            return "To begin it, and with what"
        case Kind.SKIPPED:
            return "To skip it"
        case Kind.COMPLETED | Kind.FAILED | Kind.SEAL:
            return "How it ended"
        case Kind.FAULTED:
            return "That a formula after it failed"
        case Kind.CHILD:
            return "To start a child run"
        case Kind.HELD:
            return "To hold it"
        case Kind.TIMER:
            return "That its time was up"
        case (
            Kind.START | Kind.EXECUTING | Kind.WAITING | Kind.VOTE | Kind.MESSAGE | Kind.CHILD_ENDED
            | Kind.OPERATOR | Kind.PAUSE | Kind.RESUME | Kind.SUBSTITUTES | Kind.VARIABLE | Kind.CANCEL
            | Kind.TAKEOVER | Kind.MIGRATE | Kind.ZONE
        ):  # fmt: skip
            return None
        case _:
            assert_never(kind)
