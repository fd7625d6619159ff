"""A step that waits for a child run. Stopping it cancels the child, and still waits for its end."""

import hashlib
from typing import Self

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.core import budgets, details
from cellmesh.coordinator.core.details import ChildNews
from cellmesh.coordinator.core.fingerprints import hashed
from cellmesh.coordinator.core.ids import run_id
from cellmesh.coordinator.core.iterations import under
from cellmesh.coordinator.core.origin import Compensation, Ending, Status
from cellmesh.coordinator.core.requests import ChildRequest, Request
from cellmesh.coordinator.core.state import RequestFrame, State
from cellmesh.coordinator.core.substitutes import Reuse
from cellmesh.coordinator.core.turn import MachineBase
from cellmesh.coordinator.core.variables import set_variables
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.model import ERROR, Node
from cellmesh.dsl.values import decode, encode
from cellmesh.executors.details import ChildDetail
from cellmesh.executors.machine import REFUSED, Child, Declined, Fault, Result
from cellmesh.executors.usage import added
from cellmesh.journal.records import Kind, Record

CHILD_BYTES = 8 * 1024
"""Roughly what a child run takes of the store besides its input, even if it is only cancelled."""
KEY_SCOPE_SIZE = 26
"""As a run's id, so that all effect keys have one length."""


class LocalChild(RequestFrame):
    child: Child
    launch: int
    """Counts the children of its step, from 1."""
    since: int
    under: int | None = None
    """Once the run has migrated, the number of the plan under which it launched the child."""
    stopping: bool = False
    may_have_acted: bool = False
    """The child's effects may stand. One that ended without completing has undone its own."""
    completed: Result | None = None

    @classmethod
    def start(cls, state: State, machine: MachineBase, child: Child) -> Self:
        step, payload = machine.step(state), encode(child.input, state.limit)
        path, launches = step.path, step.remembered(state).launches
        launch = launches[path] = launches.get(path, 0) + 1
        frame = state.add(cls(state.next_id(), machine.id, path, step.attempt, child, launch, state.switches))
        run = run_id(state.now, hashlib.sha256(encode([state.run, path, launch])).digest())
        frame.child = replace(child, detail=frame._identified(state, replace(child.detail, run=run)))
        state.emit(
            Kind.CHILD, path, step.attempt, detail=details.written(frame.child.detail), payload=payload
        )
        state.burst += CHILD_BYTES + len(payload)
        state.open(frame)
        return frame

    def view(self, state: State) -> Request | None:
        if not state.is_open(self):
            return None
        child, plan = self.child, self._plan(state)
        node = plan.workflow.by_address[self._node(state).address]
        return ChildRequest(
            self.id,
            self.path,
            self.attempt,
            node,
            plan,
            plan.workflow.subgraphs[child.workflow],
            child.input,
            child.detail,
            self.stopping,
            self.since,
            hashed([state.key_scope, self.path, self.launch])[:KEY_SCOPE_SIZE],
        )

    def take(self, state: State, record: Record) -> None:
        run = self.child.detail.run
        if details.read(record, ChildNews).run != run:
            raise Declined(f"the step waits for the child {run}")
        if record.kind is Kind.VARIABLE:
            set_variables(state, record, self._node(state), self.child.detail.live_variables)
        elif record.kind is Kind.CHILD_ENDED:
            self._ended(state, record)
        else:
            raise Declined(f"the step waits for the end of the child {run}")

    def stop(self, state: State) -> None:
        if not self.stopping:
            self.stopping = True
            state.changed.append(self)

    def __str__(self) -> str:
        return f"the child run {self.child.detail.run}"

    def _identified(self, state: State, detail: ChildDetail) -> ChildDetail:
        return replace(detail, digest=state.workflow.subgraphs[self.child.workflow].digest)

    def _plan(self, state: State) -> Plan:
        return state.plan if self.under is None else state.plans[self.under]

    def _node(self, state: State) -> Node:
        return state.frame(self.parent, MachineBase).step(state).node(state)

    def _ended(self, state: State, record: Record) -> None:
        try:
            status = Status(record.outcome or "")
            ending = msgspec.convert(decode(record.payload or b""), Ending)
        except ValueError as error:
            raise Declined(f"the child's ending is malformed: {error}") from None
        if not status.final or not all(self._can_leave(state, each) for each in ending.compensations):
            raise Declined("the child's ending does not fit its document")
        state.accept(record)
        state.close(self)
        state.usage = added(state.usage, ending.usage)
        budgets.charge_child(state, self, ending)
        # An earlier child of this step may have completed too, and each one's effects are undone apart.
        prefix = self.path if self.launch == 1 else under(self.path, self.launch)
        for compensation in ending.compensations:
            path = (*prefix, *compensation.path)
            state.compensations[path] = replace(compensation, path=path)
        if status is Status.COMPLETED:
            state.tolerated.add_child(self.path, ending)
            self.completed = Result(ending.output)
        if ending.acted and isinstance(state.substitutes, Reuse):
            state.substitutes.note_action(self.path)
        self.may_have_acted = status is Status.COMPLETED
        state.finish(self, self._result(record, status, ending))

    def _can_leave(self, state: State, compensation: Compensation) -> bool:
        family = (
            {}
            if self.child.detail.remote
            else self._plan(state).workflow.subgraphs[self.child.workflow].family()
        )
        owners = (member for digest, member in family.items() if digest.hex() == compensation.workflow)
        return any(compensation.address in owner.by_address for owner in owners)

    def _result(self, record: Record, status: Status, ending: Ending) -> Result:
        if status is Status.COMPLETED:
            return Result(ending.output, tokens=ending.tokens)
        fault = Fault.TRANSIENT if status is Status.FAILED else Fault.REJECTED
        error = f"{self} ended as {status}: {ending.error}"
        return Result(
            None,
            REFUSED if status is Status.REFUSED else ERROR,
            fault,
            error,
            tokens=ending.tokens,
            types=ending.error_types,
        )
