"""A run's state, moved to another document. It is made on a copy, so a refusal changes nothing."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from cellmesh.coordinator.core import details, serialization
from cellmesh.coordinator.core.children import LocalChild
from cellmesh.coordinator.core.details import MigrationDetail, TimerKind
from cellmesh.coordinator.core.flow import Flow
from cellmesh.coordinator.core.iterations import Iterations
from cellmesh.coordinator.core.migration import controls, memories, placements
from cellmesh.coordinator.core.migration.documents import Document, indexed, same
from cellmesh.coordinator.core.migration.graphs import Pass
from cellmesh.coordinator.core.migration.reads import Reads
from cellmesh.coordinator.core.migration.report import Forbidden, Report
from cellmesh.coordinator.core.migration.steps import OpenStep
from cellmesh.coordinator.core.origin import Compensation
from cellmesh.coordinator.core.root import Root
from cellmesh.coordinator.core.state import ROOT, Frame, MovedOn, RequestFrame, State
from cellmesh.coordinator.core.step import Step
from cellmesh.coordinator.core.turn import MachineBase
from cellmesh.coordinator.plans import Pin, Plan
from cellmesh.dsl.deadlines import deadline
from cellmesh.dsl.expr import ExpressionError, Timestamp
from cellmesh.dsl.faults import DocumentError, quoted
from cellmesh.dsl.model import Address
from cellmesh.executors.machine import Captured, Effect, EffectKind, Names
from cellmesh.journal.records import Record
from cellmesh.placement.ladder import looser

_F = TypeVar("_F", bound=Frame)
_ANY = Effect(EffectKind.SKILL, "")
_GATHERED = ("input", "nodes", "errors", "handles")
"""The names that a body takes over from its node, which gathers only those that the body reads."""


def target(record: Record, old: Plan) -> Plan:
    """The document that a `migrate` record pins. Raises `Declined`."""
    detail = details.read(record, MigrationDetail)
    try:
        plan = old.successor(Pin(detail.digest, detail.published, record.objects))
    except DocumentError as error:
        raise Forbidden((f"its document cannot be loaded: {error}",)) from None
    # A plan may come from another run, and a journal must hold all that is needed to check it.
    whole = {member.source for member in plan.workflow.family().values()} <= set(record.objects)
    if not whole or detail.workflow != plan.workflow.name:
        raise Forbidden(("it does not pin the document that it names",))
    if detail.previous != old.workflow.digest or detail.digest == detail.previous:
        raise MovedOn("the run is not on the document that the migration is from")
    return plan


def objections(old: Plan, new: Plan, is_child: bool, passed: set[str]) -> Iterator[str]:
    """Those that need none of the run's data. `passed` are the top nodes that hold nothing back any more."""
    yield from placements.objections(old, new, is_child)
    before, after = indexed(old.workflow), indexed(new.workflow)
    for node in old.workflow.by_address.values():
        if old.workflow.holder(node) is None and node.id not in passed:
            yield from controls.objections(before, node, after)
    known = old.workflow.family()
    unknown = (member for digest, member in new.workflow.family().items() if digest not in known)
    if is_child and any(node.compensate for member in unknown for node in member.by_address.values()):
        yield "a child leaves its compensations to its parent, which lacks this document: migrate the parent"


