"""A step that waits for a child run on another mesh."""

import hashlib
from enum import StrEnum

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.children import LocalChild
from cellmesh.coordinator.core.details import ChildNews, TimerKind
from cellmesh.coordinator.core.origin import Ending, Status
from cellmesh.coordinator.core.requests import Action, RemoteChildRequest, remote_child_text
from cellmesh.coordinator.core.state import NO_FRAME, STOPPED, Frame, State
from cellmesh.coordinator.core.turn import MachineBase
from cellmesh.coordinator.core.waits import Held
from cellmesh.dsl.values import decode, encode
from cellmesh.executors.details import ChildDetail
from cellmesh.executors.machine import Declined, Result, failure
from cellmesh.journal.records import Kind, Record

SILENT = "silent"
"""The outcome of a `waiting` entry that says that the remote has stopped answering for the child."""


class Parting(StrEnum):
    """The outcomes of a `child_ended` entry that has no seal to show."""

    UNSTARTED = "unstarted"
    UNREACHABLE = "unreachable"
    """It was to be cancelled, and may still run."""


class _Cause(Struct, frozen=True):
    error: str


class RemoteChild(LocalChild):
    remote: str | None = None
    remote_run: str | None = None
    heard: int = 0
    incident: int = NO_FRAME
    time_left: int | None = None
    """The node's timeout stands still in an incident, or it would cancel the child behind the operator."""
    given_up: Result | None = None

    def view(self, state: State) -> RemoteChildRequest | None:
        if not (self.incident or state.is_open(self)):
            return None
        return RemoteChildRequest(
            *(self.id, self.path, self.attempt, self._node(state), self.child.input, self.child.detail),
            *(self.stopping, self.remote, self.remote_run, self.heard, bool(self.incident)),
        )

    def take(self, state: State, record: Record) -> None:
        news = details.read(record, ChildNews)
        if (
            news.run != self.child.detail.run
            or news.remote is None
            or self.remote not in (None, news.remote)
            or self.remote_run not in (None, news.remote_run)
        ):
            raise Declined(f"the step waits for {self}")
        if record.kind is Kind.WAITING and record.outcome == SILENT and not self.stopping:
            cause = _cause(record)
            self._accept(state, record, news)
            self._hold(state, failure(f"nothing is heard of {self}: {cause}"))
        elif record.kind is Kind.WAITING and record.outcome is None and self.remote_run is None:
            self._accept(state, record, news)
            state.changed.append(self)
        elif record.kind is Kind.CHILD_ENDED and record.outcome in tuple(Parting):
            self._part(state, record, news)
        elif record.kind is Kind.VARIABLE:
            if news.sequence <= self.heard:
                raise Declined("newer variables of the child have been taken")
            super().take(state, record)
            self.heard = news.sequence
        else:
            super().take(state, record)

    def stop(self, state: State) -> None:
        super().stop(state)
        state.stop(self.incident)

    def resume(self, state: State, child: Frame, result: Result) -> None:
        self.incident = NO_FRAME
        if isinstance(child, Held) and child.action is Action.FAIL:
            self.stopping, self.given_up = True, child.cause
        elif self.time_left is not None:
            step = state.frame(self.parent, MachineBase).step(state)
            state.arm(step, TimerKind.TIMEOUT, state.now + self.time_left)
        state.open(self)

    def __str__(self) -> str:
        return remote_child_text(self.child.detail, self.remote, self.remote_run)

    def _identified(self, state: State, detail: ChildDetail) -> ChildDetail:
        key = hashlib.sha256(encode([state.key_scope, self.path])).hexdigest()
        for _ in range(1, self.launch):  # Each relaunch's follows from the one that it replaces.
            key = hashlib.sha256(encode(["after", key])).hexdigest()
        return replace(detail, key=key)

    def _accept(self, state: State, record: Record, news: ChildNews) -> None:
        state.accept(record)
        self.remote, self.remote_run = news.remote, news.remote_run

    def _part(self, state: State, record: Record, news: ChildNews) -> None:
        error = _cause(record)
        self._accept(state, record, news)
        state.close(self)
        self.may_have_acted = record.outcome == Parting.UNREACHABLE
        state.finish(
            self, self.given_up or (STOPPED if self.stopping else failure(f"{self} failed: {error}"))
        )

    def _result(self, record: Record, status: Status, ending: Ending) -> Result:
        news = details.read(record, ChildNews)
        self.remote, self.remote_run = news.remote, news.remote_run
        return self.given_up or super()._result(record, status, ending)

    def _hold(self, state: State, cause: Result) -> None:
        timer = state.disarm(self.path, TimerKind.TIMEOUT)
        self.time_left = None if timer is None else timer.deadline - state.now
        state.close(self)
        self.incident = Held.start(state, self, self.attempt, cause, (Action.RETRY, Action.FAIL)).id


def _cause(record: Record) -> str:
    try:
        return msgspec.convert(decode(record.payload or b""), _Cause).error
    except ValueError as error:
        raise Declined(f"the news of a remote child is malformed: {error}") from None
