"""The processes of the mesh: three etcd members and three cells, each on a host of its own."""

import asyncio
import json
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp

from bench.chaos.network import Network
from bench.rig import START_SECONDS, BenchError, Rig, etcd_program

STEADY = "steady"
"""The cell that is never killed."""
ZONES = {STEADY: "east", "cell-b": "west", "cell-c": "west"}
CELLS = tuple(ZONES)
MEMBERS = ("etcd-a", "etcd-b", "etcd-c")
LEASE_SECONDS = 3
DRAIN_SECONDS = 5
STOP_SECONDS = 45
"""Beyond the drain, a cell may have to wait out several calls to a store that is away."""
ASK_SECONDS = 1


class Host:
    def __init__(self, rig: Rig, name: str, command: list[object], log: Path, mishaps: list[str]) -> None:
        self._rig, self.name, self._command, self.log, self._mishaps = rig, name, command, log, mishaps
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = self._rig.spawn(*self._command, stdout=log, stderr=log)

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


class Hosts:
    def __init__(
        self, rig: Rig, network: Network, http: aiohttp.ClientSession, logs: Path, mishaps: list[str]
    ) -> None:
        self._http, self._addresses = http, network.addresses
        self.store = "etcd://" + ",".join(self._addresses[member] for member in MEMBERS)
        commands = {member: self._member(member) for member in MEMBERS}
        commands |= {cell: self._cell(cell, rig) for cell in CELLS}
        self._hosts = {
            name: Host(rig, name, [*network.on(name), *command], logs / f"{name}.log", mishaps)
            for name, command in commands.items()
        }

    def __getitem__(self, name: str) -> Host:
        return self._hosts[name]

    def __iter__(self) -> Iterator[Host]:
        return iter(self._hosts.values())

    def url(self, cell: str) -> str:
        return f"http://{self._addresses[cell]}:7400"

    async def ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        for cell in CELLS:
            while await self._ask("GET", f"{self.url(cell)}/readyz") is None:
                for host in self:
                    if host.process.poll() is not None:
                        raise BenchError(f"{host.name} did not start: see {host.log}")
                if time.monotonic() > deadline:
                    raise BenchError(f"{cell} did not become ready: see {self[cell].log}")
                await asyncio.sleep(0.2)

    async def statuses(self) -> dict[str, Any]:
        """Of the members that answer."""
        urls = (f"http://{self._addresses[member]}:2379/v3/maintenance/status" for member in MEMBERS)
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

    async def _ask(self, method: str, url: str) -> bytes | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(ASK_SECONDS), self._http.request(method, url) as answer:
                return await answer.read() if answer.ok else None
        return None

    def _member(self, name: str) -> list[object]:
        peers = {member: f"http://{self._addresses[member]}:2380" for member in MEMBERS}
        client = f"http://{self._addresses[name]}:2379"
        return [
            etcd_program(),
            f"--name={name}",
            f"--data-dir={name}",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peers[name]}",
            f"--initial-advertise-peer-urls={peers[name]}",
            "--initial-cluster=" + ",".join(f"{member}={url}" for member, url in peers.items()),
        ]

    def _cell(self, name: str, rig: Rig) -> list[object]:
        config = {
            "name": name,
            "listen": self.url(name).removeprefix("http://"),
            "store": self.store,
            "skills": [str(Path(__file__).with_name("skills.py"))],
            "topology": {"zone": ZONES[name]},
            "lease_ttl": LEASE_SECONDS,
            "drain_seconds": DRAIN_SECONDS,
            "encrypted_elsewhere": True,
            "blobs": str(rig.home / "blobs"),
        }
        (rig.folder / f"{name}.json").write_text(json.dumps(config))
        return [
            sys.executable,
            "-P",
            Path(__file__).with_name("cell.py"),
            "cell",
            "--home",
            rig.home,
            "--config",
            f"{name}.json",
        ]
