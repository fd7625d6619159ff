"""The entries of a bundle, folded into what rules read of each of its runs."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import Any, cast

from msgspec.structs import asdict

from cellmesh.coordinator.audit.controls.checking import Reads
from cellmesh.coordinator.audit.controls.names import DESCRIBE, Fields, timestamp
from cellmesh.coordinator.audit.outline import Outline
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import Actor, AttemptDetail, FailedDetail, MigrationDetail, PauseDetail
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.plans import KEPT_PLANS
from cellmesh.dsl.expr import Timestamp
from cellmesh.dsl.expr.kinds import Partial, Unknown
from cellmesh.dsl.model import Node, Workflow
from cellmesh.dsl.values import Json, NotJson, decode
from cellmesh.executors.details import VoteDetail
from cellmesh.executors.machine import Effect, EffectKind, Executor
from cellmesh.journal import certificates
from cellmesh.journal.attesters import ProvenTimes
from cellmesh.journal.certificates import Certificate
from cellmesh.journal.reader import Entry
from cellmesh.journal.records import Kind, Path, path_text

MAX_ITEMS = 250_000
"""Of each list, for a run with its children."""
MAX_PAYLOAD_BYTES = 64 * 1024 * 1024
"""Of the payloads that rules read, for a run with its children."""

LIVE = "live"
_ORDER = {"documents": "time", "votes": "time", "steps": "started", "actions": "time"}
_ACTIONS = {
    Kind.PAUSE: "pause",
    Kind.RESUME: "resume",
    Kind.CANCEL: "cancel",
    Kind.VARIABLE: "set_variables",
    Kind.MIGRATE: "migrate",
    Kind.SUBSTITUTES: "rerun",
}
_ONE_EFFECT = ("skill", "tool", "service_call")
_NO_DETAIL = AttemptDetail()
_BEGUN: Fields = dict.fromkeys(
    ("outcome", "cell", "topology", "clearance", "source", "code", "ended", "output")
)


class Facts:
    """Of one run. Once its family has ended, its lists also hold what its local children did."""

    def __init__(self, run: str, workflow: Workflow, start: Entry) -> None:
        self.run, self.origin = run, Origin.of(start.record)
        self.workflows = [workflow]
        """Those that it followed itself."""
        self.started = self.earliest = self.latest = start.time
        self.ended: int | None = None
        self.ended_after: int | None = None
        self.ended_before: int | None = None
        self.status = LIVE
        self.redacted = False
        self.input: Json = None
        self.output: Json = Unknown("the run has not ended, so it has no output")
        self.lists: dict[str, list[Fields]] = {name: [] for name in _ORDER}
        self.overflowed: set[str] = set()
        self.cells: dict[str, None] = {}
        self.open: dict[Path, Fields] = {}
        self.conversing: set[Path] = set()
        """The agents that have asked their model. Until then they only ask what they may call."""
        self._hidden = Unknown("the run's start is redacted") if start.redacted else None

    def prove(self, times: ProvenTimes) -> None:
        """A run whose own clock lied is also of the time in which it is proven to have ended."""
        if times.after is not None:
            self.ended_after = round(times.after.timestamp() * 1000)
            self.latest = max(self.latest, self.ended_after)
        if times.before is not None:
            self.ended_before = round(times.before.timestamp() * 1000)
            self.earliest = min(self.earliest, self.ended_before)

    def names(self, wanted: Reads) -> Fields:
        """All of `names.Names` but `admin`."""
        origin = self.origin
        run = {
            "id": self.run,
            "workflow": self.workflows[-1].name,
            "tenant": origin.tenant,
            "caller": origin.caller,
            "label": self._hidden or origin.label,
            "correlation": self._hidden or origin.correlation,
            "parent": origin.parent and origin.parent.run,
            "rerun_of": origin.rerun and origin.rerun.run,
            "rerun_by": list(origin.rerun_by),
            "test": origin.is_test,
            "started": timestamp(self.started),
            "ended": _time(self.ended),
            "ended_after": _time(self.ended_after),
            "ended_before": _time(self.ended_before),
        }
        names = {
            "run": _readable(run),
            "status": self.status,
            "initiator": origin.initiator,
            "input": self.input,
            "output": self.output,
        }
        for name in wanted.names.intersection(_ORDER):
            names[name] = too_many(name) if name in self.overflowed else [*map(_readable, self.lists[name])]
        return names


def too_many(name: str) -> Unknown:
    return Unknown(f"the run and its children have over {MAX_ITEMS:,} {name}")


class Family:
    """Is given the entries of one bundle. It keeps steps and payloads only if a rule reads them."""

    def __init__(self, wanted: Reads) -> None:
        self._wanted, self._keeps_steps = wanted, "steps" in wanted.names
        self._runs: dict[str, Facts] = {}
        self._counts: Counter[str] = Counter()
        self._bytes = 0

    def see(self, run: str, workflow: Workflow, entry: Entry, effect: Effect | None) -> None:
        kind = entry.kind
        if kind is Kind.START:
            facts = self._runs[run] = Facts(run, workflow, entry)
            if "input" in self._wanted.names:
                facts.input = self._payload(entry, "the input")
            self._document(facts, workflow, entry, facts.origin.published)
        facts = self._runs[run]
        facts.earliest, facts.latest = min(facts.earliest, entry.time), max(facts.latest, entry.time)
        facts.redacted |= entry.redacted
        if kind is Kind.EXECUTING and entry.cell is not None:
            facts.cells[entry.cell] = None
        if kind is Kind.VOTE:
            self._vote(facts, entry)
        elif kind is Kind.SEAL:
            facts.status, facts.ended = entry.outcome or "", entry.time
            if "output" in self._wanted.names:
                facts.output = _part(self._payload(entry, "the output"), "output")
        elif kind is Kind.OPERATOR or kind in _ACTIONS:
            self._action(facts, workflow, entry)
        elif self._keeps_steps:
            self._step(facts, workflow, entry)
            if effect is not None and isinstance(facts.open.get(entry.path, _BEGUN).get("effect"), Unknown):
                facts.open[entry.path]["effect"] = effect.offer

    def end(self) -> list[Facts]:
        runs = list(self._runs.values())
        parents = {run.origin.parent.run for run in runs if run.origin.parent}
        for child in reversed(runs):
            if child.run in parents:
                for name, key in _ORDER.items():
                    child.lists[name].sort(key=itemgetter(key))
            if parent := self._runs.get(child.origin.parent.run if child.origin.parent else ""):
                parent.overflowed |= child.overflowed
                parent.cells |= child.cells
                for name, items in child.lists.items():
                    # The parent's digest covers the document that a child began with, but no later one.
                    parent.lists[name] += items[1:] if name == "documents" else items
        return runs

    def _add(self, facts: Facts, name: str, item: Fields) -> bool:
        self._counts[name] += 1
        if fits := self._counts[name] <= MAX_ITEMS:
            facts.lists[name].append(item)
        else:
            facts.overflowed.add(name)
        return fits

    def _payload(self, entry: Entry, what: str) -> Json:
        if entry.redacted:
            return Unknown(f"{what} is redacted")
        if (data := entry.record.payload) is None:
            return None
        if self._bytes + len(data) > MAX_PAYLOAD_BYTES:
            return Unknown(f"the payloads that rules read of this run are over {MAX_PAYLOAD_BYTES:,} bytes")
        self._bytes += len(data)
        with suppress(NotJson):
            return decode(data)
        return Unknown(f"{what} is not JSON")

    def _keep(self, item: Fields, key: str, entry: Entry, what: str, part: str | None = None) -> None:
        if key in self._wanted.keys:
            value = self._payload(entry, what)
            item[key] = value if part is None else _part(value, part)
        else:
            item.pop(key, None)

    def _document(self, facts: Facts, workflow: Workflow, entry: Entry, published: bool) -> None:
        document = {"run": facts.run, "workflow": workflow.name, "digest": workflow.digest.hex()}
        facts.lists["documents"].append(document | {"published": published, "time": timestamp(entry.time)})

    def _vote(self, facts: Facts, entry: Entry) -> None:
        detail = details.read(entry, VoteDetail)
        vote = _placed(facts, entry) | {
            "attempt": entry.attempt,
            "voter": detail.voter,
            "vote": entry.outcome,
            "proof": detail.scheme.value,
            "roles": list(detail.roles),
            "time": timestamp(entry.time),
        }
        if self._add(facts, "votes", vote):
            for key in ("comment", "answers"):
                self._keep(vote, key, entry, "what a voter wrote", key)

    def _action(self, facts: Facts, workflow: Workflow, entry: Entry) -> None:
        if entry.kind is Kind.MIGRATE:
            facts.workflows.append(workflow)
            self._document(facts, workflow, entry, details.read(entry, MigrationDetail).published)
        actor = details.read(entry, Actor)
        if _is_by_an_operator(facts.origin, entry, actor):
            action = _placed(facts, entry) | {"value": None} | asdict(actor)
            action |= {"action": _ACTIONS.get(entry.kind, entry.outcome), "time": timestamp(entry.time)}
            if self._add(facts, "actions", action) and entry.kind in (Kind.OPERATOR, Kind.VARIABLE):
                self._keep(action, "value", entry, "what an operator gave")

    def _step(self, facts: Facts, workflow: Workflow, entry: Entry) -> None:
        if entry.kind is Kind.INTENT:
            step = _BEGUN | _placed(facts, entry) | _nodes(workflow).described(entry.path)
            facts.conversing.discard(entry.path)
            if step.pop("is_inner"):
                agent = (*entry.path[:-2], (entry.path[-2][0], None))
                if step["node"] == EffectKind.MODEL:
                    facts.conversing.add(agent)
                elif agent not in facts.conversing:
                    step |= {"type": DESCRIBE, "effect": None}
            step["attempt"], step["started"] = entry.attempt, timestamp(entry.time)
            if self._add(facts, "steps", step):
                facts.open[entry.path] = step
                self._keep(step, "input", entry, "a step's input")
        elif (opened := facts.open.get(entry.path)) is None:
            return
        elif entry.kind is Kind.EXECUTING and entry.cell is not None:
            if not (entry.detail and details.read(entry, AttemptDetail).substitute):
                pinned = entry.record.objects
                opened |= {"cell": entry.cell} | _labels(_certificate(pinned[0]) if pinned else entry.signer)
        elif entry.kind in (Kind.COMPLETED, Kind.FAILED):
            self._close(facts.open.pop(entry.path), entry)

    def _close(self, step: Fields, entry: Entry) -> None:
        failed = entry.kind is Kind.FAILED
        detail = (
            details.read(entry, FailedDetail if failed else AttemptDetail) if entry.detail else _NO_DETAIL
        )
        lost = isinstance(detail, FailedDetail) and detail.unreported
        step["outcome"], step["ended"] = entry.outcome, timestamp(entry.time)
        step["source"] = detail.substitute or (
            "lost" if lost else "receipt" if entry.prover else "coordinator"
        )
        step["code"] = detail.code and asdict(detail.code)
        if entry.prover is not None:
            step |= _labels(entry.prover)
        self._keep(step, "output", entry, "a step's output", "output" if failed else None)


class _Nodes:
    """What the paths of a document's runs lead to."""

    def __init__(self, workflow: Workflow) -> None:
        self._outline = Outline(workflow, Origin(workflow=workflow.name, digest=workflow.digest))
        self._known: dict[Path, Fields] = {}

    def described(self, path: Path) -> Fields:
        path = tuple((name, index and 0) for name, index in path)
        if path not in self._known:
            nodes = self._outline.nodes(path)
            found = {_described(node, path) for node in nodes}
            unclear = Unknown("the document does not show which node a step is")
            kind, effect = found.pop() if len(found) == 1 else (unclear, unclear)
            is_inner = bool(nodes) and all(_is_inside(node, path) for node in nodes)
            self._known[path] = {"type": kind, "effect": effect, "is_inner": is_inner}
        return self._known[path]


