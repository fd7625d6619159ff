"""Every check of one run that goes beyond its signatures and chain."""

from collections import defaultdict
from typing import assert_never

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.audit.deadlines import overdue
from cellmesh.coordinator.audit.family import End, Launch, Outside, bare, fingerprint
from cellmesh.coordinator.audit.findings import Reliance, Rule, Unchecked, Word, decision_text
from cellmesh.coordinator.audit.outline import Outline
from cellmesh.coordinator.audit.placements import Placements
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import FailedDetail
from cellmesh.coordinator.core.migration import move
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.core.replay import Divergence, Replay
from cellmesh.coordinator.core.requests import (
    ChildRequest,
    EffectRequest,
    RemoteChildRequest,
    Request,
    WaitRequest,
)
from cellmesh.coordinator.core.zones import Zone
from cellmesh.coordinator.plans import Plan, plans_for
from cellmesh.dsl.expr import zones
from cellmesh.dsl.load import DocumentError
from cellmesh.dsl.values import decode
from cellmesh.executors.details import ApprovalWait, ChildDetail
from cellmesh.executors.machine import Declined, Effect, EffectKind
from cellmesh.journal import private_details
from cellmesh.journal.certificates import Trust
from cellmesh.journal.entries import ENDS_ATTEMPT
from cellmesh.journal.reader import Entry, Invalid
from cellmesh.journal.records import Kind, Path, Record, path_text

_ANY_EFFECT = Effect(EffectKind.SKILL, "")


