"""A run's state: a tree of frames, one for each thing that is under way, and what they all share.

Frames and `Stored` are plain data, and refer to each other by id. Work between them goes through a queue,
which is empty whenever the run takes a record from outside or is saved.
"""

import heapq
import hmac
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from cellmesh.coordinator.core.accounts import Account, Rates
from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.origin import Compensation, Origin, Status
from cellmesh.coordinator.core.requests import Request, Timer
from cellmesh.coordinator.core.substitutes import Mocks, Reuse
from cellmesh.coordinator.core.tolerated import ToleratedFailures
from cellmesh.coordinator.core.zones import Zone
from cellmesh.coordinator.plans import Pin, Plan
from cellmesh.dsl.expr import Timestamp
from cellmesh.dsl.model import ERROR, Address, Graph, Node, Workflow
from cellmesh.dsl.values import Json, computed_limit, encode
from cellmesh.executors.machine import CANCELLED, Declined, Effect, Fault, Names, Result
from cellmesh.executors.usage import ModelUsage
from cellmesh.journal.records import Kind, Path, Record
from cellmesh.placement.ladder import Requirements

STOPPED = Result(None, CANCELLED, Fault.STOPPED, "cancelled")
NO_FRAME = 0
ROOT = 1

_F = TypeVar("_F", bound="Frame")
_timestamp = lru_cache(64)(Timestamp.from_millis)


class MovedOn(Declined):
    """What the record is meant for is over, or never was."""


class Frame(Struct, tag=True, omit_defaults=True, gc=False):
    """Something under way. It reports its end to its parent through `State.finish`, and only once."""

    id: int
    parent: int
    path: Path

    def stop(self, state: "State") -> None:
        """Ask it to end soon. Asking again, or after its end, does nothing."""

    def resume(self, state: "State", child: "Frame", result: Result) -> None:
        """A frame that it started has ended."""
        raise NotImplementedError

    def fire(self, state: "State", kind: TimerKind) -> None:
        """A timer of its own is due."""
        raise NotImplementedError

    def unpause(self, state: "State") -> None:
        """The pause that held it back is over."""
        raise NotImplementedError

    def branches(self) -> int:
        """How many frames it may have under way at once, until one of those that it has now ends."""
        return 1

    def note_wait(self, moment: int | None) -> None:
        """See `State.waited`."""

    def names(self, state: "State", node: Node) -> Names:
        """What the step of this node, which it started, can read now."""
        raise NotImplementedError


class RequestFrame(Frame):
    """A frame that waits for something from outside."""

    attempt: int

    def take(self, state: "State", record: Record) -> None:
        """Raise `Declined` before changing anything, or else emit the record before any other."""
        raise NotImplementedError

    def view(self, state: "State") -> Request | None:
        """None unless the driver has something to do for it."""
        raise NotImplementedError


class Route(Struct, frozen=True):
    """How a step was left."""

    result: Result
    taken: list[int]
    """Places among the node's outgoing edges."""
    variables: dict[str, Json]


class Memory(Struct, omit_defaults=True):
    """What outlasts the attempts of a node, for it and the steps inside it, which each attempt makes anew."""

    results: dict[Path, Result] = {}
    """So that no step runs again once it has completed, or the run has gone on from its failure."""
    routes: dict[Path, Route] = {}
    arguments: dict[Path, Json] = {}
    """Of failed steps that have an effect, or had steps under them: an effect key means one request."""
    acted: dict[Path, None] = {}
    """Those of them that may have taken effect."""
    bodies: dict[Path, Result] = {}
    """The passes and items that have succeeded. A migration makes them `results`."""
    unknown: dict[Path, tuple[int, Result]] = {}
    """The attempts that may have taken effect and are unsafe to repeat, until an operator has spoken."""
    children: dict[Path, Result] = {}
    """Of children that completed although their step has not. Each later attempt takes that as its own."""
    launches: dict[Path, int] = {}
    reminders: dict[Path, int] = {}
    """How many children and reminders a step has had, so that the next is a new one."""
    passes: dict[Path, int] = {}
    """The furthest pass that a loop has begun, so that it does not wait again between the earlier ones."""
    accounts: dict[Path, Account] = {}
    """Of the steps that have a budget. The run's is at the empty path, in the memory of `ROOT`."""


