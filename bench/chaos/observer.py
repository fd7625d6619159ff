"""Gathering the evidence. Retention deletes runs soon after they end, so each is exported as it does."""

import asyncio
import os
import socket
import sys
import time
from contextlib import aclosing, suppress
from functools import lru_cache, partial
from pathlib import Path

from bench.chaos.evidence import BUNDLES, EXPORT, Observed, Order, Sample
from bench.chaos.hosts import Hosts, children
from bench.chaos.layout import S3, STEADY
from bench.chaos.network import BRIDGE
from bench.rig import megabytes
from cellmesh.cell.client.errors import ClientError
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.level_keys import KeyFollower
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.ledger.export import export_all
from cellmesh.coordinator.ledger.tiles import read_head
from cellmesh.coordinator.runs import summaries
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.journal.certificates import Identity
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.store.contract import Blobs, Store, StoreError, Unavailable

ROUND_SECONDS = 4
READERS = 16
READ_SECONDS = 15
OPEN_RUNS = 1024
ESTABLISHED = "01"


async def storage_of(home: Home, store: Store, blobs: Blobs) -> Storage:
    """With the root's key, which signs the admin records and grants of the trial."""
    trust = home.trust()
    keyring = await retrying(KeyFollower(home, trust, store, None).keyring)
    storage = Storage(store, blobs, trust, keyring)
    storage.signer = home.signer
    return storage


class MeshObserver:
    def __init__(self, storage: Storage, observed: Observed, folder: Path) -> None:
        self._storage, self._observed, self._folder = storage, observed, folder
        self._client = LocalClient(storage)
        (folder / BUNDLES).mkdir()

    def unended(self) -> list[Order]:
        return [order for order in self._observed.orders if order.status is None]

    async def watch(self) -> None:
        opener = lru_cache(OPEN_RUNS)(self._storage.segments.opener)
        async with aclosing(self._storage.store.watch("journal/")) as watch:
            async for changes in watch:
                for item in filter(None, changes.items.values()):
                    _, run, first = item.key.split("/")
                    with suppress(Malformed):  # The watch is behind, and the run's key has left the store.
                        segment = await retrying(partial(opener(run).segment, int(first), item.value))
                        for seq, (body, _) in enumerate(segment.entries, int(first)):
                            self._observed.sighted.add((run, seq, digest(body)))

    async def keep_collecting(self) -> None:
        async def read(orders: list[Order]) -> None:
            while orders:
                with suppress(Unavailable, TimeoutError):
                    async with asyncio.timeout(READ_SECONDS):
                        await self.collect(orders.pop())

        while True:
            orders = self.unended()[::-1]
            await asyncio.gather(*(read(orders) for _ in range(READERS)))
            await asyncio.sleep(ROUND_SECONDS)

    async def collect(self, order: Order) -> None:
        try:
            found = await summaries.read(self._storage.store, order.run)
            if found is None or not found[0].status.final:
                return
            ended, bundle = (
                await self._client.get(order.run),
                await self._client.export(order.run, wait=False),
            )
        except Unavailable:
            raise
        except (ClientError, StoreError, Malformed) as error:
            order.status = f"unreadable ({error})"
            return
        (self._folder / BUNDLES / f"{order.run}.bundle").write_bytes(bundle)
        order.status, order.output = ended.status.value, ended.output

    async def keep_checkpoint(self, after: float) -> None:
        await asyncio.sleep(after)
        head, _ = await retrying(partial(read_head, self._storage.store))
        self._observed.checkpoint = head.latest and head.latest.note

    async def export(self, ledger_key: Identity | None) -> None:
        """With the cells stopped, since a run that retention deletes during an export shows as missing."""
        self._observed.horizon = (await self._storage.store.cold.current()).root.horizon
        with (self._folder / EXPORT).open("wb") as file:
            await export_all(self._storage, file, ledger_key)


async def keep_sampling(hosts: Hosts, folder: Path, samples: list[Sample], zero: float) -> None:
    while True:
        sizes = [int(status["dbSizeInUse"]) / 1e6 for status in (await hosts.statuses()).values()]
        if await hosts.is_ready(STEADY):
            with suppress(OSError, StopIteration, ValueError):  # It has just died, or no member answered.
                pid = hosts[STEADY].process.pid
                tasks = int((folder / f"tasks-{pid}").read_text())
                sockets = _sockets(pid, BRIDGE, hosts.layout.addresses[S3])
                samples.append(Sample(time.monotonic() - zero, megabytes(pid), tasks, sockets, max(sizes)))
        await asyncio.sleep(3)


def _sockets(pid: int, *pooled: str) -> int:
    """Without the two of each live worker, and the open connections that clients pool after a burst."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held.add(os.readlink(descriptor))
    ends = tuple(f"{int.from_bytes(socket.inet_aton(each), sys.byteorder):08X}:" for each in pooled)
    for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]:
        _, _, remote, state, _, _, _, _, _, inode, *_ = line.split()
        if remote.startswith(ends) and state == ESTABLISHED:
            held.discard(f"socket:[{inode}]")
    return sum(name.startswith("socket:") for name in held) - 2 * len(children(pid))
