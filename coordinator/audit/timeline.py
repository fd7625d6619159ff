"""A journal folded into a timeline: what the audit report, `cellmesh show` and live progress all read."""

from collections import Counter, defaultdict, deque
from typing import Generic, Protocol, TypeAlias, TypeVar, assert_never

from msgspec import Struct

from cellmesh.coordinator.core.iterations import under
from cellmesh.coordinator.core.origin import Origin
from cellmesh.dsl.model import Workflow
from cellmesh.journal.reader import Entry
from cellmesh.journal.records import Kind, Path

MAX_RUNS = 50
MAX_ROWS = 500
"""Of each table. A longer run is checked in full, and the page says how much it leaves out."""

ENDINGS = (Kind.COMPLETED, Kind.FAILED, Kind.SKIPPED)
_STEP_STATES = frozenset({*ENDINGS, Kind.INTENT, Kind.FAULTED, Kind.HELD, Kind.OPERATOR})
_STOPS_RUNNING = frozenset({*ENDINGS, Kind.FAULTED, Kind.WAITING, Kind.HELD, Kind.CHILD})

Undoing: TypeAlias = dict[str, set[tuple[Kind, str | None]]]
"""For a node of the top graph, how its compensation and those inside it stand, as kinds and outcomes."""


class AnyEntry(Protocol):
    """A verified entry, the body of a stored one, or a client's view of one."""

    @property
    def kind(self) -> Kind: ...

    @property
    def path(self) -> Path: ...


E = TypeVar("E", bound=AnyEntry)


class Attempt(Struct, Generic[E]):
    intent: E
    placed: E | None = None
    closed: E | None = None


class Vote(Struct, Generic[E], frozen=True):
    entry: E
    waiting: E | None


class Timeline(Generic[E]):
    """Give `see` the entries of one run in order. Each list keeps at most `rows` of them."""

    def __init__(self, rows: int = MAX_ROWS) -> None:
        self._rows = rows
        self.counts: Counter[Kind] = Counter()
        self.latest: dict[str, E] = {}
        """For each node of the top graph, the last entry that changed its state."""
        self.running: dict[Path, None] = {}
        self.endings: deque[E] = deque(maxlen=rows)
        """The last steps that ended. The other lists keep their first rows."""
        self.attempts: list[Attempt[E]] = []
        self.votes: list[Vote[E]] = []
        self.events: list[E] = []
        self._open: dict[Path, Attempt[E]] = {}
        self._waits: dict[Path, E] = {}

    def see(self, entry: E) -> None:
        kind, path = entry.kind, entry.path
        self.counts[kind] += 1
        if len(path) == 1 and kind in _STEP_STATES:
            self.latest[path[0][0]] = entry
        if kind in _STOPS_RUNNING:
            self.running.pop(path, None)
        if kind in ENDINGS:
            self.endings.append(entry)
        if kind in EVENTS and len(self.events) < self._rows:
            self.events.append(entry)
        self._follow_attempt(entry)

    def _follow_attempt(self, entry: E) -> None:
        kind, path = entry.kind, entry.path
        if kind is Kind.INTENT and len(self.attempts) < self._rows:
            self._open[path] = Attempt(entry)
            self.attempts.append(self._open[path])
        elif kind is Kind.EXECUTING:
            self.running[path] = None
            if path in self._open:
                self._open[path].placed = entry
        elif kind in (Kind.COMPLETED, Kind.FAILED):
            self._waits.pop(path, None)
            if path in self._open:
                self._open.pop(path).closed = entry
        elif kind is Kind.WAITING:
            self._waits[path] = entry
        elif kind is Kind.VOTE and len(self.votes) < self._rows:
            self.votes.append(Vote(entry, self._waits.get(path)))


