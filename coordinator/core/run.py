"""A run: records from outside go in, and every record and request that follows from them comes out."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import assert_never, cast

from cellmesh.coordinator.core import details, serialization, substitutes
from cellmesh.coordinator.core.budgets import Unfunded
from cellmesh.coordinator.core.children import LocalChild
from cellmesh.coordinator.core.details import MigrationDetail, PauseDetail, TimerDetail, TimerKind
from cellmesh.coordinator.core.effects import EffectAttempt
from cellmesh.coordinator.core.migration.move import Move
from cellmesh.coordinator.core.origin import Ending, Origin, Queued, Status, Tolerated
from cellmesh.coordinator.core.requests import (
    Batch,
    ChildRequest,
    EffectRequest,
    Incident,
    Request,
    Timer,
    WaitRequest,
)
from cellmesh.coordinator.core.root import Root, launch
from cellmesh.coordinator.core.state import ROOT, RequestFrame, State
from cellmesh.coordinator.core.state import MovedOn as MovedOn
from cellmesh.coordinator.core.step import compensates
from cellmesh.coordinator.core.step_base import StepBase
from cellmesh.coordinator.core.substitutes import Reuse, ReuseTable, Table
from cellmesh.coordinator.core.turn import MachineBase
from cellmesh.coordinator.core.variables import set_variables
from cellmesh.coordinator.core.zones import RunZones, Zone
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.expr.zones import RULES
from cellmesh.dsl.model import Node, Workflow
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.details import VoteDetail
from cellmesh.executors.machine import Declined, Executor
from cellmesh.executors.usage import ModelUsage
from cellmesh.journal.records import Kind, Path, Record
from cellmesh.placement.ladder import Requirements

_TIMER = Kind.TIMER


class Run:
    """After `apply`, call `advance` until it says that the run is at rest; `take` gives what it decided.

    The same start and the same records always give the same records back, which is how an auditor checks a
    run. A run at rest can also be saved, and goes on from there as it would have.
    """

    def __init__(self, run: str, plan: Plan, start: Record, saved: bytes | None = None) -> None:
        """`plan` is that of the start. `saved` is what `save` gave, and raises `Malformed` if unreadable."""
        self.id, self._started = run, start.time
        self.migration_changes: tuple[str, ...] = ()
        """In words, what the last `migrate` record that it was given has changed."""
        self._state = State(
            now=start.time,
            run=run,
            plans={0: plan},
            workflow=plan.workflow,
            origin=Origin.of(start),
            input=decode(start.payload or b"null"),
            secret=start.salt or b"",
            launch=launch,
        )
        unrecorded = self.origin.format == 1
        if saved is not None:
            self._state = serialization.restored(self._state, saved)
        self.zones = RunZones(self._state.zones, unrecorded)
        if saved is not None:
            return
        self._state.records.append(start)
        if not (self.origin.mock or self.origin.rerun):  # Those begin with their substitutes.
            Root.start(self._state, start.time)

    def apply(self, record: Record) -> None:
        """Raises `Declined`, and changes nothing, if the run cannot take this record now."""
        state = self._state
        frame = state.frames.get(state.requests.get(record.path, 0))
        # Most records place or report an attempt, which evaluates nothing and so needs no time zones.
        if type(frame) is EffectAttempt and frame.attempt == record.attempt and record.kind is not _TIMER:
            frame.take(state, record)
            return
        outer = RULES.set(self.zones.rules)
        try:
            self._apply(record)
        finally:
            RULES.reset(outer)

    def _apply(self, record: Record) -> None:
        state = self._state
        if ROOT not in state.frames:
            state.substitutes = substitutes.read(self.origin, record)
            state.accept(record)
            Root.start(state, self._started)
        elif state.verdict is not None and self.ending is not None:
            raise MovedOn(f"the run has ended as {state.verdict}")
        elif record.path and record.kind is not Kind.TIMER:
            frame = state.frames.get(state.requests.get(record.path, 0))
            if not isinstance(frame, RequestFrame) or frame.attempt != record.attempt:
                raise MovedOn(f"the step is not waiting for this {record.kind} entry")
            frame.take(state, record)
        else:
            self._apply_to_run(record)

    def advance(self, limit: int = 200) -> bool:
        """Do a bounded amount of what follows from the last record. True if there is more."""
        state = self._state
        if not (queue := state.queue):
            return False
        outer = RULES.set(self.zones.rules)
        try:
            while queue and limit:
                call, arguments = queue.popleft()
                call(state, *arguments)
                limit -= 1
        finally:
            RULES.reset(outer)
        return bool(queue)

    def take(self) -> Batch:
        state = self._state
        batch = Batch(
            self.zones.announce(state.records, state.now) if self.zones.fresh else state.records, []
        )
        for frame in state.changed:
            batch.requests.append((frame.id, frame.view(state)))
        state.records, state.changed = [], []
        return batch

    def take_records(self) -> list[Record]:
        """For a reader of a journal, which acts on no request."""
        state = self._state
        records, state.records = state.records, []
        state.changed.clear()
        return self.zones.announce(records, state.now)

    def hand_over(self, unwritten: Collection[Record]) -> None:
        """Put these records, and every pending request, into the next batch: a new driver has seen none."""
        state = self._state
        state.records[:0] = unwritten
        state.changed = [state.frame(id, RequestFrame) for id in state.requests.values()]

    def save(self) -> bytes:
        """The state, once the run is at rest and its last batch has been taken."""
        if self._state.queue or self._state.records:
            raise RuntimeError("only a run at rest can be saved")
        return serialization.dump(self._state)

    @property
    def plan(self) -> Plan:
        """This, `workflow` and what `origin` says of the document change when the run migrates."""
        return self._state.plan

    @property
    def workflow(self) -> Workflow:
        return self._state.workflow

    @property
    def first_workflow(self) -> Workflow:
        """The one that it was started with."""
        return self._state.plans[0].workflow

    @property
    def origin(self) -> Origin:
        return self._state.origin

    @property
    def key_scope(self) -> str:
        return self._state.key_scope

    @property
    def input(self) -> Json:
        return self._state.input

    @property
    def migrations(self) -> int:
        return self._state.migrations

    def need(self, request: EffectRequest) -> Requirements:
        return self._state.need(request.node, request.effect, request.path)

    def migration(self, to: Workflow, time: int, actor: Mapping[str, str], *, published: bool) -> Record:
        """The record that moves it to another document."""
        detail = MigrationDetail(
            workflow=to.name, digest=to.digest, published=published, previous=self.workflow.digest, **actor
        )
        sources = tuple(member.source for member in to.family().values())
        return Record(Kind.MIGRATE, time, detail=details.written(detail), objects=sources)

    def zone_changes(self) -> list[Record]:
        """For a run at rest, the records that bring its time zones up to the installed rules."""
        changed = (zone.successor() for zone in self.zones.recorded.values() if self.ending is None)
        return [zone.record(self.now) for zone in changed if zone]

    @property
    def size(self) -> int:
        """How many things are under way, which is a rough measure of what `save` costs."""
        return len(self._state.frames)

    @property
    def now(self) -> int:
        """The latest time in its records."""
        return self._state.now

    @property
    def variables(self) -> Mapping[str, Json]:
        """A new map after each change."""
        return self._state.vars

    @property
    def paused(self) -> bool:
        return self._state.paused

    @property
    def verdict(self) -> Status | None:
        """How the run is going to end, once that is known. Compensations and `finally` may be to come."""
        return self._state.verdict

    @property
    def ending(self) -> Ending | None:
        """Set with the seal."""
        root = self._state.frames.get(ROOT)
        return root.ending if isinstance(root, Root) else None

    @property
    def tolerated(self) -> tuple[tuple[Tolerated, ...], int]:
        """The first of the failures that it has gone on from, and how many there are."""
        return tuple(self._state.tolerated.listed), self._state.tolerated.count

    @property
    def usage(self) -> dict[str, ModelUsage]:
        return self._state.usage

    def data(self) -> Mapping[str, Json] | None:
        """What attributes are computed from. None before it has begun. Results are only ever added."""
        root = self._state.frames.get(ROOT)
        return root.data(self._state) if isinstance(root, Root) else None

    def request(self, id: int) -> Request | None:
        """As it is now. None once it is over."""
        frame = self._state.frames.get(id)
        return frame.view(self._state) if isinstance(frame, RequestFrame) else None

    def request_at(self, path: Path) -> Request | None:
        return self.request(self._state.requests.get(path, 0))

    def requests(self) -> Iterator[Request]:
        return filter(None, map(self.request, list(self._state.requests.values())))

    def deferred(self) -> Collection[Path]:
        """The steps that a pause holds back."""
        return self._state.deferred.keys()

    def unfunded(self) -> Iterator[Path]:
        """The steps whose next request, or child, waits for room in a budget."""
        return (frame.path for frame in self._state.frames.values() if isinstance(frame, Unfunded))

    def yielded(self) -> Collection[Path]:
        """The passes and items that begin with the next `continuation`."""
        return self._state.yielded.values()

    @property
    def is_unbegun(self) -> bool:
        """Whether its first steps wait for a `continuation`, behind what it was sent in a queue."""
        return ROOT in self._state.yielded

    def continuation(self, time: int) -> Record:
        return Record(Kind.TIMER, time, detail=details.written(TimerDetail(kind=TimerKind.YIELD)))

    def compensations(self) -> Collection[Path]:
        """The steps that it would undo."""
        return self._state.compensations.keys()

    def timers(self) -> Collection[Timer]:
        return self._state.timers.values()

    def first_timer(self) -> Timer | None:
        return self._state.first_timer() if self._state.heap else None

    def timer(self, path: Path, kind: TimerKind) -> Timer | None:
        return self._state.timers.get((path, kind))

    def deadline(self, path: Path) -> int | None:
        """When the step, or with no path the run, times out."""
        return self._state.deadline(path) if self._state.timers else None

    def handle(self, path: Path) -> str:
        return self._state.handle(path)

    def digest(self, *parts: Json) -> bytes:
        """Keyed by the run's secret, so it tells nothing to a reader without the payloads."""
        return self._state.digest(*parts)

    def node_of(self, request: WaitRequest | Incident) -> Node:
        state = self._state
        parent = state.frames[request.id].parent
        if isinstance(request, Incident):
            return state.frame(parent, StepBase).node(state)
        return state.frame(parent, MachineBase).step(state).node(state)

    def may_have_acted(self, incident: Incident) -> bool:
        """Whether the held step is one effect, and that may have happened."""
        state = self._state
        step = state.frames[state.frames[incident.id].parent]
        if not (isinstance(step, StepBase) and step.may_have_acted):  # A remote child holds by itself.
            return False
        return (step.effect or cast(Executor, step.node(state).settings).effect()) is not None

    def admit(self, wait: WaitRequest, voter: VoteDetail) -> None:
        """Raises `Declined` for a person whose vote would not count. It changes nothing."""
        state = self._state
        machine = state.frame(state.frames[wait.id].parent, MachineBase)
        turn = machine.turn(state)
        turn.executor.admit(turn, machine.data, voter)

    def votes(self, wait: WaitRequest) -> list[Json]:
        state = self._state
        machine = state.frame(state.frames[wait.id].parent, MachineBase)
        return machine.turn(state).executor.votes(machine.data)

    def substitutes(self, child: Path = ()) -> Table | None:
        """Its table of mocks or reused results, or that of the child which this step starts."""
        state = self._state
        if (given := state.substitutes) is None or not child:
            return None if given is None else given.table
        table, frame = given.for_child(child), state.frames.get(state.requests.get(child, 0))
        relaunched = isinstance(frame, LocalChild) and frame.launch > 1
        if relaunched and isinstance(table, ReuseTable) and compensates(state.workflow):
            return table.without_keys()
        return table

    def watch_intents(self, observer: Callable[[State, StepBase], None]) -> None:
        """For a reader that needs what a step's arguments were made from. It must change nothing."""
        self._state.on_intent = observer

    def order_for(self, child: ChildRequest, time: int) -> Record | None:
        """What a child must be told, if anything: to stop, to pause or to resume."""
        state = self._state
        if child.stopping:
            return Record(Kind.CANCEL, time)
        if child.since == state.switches and not state.paused:
            return None
        detail = details.written(PauseDetail(switches=state.switches))
        return Record(Kind.PAUSE if state.paused else Kind.RESUME, time, detail=detail)

    def _apply_to_run(self, record: Record) -> None:
        match record.kind:
            case Kind.TIMER:
                self._fire(record)
            case Kind.VARIABLE:
                set_variables(self._state, record)
                if isinstance(reuse := self._state.substitutes, Reuse):
                    reuse.note_write(decode(record.payload or b"{}"))
            case Kind.CANCEL:
                self._cancel(record)
            case Kind.MIGRATE if self.is_unbegun or self.origin.queued is Queued.CANCEL:
                raise MovedOn("the run has not begun")
            case Kind.MIGRATE:
                move = Move(self._state, record, self._started)
                self._state, self.migration_changes = move.state, move.report.changes
                self._state.zones = self.zones.recorded
            case Kind.ZONE:
                zone = Zone.of(record)
                self.zones.recorded[zone.name] = zone
                self._state.records.append(record)
            case Kind.PAUSE | Kind.RESUME:
                self._pause(record)
            case (
                Kind.START | Kind.SUBSTITUTES | Kind.TAKEOVER | Kind.SEAL | Kind.INTENT | Kind.EXECUTING
                | Kind.COMPLETED | Kind.FAILED | Kind.SKIPPED | Kind.FAULTED | Kind.WAITING | Kind.VOTE
                | Kind.MESSAGE | Kind.CHILD | Kind.CHILD_ENDED | Kind.HELD | Kind.OPERATOR
            ):  # fmt: skip
                raise Declined(f"a {record.kind} entry cannot come here")
            case _:
                assert_never(record.kind)

    def _fire(self, record: Record) -> None:
        state = self._state
        kind = details.read(record, TimerDetail).kind
        if kind is TimerKind.YIELD and state.yielded and not record.path:
            state.accept(record)
            for id in state.yielded:
                state.later(state.frames[id].unpause)
            state.yielded = {}
            return
        timer = state.timers.get((record.path, kind))
        if timer is None or record.time < timer.deadline:
            raise Declined("no such timer is due")
        state.accept(record)
        state.disarm(timer.path, timer.kind)
        state.frames[timer.frame].fire(state, timer.kind)

    def _cancel(self, record: Record) -> None:
        """It ends a pause too, or the run could not compensate."""
        state = self._state
        if state.verdict is not None and not state.paused:
            raise MovedOn(f"the run is already ending as {state.verdict}")
        state.accept(record)
        if state.verdict is None:
            state.paused = False  # What was held back is about to be stopped, and must not begin first.
            state.end(Status.CANCELLED, "the run was cancelled")
        else:
            self._switch(False)

    def _pause(self, record: Record) -> None:
        state, paused = self._state, record.kind is Kind.PAUSE
        number = details.read(record, PauseDetail).switches
        if paused and state.frame(ROOT, Root).final:
            raise Declined(f"the run is ending as {state.verdict}, and its `finally` has a deadline to meet")
        if number is None:
            if paused == state.paused:
                raise MovedOn("the run is paused already" if paused else "the run is not paused")
        elif number <= state.parent_switches or (paused and state.verdict is not None):
            # A late pause must not stop the compensation of a child whose parent has gone on to cancel it.
            raise MovedOn("its parent has said so before, or too late")
        else:
            state.parent_switches = number
        state.accept(record)
        if paused != state.paused:
            self._switch(paused)

    def _switch(self, paused: bool) -> None:
        """An attempt that has no cell yet is no request while the run is paused, so nothing can place it."""
        state = self._state
        state.paused = paused
        state.switches += 1
        for frame in [state.frames[id] for id in state.requests.values()]:
            if isinstance(frame, LocalChild):
                state.changed.append(frame)
            elif paused and isinstance(frame, EffectAttempt) and frame.placed is None:
                state.close(frame)
                state.deferred[frame.path] = frame.id
        if not paused:
            for id in state.deferred.values():
                state.later(state.frames[id].unpause)
            state.deferred.clear()
