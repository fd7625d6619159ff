"""A step that waits for a child run on another mesh."""

import hashlib
from enum import StrEnum

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.origin import Ending, Status
from cellmesh.coordinator.core.state import STOPPED, Alarm, Done, State
from cellmesh.coordinator.core.waits import Action, Incident, Launched
from cellmesh.dsl.model import Node
from cellmesh.dsl.values import Json, decode, encode
from cellmesh.executors.machine import Child, Declined, Result, failure
from cellmesh.journal.records import Kind, Path, Record

SILENT = "silent"
"""The outcome of a `waiting` entry that says that the remote has stopped answering for the child."""


class Parting(StrEnum):
    """The outcomes of a `child_ended` entry that has no seal to show."""

    UNSTARTED = "unstarted"
    UNREACHABLE = "unreachable"
    """It was to be cancelled, and may still run."""


class _Told(Struct, frozen=True):
    remote: str
    remote_run: str | None = None
    sequence: int = 0


class _Cause(Struct, frozen=True):
    error: str


class Abroad(Launched):
    """Its `run` is only a name for the launch: the other mesh chooses the child's id."""

    def __init__(self, state: State, path: Path, attempt: int, node: Node, child: Child, done: Done) -> None:
        self.key = hashlib.sha256(encode([state.run, path])).hexdigest()
        for _ in range(state.children.get(path, 0)):  # Each relaunch's follows from the one that it replaces.
            self.key = hashlib.sha256(encode(["after", self.key])).hexdigest()
        self.remote: str | None = None
        """Known once it has been called. The document may only ask for the default."""
        self.remote_run: str | None = None
        self.heard = 0
        """The sequence of the last variables that were taken."""
        self.incident: Incident | None = None
        self._given_up: Result | None = None
        keyed = msgspec.structs.replace(child, detail={**child.detail, "key": self.key})
        super().__init__(state, path, attempt, node, keyed, done)

    def take(self, record: Record) -> None:
        try:
            told = msgspec.convert(record.detail, _Told)
        except ValueError as error:
            raise Declined(f"the news of a remote child is malformed: {error}") from None
        if (
            (record.detail or {}).get("run") != self.run
            or self.remote not in (None, told.remote)
            or self.remote_run not in (None, told.remote_run)
        ):
            raise Declined(f"the step waits for {self}")
        if record.kind is Kind.WAITING and record.outcome == SILENT and not self.stopping:
            cause = _cause(record)
            self._accept(record, told)
            self._hold(failure(f"nothing is heard of {self}: {cause}"))
        elif record.kind is Kind.WAITING and record.outcome is None and self.remote_run is None:
            self._accept(record, told)
            self._state.touched.append(self)
        elif record.kind is Kind.CHILD_ENDED and record.outcome in tuple(Parting):
            self._part(record, told)
        elif record.kind is Kind.VARIABLE:
            if told.sequence <= self.heard:
                raise Declined("newer variables of the child have been taken")
            super().take(record)
            self.heard = told.sequence
        else:
            super().take(record)

    def stop(self) -> None:
        super().stop()
        if self.incident is not None:
            self.incident.stop()

    def __str__(self) -> str:
        remote = f"the remote {self.remote or self.child.detail['remote']!r}"
        if self.remote_run is None:
            return f"the start of {self.child.detail['workflow']!r} on {remote}"
        return f"the run {self.remote_run} on {remote}"

    def _accept(self, record: Record, told: _Told) -> None:
        self._state.accept(record)
        self.remote, self.remote_run = told.remote, told.remote_run

    def _part(self, record: Record, told: _Told) -> None:
        error = _cause(record)
        self._accept(record, told)
        self._state.close(self)
        self.in_doubt = record.outcome == Parting.UNREACHABLE
        result = self._given_up or (STOPPED if self.stopping else failure(f"{self} failed: {error}"))
        self._state.later(self._done, result)

    def _result(self, record: Record, status: Status, ending: Ending) -> Result:
        told = msgspec.convert(record.detail, _Told)
        self.remote, self.remote_run = told.remote, told.remote_run
        return self._given_up or super()._result(record, status, ending)

    def _hold(self, cause: Result) -> None:
        """The node's timeout stands still meanwhile, or it would cancel the child behind the operator."""
        state, since = self._state, self._state.now
        timer = state.timers.armed.get((self.path, Alarm.TIMEOUT))
        state.timers.disarm(self.path, Alarm.TIMEOUT)

        def resolved(action: Action, _output: Json) -> None:
            self.incident = None
            if action is Action.FAIL:
                self.stopping, self._given_up = True, cause
            elif timer is not None:
                state.timers.arm(self.path, Alarm.TIMEOUT, timer.deadline + state.now - since, timer.fire)
            state.open(self)

        state.close(self)
        actions = (Action.RETRY, Action.FAIL)
        self.incident = Incident(state, self.path, self.attempt, cause, actions, resolved)


def _cause(record: Record) -> str:
    try:
        return msgspec.convert(decode(record.payload or b""), _Cause).error
    except ValueError as error:
        raise Declined(f"the news of a remote child is malformed: {error}") from None
