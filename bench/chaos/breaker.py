"""The ways to break something. Each lasts for some seconds, and mends what it broke."""

import asyncio
import itertools
import os
import signal
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from bench.chaos.clocks import FAR_BEHIND_SECONDS, OFF_SECONDS
from bench.chaos.disks import unreserve
from bench.chaos.hosts import Hosts, children
from bench.chaos.network import Network

AIM_SECONDS = 10
"""How long a fault waits for its victim to have something under way."""


class Missed(Exception):
    """There was nothing to break, so the fault does not count."""


class Breaker:
    def __init__(self, hosts: Hosts, network: Network, effects: os.PathLike[str]) -> None:
        self._hosts, self._network, self._effects = hosts, network, effects

    async def kill(
        self, names: Sequence[str], seconds: float, number: signal.Signals = signal.SIGKILL
    ) -> None:
        await asyncio.gather(*(self._hosts[name].stop(number) for name in names))
        await asyncio.sleep(seconds)
        for name in names:
            self._hosts[name].start()

    async def terminate(self, names: Sequence[str], seconds: float) -> None:
        await self.kill(names, seconds, signal.SIGTERM)

    async def freeze(self, names: Sequence[str], seconds: float) -> None:
        for name in names:
            self._hosts[name].process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        for name in names:
            self._hosts[name].process.send_signal(signal.SIGCONT)

    async def isolate(self, names: Sequence[str], seconds: float) -> None:
        """The first from the others."""
        await self._cut(
            [way for other in names[1:] for way in [(names[0], other), (other, names[0])]], seconds
        )

    async def deafen(self, names: Sequence[str], seconds: float) -> None:
        """What the first sends arrives, but it hears nothing from the others."""
        await self._cut([(other, names[0]) for other in names[1:]], seconds)

    async def scatter(self, names: Sequence[str], seconds: float) -> None:
        await self._cut(list(itertools.permutations(names, 2)), seconds)

    async def kill_workers(self, names: Sequence[str], _: float) -> None:
        _kill([worker for parent in await self._supervisors(names[0]) for worker in children(parent)])

    async def kill_supervisors(self, names: Sequence[str], _: float) -> None:
        _kill(await self._supervisors(names[0]))

    async def jump(self, names: Sequence[str], seconds: float) -> None:
        """A clock that is behind jumps to so many seconds ahead, or the reverse, and stays there."""
        clock = self._hosts.layout.clocks[names[0]]
        clock.offset = min(seconds, OFF_SECONDS) * (1 if clock.offset < 0 else -1)

    async def put_far_behind(self, names: Sequence[str], seconds: float) -> None:
        clock = self._hosts.layout.clocks[names[0]]
        before, clock.offset = clock.offset, FAR_BEHIND_SECONDS
        await asyncio.sleep(seconds)
        clock.offset = before

    async def fill(self, names: Sequence[str], seconds: float) -> None:
        async with self._full(names[0]):
            await asyncio.sleep(seconds)

    async def restart_when_full(self, names: Sequence[str], seconds: float) -> None:
        async with self._full(names[0]):
            await self.kill(names, 0)
            await asyncio.sleep(seconds)

    async def fill_member(self, names: Sequence[str], seconds: float) -> None:
        """etcd ends when it cannot write. Its log has room in reserve for minutes, so that is taken away."""
        host = self._hosts[names[0]]
        await self._hosts.member(host.name)
        host.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, host.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        unreserve(max(self._hosts.layout.disks[host.name].folder.glob("member/wal/*.wal")))
        async with self._full(host.name):
            host.process.send_signal(signal.SIGCONT)
            await asyncio.sleep(seconds)
        # It may be ending at this moment, so it is restarted either way.
        noticed = host.process.poll() is not None
        host.process.kill()
        host.process.wait()
        host.start()
        if not noticed:
            raise Missed

    async def _supervisors(self, cell: str) -> list[int]:
        """Those of a cell, once a step has just begun there."""
        deadline = time.monotonic() + AIM_SECONDS
        with open(self._effects, "rb") as effects:
            effects.seek(0, os.SEEK_END)
            while f'"{cell}"'.encode() not in effects.read() and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
        process = self._hosts[cell].process
        return children(process.pid) if process.poll() is None else []

    @asynccontextmanager
    async def _full(self, name: str) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            filling = group.create_task(self._hosts.layout.disks[name].keep_full())
            await asyncio.sleep(0)  # It first waits when the disk is full.
            yield
            filling.cancel()

    async def _cut(self, ways: Sequence[tuple[str, ...]], seconds: float) -> None:
        for way in ways:
            self._network.cut(*way)
        await asyncio.sleep(seconds)
        for way in ways:
            self._network.mend(*way)


def _kill(processes: Sequence[int]) -> None:
    if not processes:
        raise Missed
    for pid in processes:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
