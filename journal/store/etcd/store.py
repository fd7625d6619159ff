"""The etcd store."""

import asyncio
import math
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing, suppress

from aetcd import rpc

from cellmesh.journal.store.contract import (
    Changes,
    Condition,
    Item,
    LeaseEnded,
    Modified,
    Page,
    Put,
    Space,
    StoreError,
    Unavailable,
    Write,
)
from cellmesh.journal.store.etcd.cluster import Cluster
from cellmesh.journal.store.etcd.compaction import Compaction
from cellmesh.journal.store.etcd.endpoint import Endpoint, tls_credentials
from cellmesh.journal.store.etcd.errors import Compacted, TokenExpired, TooLarge
from cellmesh.journal.store.etcd.gauge import Gauge
from cellmesh.journal.store.etcd.namespace import MAX_OPERATIONS, Namespace
from cellmesh.journal.store.etcd.reads import Reads
from cellmesh.journal.store.groups import Member, Waiting
from cellmesh.journal.store.options import StoreOptions, is_loopback

DEFAULT_NAMESPACE = "cellmesh"
DEFAULT_PORT = 2379
TARGET = re.compile(r"(?P<host>[\w.-]+|\[[0-9A-Fa-f:.]+\])(:(?P<port>\d{1,5}))?", re.ASCII)
NAMESPACE = re.compile(r"[\w.-]{1,64}", re.ASCII)
LISTING_PAGE = 1000
MAX_HORIZONS = 1024
REWATCH_SECONDS = 0.1


async def open_etcd(address: str, options: StoreOptions) -> "EtcdStore":
    tls, targets, namespace = _parse(address)
    name = f"the store {address}"
    if not tls and (options.ca or options.cert or options.key):
        raise StoreError(f"{name} does not use TLS, but certificate files are set; write etcds://")
    if bool(options.user) != bool(options.password):
        raise StoreError(f"{name}: set both CELLMESH_STORE_USER and CELLMESH_STORE_PASSWORD, or neither")
    hosts = (each.rpartition(":")[0].strip("[]") for each in targets)
    if options.password and not (tls or options.allow_http or all(map(is_loopback, hosts))):
        raise StoreError(
            f"{name} would get the password in clear: write etcds://, or set CELLMESH_ALLOW_HTTP=1 if a "
            "tunnel encrypts it"
        )
    credentials = tls_credentials(name, options) if tls else None
    cluster = Cluster(name, [Endpoint(target, credentials, options) for target in targets], namespace.probe())
    try:
        await cluster.connect()
    except BaseException:
        await cluster.close()
        raise
    return EtcdStore(cluster, namespace, options, Gauge(cluster, options, tls))


def _parse(address: str) -> tuple[bool, list[str], Namespace]:
    # The address is not repeated until it is known to hold no password.
    if "@" in address:
        raise StoreError("an etcd address takes no user; set CELLMESH_STORE_USER and CELLMESH_STORE_PASSWORD")
    scheme, _, rest = address.partition("://")
    hosts, _, namespace = rest.removesuffix("/").partition("/")
    targets = []
    for host in hosts.split(","):
        match = TARGET.fullmatch(host.strip())
        if not match or not 0 < int(match["port"] or DEFAULT_PORT) < 2**16:
            raise StoreError(f"an etcd address looks like {scheme}://HOST:PORT,HOST:PORT/NAMESPACE")
        targets.append(f"{match['host']}:{match['port'] or DEFAULT_PORT}")
    if namespace and not NAMESPACE.fullmatch(namespace):
        raise StoreError("the namespace of an etcd address has up to 64 letters, digits, '.', '_' and '-'")
    return scheme == "etcds", targets, Namespace(namespace or DEFAULT_NAMESPACE)


