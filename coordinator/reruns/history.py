"""What a rerun may reuse of an ended run and its children, found by replaying their journals."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TypeVar, cast

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import Actor, ExecutingDetail, TimerDetail, TimerKind
from cellmesh.coordinator.core.fingerprints import Fingerprints, canonical
from cellmesh.coordinator.core.origin import Ending, Origin, Status
from cellmesh.coordinator.core.remote_children import Parting
from cellmesh.coordinator.core.replay import Divergence, Replay
from cellmesh.coordinator.core.reports import reported
from cellmesh.coordinator.core.requests import (
    Action,
    ChildRequest,
    EffectRequest,
    RemoteChildRequest,
    Request,
    WaitRequest,
)
from cellmesh.coordinator.core.reruns import made_from
from cellmesh.coordinator.core.state import State
from cellmesh.coordinator.core.step_base import StepBase
from cellmesh.coordinator.core.substitutes import (
    GUARDED,
    Kept,
    Reuse,
    ReuseTable,
    Unfinished,
    around,
    callee,
    enclosing,
    fingerprint,
)
from cellmesh.coordinator.plans import Plan
from cellmesh.coordinator.reruns.levels import step_at
from cellmesh.coordinator.reruns.migrations import Migrations
from cellmesh.coordinator.reruns.outside_writes import OutsideWrites
from cellmesh.coordinator.reruns.reuse import History
from cellmesh.coordinator.reruns.unfinished import UnfinishedSteps
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.loading import ENTRIES_AT_ONCE, Damaged
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.formats import Format
from cellmesh.dsl.model import FINALLY, TIMEOUT
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.details import ApprovalWait
from cellmesh.executors.machine import EffectKind, Executor, Wait
from cellmesh.executors.parallel import Parallel
from cellmesh.journal import entries
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.pieces import recut
from cellmesh.journal.reader import Invalid, Reader
from cellmesh.journal.records import Kind, Path, Record

_COMPENSATE = "compensate"
_Entry = TypeVar("_Entry", Kept, Unfinished)


@dataclass(frozen=True, slots=True)
class Past:
    origin: Origin
    plan: Plan
    input: Json
    history: History


async def recall(storage: Storage, run: str) -> Past:
    """Raises `Damaged` unless every signature and decision of the run and its children holds."""
    survey = _Survey(storage)
    try:
        replay = await survey.read(run, ())
    except (Divergence, Invalid, Untrusted, Malformed, DocumentError, msgspec.ValidationError) as error:
        raise Damaged(str(error)) from None
    origin = replay.run.origin
    if survey.began_under[run] == 1 and origin.rerun is not None:
        origin = replace(origin, rerun_by=await _rerun_by_format_1(storage, run))
    return Past(origin, replay.run.plan, replay.run.input, survey.history(replay))


async def _rerun_by_format_1(storage: Storage, run: str) -> tuple[str, ...]:
    """Such a rerun names its person only in the entry after its start, and no earlier one's at all."""
    people: list[str] = []
    while (journal := await anext(recut(storage.pieces(run)), None)) is not None:
        start, *rest = (entries.decode(data) for data, _ in journal.entries[:2])
        if (rerun := details.read(start, Origin).rerun) is None:
            break
        run = rerun.run
        people += filter(None, (details.read(body, Actor).by for body in rest))
    return tuple(dict.fromkeys(reversed(people)))


