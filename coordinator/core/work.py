"""One attempt at an effect, from its intent to the report of its cell."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from cellmesh.coordinator.core.state import STOPPED, Done, State
from cellmesh.dsl.model import ERROR, OK, Node
from cellmesh.dsl.values import Json, decode, encode
from cellmesh.executors.machine import CANCELLED, REFUSED, Declined, Effect, Fault, Result
from cellmesh.journal.records import Kind, Path, Record

MAX_RETRY_AFTER = 24 * 3600 * 1000


class _FailureDetail(Struct, frozen=True, omit_defaults=True):
    fault: Fault
    retry_after: Annotated[int, Meta(ge=0, le=MAX_RETRY_AFTER)] = 0
    unreported: bool = False
    """The coordinator's word: the cell that had the attempt sent no receipt."""


class _FailurePayload(Struct, frozen=True, omit_defaults=True):
    error: str
    output: Json = None


def closing(
    result: Result, time: int, path: Path, attempt: int, cell: str | None = None, *, unreported: bool = False
) -> Record:
    """The `completed` or `failed` record of an attempt. Raises `NotJson` for an output past the limit."""
    if result.fault is None:
        return Record(Kind.COMPLETED, time, path, attempt, result.outcome, cell, None, encode(result.output))
    detail = _FailureDetail(result.fault, min(result.retry_after, MAX_RETRY_AFTER), unreported)
    payload = encode(_FailurePayload(result.error, result.output))
    return Record(
        Kind.FAILED, time, path, attempt, result.outcome, cell, msgspec.to_builtins(detail), payload
    )


def reported(record: Record) -> Result:
    """The inverse of `closing`."""
    try:
        payload = decode(record.payload or b"")
        if record.kind is Kind.COMPLETED:
            return Result(payload, record.outcome or "")
        detail = msgspec.convert(record.detail, _FailureDetail)
        told = msgspec.convert(payload, _FailurePayload)
    except ValueError as error:
        raise Declined(f"the report is malformed: {error}") from None
    return Result(told.output, record.outcome or "", detail.fault, told.error, retry_after=detail.retry_after)


class Work:
    __slots__ = (
        "_began",
        "_done",
        "_state",
        "arguments",
        "attempt",
        "effect",
        "node",
        "path",
        "placed",
        "stopping",
    )

    def __init__(
        self,
        state: State,
        intent: Record,
        node: Node,
        effect: Effect,
        began: Callable[[], None],
        done: Done,
    ) -> None:
        self._state, self._began, self._done = state, began, done
        self.path, self.attempt, self.arguments = intent.path, intent.attempt, intent.payload or b""
        self.node, self.effect = node, effect
        self.placed: Record | None = None
        """The `executing` record, once a cell has been chosen."""
        self.stopping = False
        state.open(self)

    def take(self, record: Record) -> None:
        if self.placed is None:
            if record.kind is not Kind.EXECUTING or record.cell is None:
                raise Declined("the step has not been placed on a cell")
            self._state.accept(record)
            self.placed = record
            self._state.touched.append(self)
            self._began()
            return
        if record.kind not in (Kind.COMPLETED, Kind.FAILED) or record.cell != self.placed.cell:
            raise Declined(f"the step waits for the report of cell {self.placed.cell}")
        result = reported(record)
        if result.outcome not in ((ERROR, REFUSED, CANCELLED) if result.fault else (OK,)):
            raise Declined(f"an effect cannot end as {result.outcome!r}")
        if result.outcome == CANCELLED and not self.stopping:
            raise Declined("nobody cancelled the step")
        self._state.accept(record)
        self._state.close(self)
        self._state.later(self._done, result)

    def stop(self) -> None:
        """An effect that has begun is asked to stop, and its cell says how far it got."""
        if self.placed is None:
            self.cut(STOPPED)
        elif not self.stopping:
            self.stopping = True
            self._state.touched.append(self)

    def cut(self, result: Result) -> None:
        """End now, without waiting for the cell."""
        state = self._state
        if state.close(self) or state.deferred.pop(self.path, None) is not None:
            cell = None if self.placed is None else self.placed.cell
            state.records.append(
                closing(result, state.now, self.path, self.attempt, cell, unreported=bool(cell))
            )
            state.later(self._done, result)
