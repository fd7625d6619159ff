"""How much of its quota etcd uses.

Only its metrics page tells the quota before 3.6. Its status is cheaper to ask for, but with auth on, recent
releases give that to `root` alone.
"""

import asyncio
import http.client
import re
import ssl
import time
from collections import deque
from contextlib import closing, suppress

from aetcd import rpc

from cellmesh.journal.store.contract import Space, StoreError
from cellmesh.journal.store.etcd.cluster import Cluster
from cellmesh.journal.store.options import StoreOptions

FRESH_SECONDS = 1.0
FRESH_SHARE = 0.01
"""Of the quota. Once this process has written so much, it measures again however soon."""
QUOTA_SECONDS = 10.0
ANSWER_SECONDS = 1.0
LAG_SECONDS = 0.25
"""etcd's figures leave out its latest batch of writes, so this process adds its own."""
UNANSWERED_SECONDS = 60.0
"""So long it goes on adding its own while etcd gives no figure, as when it is overloaded."""
OVERHEAD = 2
"""Bytes of etcd's file for each byte written."""
COPIED_BYTES = 256 * 1024 * 1024
"""A compaction copies the pages around a thousand keys at a time, and the quota counts the copies too."""
MAX_PAGE_BYTES = 8 * 1024 * 1024
QUOTA, IN_USE = b"etcd_server_quota_backend_bytes", b"etcd_mvcc_db_total_size_in_use_in_bytes"
_SAMPLE = re.compile(rb"^(%b|%b) (\d+(?:\.\d+)?(?:e\+\d\d)?)$" % (QUOTA, IN_USE), re.MULTILINE)


class Gauge:
    def __init__(self, cluster: Cluster, options: StoreOptions, tls: bool) -> None:
        self._cluster, self._options, self._tls = cluster, options, tls
        self.written = 0
        """Bytes that this process has sent."""
        self._used: int | None = None
        self._quota = options.quota
        self._quota_due = 0.0
        self._readings = deque([(-FRESH_SECONDS, 0)])
        """The time and `written` of the recent ones, and of one before them."""
        self._measuring = asyncio.Lock()

    @property
    def latest(self) -> Space | None:
        if self._used is None or not self._quota:
            return None
        held = self._used + OVERHEAD * (self.written - self._readings[0][1])
        return Space(held + min(held, COPIED_BYTES), self._quota)

    async def read(self) -> Space | None:
        """While etcd is away, the last figures stand."""
        if self._is_stale():
            async with self._measuring:
                if self._is_stale():
                    await self._measure()
        return self.latest

    def _is_stale(self) -> bool:
        at, written = self._readings[-1]
        return time.monotonic() > at + FRESH_SECONDS or (
            bool(self._quota) and OVERHEAD * (self.written - written) > FRESH_SHARE * (self._quota or 0)
        )

    async def _measure(self) -> None:
        endpoint, began, written, used = self._cluster.current, time.monotonic(), self.written, None
        with suppress(StoreError):
            request = rpc.StatusRequest()
            status = await endpoint.call(lambda stubs: stubs.maintenance.Status, request, ANSWER_SECONDS)
            used = status.dbSizeInUse
        if used is None or (self._options.quota is None and began > self._quota_due):
            self._quota_due = began + QUOTA_SECONDS
            metrics = await asyncio.to_thread(self._metrics, endpoint.target)
            self._quota = self._options.quota or metrics.get(QUOTA, self._quota)
            used = used or metrics.get(IN_USE)
        self._used = used or self._used
        self._readings.append((time.monotonic(), written))
        counted = began - (LAG_SECONDS if used else UNANSWERED_SECONDS)
        while len(self._readings) > 1 and self._readings[1][0] < counted:
            self._readings.popleft()

    def _metrics(self, target: str) -> dict[bytes, int]:
        """Empty if the member does not serve them at its client address."""
        options, connection = self._options, http.client.HTTPConnection(target, timeout=ANSWER_SECONDS)
        try:
            if self._tls:
                context = ssl.create_default_context(cafile=options.ca)
                if options.cert:
                    context.load_cert_chain(options.cert, options.key, password="")
                connection = http.client.HTTPSConnection(target, timeout=ANSWER_SECONDS, context=context)
            with closing(connection):
                connection.request("GET", "/metrics")
                page = connection.getresponse().read(MAX_PAGE_BYTES)
        except (OSError, http.client.HTTPException):
            return {}
        return {name: int(float(value)) for name, value in _SAMPLE.findall(page)}
