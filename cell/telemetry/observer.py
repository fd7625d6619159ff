"""A serving cell's telemetry, put together: the observers of its runs, and the answer at `/metrics`."""

import asyncio
import hmac
import logging
from collections.abc import Iterable, Sequence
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
from cellmesh.cell.telemetry.tracing import TraceObserver, configured
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.executors.effects.config import SecretError
from cellmesh.executors.effects.secrets import inject
from cellmesh.executors.effects.services.provider import ServiceProvider
from cellmesh.executors.machine import EffectKind
from cellmesh.journal.records import Record

if TYPE_CHECKING:
    from cellmesh.cell.telemetry.traces import Traces

WITHHELD = b"# The names of tenants and workflows, and what workflows record, need a metrics_token.\n"

log = logging.getLogger("cellmesh")


class Observer:
    def __init__(self, cell: Cell) -> None:
        """From here on, every run that the cell drives has an observer."""
        self._cell, self._counts = cell, Counts(named=_authorization(cell) is not None)
        self._backlogs = gauges.Backlogs(cell.storage.store)
        self._traces = configured(cell.storage, cell.identity.name)
        cell.storage.observer = partial(_RunObserver, cell.storage, self._counts, self._traces)

    async def metrics(self, request: web.Request) -> web.Response:
        """A cell with no token answers anyone, so it shows nothing that a user has named or recorded."""
        given = request.headers.get("Authorization", "").encode(errors="replace")
        authorization = _authorization(self._cell)
        if authorization is not None and not hmac.compare_digest(given, authorization):
            return web.Response(
                status=401,
                text="give the cell's metrics_token as a bearer token\n",
                headers={"WWW-Authenticate": 'Bearer realm="cellmesh metrics"'},
            )
        families = [*await self._backlogs.read(), *gauges.of_cell(self._cell), *self._counts.collect()]
        if authorization is not None:
            families += cast(ServiceProvider, self._cell.providers[EffectKind.SERVICE]).metrics.collect()
        body = await asyncio.to_thread(generate_latest, _Snapshot(families))
        if authorization is None:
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


class _RunObserver(TraceObserver):
    def __init__(self, storage: Storage, counts: Counts, traces: "Traces | None", run: Summary) -> None:
        super().__init__(storage, traces, run)
        self._counts, self._run_counts, self._failure = counts, RunCounts(counts, run), FailureLine(run)

    async def resumed(self, fence: int, saved: bytes) -> None:
        await super().resumed(fence, saved)
        if self.taken_over:
            self._counts.takeovers += 1
            log.info("run %s is taken over", self._run.id)

    def committed(self, records: Sequence[Record], seconds: float) -> None:
        self._run_counts.committed(records, seconds)
        self._failure.committed(records)
        if self.traced:
            super().committed(records, seconds)


def _authorization(cell: Cell) -> bytes | None:
    if (token := cell.config.metrics_token) is None:
        return None
    try:
        return f"Bearer {inject(token, cell.secrets)}".encode()
    except KeyError as error:
        raise SecretError(f"`metrics_token` uses the secret {error}: declare it in `secrets`") from None
