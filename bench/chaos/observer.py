"""Gathering the evidence. Retention deletes runs soon after they end, so each is verified as it does."""

import asyncio
import io
import os
import socket
import sys
import time
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

from bench.chaos.evidence import Attempt, Evidence, Order, Sample
from bench.chaos.hosts import STEADY, Hosts
from bench.chaos.network import BRIDGE
from bench.rig import megabytes
from cellmesh.cell.client.errors import ClientError
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.level_keys import KeyFollower
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.audit import period, replay
from cellmesh.coordinator.ledger.export import export_all
from cellmesh.coordinator.ledger.tiles import read_head
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.journal import entries
from cellmesh.journal.bundles import Journal, read_bundle
from cellmesh.journal.certificates import Identity
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.ledger import read_leaf
from cellmesh.journal.periods import Part, read_parts
from cellmesh.journal.records import Kind
from cellmesh.journal.store.addresses import open_blobs
from cellmesh.journal.store.contract import Store, StoreError, Unavailable

ROUND_SECONDS = 3
READERS = 16
ESTABLISHED = "01"


async def storage_of(home: Home, store: Store) -> Storage:
    """With the root's key, which signs the admin records and grants of the trial."""
    trust = home.trust()
    keyring = await retrying(KeyFollower(home, trust, store, None).keyring)
    storage = Storage(store, open_blobs(home.blobs_address), trust, keyring)
    storage.signer = home.signer
    return storage


class MeshObserver:
    def __init__(self, storage: Storage, evidence: Evidence, folder: Path) -> None:
        """Every bundle goes to the folder, for whoever has to explain a failure."""
        self._storage, self._evidence, self._folder = storage, evidence, folder
        self._client = LocalClient(storage)
        self._checkpoint: str | None = None

    def unended(self) -> list[Order]:
        return [order for order in self._evidence.orders if order.status is None]

    async def watch(self) -> None:
        segments = self._storage.segments
        async with aclosing(self._storage.store.watch("journal/")) as watch:
            async for changes in watch:
                for item in filter(None, changes.items.values()):
                    _, run, first = item.key.split("/")
                    segment = await retrying(partial(segments.opener(run).segment, int(first), item.value))
                    for seq, (body, _) in enumerate(segment.entries, int(first)):
                        self._evidence.sighted.add((run, seq, digest(body)))

    async def collect(self) -> None:
        async def read(orders: list[Order]) -> None:
            while orders:
                with suppress(Unavailable):
                    await self._collect(orders.pop())

        while True:
            orders = self.unended()[::-1]
            await asyncio.gather(*(read(orders) for _ in range(READERS)))
            await asyncio.sleep(ROUND_SECONDS)

    async def keep_checkpoint(self, after: float) -> None:
        await asyncio.sleep(after)
        head, _ = await retrying(partial(read_head, self._storage.store))
        self._checkpoint = head.latest and head.latest.note

    async def audit(self, ledger_key: Identity | None) -> None:
        """With the cells stopped, since a run that retention deletes during an export shows as missing."""
        export = io.BytesIO()
        await export_all(self._storage, export, ledger_key)
        (self._folder / "all.export").write_bytes(export.getvalue())
        export.seek(0)
        self._evidence.audit = period.audit(export, self._storage.trust, self._checkpoint)
        export.seek(0)
        leaves = (read_leaf(b"".join(data)) for part, data in read_parts(export) if part is Part.LEAF)
        self._evidence.leaves.update((leaf.run, leaf.entry) for leaf in leaves if leaf.run and leaf.entry)

    async def _collect(self, order: Order) -> None:
        try:
            found = await summaries.read(self._storage.store, order.run)
            if found is None or not found[0].status.final:
                return
            ended, bundle = await self._client.get(order.run), await self._client.export(order.run)
            journals = read_bundle(bundle)
        except Unavailable:
            raise
        except (ClientError, StoreError, Malformed) as error:
            order.status = f"unreadable ({error})"
            return
        (self._folder / f"{order.run}.bundle").write_bytes(bundle)
        order.status, order.output = ended.status.value, ended.output
        order.verdict = replay.verify(bundle, self._storage.trust).verdict.value
        for journal in journals:
            read_journal(journal, self._evidence)


def read_journal(journal: Journal, evidence: Evidence) -> None:
    evidence.journals[journal.run] = [digest(data) for data, _ in journal.entries]
    for data, _ in journal.entries:
        body = entries.decode(data)
        evidence.takeovers += body.kind is Kind.TAKEOVER
        if body.cell is not None:
            attempts = evidence.attempts.setdefault(f"{journal.run}-{keys.tag(body.path)}", {})
            if body.kind is Kind.EXECUTING:
                attempts[body.attempt] = Attempt(body.path[-1][0], body.cell, body.time)
            elif body.kind is Kind.COMPLETED:
                attempts[body.attempt].completed = body.time


async def keep_sampling(hosts: Hosts, folder: Path, samples: list[Sample]) -> None:
    zero, steady = time.monotonic(), hosts[STEADY].process
    while steady.poll() is None:
        sizes = [int(status["dbSizeInUse"]) / 1e6 for status in (await hosts.statuses()).values()]
        with suppress(OSError, StopIteration, ValueError):  # The cell has just died, or no member answered.
            tasks = int((folder / f"tasks-{steady.pid}").read_text())
            seconds = time.monotonic() - zero
            samples.append(Sample(seconds, megabytes(steady.pid), tasks, _sockets(steady.pid), max(sizes)))
        await asyncio.sleep(2)


def _sockets(pid: int) -> int:
    """Without the connections that our own caller keeps open, whose number is not the cell's choice."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held.add(os.readlink(descriptor))
    caller = f"{int.from_bytes(socket.inet_aton(BRIDGE), sys.byteorder):08X}:"
    for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]:
        _, _, remote, state, _, _, _, _, _, inode, *_ = line.split()
        if remote.startswith(caller) and state == ESTABLISHED:
            held.discard(f"socket:[{inode}]")
    return sum(name.startswith("socket:") for name in held)
