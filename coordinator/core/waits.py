"""The ways in which a step stands still: for a time, for mail, for a child run, for an operator."""

import hashlib
from collections.abc import Callable, Iterator
from enum import StrEnum

import msgspec

from cellmesh.coordinator.core.ids import run_id
from cellmesh.coordinator.core.origin import Debt, Ending, Status
from cellmesh.coordinator.core.passes import under
from cellmesh.coordinator.core.stand_ins import Reuse, around
from cellmesh.coordinator.core.state import STOPPED, Alarm, Done, State
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import ERROR, Node
from cellmesh.dsl.values import Json, NotJson, decode, encode
from cellmesh.dsl.variables import ALL, Variables
from cellmesh.executors.machine import REFUSED, Child, Declined, Fault, Result, Wait
from cellmesh.journal.records import Kind, Path, Record


class Expired(Declined):
    """The record came after the deadline of its wait."""


class Pause:
    def __init__(
        self,
        state: State,
        path: Path,
        alarm: Alarm,
        duration: int,
        then: Callable[[], None],
        attempt: int = 0,
    ) -> None:
        self._state, self._path, self._alarm, self._then = state, path, alarm, then
        state.timers.arm(path, alarm, state.now + duration, then, attempt)

    def stop(self) -> None:
        if self._state.timers.disarm(self._path, self._alarm):
            self._state.later(self._then)


class Waiting:
    """A step that takes votes or messages."""

    def __init__(self, state: State, path: Path, attempt: int, wait: Wait, done: Done) -> None:
        self._state, self._done = state, done
        self.path, self.attempt, self.wait = path, attempt, wait
        state.emit(Kind.WAITING, path, attempt, detail=wait.detail, payload=encode(wait.shown))
        state.open(self)

    @property
    def deadline(self) -> int | None:
        timer = self._state.timers.armed.get((self.path, Alarm.TIMEOUT))
        return None if timer is None else timer.deadline

    def take(self, record: Record) -> None:
        if (deadline := self.deadline) is not None and record.time >= deadline:
            raise Expired("the wait has timed out")
        try:
            result = self.wait.take(record)
        except NotJson as error:
            raise Declined(str(error)) from None
        self._state.accept(record)
        if result is not None:
            self._finish(result)

    def stop(self) -> None:
        self._finish(STOPPED)

    def _finish(self, result: Result) -> None:
        if self._state.close(self):
            self._state.later(self._done, result)


class Launched:
    """A step that waits for a child run. Stopping it cancels the child, and still waits for its end."""

    def __init__(self, state: State, path: Path, attempt: int, node: Node, child: Child, done: Done) -> None:
        self._state, self._done = state, done
        self.path, self.attempt, self.node, self.child = path, attempt, node, child
        self.stopping = False
        self.in_doubt = False
        """The child's effects may stand. One that ended without completing has undone its own."""
        self.since = state.switches
        """Pauses and resumes before this one are no concern of the child."""
        payload = encode(child.input)
        launch = state.children[path] = state.children.get(path, 0) + 1
        # An earlier child of this step may have completed too, and each one's effects are undone apart.
        self._debts_under = path if launch == 1 else under(path, launch)
        self.run = run_id(state.now, hashlib.sha256(encode([state.run, path, launch])).digest())
        pinned = {} if child.workflow is None else {"digest": child.workflow.digest}
        state.emit(
            Kind.CHILD, path, attempt, detail={"run": self.run, **pinned, **child.detail}, payload=payload
        )
        state.open(self)

    def take(self, record: Record) -> None:
        if (record.detail or {}).get("run") != self.run:
            raise Declined(f"the step waits for the child {self.run}")
        if record.kind is Kind.VARIABLE:
            set_variables(self._state, record, self.child.detail.get("live_variables", ()))
        elif record.kind is Kind.CHILD_ENDED:
            self._ended(record)
        else:
            raise Declined(f"the step waits for the end of the child {self.run}")

    def stop(self) -> None:
        if not self.stopping:
            self.stopping = True
            self._state.touched.append(self)

    def _ended(self, record: Record) -> None:
        try:
            status = Status(record.outcome or "")
            ending = msgspec.convert(decode(record.payload or b""), Ending)
        except ValueError as error:
            raise Declined(f"the child's ending is malformed: {error}") from None
        if not status.final or not all(map(self._can_owe, ending.debts)):
            raise Declined("the child's ending does not fit its document")
        state = self._state
        state.accept(record)
        state.close(self)
        for debt in ending.debts:
            path = (*self._debts_under, *debt.path)
            state.debts[path] = msgspec.structs.replace(debt, path=path)
        if status is Status.COMPLETED:
            state.tolerated.add_child(self.path, ending)
        if ending.acted and isinstance(state.stand_ins, Reuse):
            state.stand_ins.acted.update(around(self.path))
        self.in_doubt = status is Status.COMPLETED
        state.later(self._done, self._result(record, status, ending))

    def __str__(self) -> str:
        return f"the child run {self.run}"

    def _can_owe(self, debt: Debt) -> bool:
        family = {} if self.child.workflow is None else self.child.workflow.family()
        owners = (member for digest, member in family.items() if digest.hex() == debt.workflow)
        return any(debt.address in owner.by_address for owner in owners)

    def _result(self, record: Record, status: Status, ending: Ending) -> Result:
        if status is Status.COMPLETED:
            return Result(ending.output, tokens=ending.tokens)
        fault = Fault.TRANSIENT if status is Status.FAILED else Fault.REJECTED
        error = f"{self} ended as {status}: {ending.error}"
        return Result(
            None, REFUSED if status is Status.REFUSED else ERROR, fault, error, tokens=ending.tokens
        )


