"""The processes of the mesh: starting and stopping them, and asking how they are."""

import asyncio
import json
import signal
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp

from bench.chaos.layout import BLOBS, CELLS, HOSTS, MEMBERS, S3, Layout
from bench.chaos.network import Network
from bench.rig import START_SECONDS, BenchError, Rig
from cellmesh.journal.store.addresses import open_blobs
from cellmesh.journal.store.contract import StoreError

STOP_SECONDS = 45
"""Beyond the drain, a cell may have to wait out several calls to a store that is away."""
ASK_SECONDS = 4


class Host:
    def __init__(self, name: str, spawn: Callable[..., Any], log: Path, mishaps: list[str]) -> None:
        self.name, self._spawn, self.log, self._mishaps = name, spawn, log, mishaps
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = self._spawn(stdout=log, stderr=log)

    def revive(self) -> None:
        """Before a fault, which would otherwise hide that the process had ended by itself."""
        if (status := self.process.poll()) is not None:
            self._mishaps.append(f"{self.name} ended by itself, with status {status}")
            self.start()

    async def stop(self, number: signal.Signals) -> None:
        self.process.send_signal(number)
        deadline = time.monotonic() + STOP_SECONDS
        while (status := self.process.poll()) is None and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if status is None:
            self._mishaps.append(f"{self.name} was still running {STOP_SECONDS} s after {number.name}")
            self.process.kill()
            self.process.wait()
        elif status not in (0, -number):
            self._mishaps.append(f"{self.name} ended with status {status} after {number.name}")


def children(pid: int) -> list[int]:
    """Those of a cell are the supervisors of its workers."""
    found: list[int] = []
    with suppress(OSError):  # It has ended.
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                found += map(int, (thread / "children").read_text().split())
    return found


class Hosts:
    def __init__(
        self,
        rig: Rig,
        layout: Layout,
        network: Network,
        http: aiohttp.ClientSession,
        logs: Path,
        mishaps: list[str],
    ) -> None:
        self.layout, self._http, self._blobs = layout, http, open_blobs(BLOBS)
        self._tls = ssl.create_default_context(cafile=layout.ca)
        self._tls.load_cert_chain(*layout.client)
        self._hosts: dict[str, Host] = {}

        def start(name: str) -> None:
            command, environment = layout.prepare(name)

            def spawn(**streams: object) -> Any:
                """In a session of its own, which Linux gives its own share of a busy machine."""
                whole = ["setpriv", "--pdeathsig=KILL", *network.on(name), *command]
                return rig.spawn(*whole, env=environment, start_new_session=True, **streams)

            self._hosts[name] = Host(name, spawn, logs / f"{name}.log", mishaps)

        self._start = start

    def __getitem__(self, name: str) -> Host:
        return self._hosts[name]

    def __iter__(self) -> Iterator[Host]:
        return iter(self._hosts.values())

    async def start(self) -> None:
        for name in HOSTS:
            self._start(name)
            if name == S3:
                await self.blob_store()
        for cell in CELLS:
            await self._until(cell, lambda cell=cell: self.is_ready(cell))

    async def is_ready(self, cell: str) -> bool:
        return await self._ask("GET", f"{self.layout.url(cell)}/readyz") is not None

    async def blob_store(self) -> None:
        """Wait until it takes a write. SeaweedFS makes a bucket when an admin first writes to it."""

        async def works() -> bool:
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(3 * ASK_SECONDS):
                    await self._blobs.put("ready", b"yes")
                return True
            return False

        await self._until(S3, works)

    async def member(self, name: str) -> None:
        """Wait until it answers."""

        async def answers() -> bool:
            return name in await self.statuses()

        await self._until(name, answers)

    async def statuses(self) -> dict[str, Any]:
        """Of the members that answer."""
        urls = (f"https://{self.layout.addresses[member]}:2379/v3/maintenance/status" for member in MEMBERS)
        answers = await asyncio.gather(*(self._ask("POST", url) for url in urls))
        return {member: json.loads(said) for member, said in zip(MEMBERS, answers, strict=True) if said}

    async def leader(self) -> str:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            for member, status in (await self.statuses()).items():
                if status.get("leader") == status["header"]["member_id"]:
                    return member
            await asyncio.sleep(0.2)
        raise BenchError(f"etcd elects no leader: see {self[MEMBERS[0]].log}")

    async def _until(self, name: str, ready: Callable[[], Awaitable[bool]]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not await ready():
            if self[name].process.poll() is not None or time.monotonic() > deadline:
                raise BenchError(f"{name} did not start: see {self[name].log}")
            await asyncio.sleep(0.3)

    async def _ask(self, method: str, url: str) -> bytes | None:
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(ASK_SECONDS), self._http.request(method, url, ssl=self._tls) as answer:
                return await answer.read() if answer.ok else None
        return None
