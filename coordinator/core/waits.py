"""The ways in which a step stands still: for a time, for a pause to end, for mail, for an operator."""

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.requests import Action, Incident, WaitRequest
from cellmesh.coordinator.core.state import STOPPED, Frame, RequestFrame, State
from cellmesh.coordinator.core.turn import MachineBase
from cellmesh.dsl.values import Json, NotJson, decode, encode
from cellmesh.executors.details import WaitDetail
from cellmesh.executors.machine import Child, Declined, Result
from cellmesh.journal.records import Kind, Record

_NOTHING = Result()


class Expired(Declined):
    """The record came after the deadline of its wait."""


class Sleeping(Frame):
    kind: TimerKind
    moment: int | None = None
    """What it was asked to wait for, which may have passed. None for a backoff, and for no time at all."""

    @staticmethod
    def start(state: State, parent: Frame, kind: TimerKind, duration: int, attempt: int = 0) -> "Sleeping":
        moment = state.now + duration if duration and kind is not TimerKind.BACKOFF else None
        sleeping = state.add(Sleeping(state.next_id(), parent.id, parent.path, kind, moment))
        state.arm(sleeping, kind, state.now + duration, attempt)
        return sleeping

    def fire(self, state: State, kind: TimerKind) -> None:
        if self.moment is not None:
            state.waited(self, self.moment)
        state.deliver(self, _NOTHING)

    def stop(self, state: State) -> None:
        if state.disarm(self.path, self.kind):
            state.finish(self, _NOTHING)


class Deferred(Frame):
    """No attempt and no child begins while the run is paused. What is under way, and time, go on."""

    launch: Child | None = None

    @staticmethod
    def start(state: State, parent: Frame, launch: Child | None = None) -> "Deferred":
        deferred = state.add(Deferred(state.next_id(), parent.id, parent.path, launch))
        state.deferred[deferred.path] = deferred.id
        return deferred

    def unpause(self, state: State) -> None:
        state.deliver(self, _NOTHING)

    def stop(self, state: State) -> None:
        if state.deferred.pop(self.path, None) is not None:
            state.finish(self, _NOTHING)


class Waiting(RequestFrame):
    """A step that takes votes or messages."""

    detail: WaitDetail

    @staticmethod
    def start(state: State, machine: MachineBase, detail: WaitDetail) -> "Waiting":
        step = machine.step(state)
        state.emit(
            Kind.WAITING,
            step.path,
            step.attempt,
            detail=details.written(detail),
            payload=encode(step.arguments, state.limit),
        )
        waiting = state.add(Waiting(state.next_id(), machine.id, step.path, step.attempt, detail))
        state.open(waiting)
        return waiting

    def view(self, state: State) -> WaitRequest | None:
        if not state.is_open(self):
            return None
        machine = state.frame(self.parent, MachineBase)
        turn = machine.turn(state)
        subscription, deadline = turn.executor.subscription(turn, machine.data), self._deadline(state)
        return WaitRequest(
            self.id, self.path, self.attempt, self.detail, turn.arguments, subscription, deadline
        )

    def take(self, state: State, record: Record) -> None:
        if (deadline := self._deadline(state)) is not None and record.time >= deadline:
            raise Expired("the wait has timed out")
        machine = state.frame(self.parent, MachineBase)
        turn = machine.turn(state)
        try:
            taken = turn.executor.take(turn, machine.data, record)
        except NotJson as error:
            raise Declined(str(error)) from None
        state.accept(record)
        if isinstance(taken, Result):
            state.waited(self)
            state.close(self)
            state.finish(self, taken)
        else:
            machine.keep(taken)

    def stop(self, state: State) -> None:
        if state.close(self):
            state.finish(self, STOPPED)

    def _deadline(self, state: State) -> int | None:
        """One that had passed when the wait began still decides which messages were sent in time."""
        timeout = state.frame(self.parent, MachineBase).step(state).timeout
        return timeout.at if timeout is not None and timeout.left < 0 else state.deadline(self.path)


class Held(RequestFrame):
    """A step that waits for an operator. It ends with the output that they supply."""

    cause: Result
    actions: tuple[Action, ...]
    action: Action = Action.FAIL

    @staticmethod
    def start(
        state: State, parent: Frame, attempt: int, cause: Result, actions: tuple[Action, ...]
    ) -> "Held":
        held = state.add(Held(state.next_id(), parent.id, parent.path, attempt, cause, actions))
        state.emit(Kind.HELD, held.path, attempt, cause.outcome)
        state.open(held)
        return held

    def view(self, state: State) -> Incident | None:
        return (
            Incident(self.id, self.path, self.attempt, self.cause, self.actions)
            if state.is_open(self)
            else None
        )

    def take(self, state: State, record: Record) -> None:
        if record.kind is not Kind.OPERATOR or record.outcome not in self.actions:
            raise Declined(f"this incident takes one of: {', '.join(self.actions)}")
        output = payload_of(record)
        state.accept(record)
        state.close(self)
        self.action = Action(record.outcome)
        state.finish(self, Result(output))

    def stop(self, state: State) -> None:
        if state.close(self):
            state.finish(self, _NOTHING)


def payload_of(record: Record) -> Json:
    try:
        return decode(record.payload or b"null")
    except NotJson as error:
        raise Declined(str(error)) from None
