"""The `completed` or `failed` record that ends an attempt, from its result and back."""

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import MAX_RETRY_AFTER, FailedDetail
from cellmesh.dsl.values import MAX_BYTES, Json, decode, encode
from cellmesh.executors.machine import Declined, Result
from cellmesh.journal.records import Kind, Path, Record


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
) -> Record:
    """Raises `NotJson` for an output past the limit."""
    if result.fault is None:
        return Record(
            Kind.COMPLETED, time, path, attempt, result.outcome, cell, None, encode(result.output, limit)
        )
    retry_after = min(result.retry_after, MAX_RETRY_AFTER)
    detail = details.written(FailedDetail(fault=result.fault, retry_after=retry_after, unreported=unreported))
    payload = encode(_FailurePayload(result.error, result.output, result.types if cell else ()), limit)
    return Record(Kind.FAILED, time, path, attempt, result.outcome, cell, detail, payload)


def reported(record: Record) -> Result:
    """The inverse of `closing`. Raises `Declined`."""
    try:
        payload = decode(record.payload or b"")
        if record.kind is Kind.COMPLETED:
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
