"""What happened in a run, gathered entry by entry for the page that people read."""

from collections import Counter
from dataclasses import dataclass, field

from cellmesh.coordinator.core.origin import Origin
from cellmesh.dsl.model import Workflow
from cellmesh.journal.reader import Entry
from cellmesh.journal.records import Kind, Path

MAX_RUNS = 50
MAX_ROWS = 500
"""Of each table. A longer run is checked in full, and the page says how much it leaves out."""


@dataclass(slots=True)
class Attempt:
    intent: Entry
    placed: Entry | None = None
    closed: Entry | None = None


@dataclass(frozen=True, slots=True)
class Vote:
    entry: Entry
    waiting: Entry | None


@dataclass(slots=True)
class Timeline:
    run: str
    workflow: Workflow
    origin: Origin
    start: Entry
    last: Entry
    counts: Counter[Kind] = field(default_factory=Counter)
    latest: dict[str, Entry] = field(default_factory=dict)
    """For each node of the top graph, the last entry that says how it stands."""
    attempts: list[Attempt] = field(default_factory=list)
    votes: list[Vote] = field(default_factory=list)
    events: list[Entry] = field(default_factory=list)
    """Takeovers, and what people and other runs did to this one."""
    _open: dict[Path, Attempt] = field(default_factory=dict)
    _waits: dict[Path, Entry] = field(default_factory=dict)

    def see(self, entry: Entry) -> None:
        kind, path = entry.kind, entry.path
        self.last = entry
        self.counts[kind] += 1
        if len(path) == 1 and kind in _STANDINGS:
            self.latest[path[0][0]] = entry
        if kind is Kind.INTENT and len(self.attempts) < MAX_ROWS:
            self._open[path] = Attempt(entry)
            self.attempts.append(self._open[path])
        elif kind is Kind.EXECUTING and path in self._open:
            self._open[path].placed = entry
        elif kind in (Kind.COMPLETED, Kind.FAILED):
            self._waits.pop(path, None)
            if path in self._open:
                self._open.pop(path).closed = entry
        elif kind is Kind.WAITING:
            self._waits[path] = entry
        elif kind is Kind.VOTE and len(self.votes) < MAX_ROWS:
            self.votes.append(Vote(entry, self._waits.get(path)))
        elif kind in EVENTS and len(self.events) < MAX_ROWS:
            self.events.append(entry)


EVENTS = frozenset(
    {
        Kind.TAKEOVER,
        Kind.MESSAGE,
        Kind.HELD,
        Kind.OPERATOR,
        Kind.PAUSE,
        Kind.RESUME,
        Kind.SUBSTITUTES,
        Kind.VARIABLE,
        Kind.CANCEL,
        Kind.CHILD,
        Kind.CHILD_ENDED,
    }
)
_STANDINGS = frozenset(
    {Kind.INTENT, Kind.COMPLETED, Kind.FAILED, Kind.SKIPPED, Kind.FAULTED, Kind.HELD, Kind.OPERATOR}
)


class Timelines:
    """`see` is a witness for `verify`."""

    def __init__(self) -> None:
        self.by_run: dict[str, Timeline] = {}
        self.counts: Counter[Kind] = Counter()
        """Over all runs, also those past `MAX_RUNS`."""

    def see(self, run: str, workflow: Workflow, entry: Entry) -> None:
        self.counts[entry.kind] += 1
        if entry.kind is Kind.START and len(self.by_run) < MAX_RUNS:
            self.by_run[run] = Timeline(run, workflow, Origin.of(entry.record), entry, entry)
        if run in self.by_run:
            self.by_run[run].see(entry)
