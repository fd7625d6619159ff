"""A serving cell's telemetry, put together: the observers of its runs, and the answer at `/metrics`."""

import asyncio
import hmac
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

from aiohttp import web
from prometheus_client import Metric, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.telemetry import gauges
from cellmesh.cell.telemetry.counts import Counts, RunCounts
from cellmesh.cell.telemetry.failure_line import FailureLine
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.executors.effects.config import SecretError, load_secrets
from cellmesh.executors.effects.secrets import inject
from cellmesh.executors.effects.services.provider import ServiceProvider
from cellmesh.executors.machine import EffectKind
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.records import Record

if TYPE_CHECKING:
    from cellmesh.cell.telemetry.traces import RunTrace, Traces

WITHHELD = b"# The names of tenants and workflows, and what workflows record, need a metrics_token.\n"

log = logging.getLogger("cellmesh")


class Observer:
    def __init__(self, cell: Cell) -> None:
        """From here on, every run that the cell drives has an observer."""
        self._cell, self._authorization = cell, _authorization(cell)
        self._counts = Counts(named=self._authorization is not None)
        self._backlogs = gauges.Backlogs(cell.storage.store)
        self._traces = _traces(cell)
        cell.storage.observer = partial(_RunObserver, cell.storage, self._counts, self._traces)

    async def metrics(self, request: web.Request) -> web.Response:
        """A cell with no token answers anyone, so it shows nothing that a user has named or recorded."""
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if self._authorization is not None and not hmac.compare_digest(given, self._authorization):
            return web.Response(
                status=401,
                text="give the cell's metrics_token as a bearer token\n",
                headers={"WWW-Authenticate": 'Bearer realm="cellmesh metrics"'},
            )
        families = [*await self._backlogs.read(), *gauges.of_cell(self._cell), *self._counts.collect()]
        if self._authorization is not None:
            families += cast(ServiceProvider, self._cell.providers[EffectKind.SERVICE]).metrics.collect()
        body = await asyncio.to_thread(generate_latest, _Snapshot(families))
        if self._authorization is None:
            body = WITHHELD + body
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def close(self) -> None:
        if self._traces is not None:
            await asyncio.to_thread(self._traces.close)


@dataclass(frozen=True)
class _Snapshot:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class _RunObserver:
    def __init__(self, storage: Storage, counts: Counts, traces: "Traces | None", run: Summary) -> None:
        self._storage, self._counts, self._run = storage, counts, run.id
        self._run_counts, self._failure = RunCounts(counts, run), FailureLine(run)
        self._trace: RunTrace | None = None if traces is None else traces.of(run)

    async def resumed(self, fence: int, saved: bytes) -> None:
        # A parked run has no such key until it is claimed, and waking it is no takeover.
        live = await self._storage.store.get(keys.live(self._run))
        taken_over = live is not None and live.created < fence
        if self._trace is not None:
            with suppress(Malformed):  # Lost entries spoil the trace, but must not hold the run.
                await self._trace.resume(self._storage, saved, taken_over)
        if taken_over:
            self._counts.takeovers += 1
            log.info("run %s is taken over", self._run)

    def save(self) -> bytes:
        return b"" if self._trace is None else self._trace.save()

    def committed(self, records: Sequence[Record], seconds: float) -> None:
        self._run_counts.committed(records, seconds)
        self._failure.committed(records)
        if self._trace is not None:
            self._trace.committed(records)


def _authorization(cell: Cell) -> bytes | None:
    if (token := cell.config.metrics_token) is None:
        return None
    try:
        return f"Bearer {inject(token, load_secrets(cell.config))}".encode()
    except KeyError as error:
        raise SecretError(f"`metrics_token` uses the secret {error}: declare it in `secrets`") from None


def _traces(cell: Cell) -> "Traces | None":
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
    return Traces(cell.identity.name, cell.storage.trust.mesh, otlp("ENDPOINT"))
