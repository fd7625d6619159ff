"""Judging one control on run after run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple, cast

from msgspec import Struct

from cellmesh.coordinator.audit.controls.admin_times import AdminTimes
from cellmesh.coordinator.audit.controls.checking import EACH, About, Mention, reads
from cellmesh.coordinator.audit.controls.facts import Facts, too_many
from cellmesh.coordinator.audit.controls.names import Fields
from cellmesh.coordinator.audit.controls.rules import Control
from cellmesh.coordinator.plans import KEPT_PLANS
from cellmesh.dsl.code import Code
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.expr.kinds import Partial, Unknown
from cellmesh.dsl.faults import quoted, suggestion
from cellmesh.dsl.model import DEFAULT, ERROR, OK, TIMEOUT, Workflow
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.machine import CANCELLED, REFUSED, Executor
from cellmesh.journal.admin import AdminRecord

MAX_REASONS = 100
"""Of one control. Runs with yet other reasons are listed under one more."""
FALSE = "the rule is false"
_OUTCOMES = (OK, ERROR, TIMEOUT, REFUSED, CANCELLED)
"""Those that need no particular type of node."""
_DECLARING = ("properties", "input", "output", "set", "variables", "topology")


class Result(StrEnum):
    HELD = "held"
    BREACHED = "breached"
    UNJUDGED = "unjudged"
    UNMATCHED = "unmatched"
    """It applies to no run, or names something that none of its runs has."""


class Ruling(NamedTuple):
    result: Result
    reason: str = ""


class Finding(Struct, frozen=True):
    reason: str
    runs: list[str]


class ControlReport(Struct, frozen=True):
    name: str
    result: Result
    held: int
    """The number of runs for which it held."""
    live: int
    """Those of them that have not ended, for which it has held so far."""
    breaches: list[Finding]
    unjudged: list[Finding]
    unmatched: list[str]
    """What it names and no run has. With `allow_unmatched` these are only remarks."""


_HELD = Ruling(Result.HELD)


class Judge:
    def __init__(self, control: Control) -> None:
        self.control, self.reads = control, reads(control.when, control.require)
        if control.code:
            self.reads.names.add("steps")
        self._digests = {digest.lower().removeprefix("sha256:") for digest in control.digests}
        self._named_roles = {each.keys[0] for each in self.reads.mentions if each.about is About.ROLE}
        self._unseen = {each for each in self.reads.mentions if each.about is not About.ROLE}
        self._missed: set[Mention] = set()
        """Some run has other names in their place."""
        self._workflows, self._tenants = set(control.workflow), set(control.tenant)
        """Those that it names, and no run has had yet."""
        self._others: set[str] = set()
        """Some workflows that it does not name, for a hint."""
        self._roles: set[str] = set()
        """Those that a voter has had, or an admin has given."""
        self._has_runs = False
        self._held = self._live = 0
        self._findings: dict[Result, dict[str, list[str]]] = {Result.BREACHED: {}, Result.UNJUDGED: {}}

    def learn_roles(self, records: Iterable[AdminRecord]) -> None:
        for record in records:
            if isinstance(roles := record.detail.get("roles"), list):
                self._roles.update(map(str, roles))

    def covers(self, tenant: str | None, workflows: Sequence[str]) -> bool:
        """None, or no workflows, for a run of which that is not known."""
        control = self.control
        if control.tenant and tenant is not None and tenant not in control.tenant:
            return False
        if control.workflow and workflows and not any(name in control.workflow for name in workflows):
            if self._workflows and len(self._others) < MAX_REASONS:
                self._others.update(workflows)
            return False
        self._tenants.discard(tenant or "")
        self._workflows.difference_update(workflows)
        return True

    def judge(self, run: Facts, names: Fields, admin: AdminTimes) -> Ruling | None:
        """For a run that it covers. None if `when` leaves the run out."""
        self._has_runs = True
        if not self._named_roles <= self._roles:
            self._roles.update(role for vote in run.lists["votes"] for role in vote["roles"])
        for mention in [*self._unseen]:
            if has := _has(run, mention):
                self._unseen.remove(mention)
            elif has is not None:
                self._missed.add(mention)
        if "admin" in self.reads.names:
            names = names | {"admin": admin.around(run, self.control.admin_within)}
        readable = Partial(names)
        try:
            if self.control.when is not None and not self.control.when.test(readable):
                return None
        except ExpressionError as error:
            return self.note(run.run, Ruling(Result.UNJUDGED, f"`when`: {error}"))
        rulings = list(self._objections(run, readable))
        if rulings:
            return self.note(run.run, min(rulings, key=lambda each: each.result is not Result.BREACHED))
        self._held += 1
        self._live += run.ended is None
        return _HELD

    def note(self, run: str, ruling: Ruling) -> Ruling:
        reasons = self._findings[ruling.result]
        has_room = ruling.reason in reasons or len(reasons) < MAX_REASONS
        reasons.setdefault(ruling.reason if has_room else "other reasons", []).append(run)
        return ruling

    def report(self, is_whole: bool) -> ControlReport:
        """`is_whole` says that the audit read all of the export."""
        breaches, unjudged = (
            [Finding(*each) for each in self._findings[result].items()]
            for result in (Result.BREACHED, Result.UNJUDGED)
        )
        unmatched = list(self._unmatched(bool(self._held or breaches or unjudged))) if is_whole else []
        if breaches:
            result = Result.BREACHED
        elif unjudged or not is_whole:
            result = Result.UNJUDGED
        else:
            result = Result.UNMATCHED if unmatched and not self.control.allow_unmatched else Result.HELD
        return ControlReport(self.control.name, result, self._held, self._live, breaches, unjudged, unmatched)

    def _objections(self, run: Facts, names: Mapping[str, Any]) -> Iterator[Ruling]:
        for document in run.lists["documents"] if self._digests else ():
            if document["digest"] not in self._digests:
                yield Ruling(Result.BREACHED, f"the document {document['digest']} is not approved")
        try:
            if self.control.require is not None and not self.control.require.test(names):
                so_far = Ruling(Result.UNJUDGED, "the run has not ended, and so far the rule is false")
                yield so_far if run.ended is None else Ruling(Result.BREACHED, FALSE)
        except ExpressionError as error:
            yield Ruling(Result.UNJUDGED, str(error))
        if self.control.code:
            if "steps" in run.overflowed:
                yield Ruling(Result.UNJUDGED, too_many("steps").reason)
            yield from filter(None, (self._code_objection(run, step) for step in run.lists["steps"]))

    def _code_objection(self, run: Facts, step: Fields) -> Ruling | None:
        if step["code"] is not None:
            code = Code(**step["code"])
            reason = f"the step {quoted(step['node'])} ran the code {code}, which is not approved"
            return None if code.meets(self.control.code) else Ruling(Result.BREACHED, reason)
        if step["cell"] is None or not (step["type"] == "skill" or isinstance(step["type"], Unknown)):
            return None
        # A cell that reports a failure and no code says that it never called the skill.
        never_called = (
            run.origin.format > 1 and step["outcome"] not in (OK, None) and step["source"] != "lost"
        )
        if never_called or (step["ended"] is None and run.ended is None):
            return None
        return Ruling(Result.UNJUDGED, f"no cell reported which code the step {quoted(step['node'])} ran")

    def _unmatched(self, has_applied: bool) -> Iterator[str]:
        yield from (f"no run is of the tenant {quoted(name)}" for name in sorted(self._tenants))
        for name in sorted(self._workflows):
            hint = suggestion(name, self._others)
            yield f"no run is of the workflow {quoted(name)}" + (f" ({hint})" if hint else "")
        yield from map(_absence, sorted(self._unseen & self._missed))
        for name in sorted(self._named_roles - self._roles):
            hint = suggestion(name, self._roles)
            yield f"nobody has had the role {quoted(name)}" + (f" ({hint})" if hint else "")
        if not has_applied and (self._has_runs or not (self._tenants or self._workflows)):
            yield "`when` is true of no run" if self._has_runs else "there is no run"


def _absence(mention: Mention) -> str:
    if mention.about in (About.NODE, About.EFFECT):
        return f"no document of its runs has the {mention.about} {quoted(mention.keys[0])}"
    if mention.about is About.OUTCOME:
        usual = ", ".join(_OUTCOMES)
        return f"no step of its runs can have the outcome {quoted(mention.keys[0])} (the usual are {usual})"
    return f"none of its runs has {quoted('.'.join((mention.about, *mention.keys)))}"


def _has(run: Facts, mention: Mention) -> bool | None:
    """None if the run has no keys at that place, so that a slip could miss nothing in it."""
    if mention.about is About.OUTCOME and any(step["outcome"] in mention.keys for step in run.lists["steps"]):
        return True
    if mention.about in (About.NODE, About.EFFECT, About.OUTCOME):
        return any(mention in _named(workflow) for workflow in run.workflows)
    if any(_keys(workflow).issuperset(mention.keys) for workflow in run.workflows):
        return True
    name, _, field = mention.about.partition(".")
    if field:
        return _holds([item.get(field) for item in run.lists[name]], mention.keys)
    if mention.about is About.INPUT:
        return _holds([run.input], mention.keys)
    return None if run.ended is None else _holds([run.output], mention.keys)


def _holds(values: list[Json], keys: Sequence[str]) -> bool | None:
    """What is redacted may hold any."""
    for key in keys:
        if any(isinstance(value, Unknown) for value in values):
            return True
        if key == EACH:
            values = [item for value in values for item in _inside(value)]
            continue
        maps = [value for value in values if value and isinstance(value, dict)]
        if not (values := [each[key] for each in maps if key in each]):
            return False if maps else None
    return True


def _inside(value: Json) -> Iterable[Json]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


@lru_cache(KEPT_PLANS)
def _keys(workflow: Workflow) -> frozenset[str]:
    """Those that its documents declare for data."""
    found, pending = {EACH}, [decode(member.source) for member in workflow.family().values()]
    while pending:
        value = pending.pop()
        for key, inner in value.items() if isinstance(value, dict) else ():
            if key in _DECLARING and isinstance(inner, dict):
                found.update(inner)
        pending += _inside(value)
    return frozenset(found)


@lru_cache(KEPT_PLANS)
def _named(workflow: Workflow) -> frozenset[Mention]:
    nodes = [node for member in workflow.family().values() for node in member.by_address.values()]
    effects = [effect for node in nodes for effect in cast(Executor, node.settings).needs()]
    ids = [node.id for node in nodes] + [effect.kind.value for effect in effects]
    offers = [Mention(About.EFFECT, (effect.offer,)) for effect in effects]
    outcomes = [Mention(About.OUTCOME, (name,)) for name in _outcomes(workflow)]
    return frozenset([*offers, *outcomes, *(Mention(About.NODE, (name,)) for name in ids)])


def _outcomes(workflow: Workflow) -> Iterator[str]:
    yield from _OUTCOMES
    for member in workflow.family().values():
        for node in member.by_address.values():
            own = node.settings.outcomes()
            yield from (*(own.good or (DEFAULT,)), *own.bad)
        for graph in member.graphs.values():
            yield from (edge.case for edges in graph.outgoing.values() for edge in edges if edge.case)
