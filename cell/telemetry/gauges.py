"""The metrics that are read when they are asked for: the cell's load and lease, and the mesh's backlogs."""

import asyncio
import time
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.service.schedules.management import AGENDA
from cellmesh.coordinator.runs import admission_queues, clock, keys, summaries
from cellmesh.journal.store.contract import Store, StoreError, scan

MAX_COUNTED = 10_000
STORE_SECONDS = 3.0
FRESH_SECONDS = 2.0
"""However often the metrics are asked for, the store is read no more often than this."""

_BACKLOGS = (
    ("archive_backlog", "Sealed runs of the mesh that wait to be archived", keys.SEALED),
    ("ledger_backlog", "Leaves of the mesh that wait for the sequencer", keys.LEAVES),
    ("runs_held", "Runs of the mesh that need an operator", summaries.HELD),
    ("runs_in_line", "Runs of the mesh that wait under a concurrency limit", admission_queues.WAITING),
)


def gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"cellmesh_{name}", about, value)


def of_cell(cell: Cell) -> Iterator[Metric]:
    session, leases = cell.session, cell.leases
    queued, stranded = (0, 0) if session is None else session.dispatcher.waiting()
    yield gauge("lease_held", "1 while the cell holds its lease", session is not None and session.holds())
    yield gauge("draining", "1 once the cell has been told to stop", cell.draining)
    yield gauge("slots", "Steps that the cell may run at once", cell.member.slots)
    yield gauge("slots_busy", "Steps that the cell has been given", session.worker.busy if session else 0)
    yield gauge(
        "runs_driven", "Runs that the cell coordinates", len(session.coordinator.owned_runs) if session else 0
    )
    yield gauge("steps_queued", "Steps of its runs that wait for a free slot", queued)
    limited = session.dispatcher.limits.waiting() if session else 0
    yield gauge("steps_limited", "Steps of its runs that wait for a rate or concurrency limit", limited)
    yield gauge("steps_stranded", "Steps of its runs that no live cell is eligible for", stranded)
    expiry = cell.identity.certificate.not_after / 1000
    yield gauge("certificate_expiry_timestamp_seconds", "When the cell's certificate expires", expiry)
    yield CounterMetricFamily("cellmesh_lease_renewals", "Renewals that succeeded", leases.renewed)
    yield CounterMetricFamily("cellmesh_lease_retries", "Renewals that the store left open", leases.retried)
    yield CounterMetricFamily("cellmesh_lease_losses", "Times that it had to join again", leases.lost)


class Backlogs:
    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, asyncio.Lock()
        self._known: list[Metric] = []
        self._stale_at = 0.0

    async def read(self) -> list[Metric]:
        """A store that is away must not take the cell's other metrics with it."""
        async with self._lock:
            if time.monotonic() >= self._stale_at:
                try:
                    async with asyncio.timeout(STORE_SECONDS):
                        found = await self._gather()
                except (StoreError, TimeoutError):
                    found = []
                self._known = [gauge("store_up", "1 if the store answered this scrape", bool(found)), *found]
                self._stale_at = time.monotonic() + FRESH_SECONDS
        return self._known

    async def _gather(self) -> list[Metric]:
        found = [gauge(name, about, await self._count(prefix)) for name, about, prefix in _BACKLOGS]
        first = (await self._store.range(AGENDA, limit=1)).items
        delay = max(clock.now() / 1000 - int(first[0].key.split("/")[1]), 0) if first else 0
        if (space := await self._store.space()) is not None:
            found.append(gauge("store_used_bytes", "What etcd holds, with its history", space.used))
            found.append(gauge("store_quota_bytes", "The quota of etcd", space.quota))
        return [*found, gauge("schedule_delay_seconds", "Age of the oldest due time not seen to", delay)]

    async def _count(self, prefix: str) -> int:
        count = 0
        async for _ in scan(self._store, prefix):
            if (count := count + 1) == MAX_COUNTED:
                break
        return count
