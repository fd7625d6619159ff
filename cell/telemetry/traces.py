"""Spans, made from a run's entries once they are durable and sent over OTLP.

A span is sent whole by whichever cell journals its end, so no open span dies with a cell.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.request import getproxies

import msgspec
import requests
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from cellmesh.cell.telemetry import model_usage
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import FailedDetail
from cellmesh.coordinator.core.origin import Origin, Parent, Status
from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.coordinator.runs.trace_ids import span_id, trace_id
from cellmesh.executors.effects.proxies import proxy_for
from cellmesh.journal import entries
from cellmesh.journal.entries import ENDS_ATTEMPT
from cellmesh.journal.records import Kind, Path, Record, path_text

KEPT_FAILURES = 1000
"""How many steps of a run, and attempts of a step, have their failures remembered."""
_NANOS = 1_000_000


@dataclass(frozen=True, slots=True)
class Span:
    name: str
    id: str
    parent: str | None
    start: int
    end: int
    attributes: dict[str, str | float]
    failure: str | None = None
    kind: SpanKind = SpanKind.INTERNAL


class _GivenIds(IdGenerator):
    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span


class Traces:
    def __init__(self, cell: str, mesh: str, endpoint: str) -> None:
        self.cell, self._ids = cell, _GivenIds()
        resource = Resource.create({"service.instance.id": cell, "cellmesh.mesh": mesh})
        if "OTEL_SERVICE_NAME" not in os.environ and "service.name" not in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        ):
            resource = resource.merge(Resource({"service.name": "cellmesh"}))
        # The configured sampler decides once for each run, and not for each span.
        self._sampler = TracerProvider(resource=resource, shutdown_on_exit=False).sampler
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=self._ids)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(session=_session(endpoint))))
        self._tracer = self._provider.get_tracer("cellmesh")

    def of(self, run: Summary) -> "RunTrace | None":
        """None if its trace is not sampled."""
        trace, above = int(trace_id(run), 16), Context()
        if run.traceparent is not None:
            _, _, parent, flags = run.traceparent.split("-")
            above = _under(trace, parent, int(flags, 16))
        sampled = (
            self._sampler.should_sample(above, trace, run.workflow).decision is Decision.RECORD_AND_SAMPLE
        )
        return RunTrace(self, run, trace) if sampled else None

    def send(self, trace: int, span: Span) -> None:
        self._ids.trace, self._ids.span = trace, int(span.id, 16)
        above = Context() if span.parent is None else _under(trace, span.parent, TraceFlags.SAMPLED)
        made = self._tracer.start_span(
            span.name, above, span.kind, attributes=span.attributes, start_time=span.start * _NANOS
        )
        if span.failure is not None:
            made.set_status(StatusCode.ERROR, span.failure)
        made.end(max(span.start, span.end) * _NANOS)

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()


def _under(trace: int, span: str, flags: int) -> Context:
    parent = SpanContext(trace, int(span, 16), is_remote=True, trace_flags=TraceFlags(flags))
    return set_span_in_context(NonRecordingSpan(parent), Context())


class _Progress(msgspec.Struct):
    entries: int = 0
    parent: Parent | None = None
    open: dict[Path, tuple[str, str, int]] = {}
    """Of each attempt under way: its span, the span above that, and when it began."""
    failures: dict[Path, list[int]] = {}
    """The attempts that failed, of the steps that have not completed."""


class RunTrace:
    def __init__(self, traces: Traces, run: Summary, trace: int) -> None:
        self._traces, self._run, self._trace = traces, run, trace
        self._id = span_id(run.id)
        self._seen = _Progress()
        self._common = {"cellmesh.run": run.id, "cellmesh.tenant": run.tenant}

    def save(self) -> bytes:
        return msgspec.msgpack.encode(self._seen)

    async def resume(self, storage: Storage, saved: bytes, taken_over: bool) -> None:
        """Learn which spans earlier coordinators left open."""
        try:
            self._seen = msgspec.msgpack.decode(saved, type=_Progress)
        except ValueError:
            self._seen = _Progress()
        async for piece in storage.pieces(self._run.id, self._seen.entries):
            for data, _ in piece.entries:
                body = entries.decode(data)
                self._follow(Record(body.kind, body.time, body.path, body.attempt, detail=body.detail))
        if taken_over:
            now, about = clock.now(), {**self._common, "cellmesh.cell": self._traces.cell}
            self._traces.send(
                self._trace, Span("takeover", os.urandom(8).hex(), self._id, now, now, {**about})
            )

    def open_span(self, path: Path) -> str | None:
        """The id of the span of the attempt that is under way there."""
        return self._seen.open[path][0] if path in self._seen.open else None

    def committed(self, records: Sequence[Record]) -> None:
        for record in records:
            if (span := self._follow(record)) is not None:
                self._traces.send(self._trace, span)

    def _follow(self, record: Record) -> Span | None:
        """The span that the record ends, if any."""
        run, path, seen = self._run.id, record.path, self._seen
        seen.entries += 1
        if record.kind is Kind.INTENT:
            own = span_id(run, path, record.attempt)
            # When a body is tried again, its steps count their attempts from 1 again.
            if repeat := seen.failures.get(path, []).count(record.attempt):
                own = span_id(own, attempt=repeat)
            above = next((seen.open[outer][0] for outer in _outward(path) if outer in seen.open), self._id)
            seen.open[path] = own, above, record.time
        elif record.kind in ENDS_ATTEMPT and path in seen.open:
            return self._of_attempt(record)
        elif record.kind is Kind.START:
            seen.parent = Origin.of(record).parent
        elif record.kind is Kind.SEAL:
            return self._of_run(record)
        return None

    def _of_attempt(self, end: Record) -> Span:
        own, above, start = self._seen.open.pop(end.path)
        attributes: dict[str, str | float] = {
            **self._common,
            "cellmesh.path": path_text(end.path),
            "cellmesh.attempt": end.attempt,
            "cellmesh.cell": end.cell or self._traces.cell,
        }
        failure, failures = None, self._seen.failures
        earlier = failures.pop(end.path, [])
        if end.kind is Kind.FAILED:
            failures[end.path] = [*earlier, end.attempt][-KEPT_FAILURES:]
            if len(failures) > KEPT_FAILURES:
                del failures[next(iter(failures))]
            failure = details.read(end, FailedDetail).fault.value
        if (spent := model_usage.spent_in(end)) is not None:
            attributes |= model_usage.span_attributes(spent, failure)
            name = model_usage.span_name(spent)
            return Span(name, own, above, start, end.time, attributes, failure, SpanKind.CLIENT)
        return Span(end.path[-1][0], own, above, start, end.time, attributes, failure)

    def _of_run(self, seal: Record) -> Span:
        run, parent, status = self._run, self._seen.parent, seal.outcome or ""
        above = run.traceparent and run.traceparent.split("-")[2]
        if parent is not None:
            above = span_id(parent.run, parent.path, parent.attempt)
        attributes = {**self._common, "cellmesh.workflow": run.workflow, "cellmesh.status": status}
        failure = status if status == Status.FAILED else None
        return Span(run.workflow, self._id, above, run.started, seal.time, {**attributes}, failure)


def _outward(path: Path) -> Iterator[Path]:
    """The paths that a step around this one may have, the nearest first."""
    for depth in range(len(path), 0, -1):
        if depth < len(path):
            yield path[:depth]
        name, index = path[depth - 1]
        if index is not None:
            yield (*path[: depth - 1], (name, None))


def _session(endpoint: str) -> requests.Session | None:
    """Left to itself, the exporter would reach even a collector on this host through the proxy."""
    with suppress(ValueError):
        if getproxies() and proxy_for(endpoint) is None:
            session = requests.Session()
            session.trust_env = False
            return session
    return None