class Examiner:
    """Made from a run's start, then given each later entry. Both refuse by raising `Invalid`."""

    def __init__(self, run: str, trust: Trust, start: Entry, redacted: bool) -> None:
        self._run = run
        self._input = None if start.redacted else fingerprint(decode(start.record.payload or b"null"))
        self._origin, self.plan = _planned(start, trust)
        self._first, self._plans = self._origin, [self.plan]
        """`_origin` and `plan` follow its migrations."""
        self._placements = Placements(trust, self.plan.needs.coordinator)
        self._placements.coordinator(start)
        self._outline = Outline(self.plan.workflow, self._origin) if redacted else None
        self._replay = None if start.redacted else self._begin(start.record)
        """None from the first redacted payload that came from outside the run."""
        self._placing: Request | None = None
        """As it was before the latest `executing` entry, since that may end its attempt at once."""
        self._begun: dict[Path, int] = {}
        self._awaited: dict[Path, Launch] = {}
        self._seal: End | None = None
        self._words: dict[Word, list[int]] = defaultdict(list)
        self._words[Word.CLOCK] = []
        self.launches: list[Launch] = []
        self.unchecked: list[Unchecked] = []

    @property
    def outside(self) -> Outside:
        return Outside(self._plans[0].workflow, self._first, self._input, self._seal)

    def stands_alone(self) -> None:
        """No parent in the bundle vouches for its start."""
        self.rely(Word.ORIGIN, 0)
        if self._origin.parent is not None:
            self.rely(Word.PARENT, 0)
        if self._origin.published:
            self.rely(Word.PUBLISHED, 0)

    def rely(self, word: Word, seq: int) -> None:
        self._words[word].append(seq)

    def reliances(self) -> list[Reliance]:
        words = (word for word in Word if word in self._words)
        return [
            Reliance(self._run, word.name.lower(), word.value, tuple(self._words[word])) for word in words
        ]

    def take(self, entry: Entry) -> None:
        try:
            details.read(entry, details.shape_of(entry))
            self._examine(entry)
        except Declined as error:
            raise Invalid(entry.seq, Rule.DETAIL, str(error)) from None

    def effect(self, entry: Entry) -> Effect | None:
        """What the entry that was just taken begins, where a machine such as an agent chose that."""
        if entry.kind not in (Kind.INTENT, Kind.EXECUTING) or len(entry.path) < 2:
            return None
        return work.effect if isinstance(work := self._request(entry), EffectRequest) else None

    def end(self) -> None:
        """Let go of the run's state, since a bundle may hold very many runs."""
        self._replay = self._outline = None

    def _examine(self, entry: Entry) -> None:
        kind = entry.kind
        if kind is Kind.TAKEOVER:
            self._placements.coordinator(entry)
            return
        record = entry.record if self._replay is None else self._derive(self._replay, entry)
        if self._outline is not None:
            self._outline.take(entry)
        if self._replay is None and decision_text(kind) and (kind not in ENDS_ATTEMPT or entry.cell is None):
            self.unchecked.append(Unchecked(self._run, entry.seq, kind, path_text(entry.path), entry.outcome))
        self._follow(entry, record)

    def _begin(self, start: Record) -> Replay:
        inputs = self.plan.workflow.inputs
        if inputs is not None and (faults := inputs.faults(decode(start.payload or b"null"))):
            raise Invalid(0, Rule.SCHEMA, f"the input does not fit the document: {'; '.join(faults)}")
        return Replay(self._run, self.plan, start)

    def _derive(self, replay: Replay, entry: Entry) -> Record:
        """The entry's record, with its payload put back if that is redacted but follows from the rest."""
        record, run, is_zone = entry.record, replay.run, entry.kind is Kind.ZONE
        if (expected := None if is_zone else replay.expected()) is None:
            if not is_zone and overdue(run, entry, self._begun.get(entry.path, 0)):
                self.rely(Word.LATE, entry.seq)
            if entry.redacted:
                self._replay = None
                return record
        elif entry.redacted:
            record = replace(record, payload=expected.payload)
            if record.detail == private_details.public(entry.kind, expected.detail):
                record = replace(record, detail=expected.detail)
        if entry.kind is Kind.EXECUTING:
            self._placing = run.request_at(entry.path)
        try:
            replay.feed(record)
        except Divergence as error:
            raise Invalid(entry.seq, _rule(entry, run.request_at(entry.path)), str(error)) from None
        return record

    def _request(self, entry: Entry) -> Request | None:
        return None if self._replay is None else self._replay.run.request_at(entry.path)

    def _placed(self, entry: Entry, cell: str) -> None:
        if self._replay is not None and isinstance(self._placing, EffectRequest):
            needs = [self._replay.run.need(self._placing)]
        else:
            nodes = self._outline.nodes(entry.path) if self._outline else []
            needs = [
                plan.need(node, _ANY_EFFECT, entry.path)
                for node in nodes
                for plan in self._plans
                if plan.has(node)
            ]
        self._placements.placed(entry, cell, needs)
        self._begun[entry.path] = entry.time

    def _closed(self, entry: Entry) -> None:
        self._begun.pop(entry.path, None)
        self._placements.reported(entry)
        if entry.cell is not None and entry.prover is None:
            lost = entry.kind is Kind.FAILED and details.read(entry, FailedDetail).unreported
            self.rely(Word.LOSS if lost else Word.RESULT, entry.seq)

    def _follow(self, entry: Entry, record: Record) -> None:  # noqa: C901
        match entry.kind:
            case (
                Kind.START
                | Kind.TAKEOVER
                | Kind.INTENT
                | Kind.SKIPPED
                | Kind.FAULTED
                | Kind.TIMER
                | Kind.HELD
            ):
                pass
            case Kind.EXECUTING:
                if entry.cell is not None:
                    self._placed(entry, entry.cell)
            case Kind.COMPLETED | Kind.FAILED:
                self._closed(entry)
            case Kind.CHILD:
                self._launched(replace(entry, detail=record.detail), record.payload)
            case Kind.CHILD_ENDED:
                if (launch := self._awaited.pop(entry.path, None)) is None:
                    raise Invalid(entry.seq, Rule.CHILD, "no step waits for a child here")
                launch.ended = End.of(entry)
                self._begun.pop(entry.path, None)
            case Kind.WAITING:
                self._begun[entry.path] = entry.time
            case Kind.SEAL:
                self._seal = End.of(entry)
            case Kind.VOTE:
                if entry.prover is None:
                    self.rely(Word.VOTE, entry.seq)
            case Kind.MIGRATE:
                self._migrated(entry)
            case Kind.ZONE:
                if not entry.redacted and (zone := Zone.of(record)).rules != zones.installed(zone.name):
                    self.rely(Word.ZONE, entry.seq)
            case Kind.SUBSTITUTES:
                self.rely(Word.MOCK if self._origin.mock else Word.REUSED, entry.seq)
            case Kind.OPERATOR | Kind.PAUSE | Kind.RESUME:
                self.rely(Word.OPERATOR, entry.seq)
            case Kind.MESSAGE | Kind.VARIABLE | Kind.CANCEL:
                self.rely(Word[entry.kind.name], entry.seq)
            case _:
                assert_never(entry.kind)

    def _migrated(self, entry: Entry) -> None:
        old = self.plan
        try:
            self.plan = move.target(entry.record, old) if self._replay is None else self._replay.run.plan
        except Declined as refusal:
            raise Invalid(entry.seq, Rule.MIGRATION, str(refusal)) from None
        if self._outline is not None:
            is_child, passed = self._origin.parent is not None, self._outline.passed()
            if self._replay is None and (
                objection := next(move.objections(old, self.plan, is_child, passed), None)
            ):
                raise Invalid(entry.seq, Rule.MIGRATION, objection)
            self._outline.follow(self.plan.workflow)
        self._origin = self.plan.of_run(self._origin)
        self._plans.append(self.plan)
        self._placements.migrated(self.plan.needs.coordinator)
        self.rely(Word.MIGRATE, entry.seq)
        if self._origin.published:
            self.rely(Word.PUBLISHED, entry.seq)

    def _launched(self, entry: Entry, given: bytes | None) -> None:
        if isinstance(launched := self._request(entry), ChildRequest | RemoteChildRequest):
            nodes = [launched.node]
        else:
            nodes = self._outline.nodes(entry.path) if self._outline else []
        if given is not None and details.read(entry, ChildDetail).remote is None:
            given = fingerprint(decode(given))
        inherited = list(map(self.plan.needs.for_child, nodes))
        launch = Launch(self._run, self._origin, bare(entry), given, inherited)
        self._awaited[entry.path] = launch
        self._begun[entry.path] = entry.time
        self.launches.append(launch)


