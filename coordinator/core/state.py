"""What all the steps of one run share."""

import heapq
import hmac
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count
from typing import Any, Protocol, TypeAlias

from cellmesh.coordinator.core.origin import Debt, Origin, Status
from cellmesh.coordinator.core.stand_ins import Mock, Reuse
from cellmesh.coordinator.core.tolerated import ToleratedFailures
from cellmesh.dsl.expr import Timestamp
from cellmesh.dsl.model import Edge, Graph, Node, Workflow
from cellmesh.dsl.values import Json, encode
from cellmesh.executors.machine import CANCELLED, Fault, Names, Result
from cellmesh.journal.records import Kind, Path, Record

Done: TypeAlias = Callable[[Result], None]

STOPPED = Result(None, CANCELLED, Fault.STOPPED, "cancelled")


@dataclass(slots=True)
class Settled:
    """What stands inside a node that may be tried again, whose steps are then all made anew."""

    results: dict[Path, Result] = field(default_factory=dict)
    """So that no step runs again once it has completed, or the run has gone on from its failure."""
    routes: dict[Path, tuple[Result, list[Edge], dict[str, Json]]] = field(default_factory=dict)
    """How a step was left: its result, the edges taken and the variables set."""
    arguments: dict[Path, Json] = field(default_factory=dict)
    """Of failed steps that have an effect, or had steps under them: an effect key means one request."""


class Frame(Protocol):
    """Something under way. It always reports its end through `State.later`, and only once."""

    def stop(self) -> None:
        """Ask it to end soon. Asking again, or after its end, does nothing."""


class Opening(Protocol):
    """A place where the run needs something from outside: a cell, a result, a vote, an operator."""

    path: Path
    attempt: int

    def take(self, record: Record) -> None:
        """Raise `Declined` before changing anything, or else emit the record before any other."""


class Alarm(StrEnum):
    DELAY = "delay"
    BACKOFF = "backoff"
    TIMEOUT = "timeout"
    SLEEP = "sleep"
    REMIND = "remind"


@dataclass(order=True, slots=True)
class Timer:
    deadline: int
    order: int
    path: Path = field(compare=False)
    alarm: Alarm = field(compare=False)
    fire: Callable[[], None] = field(compare=False)
    attempt: int = field(default=0, compare=False)
    """Of a backoff, the attempt that failed."""

    def record(self, time: int) -> Record:
        return Record(Kind.TIMER, time, self.path, detail={"for": self.alarm.value})


class Timers:
    def __init__(self) -> None:
        self.armed: dict[tuple[Path, str], Timer] = {}
        self._heap: list[Timer] = []
        self._order = count()

    def arm(
        self, path: Path, alarm: Alarm, deadline: int, fire: Callable[[], None], attempt: int = 0
    ) -> None:
        timer = self.armed[path, alarm] = Timer(deadline, next(self._order), path, alarm, fire, attempt)
        heapq.heappush(self._heap, timer)

    def disarm(self, path: Path, alarm: Alarm) -> bool:
        return self.armed.pop((path, alarm), None) is not None

    def first(self) -> Timer | None:
        while self._heap:
            timer = self._heap[0]
            if self.armed.get((timer.path, timer.alarm)) is timer:
                return timer
            heapq.heappop(self._heap)
        return None


class Host(Protocol):
    """What steps ask of the run around them."""

    def launch(
        self, body: Graph | Node, path: Path, names: Names, settled: Settled | None, done: Done
    ) -> Frame:
        """Start a body, or an inline node, under a path."""

    def end(self, status: Status, error: str) -> None:
        """Stop everything, compensate and seal. The first reason stands."""


class State:
    def __init__(self, run: str, workflow: Workflow, start: Record, host: Host) -> None:
        self.run = run
        self.workflow = workflow
        self.origin = Origin.of(start)
        self.host = host
        self.now = start.time
        self.vars: dict[str, Json] = {}
        """Replaced, never changed, so that a value which holds it stays as it was."""
        self.records: list[Record] = []
        self.pending: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self.timers = Timers()
        self.openings: dict[Path, Opening] = {}
        self.touched: list[Opening] = []
        """Openings that appeared, changed or closed since the driver last looked."""
        self.debts: dict[Path, Debt] = {}
        self.children: dict[Path, int] = {}
        self.reminded: Counter[Path] = Counter()
        """Over all attempts of a wait and of the nodes around it, so that each reminder is a new step."""
        self.doubts: dict[Path, tuple[int, Result]] = {}
        """The attempts of `on_crash: hold` steps that may have taken effect, until an operator has spoken."""
        self.controls: Counter[tuple[str, ...]] = Counter()
        """By address, how many steps of each approval, gate and contract are open or have passed."""
        self.tolerated = ToleratedFailures()
        self.attempts = 0
        self.stand_ins: Mock | Reuse | None = None
        self.paused = False
        self.switches = 0
        """How often the run was paused or resumed."""
        self.deferred: dict[Path, Callable[[], None]] = {}
        """The steps that a pause holds back, with how each goes on."""
        self._secret = start.salt or b""

    def later(self, call: Callable[..., None], *arguments: Any) -> None:
        """Work is queued rather than called, so that a long chain needs no deep stack."""
        self.pending.append((call, arguments))

    def emit(
        self, kind: Kind, path: Path, attempt: int = 0, outcome: str | None = None, **fields: Any
    ) -> None:
        self.records.append(Record(kind, self.now, path, attempt, outcome, **fields))

    def accept(self, record: Record) -> None:
        self.now = max(self.now, record.time)
        self.records.append(record)

    def open(self, opening: Opening) -> None:
        self.openings[opening.path] = opening
        self.touched.append(opening)

    def close(self, opening: Opening) -> bool:
        """False if it was closed before."""
        if not self.is_open(opening):
            return False
        del self.openings[opening.path]
        self.touched.append(opening)
        return True

    def is_open(self, opening: Opening) -> bool:
        return self.openings.get(opening.path) is opening

    def current(self, names: Names) -> dict[str, Any]:
        """The names, with those that change as the run goes on brought up to date."""
        return {**names, "vars": self.vars, "now": Timestamp.from_millis(self.now)}

    def digest(self, *parts: Json) -> bytes:
        return hmac.digest(self._secret, encode(parts), "sha256")

    def handle(self, path: Path) -> str:
        return f"{self.run}.{self.digest('handle', path).hex()[:32]}"