Launch: TypeAlias = Callable[["State", Graph | Node, int, Path, Names, int], Frame]
"""Starts a body or an inline node, given its parent, path, names and memory."""


class Stored(Struct, kw_only=True, omit_defaults=True):
    """Beside the frames, all of a run's state that its start does not give."""

    now: int
    vars: dict[str, Json] = {}
    """Replaced, never changed, so that a value which holds it stays as it was."""
    last_id: int = 0
    """Of frames and timers."""
    timers: dict[tuple[Path, TimerKind], Timer] = {}
    requests: dict[Path, int] = {}
    memories: dict[int, Memory] = {}
    """By the step that may be tried again."""
    compensations: dict[Path, Compensation] = {}
    controls: dict[Address, int] = {}
    """How many steps of each approval, gate and contract are open or have passed."""
    rates: dict[str, Rates] = {}
    """By model, the prices of its latest reply."""
    tolerated: ToleratedFailures = field(default_factory=ToleratedFailures)
    usage: dict[str, ModelUsage] = {}
    """By model, with that of the children which have ended. Replaced, never changed."""
    attempts: int = 0
    """Since the start, or since a loop with no limit on its passes began its latest."""
    substitutes: Mocks | Reuse | None = None
    paused: bool = False
    switches: int = 0
    """How often the run was paused or resumed."""
    parent_switches: int = 0
    """The number of the last pause or resume that came from its parent."""
    deferred: dict[Path, int] = {}
    """The frames that a pause holds back."""
    yielded: dict[int, Path] = {}
    """The loops and fan-outs that wait for the coordinator's leave, each with its next pass or item."""
    verdict: Status | None = None
    """How the run is going to end, once that is known. It may still have to compensate."""
    error: str = ""
    cause: Result | None = None
    """The failure behind the verdict, if there is one."""
    migrations: int = 0
    pins: dict[int, Pin] = {}
    """By the number of its migration: the run's document, and earlier ones that are still needed."""
    migrated_input: Json = None
    """With the defaults of the later documents."""
    zones: dict[str, Zone] = {}