_nodes = lru_cache(KEPT_PLANS)(_Nodes)
_certificate = lru_cache(256)(certificates.parse)


def _is_inside(node: Node, path: Path) -> bool:
    """An agent may have the id `model`, as its turns do."""
    return (
        node.type == "agent" and len(path) > 1 and path[-2] == (node.id, 0) and path[-1][0] in set(EffectKind)
    )


def _described(node: Node, path: Path) -> tuple[str, str | Unknown | None]:
    """A step inside a node, such as an agent's turn or call, is named by the kind of its effect."""
    effects, name = cast(Executor, node.settings).needs(), path[-1][0]
    if name == node.id and not _is_inside(node, path):
        return node.type, effects[0].offer if node.type in _ONE_EFFECT else None
    offers = {effect.offer for effect in effects if effect.kind == name}
    unknown = Unknown(f"what shows which {name} an agent called is redacted")
    return name, offers.pop() if len(offers) == 1 else unknown


def _is_by_an_operator(origin: Origin, entry: Entry, actor: Actor) -> bool:
    """As against what one run passes to another, and a test's mocks."""
    if entry.kind is Kind.VARIABLE:
        return not entry.path
    if entry.kind is Kind.SUBSTITUTES:
        return origin.rerun is not None and origin.parent is None
    if entry.kind in (Kind.PAUSE, Kind.RESUME):
        return details.read(entry, PauseDetail).switches is None
    return entry.kind is not Kind.CANCEL or origin.parent is None or actor != Actor()


def _placed(facts: Facts, entry: Entry) -> Fields:
    path = entry.path
    return {"run": facts.run, "node": path[-1][0] if path else None, "path": path_text(path) or None}


def _time(milliseconds: int | None) -> Timestamp | None:
    return None if milliseconds is None else timestamp(milliseconds)


def _labels(certificate: Certificate) -> Fields:
    return {"topology": certificate.topology, "clearance": certificate.clearance}


def _part(payload: Json, key: str) -> Json:
    if isinstance(payload, dict):
        return payload.get(key)
    return payload if isinstance(payload, Unknown) else None


def _readable(item: Fields) -> Mapping[str, Any]:
    return Partial(item) if Unknown in map(type, item.values()) else item