class EtcdStore:
    def __init__(self, cluster: Cluster, namespace: Namespace, options: StoreOptions, gauge: Gauge) -> None:
        self._cluster = cluster
        self._gauge = gauge
        self._namespace = namespace
        self._reads = Reads(cluster)
        self._waiting = Waiting(cluster.name, namespace.fits)
        self._sender: asyncio.Task[None] | None = None
        self._closing = False
        self._compaction = Compaction(cluster, self._reads, namespace, options, gauge)
        self._horizons: dict[tuple[str, str | None, int], str] = {}
        """The key just past each of the latest pages that had more behind them."""
        self._tasks = [*map(asyncio.create_task, (cluster.monitor(), self._compaction.keep_compacting()))]

    async def get(self, key: str) -> Item | None:
        answer = await self._reads.read(rpc.RangeRequest(key=self._namespace.key(key)))
        return self._namespace.item(answer.kvs[0]) if answer.kvs else None

    async def range(
        self, prefix: str, *, after: str | None = None, limit: int = 1000, reverse: bool = False
    ) -> Page:
        if reverse:
            return await self._page(prefix, after, limit, reverse, revision=0)
        return await self._forwards(prefix, after, limit, revision=0)

    async def snapshot(self, prefixes: Sequence[str], *, after: str, limit: int) -> list[Page]:
        while True:
            with suppress(Compacted):
                revision = (await self._reads.read(self._namespace.probe())).header.revision
                pages = (self._forwards(each, each + after, limit, revision) for each in prefixes)
                return [Page(page.items, revision, page.more) for page in await asyncio.gather(*pages)]

    async def ranges(self, prefixes: Sequence[str], *, limit: int = 1) -> list[Page]:
        pages: list[Page] = []
        for first in range(0, len(prefixes), MAX_OPERATIONS):
            some = prefixes[first : first + MAX_OPERATIONS]
            spans = map(self._namespace.span, some)
            requests = [rpc.RangeRequest(key=start, range_end=end, limit=limit) for start, end in spans]
            answers = []
            with suppress(TooLarge):  # A short list shares a call, and a long one needs no futures.
                is_short = len(requests) <= MAX_OPERATIONS // 2
                answers = await (self._reads.read_in_order if is_short else self._reads.together)(requests)
            if answers:
                pages += map(self._namespace.page, answers)
            else:
                pages += [await self._page(prefix, None, limit, False, revision=0) for prefix in some]
        return pages

    def commit(self, writes: Sequence[Write], conditions: Sequence[Condition] = ()) -> Awaitable[int | None]:
        if self._closing:
            raise StoreError(f"{self._cluster.name} is closed")
        outcome = self._waiting.add(writes, conditions)
        self._gauge.written += sum(
            len(each.key) + len(each.value) for each in writes if isinstance(each, Put)
        )
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())
        return outcome

    async def watch(self, prefix: str) -> AsyncGenerator[Changes, None]:
        while True:
            with suppress(Unavailable, Compacted):
                async with aclosing(self._follow(prefix)) as stream:
                    async for changes in stream:
                        yield changes
            await asyncio.sleep(REWATCH_SECONDS)

    async def space(self) -> Space | None:
        return await self._gauge.read()

    async def forget_history(self) -> bool:
        return await self._compaction.forget_history()

    async def grant(self, seconds: float) -> "EtcdLease":
        # If this is sent twice, the spare lease has no keys and runs out.
        request = rpc.LeaseGrantRequest(TTL=math.ceil(seconds))
        answer = await self._cluster.call(lambda stubs: stubs.lease.LeaseGrant, request)
        return EtcdLease(self._cluster, self._namespace, answer.ID, seconds)

    async def place(self) -> bytes:
        answer = await self._cluster.call(lambda stubs: stubs.kv.Range, self._namespace.probe())
        return b"etcd cluster %x/%s" % (answer.header.cluster_id, self._namespace.key("").rstrip(b"/"))

    async def versions(self) -> dict[str, str | None]:
        """Of each member in the address. None if it is down, or of a release that tells only `root`."""
        return await self._cluster.versions()

    async def close(self) -> None:
        """Commits that were already asked for are finished first."""
        if self._closing:
            return
        self._closing = True
        try:
            if self._sender:
                await asyncio.wait([self._sender])
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            await self._cluster.close()
            await asyncio.gather(*self._reads.calls, return_exceptions=True)

    async def _forwards(self, prefix: str, after: str | None, limit: int, revision: int) -> Page:
        """etcd counts every key of a range, whatever the limit.

        So a page that was read before is first sought up to the key that followed it then.
        """
        limit = max(limit, 1)
        place = prefix, after, limit
        horizon = self._horizons.pop(place, None)
        page = await self._page(prefix, after, limit + 1, False, revision, last=horizon)
        if horizon is not None and len(page.items) <= limit and not page.more:
            page = await self._page(prefix, after, limit + 1, False, revision)
        if len(page.items) <= limit:
            return page
        self._horizons[place] = page.items[limit].key
        if len(self._horizons) > MAX_HORIZONS:
            del self._horizons[next(iter(self._horizons))]
        return Page(page.items[:limit], page.revision, more=True)

    async def _page(
        self,
        prefix: str,
        after: str | None,
        limit: int,
        reverse: bool,
        revision: int,
        last: str | None = None,
    ) -> Page:
        start, end = self._namespace.span(prefix)
        if last is not None:
            end = self._namespace.key(last) + b"\0"
        if after is not None and reverse:
            end = min(end, self._namespace.key(after))
        elif after is not None:
            start = max(start, self._namespace.key(after) + b"\0")
        request = rpc.RangeRequest(key=start, range_end=end, limit=max(limit, 1), revision=revision)
        if start >= end:
            request = self._namespace.probe()
        elif reverse:
            request.sort_order = rpc.RangeRequest.DESCEND
        while True:
            try:
                return self._namespace.page(await self._reads.read(request))
            except TooLarge:
                # etcd limits a page by count alone.
                if request.limit <= 1:
                    raise
                request.limit = max(request.limit // 8, 1)

    async def _everything(self, prefix: str) -> tuple[dict[str, Item | None], int]:
        items: dict[str, Item | None] = {}
        after, revision = None, 0
        while True:
            page = await self._page(prefix, after, LISTING_PAGE, False, revision)
            revision = revision or page.revision
            items.update((item.key, item) for item in page.items)
            if not page.more:
                return items, revision
            after = page.items[-1].key

    async def _follow(self, prefix: str) -> AsyncGenerator[Changes, None]:
        """One listing and the changes after it, until etcd cancels the watch or the stream breaks."""
        # The listing renews an expired token, or raises if that cannot be done.
        items, revision = await self._everything(prefix)
        whole = True
        start, end = self._namespace.span(prefix)
        create = rpc.WatchCreateRequest(key=start, range_end=end, start_revision=revision + 1, fragment=True)
        with suppress(TokenExpired):
            async with aclosing(self._cluster.watch(rpc.WatchRequest(create_request=create))) as answers:
                # The listing is given with the first answer, which says that the watch is set up. Set up
                # any later, it would start in the past, and etcd serves such watches only every 100 ms.
                async for answer in answers:
                    if answer.canceled or answer.compact_revision:
                        return
                    for event in answer.events:
                        item = self._namespace.item(event.kv)
                        items[item.key] = item if event.type == rpc.Event.PUT else None
                    if (items or whole) and not answer.fragment:
                        yield Changes(items, whole)
                        items, whole = {}, False

    async def _send_all(self) -> None:
        while group := self._waiting.take():
            try:
                await self._send(group)
            except Exception as error:
                failure = (
                    error if isinstance(error, StoreError) else StoreError(f"{self._cluster.name}: {error}")
                )
                for member in group + self._waiting.take_doomed(failure):
                    member.settle(failure)

    async def _send(self, group: list[Member]) -> None:
        request = self._namespace.transaction(group)
        try:
            answer = await self._cluster.call(lambda stubs: stubs.kv.Txn, request, repeatable=False)
        except LeaseEnded as error:
            # etcd applied nothing, and does not say whose lease it was. Halving finds out, in order.
            if len(group) == 1:
                group[0].settle(error)
            else:
                await self._send(group[: len(group) // 2])
                await self._send(group[len(group) // 2 :])
            return
        revision, responses = answer.header.revision, answer.responses
        for at, member in enumerate(group):
            member.settle(revision if answer.succeeded and responses[at].response_txn.succeeded else None)


class EtcdLease:
    def __init__(self, cluster: Cluster, namespace: Namespace, lease: int, seconds: float) -> None:
        self.id = lease
        self._cluster = cluster
        self._namespace = namespace
        self._seconds = seconds

    def renew(self, key: str, value: bytes, modified: int) -> int | None:
        deadline = time.monotonic() + self._seconds / 3
        keep_alive = rpc.LeaseKeepAliveRequest(ID=self.id)
        swap = rpc.TxnRequest()
        self._namespace.add_condition(swap, Modified(key, modified))
        self._namespace.add_write(swap, Put(key, value, self.id))
        swap.failure.add().request_range.key = self._namespace.key(key)
        try:
            while True:
                alive = self._cluster.call_blocking(lambda stubs: stubs.keep_alive, keep_alive, deadline)
                if alive.TTL <= 0:
                    return None
                answer = self._cluster.call_blocking(lambda stubs: stubs.kv.Txn, swap, deadline)
                # A keep-alive needs no majority, so a deposed leader may have granted it. The swap needs one.
                if alive.header.raft_term == answer.header.raft_term:
                    break
        except LeaseEnded:
            return None
        if answer.succeeded:
            return int(answer.header.revision)
        found = answer.responses[0].response_range.kvs
        already_swapped = found and (found[0].lease, found[0].value) == (self.id, value)
        return int(found[0].mod_revision) if already_swapped else None

    async def revoke(self) -> None:
        with suppress(LeaseEnded):
            await self._cluster.call(
                lambda stubs: stubs.lease.LeaseRevoke, rpc.LeaseRevokeRequest(ID=self.id)
            )
