"""The `completed` or `failed` record that ends an attempt, from its result and back."""

from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import MAX_RETRY_AFTER, AttemptDetail, FailedDetail
from cellmesh.dsl.code import Code, satisfies
from cellmesh.dsl.values import MAX_BYTES, Json, decode, encode
from cellmesh.executors.machine import Declined, Result
from cellmesh.executors.usage import Spent
from cellmesh.journal.records import Kind, Path, Record

_COMPLETED = Kind.COMPLETED


class _FailurePayload(Struct, frozen=True, omit_defaults=True):
    error: str
    output: Json = None
    types: tuple[str, ...] = ()
    """Only in a cell's report. The core works the others out again."""


def closing(
    result: Result,
    time: int,
    path: Path,
    attempt: int,
    cell: str | None = None,
    *,
    unreported: bool = False,
    limit: int = MAX_BYTES,
    code: Code | None = None,
    usage: Spent | None = None,
) -> Record:
    """Raises `NotJson` for an output past the limit."""
    if result.fault is None:
        detail = details.written(AttemptDetail(code=code, usage=usage)) if usage else _of_code(code)
        return Record(
            _COMPLETED, time, path, attempt, result.outcome, cell, detail, encode(result.output, limit)
        )
    retry_after = min(result.retry_after, MAX_RETRY_AFTER)
    detail = details.written(
        FailedDetail(
            fault=result.fault, retry_after=retry_after, unreported=unreported, code=code, usage=usage
        )
    )
    payload = encode(_FailurePayload(result.error, result.output, result.types if cell else ()), limit)
    return Record(Kind.FAILED, time, path, attempt, result.outcome, cell, detail, payload)


@lru_cache(1024)
def _of_code(code: Code | None) -> dict[str, Any] | None:
    return details.written(AttemptDetail(code=code))


def wrong_code(report: details.Detailed, required: tuple[str, ...]) -> str | None:
    """In words, if a report is not from the code that its node requires. A failure may be from no code."""
    if not required:
        return None
    try:
        code = details.read(report, AttemptDetail).code
    except Declined as error:
        return str(error)
    if satisfies(code, required) or (code is None and report.kind is Kind.FAILED):
        return None
    return f"it needs the code {' or '.join(required)}, and the cell recorded {code or 'none'}"


def reported(record: Record) -> Result:
    """The inverse of `closing`. Raises `Declined`."""
    try:
        payload = decode(record.payload or b"")
        if record.kind is _COMPLETED:
            return Result(payload, record.outcome or "")
        told = msgspec.convert(payload, _FailurePayload)
    except ValueError as error:
        raise Declined(f"the report is malformed: {error}") from None
    detail = details.read(record, FailedDetail)
    return Result(
        told.output,
        record.outcome or "",
        detail.fault,
        told.error,
        retry_after=detail.retry_after,
        types=told.types,
    )