class Move:
    """Raises `Forbidden`, or else has the new `state`, which has accepted the record."""

    def __init__(self, earlier: State, record: Record, started: int) -> None:
        self._earlier, self._plan = earlier, target(record, earlier.plan)
        self._old, self._new = indexed(earlier.workflow), indexed(self._plan.workflow)
        self.report = report = Report()
        blank = replace(earlier, records=list(earlier.records), changed=[], queue=deque())
        self.state = state = serialization.restored(blank, serialization.dump(earlier))
        state.accept(record)
        self._check_documents()
        self._check_counterparts()
        self._follow(record)
        self._gather()
        self._reads = Reads(state, {})
        for memory in state.memories.values():
            memories.carry(memory, self._old, self._new, report)
        self._carry_steps()
        self._time_run(started)
        passes = {flow.id: Pass(state, flow, self._old, self._new, report) for flow in self._frames(Flow)}
        for each in passes.values():
            each.lay()
        self._check_reads({id: each.skipped for id, each in passes.items()})
        report.check()
        self._forget_documents()
        requests = {frame.id: frame for frame in (*earlier.changed, *state.changed)}
        requests |= {id: state.frame(id, RequestFrame) for id in state.requests.values()}
        state.changed = list(requests.values())

    def _frames(self, kind: type[_F]) -> list[_F]:
        """Each comes after the frame that started it."""
        return [frame for frame in self.state.frames.values() if isinstance(frame, kind)]

    def _check_documents(self) -> None:
        state, report = self.state, self.report
        top = state.frames.get(state.frame(ROOT, Root).flow)
        passed = set(state.workflow.graph.nodes)
        if isinstance(top, Flow) and top.failure is None:
            passed = {name for name, exit in top.exits.items() if not exit.closed.blocked}
        is_child = state.origin.parent is not None
        for objection in (
            *objections(state.plan, self._plan, is_child, passed),
            *placements.variable_objections(state.plan, self._plan, list(state.vars)),
        ):
            report.refuse(objection)
        root, final = state.frame(ROOT, Root), self._plan.workflow.final
        if root.final:
            raise Forbidden(("it is in its `finally`, and about to end",))
        if top is None and final is not None:
            seen = () if state.workflow.final is None else state.workflow.final.reads
            for name in (name for name in final.reads if name not in seen):
                report.refuse(f"`finally` reads {quoted(name)}, which a run that is ending no longer has")

    def _check_counterparts(self) -> None:
        """Nothing further can be worked out without them."""
        nodes = dict.fromkeys(step.node(self.state) for step in self._frames(Step) if not step.document)
        lost = [node for node in nodes if getattr(self._new.node(node.address), "type", None) != node.type]
        for node in lost:
            self.report.refuse(
                f"{self._old.title(node)} is open, and has no counterpart: "
                f"the new document needs a node of that id and of the type {node.type}"
            )
        if lost:
            self.report.check()

    def _follow(self, record: Record) -> None:
        state, workflow = self.state, self._plan.workflow
        for child in self._frames(LocalChild):
            child.under = state.migrations if child.under is None else child.under
        if state.origin.format != workflow.format:
            self.report.note(f"the run follows the rules of format {workflow.format} from here on")
        if (state.workflow.concurrency or workflow.concurrency) and self._differs("concurrency"):
            self.report.note("the run keeps the place in `concurrency` that it has")
        state.migrations += 1
        state.pins = {**state.pins, state.migrations: self._plan.pin()}
        state.plans = {**state.plans, state.migrations: self._plan}
        if workflow.inputs is not None:
            try:
                state.input = workflow.inputs.with_defaults(state.input)
                fits = not workflow.inputs.faults(state.input)
            except ValueError:
                fits = False
            if not fits:
                self.report.refuse(
                    "the run's input does not fit the new `inputs`: give what is new a default"
                )
        state.migrated_input = state.input
        state.follow_pins()

    def _differs(self, key: str) -> bool:
        return not same(*(each.written(("metadata",)).get(key) for each in (self._old, self._new)))

    def _gather(self) -> None:
        state = self.state
        for frame in state.frames.values():
            parent = state.frames.get(frame.parent)
            if isinstance(frame, Root) and frame.flow not in state.frames and state.workflow.final:
                frame.seen = _with(
                    frame.seen or Captured({"nodes": {}, "errors": {}}), {"input": state.input}
                )
            elif isinstance(frame, Iterations):
                step = state.frame(frame.parent, MachineBase).step(state)
                frame.scope = _with(frame.scope, step.own_names(state))
            elif isinstance(frame, Flow):
                around = parent.scope.names if isinstance(parent, Iterations) else {"input": state.input}
                frame.outer = _with(frame.outer, around)
            elif isinstance(frame, Step) and frame.scope is not None and not frame.document:
                around = parent.own_names(state) if isinstance(parent, Step) else {"input": state.input}
                frame.scope = _with(
                    frame.scope, parent.scope.names if isinstance(parent, Iterations) else around
                )

    def _carry_steps(self) -> None:
        state, earlier = self.state, self._earlier
        for step in self._frames(Step):
            was = earlier.frame(step.id, Step).node(earlier)
            document = indexed(earlier.document(step.document)) if step.document else self._old
            if step.document and step.scope is not None:
                owed = Compensation(step.document, step.address, step.path[:-1], dict(step.scope.names))
                if (moved := self._compensation(owed)) is owed:
                    continue
                step.document, step.scope = moved.workflow, Captured(moved.names)
            OpenStep(state, step, document, self._new, self.report).carry(partial(earlier.need, was))
        for path, owed in state.compensations.items():
            state.compensations[path] = self._compensation(owed)

    def _compensation(self, owed: Compensation) -> Compensation:
        """It follows the new document if that has it, and finds all that it reads. A child's never does."""
        state, earlier, moved = self.state, self._earlier, owed
        document = indexed(earlier.document(owed.workflow))
        was, now = document.workflow.by_address[owed.address], self._new.node(owed.address)
        if any(plan.workflow is document.workflow for plan in earlier.plans.values()):
            names = {**owed.names, "input": state.input}
            if (
                now is not None
                and now.type == was.type
                and (self._is_alike(document, owed.address) or not self._reads.of_node(now, names))
            ):
                moved = replace(owed, workflow=state.workflow.digest.hex(), names=names)
            else:
                self.report.note(f"{document.title(was)} stays as it was, for the steps that are done")
        node, path = state.document(moved.workflow).by_address[owed.address], (*owed.path, (was.id, None))
        if how := looser(state.need(node, _ANY, path), earlier.need(was, _ANY, path), self._plan.levels):
            self.report.refuse(f"placement would loosen: {document.title(was)} would no longer need {how}")
        return moved

    def _is_alike(self, document: Document, address: Address) -> bool:
        return same(document.written(address), self._new.written(address))

    def _time_run(self, started: int) -> None:
        state, root, timeout = self.state, self.state.frame(ROOT, Root), self.state.workflow.timeout
        if state.verdict is not None or not self._differs("timeout"):
            return
        state.disarm((), TimerKind.TIMEOUT)
        names = {"input": state.input, "run": {"id": state.run}, "now": Timestamp.from_millis(started)}
        try:
            root.timeout = None if timeout is None else deadline("timeout", timeout, started, lambda: names)
        except ExpressionError:
            self.report.refuse("the new `metadata.timeout` fails on this run's input")
        if root.timeout is None:
            self.report.note("the run no longer has a deadline")
        elif root.timeout.at <= state.now:
            self.report.refuse(
                "the new `metadata.timeout` counts from the run's start, and has passed: raise it"
            )
        else:
            state.arm(root, TimerKind.TIMEOUT, root.timeout.at)
            self.report.note(f"the run must now end by {Timestamp.from_millis(root.timeout.at)}")

    def _check_reads(self, skipped: dict[int, set[str]]) -> None:
        """A value that the old document would have lacked too is no reason to stay with it."""
        missing = Reads(self.state, skipped).of_run()
        before = Reads(self._earlier, {}).of_run() if missing else {}
        for address, keys in (each for each in missing if each not in before):
            node = self._new.node(address) or self._new.node(address[:-1])
            reader = "the run's output" if node is None else self._new.title(node)
            optional = ".".join(keys[:-1]) + f".?{keys[-1]}.orValue(...)"
            self.report.refuse(
                f"{reader} reads {'.'.join(keys)}, which this run would not have: write {optional}"
            )

    def _forget_documents(self) -> None:
        """An earlier one is kept while a child or a pending compensation needs it."""
        state = self.state
        owed = {due.workflow for due in state.compensations.values()}
        owed |= {step.document for step in self._frames(Step) if step.document}
        needed = {state.migrations, *(child.under for child in self._frames(LocalChild))}
        needed |= {state.holding(digest) for digest in owed}
        state.pins = {number: pin for number, pin in state.pins.items() if number in needed}
        state.follow_pins()


def _with(captured: Captured, fresh: Names) -> Captured:
    return Captured({**captured.names, **{name: fresh[name] for name in _GATHERED if name in fresh}})