class Action(StrEnum):
    RETRY = "retry"
    SUPPLY = "supply"
    SKIP = "skip"
    CANCEL_BRANCH = "cancel_branch"
    FAIL = "fail"


class Incident:
    """A step that is held until an operator says what to do."""

    def __init__(
        self,
        state: State,
        path: Path,
        attempt: int,
        cause: Result,
        actions: tuple[Action, ...],
        then: Callable[[Action, Json], None],
    ) -> None:
        self._state, self._then = state, then
        self.path, self.attempt, self.cause, self.actions = path, attempt, cause, actions
        state.emit(Kind.HELD, path, attempt, cause.outcome)
        state.open(self)

    def take(self, record: Record) -> None:
        if record.kind is not Kind.OPERATOR or record.outcome not in self.actions:
            raise Declined(f"this incident takes one of: {', '.join(self.actions)}")
        output = _payload(record)
        self._state.accept(record)
        self._state.close(self)
        self._state.later(self._then, Action(record.outcome), output)

    def stop(self) -> None:
        if self._state.close(self):
            self._state.later(self._then, Action.FAIL, None)


def set_variables(state: State, record: Record, allowed: list[str] | tuple[str, ...] | None = None) -> None:
    values = _payload(record)
    if not isinstance(values, dict) or (allowed is not None and not set(values) <= set(allowed)):
        raise Declined("these variables cannot be set from outside the run")
    changed = [
        name for name in values if name not in state.vars or encode(state.vars[name]) != encode(values[name])
    ]
    for name, control in _checked(state, changed):
        if allowed is None:
            raise Declined(
                f"the variable {quoted(name)} cannot change, because {quoted(control.id)} has based its "
                "decision on it: cancel the run, and start one with the new value"
            )
        values.pop(name, None)  # A child goes on, and so do its other variables.
    state.accept(record)
    state.vars = {**state.vars, **values}


def _checked(state: State, names: list[str]) -> Iterator[tuple[str, Node]]:
    """Those of the variables that an open or passed control has read. In format 1 none is held."""
    controls = [address for address, steps in state.controls.items() if steps]
    if state.origin.format > 1 and controls and names:
        variables = Variables(state.workflow)
        for control in (state.workflow.by_address[address] for address in controls):
            read = variables.checked_by(control)
            yield from ((name, control) for name in names if name in read or ALL in read)


def _payload(record: Record) -> Json:
    try:
        return decode(record.payload or b"null")
    except NotJson as error:
        raise Declined(str(error)) from None