def _planned(start: Entry, trust: Trust) -> tuple[Origin, Plan]:
    try:
        origin = Origin.of(start.record)
        plan = plans_for(trust.levels).of(origin, start.record)
    except (msgspec.ValidationError, DocumentError) as error:
        raise Invalid(0, Rule.DOCUMENT, f"its document cannot be loaded: {error}") from None
    # A plan may come from an earlier run, and a bundle must not be judged by what another one held.
    if not {member.source for member in plan.workflow.family().values()} <= set(start.record.objects):
        raise Invalid(0, Rule.DOCUMENT, "it does not pin the document that it names")
    if origin.workflow != plan.workflow.name:
        raise Invalid(0, Rule.DOCUMENT, f"it names {origin.workflow!r}, but pins {plan.workflow.name!r}")
    if origin.parent is None and plan.faults:
        raise Invalid(0, Rule.DOCUMENT, f"its document may not run: {plan.faults[0]}")
    return origin, plan


def _rule(entry: Entry, request: Request | None) -> Rule:
    if entry.kind is Kind.VOTE:
        return Rule.VOTE
    if entry.kind is Kind.MIGRATE:
        return Rule.MIGRATION
    if entry.kind is Kind.TIMER:
        return Rule.TIMER
    voting = isinstance(request, WaitRequest) and isinstance(request.detail, ApprovalWait)
    return Rule.QUORUM if voting and entry.kind is Kind.COMPLETED else Rule.DECISION