class _Survey:
    """Paths here go through children. What came later wins, be it a result or its compensation."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._clock = count(1)
        self._results: dict[Path, tuple[int, Kept]] = {}
        self._undone: dict[Path, int] = {}
        self._arguments: dict[Path, bytes] = {}
        self._requests: dict[Path, str] = {}
        self._callees: dict[Path, str] = {}
        self._launches: set[Path] = set()
        self._asked: set[Path] = set()
        self._waits: dict[Path, str] = {}
        """The requests of waits for a message."""
        self._delays: dict[Path, Kept] = {}
        self._timeouts: dict[Path, Kept] = {}
        self._listed: dict[Path, Kept] = {}
        self._items: dict[Path, Kept] = {}
        """The lists of `parallel` steps: as evaluated, and of those that then began."""
        self._prints = Fingerprints()
        self._made_from: dict[Path, tuple[Json, tuple[str, str]]] = {}
        """By step, its latest arguments and what they were made from."""
        self._writes = OutsideWrites()
        self._migrations = Migrations()
        self._unfinished = UnfinishedSteps()
        self.began_under: dict[str, Format] = {}

    async def read(self, run: str, prefix: Path) -> Replay:
        records = self._records(run)
        if (start := await anext(records, None)) is None:
            raise Damaged(f"the journal of {run} has been removed")
        replay = Replay(run, self._storage.plans.of(Origin.of(start), start), start)
        self.began_under[run] = replay.run.origin.format
        replay.run.watch_intents(partial(self._note_intent, prefix))
        async for record in records:
            # A request may follow from the last record with no entry of its own, as after a pause.
            from_outside = record.kind is not Kind.ZONE and replay.expected() is None
            if from_outside and record.kind is Kind.VARIABLE:
                self._writes.note(prefix, record, replay.run)
            elif record.kind is Kind.INTENT:
                self._writes.note_step((*prefix, *record.path))
            request = replay.run.request_at(record.path)
            replay.feed(record)
            if record.kind is Kind.SUBSTITUTES and not prefix:
                given = replay.run.substitutes()
                self._unfinished.inherit(given.unfinished if isinstance(given, ReuseTable) else ())
            self._migrations.note(prefix, record, replay.run.workflow)
            final = replay.run.workflow.final is not None and record.path[:1] == ((FINALLY, None),)
            if record.path and not final and not self._aside(prefix, record):
                await self._note((*prefix, *record.path), record, request, replay.run.plan)
                self._note_attempt(replay.run.key_scope, (*prefix, *record.path), record, request)
                self._note_timers((*prefix, *record.path), record, request)
        return replay

    def history(self, top: Replay) -> History:
        workflow, migrations = top.run.workflow, self._migrations
        # A rerun hands on what it was given, whether or not it came as far as those steps.
        given = table if isinstance(table := top.run.substitutes(), ReuseTable) else ReuseTable(GUARDED)
        results = {kept.path: (0, kept) for kept in given.results}
        for path, (when, kept) in self._results.items():
            results[path] = when, migrations.as_defined_in(workflow, kept, self._prints)
        standing = {kept.path: (0, kept) for kept in given.standing}
        for path in map(self._unnumbered, top.run.compensations()):
            if path in self._arguments:
                asked_for = fingerprint(None, decode(self._arguments[path]))
                standing[path] = next(self._clock), Kept(path, asked_for)
        delays = {kept.path: kept for kept in given.delays} | self._delays
        timeouts = {kept.path: kept for kept in given.timeouts if kept.path not in self._waits}
        timeouts |= self._timeouts
        table = ReuseTable(
            GUARDED,
            tuple(self._lasting(results)),
            tuple(self._lasting(standing)),
            tuple(delays.values()),
            tuple(timeouts.values()),
            tuple(({kept.path: kept for kept in given.items} | self._items).values()),
            self._writes.after(given.variables),
            tuple(migrations.passed_over(workflow, given.passed_over, self._undone)),
            tuple(self._lasting(self._unfinished.by_path())),
        )
        asked = {place for path in (*self._asked, *results) for place in around(path)}
        begun = {place for path in (*self._arguments, *delays, *timeouts) for place in around(path)}
        return History(workflow, table, begun | asked, asked)

    async def _records(self, run: str) -> AsyncIterator[Record]:
        objects: dict[bytes, bytes] = {}
        reader = Reader(self._storage.trust, run, objects)
        async for piece in self._storage.pieces(run):
            if piece.redacted:
                raise Damaged(f"the payloads of {run} have been redacted")
            objects.update(piece.objects)
            for entry in reader.entries(piece.entries):
                yield entry.record
                if entry.seq % ENTRIES_AT_ONCE == 0:
                    await asyncio.sleep(0)
            objects.clear()
        if reader.head.seq >= 0 and not reader.head.sealed:
            raise Damaged(f"the journal of {run} has no seal")

    def _aside(self, prefix: Path, record: Record) -> bool:
        """Compensations and reminders belong to the old run alone. Only they go on past a step's path."""
        path = record.path
        for depth in range(len(path) - 1, 0, -1):
            if path[depth - 1][1] is None and path[depth][0] in (_COMPENSATE, TimerKind.REMIND):
                if path[depth][0] == _COMPENSATE:
                    self._undone[self._unnumbered((*prefix, *path[:depth]))] = next(self._clock)
                return True
        return False

    def _note_intent(self, prefix: Path, state: State, step: StepBase) -> None:
        path = (*prefix, *step.path)
        if step.document:
            return
        if isinstance(step.node(state).settings, Parallel):
            self._listed[path] = Kept(path, fingerprint(None, canonical(step.arguments)), len(step.arguments))
        elif path not in self._made_from or self._made_from[path][0] != step.arguments:
            self._made_from[path] = step.arguments, made_from(state, step, self._prints)
        unfinished = isinstance(reuse := state.substitutes, Reuse) and reuse.unfinished(step.path)
        executor = cast(Executor, step.node(state).settings)
        if asked := step.effect or executor.effect() or executor.remote_child():
            self._callees[path] = sys.intern(callee(asked))
        if unfinished and (effect := executor.effect()):
            # An operator may supply its output before it has had an attempt in this run.
            self._requests[path] = fingerprint(effect, canonical(step.arguments))

    async def _note(self, path: Path, record: Record, request: Request | None, plan: Plan) -> None:
        kind, payload = record.kind, record.payload or b"null"

        def keep(asked_for: str, output: Json) -> None:
            level = need.clearance if (need := step_at(plan.needs, record.path)) else None
            kept = Kept(
                path, asked_for, output, *self._made_from[path][1], level, self._callees.get(path, "")
            )
            self._results[path] = next(self._clock), kept
            self._unfinished.completed(path)

        if kind is Kind.INTENT:
            self._arguments[path] = payload
        elif kind is Kind.EXECUTING and path in self._listed:
            self._items[path] = self._listed[path]
        elif kind is Kind.EXECUTING and isinstance(request, EffectRequest):
            self._requests[path] = fingerprint(request.effect, canonical(decode(request.arguments)))
            self._asked.add(path)
            self._writes.note_effect(path)
        elif kind is Kind.COMPLETED or (kind is Kind.OPERATOR and record.outcome == Action.SUPPLY):
            if path in self._requests:
                keep(self._requests.pop(path), decode(payload))
        elif kind is Kind.MESSAGE and isinstance(request, WaitRequest) and request.subscription:
            keep(fingerprint(Wait(request.detail), None), decode(payload))
        elif kind is Kind.CHILD_ENDED and isinstance(request, ChildRequest):
            self._launches.add(path)
            await self.read(request.detail.run, path)
        elif kind is Kind.CHILD_ENDED and isinstance(request, RemoteChildRequest):
            if record.outcome == Status.COMPLETED:
                output = msgspec.convert(decode(payload), Ending).output
                keep(fingerprint(request.detail, canonical(request.input)), output)
            else:
                self._asked.add(path)
                if record.outcome != Parting.UNSTARTED:  # Only its mesh knows what its steps did.
                    self._unfinished.began(next(self._clock), Unfinished(path, "", "", True))

    def _note_attempt(self, scope: str, path: Path, record: Record, request: Request | None) -> None:
        if record.kind is Kind.EXECUTING and isinstance(request, EffectRequest):
            if request.effect.kind is not EffectKind.MODEL:
                key = request.inherited_key or keys.effect_key(scope, record.path)
                _, (_, data) = self._made_from[path]
                # The rerun may be placed on the built-in database, to which this key would be new.
                external = not details.read(record, ExecutingDetail).built_in
                asked = "" if external and request.node.holds_unless_built_in else self._requests[path]
                step = Unfinished(path, asked, key, True, data, self._callees[path])
                self._unfinished.began(next(self._clock), step)
        elif record.kind is Kind.FAILED and record.cell is not None:
            self._unfinished.failed(path, reported(record).fault, self._last_undone(path))

    def _note_timers(self, path: Path, record: Record, request: Request | None) -> None:
        kind = record.kind
        if kind is Kind.TIMER and details.read(record, TimerDetail).kind is TimerKind.DELAY:
            self._delays[path] = Kept(path, "")
        elif isinstance(request, EffectRequest):
            self._delays.pop(path, None)  # The rerun sees for itself whether it reuses an effect.
        elif isinstance(request, WaitRequest) and not isinstance(request.detail, ApprovalWait):
            self._waits[path] = fingerprint(Wait(request.detail), None)
            self._timeouts.pop(path, None)
        elif kind is Kind.FAILED and record.outcome == TIMEOUT and path in self._waits:
            self._timeouts[path] = Kept(path, self._waits[path], reported(record).error)

    def _unnumbered(self, path: Path) -> Path:
        """The path of a child's compensation says which launch it came from."""
        plain: Path = ()
        for name, index in path:
            step = (*plain, (name, None))
            plain = step if step in self._launches else (*plain, (name, index))
        return plain

    def _last_undone(self, path: Path) -> int:
        return max(self._undone.get(step, 0) for step in enclosing(path))

    def _lasting(self, table: dict[Path, tuple[int, _Entry]]) -> Iterator[_Entry]:
        for path, (when, kept) in table.items():
            if self._last_undone(path) <= when:
                yield kept
