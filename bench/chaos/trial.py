"""One run, from the start of the mesh to the files that it leaves for the judge."""

import asyncio
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import aiohttp

import cellmesh
from bench.chaos import faults, load
from bench.chaos.breaker import Breaker
from bench.chaos.evidence import EFFECTS, SIGNED, Fault, Observed
from bench.chaos.hosts import Hosts
from bench.chaos.layout import BLOBS, CELLS, Layout
from bench.chaos.network import Network
from bench.chaos.observer import MeshObserver, keep_sampling, storage_of
from bench.rig import Rig
from cellmesh.cell.home.connect import ledger_identity
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.lifecycle import retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import Retention
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.journal.store.addresses import StoreOptions, open_blobs, open_store
from cellmesh.journal.store.contract import StoreError

RETENTION_SECONDS = 180
"""The clocks may take 82 s of that."""
SETTLE_SECONDS = 180
"""How long the healed mesh has to end its runs."""
EXPORT_SECONDS = 180


class Trial:
    def __init__(self, rig: Rig, network: Network, kept: Path, observed: Observed) -> None:
        self._rig, self._network, self._kept, self._observed = rig, network, kept, observed

    async def run(self, planned: list[list[faults.Blow]], rate: float) -> None:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            observer, observed = self._observer, self._observed
            async with asyncio.TaskGroup() as group:
                watching = [
                    observer.watch,
                    observer.keep_collecting,
                    partial(observer.keep_checkpoint, observed.seconds / 2),
                    partial(keep_sampling, self._hosts, self._rig.folder, observed.samples, time.monotonic()),
                ]
                tasks = [group.create_task(_persisting(each)) for each in watching]
                healed = asyncio.Event()
                offering = group.create_task(self._load.offer(rate, healed))
                await self._break(planned)
                healed.set()
                deadline = time.monotonic() + SETTLE_SECONDS
                while (observer.unended() or not offering.done()) and time.monotonic() < deadline:
                    await asyncio.sleep(0.5)
                if not offering.done():
                    observed.mishaps.append("the healed mesh does not answer its callers")
                for task in [*tasks, offering]:
                    task.cancel()
            await self._finish()

    async def _start(self, stack: AsyncExitStack) -> None:
        home, kept = Home(self._rig.home).create(), self._kept
        self._ledger_key = ledger_identity(home)
        shutil.copy(home.root_public_file, kept)
        for name in EFFECTS, SIGNED:
            (kept / name).touch()
        http = await stack.enter_async_context(aiohttp.ClientSession())
        layout = Layout(self._rig, self._network.addresses, kept)
        self._hosts = Hosts(self._rig, layout, self._network, http, kept, self._observed.mishaps)
        await self._hosts.start()
        # Compacting is left to the cells, since etcd's size is theirs to keep level.
        options = StoreOptions(ca=layout.ca, cert=layout.client[0], key=layout.client[1], compact=False)
        store = await retrying(partial(open_store, layout.store, options))
        stack.push_async_callback(store.close)
        storage = await storage_of(home, store, open_blobs(BLOBS))
        days, root_key = RETENTION_SECONDS / 86_400, home.root_key("set the retention policy")
        windows = Retention(start_key_days=days, message_id_days=days, finished_run_days=days)
        await retrying(partial(retention_policy.publish, storage, root_key, windows))
        self._observer = MeshObserver(storage, self._observed, kept)
        await retrying(partial(load.set_up, LocalClient(storage)))
        given = await retrying(partial(LocalClient(storage).add_caller, "chaos", proofs=("asserted",)))
        connect = partial(
            cellmesh.connect,
            client_id=given.caller.client_id,
            client_secret=given.client_secret,
            ca_file=layout.ca,
        )
        clients = [await stack.enter_async_context(connect(layout.url(cell))) for cell in CELLS]
        self._load = load.Load(clients, self._observed)

    async def _break(self, planned: list[list[faults.Blow]]) -> None:
        """Each fault is mended before the next of its series, so the mesh is whole when this returns."""
        observed, breaker = self._observed, Breaker(self._hosts, self._network, self._kept / EFFECTS)

        def note(fault: Fault) -> None:
            observed.faults.append(fault)
            print(
                f"{time.strftime('%X', time.localtime(fault.began / 1000))} {fault.kind} "
                f"({', '.join(fault.hosts)}) for {(fault.ended - fault.began) / 1000:.1f} s; "
                f"{len(observed.orders):,} runs, {len(self._observer.unended()):,} under way",
                file=sys.stderr,
            )

        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.sleep(observed.seconds))
            for blows in planned:
                group.create_task(faults.strike(breaker, self._hosts, blows, note))

    async def _finish(self) -> None:
        for host in self._hosts:
            host.revive()
        await asyncio.gather(*(self._hosts[cell].stop(signal.SIGTERM) for cell in CELLS))
        try:
            async with asyncio.timeout(EXPORT_SECONDS):
                await retrying(partial(self._observer.export, self._ledger_key))
        except (StoreError, TimeoutError) as error:
            self._observed.mishaps.append(f"the mesh could not be exported: {error!r}")


async def _persisting(work: Callable[[], Awaitable[None]]) -> None:
    """An observer that fails begins again. What it has missed meanwhile, the checks miss too, and say so."""
    while True:
        try:
            return await work()
        except Exception:
            traceback.print_exc()
            await asyncio.sleep(1)