def event_text(kind: Kind) -> str | None:  # noqa: C901
    """The report's sentence for a takeover, or for what a person or another run did. None for the rest."""
    match kind:
        case Kind.TAKEOVER:
            return "The cell {coordinator} took over as coordinator"
        case Kind.MESSAGE:
            return "A message arrived for {step}"
        case Kind.HELD:
            return "{step} was held for an operator"
        case Kind.OPERATOR:
            return "{by} chose “{outcome}” for {step}"
        case Kind.VARIABLE:
            return "{by} set variables from outside the run"
        case Kind.CANCEL:
            return "{by} cancelled the run"
        case Kind.CHILD:
            return "{step} started the child run {run}"
        case Kind.CHILD_ENDED:
            return "The child run of {step} ended as {outcome}"
        case Kind.PAUSE:
            return "{by} paused the run"
        case Kind.RESUME:
            return "{by} resumed the run"
        case Kind.MIGRATE:
            return "{by} moved the run to another document"
        case Kind.SUBSTITUTES:
            return "The run was given mocks that take the place of its steps"
        case Kind.INTENT | Kind.EXECUTING | Kind.COMPLETED | Kind.FAILED | Kind.SKIPPED | Kind.FAULTED:
            return None
        case Kind.START | Kind.SEAL | Kind.TIMER | Kind.WAITING | Kind.VOTE | Kind.ZONE:
            return None
        case _:
            assert_never(kind)


EVENTS = {kind: text for kind in Kind if (text := event_text(kind))}


class AuditedRun(Timeline[Entry]):
    """The timeline of a run in a bundle, with the last document that it followed."""

    def __init__(self, run: str, workflow: Workflow, start: Entry) -> None:
        super().__init__()
        self.run, self.workflow, self.origin = run, workflow, Origin.of(start.record)
        self.start = self.last = start
        self.wakes = 0
        """The `takeover` entries of the cell that had the run already. They are in no list or count."""
        self.compensations: dict[Path, tuple[Kind, str | None]] = {}
        """By the path of the step that it undoes, the kind and outcome of each one's latest entry."""
        self.children: dict[str, Path] = {}
        """By child run, what the paths of the compensations that it leaves to this run begin with."""
        self._launches: Counter[Path] = Counter()
        self._coordinator = start.coordinator

    def see(self, entry: Entry) -> None:
        path = entry.path
        if entry.kind is Kind.CHILD and path:
            self._launches[path] += 1
            launch, child = self._launches[path], str((entry.record.detail or {}).get("run"))
            self.children[child] = path if launch == 1 else under(path, launch)
        elif entry.kind in _STEP_STATES and _is_compensation(path):
            self.compensations[path[:-1]] = entry.kind, entry.outcome
        if entry.kind is Kind.TAKEOVER and entry.coordinator == self._coordinator:
            self.wakes += 1
        else:
            super().see(entry)
        self._coordinator = entry.coordinator


def _is_compensation(path: Path) -> bool:
    """In a body, a node that is only named so follows an index."""
    return len(path) > 1 and path[-1][0] == "compensate" and path[-2][1] is None


class Timelines:
    """Those of a bundle's runs. Pass `see` to `verify` as its `observer`."""

    def __init__(self) -> None:
        self.by_run: dict[str, AuditedRun] = {}
        self.counts: Counter[Kind] = Counter()
        """Over all runs, also those past `MAX_RUNS`."""

    def see(self, run: str, workflow: Workflow, entry: Entry, effect: object = None) -> None:
        self.counts[entry.kind] += 1
        if entry.kind is Kind.START and len(self.by_run) < MAX_RUNS:
            self.by_run[run] = AuditedRun(run, workflow, entry)
        if timeline := self.by_run.get(run):
            timeline.last, timeline.workflow = entry, workflow
            timeline.see(entry)

    def undoing(self, timeline: AuditedRun) -> Undoing:
        """A child that completed has left its compensations to the runs above it."""
        found: Undoing = defaultdict(set)
        prefix: Path = ()
        for _ in self.by_run:  # The parents that a forged bundle names may form a circle.
            for path, state in timeline.compensations.items():
                if len(path) > len(prefix) and path[: len(prefix)] == prefix:
                    found[path[len(prefix)][0]].add(state)
            parent = timeline.origin.parent and self.by_run.get(timeline.origin.parent.run)
            if not parent or timeline.run not in parent.children:
                break
            prefix, timeline = (*parent.children[timeline.run], *prefix), parent
        return found
