"""Dropping etcd's old values. That acts on the whole cluster, so it depends on who else uses it."""

import asyncio
import logging
import math
from contextlib import suppress

from aetcd import rpc

from cellmesh.journal.store.contract import StoreError, Unavailable
from cellmesh.journal.store.etcd.cluster import Cluster
from cellmesh.journal.store.etcd.errors import NOT_ROOT, Compacted, Denied
from cellmesh.journal.store.etcd.gauge import Gauge
from cellmesh.journal.store.etcd.namespace import Namespace
from cellmesh.journal.store.etcd.reads import Reads
from cellmesh.journal.store.options import StoreOptions

RETRY_SECONDS = 0.5
CROWDED_SHARE = 0.6
CROWDED_SECONDS = 2.0
"""From that share of the quota on, history is kept only for so long."""
MAX_NAMESPACES = 1000
_EVERY_KEY = b"\0"
"""As the start of a range, the first key; as its end, no end."""

log = logging.getLogger("cellmesh.store")


class Compaction:
    def __init__(
        self, cluster: Cluster, reads: Reads, namespace: Namespace, options: StoreOptions, gauge: Gauge
    ) -> None:
        self._cluster, self._reads, self._namespace = cluster, reads, namespace
        self._options, self._gauge = options, gauge

    async def forget_history(self) -> bool:
        """etcd's files keep the old bytes until it is defragmented."""
        try:
            return await self._compact(await self._revision())
        except Denied:
            return False

    async def keep_compacting(self) -> None:
        """Each round drops the history from before the previous round. A peer may get there first."""
        revision, window = 0, self._options.history_seconds
        while self._options.compact is not False:
            try:
                if revision:
                    await self._compact(revision)
                revision = await self._revision()
            except Unavailable:  # A short outage must not leave whole rounds of history behind.
                await asyncio.sleep(RETRY_SECONDS)
                continue
            except StoreError as error:
                log.warning("history was not compacted: %s", NOT_ROOT if isinstance(error, Denied) else error)
                revision = 0
            for _ in range(math.ceil(window / CROWDED_SECONDS)):
                await asyncio.sleep(min(window, CROWDED_SECONDS))
                if revision and (space := self._gauge.latest) is not None and space.share > CROWDED_SHARE:
                    break

    async def _compact(self, revision: int) -> bool:
        if (allowed := self._options.compact) is None:
            # At its quota etcd would refuse the other programs' writes too.
            space = await self._gauge.read()
            allowed = space is None or space.share > CROWDED_SHARE or not await self._has_other_users()
        if allowed:
            with suppress(Compacted):
                request = rpc.CompactionRequest(revision=revision)
                await self._cluster.call(lambda stubs: stubs.kv.Compact, request)
        return allowed

    async def _has_other_users(self) -> bool:
        """Whether a key lies outside the namespaces of all meshes, or this user may not look."""
        start, end = self._namespace.whole
        with suppress(Denied):
            return await self._has_foreign(_EVERY_KEY, start) or await self._has_foreign(end, _EVERY_KEY)
        return True

    async def _has_foreign(self, start: bytes, end: bytes) -> bool:
        for _ in range(MAX_NAMESPACES):
            first = rpc.RangeRequest(key=start, range_end=end, limit=1, keys_only=True)
            # Alone, since it may be denied or slow, and so would the reads that shared its call.
            if not (found := (await self._cluster.call(lambda stubs: stubs.kv.Range, first)).kvs):
                return False
            other = Namespace(found[0].key.partition(b"/")[0].decode(errors="replace"))
            begins, start = other.whole
            marked = await self._reads.read(other.probe())
            if not (marked.count and begins <= found[0].key < start):
                break
        return True

    async def _revision(self) -> int:
        return int((await self._reads.read(self._namespace.probe())).header.revision)