class State(Stored, kw_only=True):
    run: str
    plans: dict[int, Plan]
    """Those of `pins`, and at 0 that of the start."""
    workflow: Workflow
    origin: Origin
    input: Json
    secret: bytes
    launch: Launch
    on_intent: Callable[["State", Any], None] | None = None
    """Told of each step whose attempt has its arguments."""
    frames: dict[int, Frame] = {}
    queue: deque[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=deque)
    records: list[Record] = []
    changed: list[RequestFrame] = []
    """Requests that appeared, changed or closed since the last batch."""
    heap: list[Timer] = []
    """The timers in order, among some that are disarmed."""
    burst: int = 0
    """Roughly the bytes of journal that have followed from the last record from outside."""

    @property
    def limit(self) -> int:
        """Of a value that the run computes."""
        return computed_limit(self.origin.format)

    @property
    def key_scope(self) -> str:
        """What its effect keys, and those of its children, are made from."""
        return self.origin.key_scope or self.run

    @property
    def plan(self) -> Plan:
        return self.plans[self.migrations]

    def follow_pins(self) -> None:
        known, first = self.plans, self.plans[0]
        self.plans = {0: first} | {at: known.get(at) or first.successor(pin) for at, pin in self.pins.items()}
        if self.migrations:
            self.workflow, self.origin = self.plan.workflow, self.plan.of_run(self.origin)
            self.input = self.migrated_input

    def holding(self, digest: str) -> int:
        """The number of the latest plan whose workflow has this digest, or includes one that has."""
        wanted = bytes.fromhex(digest)
        return max(at for at, plan in self.plans.items() if wanted in plan.workflow.family())

    def document(self, digest: str) -> Workflow:
        return self.plans[self.holding(digest)].workflow.family()[bytes.fromhex(digest)]

    def need(self, node: Node, effect: Effect, path: Path) -> Requirements:
        """A compensation that an earlier document holds is placed as that one says."""
        if not self.migrations:
            return self.plans[0].need(node, effect, path)
        return next(plan for plan in reversed(self.plans.values()) if plan.has(node)).need(node, effect, path)

    def next_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def add(self, frame: _F) -> _F:
        self.frames[frame.id] = frame
        return frame

    def frame(self, id: int, kind: type[_F]) -> _F:
        return self.frames[id]  # type: ignore[return-value]

    def stop(self, id: int) -> None:
        if (frame := self.frames.get(id)) is not None:
            frame.stop(self)

    def later(self, call: Callable[..., None], *arguments: Any) -> None:
        """Queue `call(state, *arguments)` rather than make it, so that a long chain needs no deep stack."""
        self.queue.append((call, arguments))

    def finish(self, frame: Frame, result: Result) -> None:
        self.queue.append((State.deliver, (frame, self.typed(result) if result.fault else result)))

    def typed(self, failed: Result) -> Result:
        """With the engine's word for it, unless an exception has named it. Format 1 knows no types."""
        if self.origin.format == 1:
            return replace(failed, types=())
        if failed.types:
            return failed
        vague = failed.outcome != ERROR or failed.fault in (None, Fault.TRANSIENT, Fault.REJECTED)
        return replace(failed, types=(failed.outcome if vague else str(failed.fault),))

    def deliver(self, frame: Frame, result: Result) -> None:
        del self.frames[frame.id]
        self.memories.pop(frame.id, None)
        self.frames[frame.parent].resume(self, frame, result)

    def end(self, status: Status, error: str, cause: Result | None = None) -> None:
        """Stop everything, compensate and seal. The first reason stands."""
        if self.verdict is None:
            self.verdict, self.error, self.cause = status, error, cause
            self.stop(ROOT)

    def emit(
        self, kind: Kind, path: Path, attempt: int = 0, outcome: str | None = None, **fields: Any
    ) -> None:
        self.records.append(Record(kind, self.now, path, attempt, outcome, **fields))

    def accept(self, record: Record) -> None:
        if record.time > self.now:
            self.now = record.time
        self.burst = 0
        self.records.append(record)

    def open(self, request: RequestFrame) -> None:
        self.requests[request.path] = request.id
        self.changed.append(request)

    def close(self, request: RequestFrame) -> bool:
        """False if it was closed before."""
        if not self.is_open(request):
            return False
        del self.requests[request.path]
        self.changed.append(request)
        return True

    def is_open(self, request: RequestFrame) -> bool:
        return self.requests.get(request.path) == request.id

    def arm(self, frame: Frame, kind: TimerKind, deadline: int, attempt: int = 0) -> None:
        """A deadline that has passed is due now."""
        timer = Timer(max(deadline, self.now), self.next_id(), frame.path, kind, frame.id, attempt)
        self.timers[frame.path, kind] = timer
        heapq.heappush(self.heap, timer)

    def disarm(self, path: Path, kind: TimerKind) -> Timer | None:
        return self.timers.pop((path, kind), None)

    def first_timer(self) -> Timer | None:
        while self.heap:
            timer = self.heap[0]
            if self.timers.get((timer.path, timer.kind)) is timer:
                return timer
            heapq.heappop(self.heap)
        return None

    def deadline(self, path: Path) -> int | None:
        timer = self.timers.get((path, TimerKind.TIMEOUT))
        return None if timer is None else timer.deadline

    def waited(self, frame: Frame, moment: int | None = None) -> None:
        """Tell the frames around it of a wait until this moment or, with none, for something from outside."""
        while (outer := self.frames.get(frame.parent)) is not None:
            (frame := outer).note_wait(moment)

    def current(self, names: Names) -> dict[str, Any]:
        """The names, with those that change as the run goes on brought up to date."""
        return {**names, "vars": self.vars, "now": _timestamp(self.now)}

    def digest(self, *parts: Json) -> bytes:
        return hmac.digest(self.secret, encode(parts, self.limit), "sha256")

    def handle(self, path: Path) -> str:
        return f"{self.run}.{self.digest('handle', path).hex()[:32]}"
