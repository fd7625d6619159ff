"""Whether a cell sends traces, and the observer that follows a run for them. It imports no SDK unless so."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from cellmesh.coordinator.runs import keys, trace_ids
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.records import Path, Record

if TYPE_CHECKING:
    from cellmesh.cell.telemetry.traces import RunTrace, Traces

CLOSE_SECONDS = 2.0
"""The exporter would go on trying for ten, and hold up every short program while a collector is away."""

log = logging.getLogger("cellmesh")


class TraceObserver:
    """A `RunObserver`."""

    def __init__(self, storage: Storage, traces: "Traces | None", run: Summary) -> None:
        self._storage, self._run = storage, run
        self._trace: RunTrace | None = None if traces is None else traces.of(run)
        self.traced = traces is not None
        self.taken_over = False

    async def resumed(self, fence: int, saved: bytes) -> None:
        # A parked run has no such key until it is claimed, and waking it is no takeover.
        live = await self._storage.store.get(keys.live(self._run.id))
        self.taken_over = live is not None and live.created < fence
        if self._trace is not None:
            with suppress(Malformed):  # Lost entries spoil the trace, but must not hold the run.
                await self._trace.resume(self._storage, saved, self.taken_over)

    def save(self) -> bytes:
        return b"" if self._trace is None else self._trace.save()

    def committed(self, records: Sequence[Record], seconds: float) -> None:
        if self._trace is not None:
            self._trace.committed(records)

    def traceparent(self, path: Path, attempt: int) -> str:
        """An unsampled run has one too, or each of its skills would begin a trace of its own."""
        span = (self._trace and self._trace.open_span(path)) or trace_ids.span_id(self._run.id, path, attempt)
        return f"00-{trace_ids.trace_id(self._run)}-{span}-{'00' if self._trace is None else '01'}"


@asynccontextmanager
async def traced(storage: Storage, cell: str) -> AsyncIterator[None]:
    """For an embedded cell, which has no other telemetry. With tracing off its runs have no observer."""
    if (traces := configured(storage, cell)) is not None:
        storage.observer = partial(TraceObserver, storage, traces)
    try:
        yield
    finally:
        if traces is not None:
            closing = threading.Thread(target=traces.close, name="cellmesh-traces", daemon=True)
            closing.start()
            await asyncio.to_thread(closing.join, CLOSE_SECONDS)
            if closing.is_alive():
                log.warning("the collector has not taken the last spans within %g s", CLOSE_SECONDS)


def configured(storage: Storage, cell: str) -> "Traces | None":
    """The variables may be set for a whole cluster, so one that this cell cannot obey does not stop it."""

    def otlp(name: str) -> str:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(
            f"OTEL_EXPORTER_OTLP_{name}", ""
        )

    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if disabled or not otlp("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    if otlp("PROTOCOL") not in ("", "http/protobuf"):
        log.warning("no traces are sent: set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf")
        return None
    try:
        from cellmesh.cell.telemetry.traces import Traces
    except ImportError:
        log.warning("no traces are sent: they need the extra 'otel', as in `pip install '.[otel]'`")
        return None
    return Traces(cell, storage.trust.mesh, otlp("ENDPOINT"))
