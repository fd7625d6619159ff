"""What breaks and when. Faults of cells follow one another, as do faults of etcd, and the two overlap."""

import asyncio
import itertools
import math
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from random import Random

from msgspec import Struct

from bench.chaos.evidence import Fault
from bench.chaos.hosts import CELLS, LEASE_SECONDS, MEMBERS, STEADY, Hosts
from bench.chaos.network import Network
from cellmesh.coordinator.runs import clock

FREEZE_A_CELL = "freeze a cell"
ANY_LENGTH = 0.5, 2.5 * LEASE_SECONDS
PAST_A_LEASE = 1.5 * LEASE_SECONDS, 2.5 * LEASE_SECONDS


class Blow(Struct, frozen=True):
    """One planned fault. It takes its victims from the front of `cells` and `members`."""

    kind: str
    at: float
    seconds: float
    cells: Sequence[str]
    members: Sequence[str]


class Breaker:
    def __init__(self, hosts: Hosts, network: Network) -> None:
        self._hosts, self._network = hosts, network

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

    async def strike(self, blows: Sequence[Blow], note: Callable[[Fault], None]) -> None:
        """A fault that is late, because the one before it was slow to end, is still dealt."""
        zero = time.monotonic()
        for blow in blows:
            await asyncio.sleep(zero + blow.at - time.monotonic())
            kind, members = KINDS[blow.kind], list(blow.members)
            for name in CELLS if blow.kind in OF_CELLS else MEMBERS:
                self._hosts[name].revive()
            if blow.kind in OF_ETCD:
                members.sort(key=(await self._hosts.leader()).__ne__)
            victims, began = kind.victims(list(blow.cells), members), clock.now()
            await kind.act(self, victims, blow.seconds)
            note(Fault(blow.kind, victims, began, clock.now()))

    async def _cut(self, ways: Sequence[tuple[str, ...]], seconds: float) -> None:
        for way in ways:
            self._network.cut(*way)
        await asyncio.sleep(seconds)
        for way in ways:
            self._network.mend(*way)


class Kind(Struct, frozen=True):
    act: Callable[[Breaker, Sequence[str], float], Awaitable[None]]
    victims: Callable[[list[str], list[str]], list[str]]
    """Of the cells and the members. For a fault of etcd, the leader is the first member."""
    seconds: tuple[float, float] = ANY_LENGTH


def _mortal(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell != STEADY]


OF_CELLS = {
    "kill -9 a cell": Kind(Breaker.kill, lambda cells, _: _mortal(cells)[:1], (0, 4)),
    "kill -9 two cells": Kind(Breaker.kill, lambda cells, _: _mortal(cells), (0, 2)),
    "SIGTERM a cell": Kind(Breaker.terminate, lambda cells, _: _mortal(cells)[:1], (0, 2)),
    FREEZE_A_CELL: Kind(Breaker.freeze, lambda cells, _: cells[:1]),
    "cut a cell from etcd": Kind(Breaker.isolate, lambda cells, members: [cells[0], *members]),
    "cut a cell from two members": Kind(Breaker.isolate, lambda cells, members: [cells[0], *members[:2]]),
    "drop etcd's answers to a cell": Kind(Breaker.deafen, lambda cells, members: [cells[0], *members]),
    "cut a cell from its peers": Kind(Breaker.isolate, lambda cells, _: cells, (3, 10)),
}
OF_ETCD = {
    "kill -9 the leader": Kind(Breaker.kill, lambda _, members: members[:1]),
    "kill -9 a follower": Kind(Breaker.kill, lambda _, members: members[1:2]),
    "freeze the leader": Kind(Breaker.freeze, lambda _, members: members[:1]),
    "freeze a follower": Kind(Breaker.freeze, lambda _, members: members[1:2]),
    "cut the leader from its followers": Kind(Breaker.isolate, lambda _, members: members),
    "cut a follower from the others": Kind(Breaker.isolate, lambda _, members: members[::-1]),
    "lose quorum: kill -9 two members": Kind(Breaker.kill, lambda _, members: members[:2], PAST_A_LEASE),
    "lose quorum: cut all members apart": Kind(Breaker.scatter, lambda _, members: members, PAST_A_LEASE),
}
KINDS = OF_CELLS | OF_ETCD


def plan(seed: int, seconds: float) -> tuple[list[Blow], list[Blow]]:
    """A fault of a cell every 12 s and one of etcd every 24 s: 225 in 30 minutes."""
    chance = Random(seed)
    return list(_series(chance, OF_CELLS, seconds, 12)), list(_series(chance, OF_ETCD, seconds, 24))


def _series(chance: Random, kinds: dict[str, Kind], seconds: float, every: float) -> Iterator[Blow]:
    """Kinds are dealt from a shuffled deck, so none is left out by luck."""
    deck: list[str] = []
    for slot in range(math.ceil(seconds / every)):
        deck = deck or chance.sample(list(kinds), len(kinds))
        kind = deck.pop()
        lasts = chance.uniform(*kinds[kind].seconds)
        at = slot * every + chance.uniform(0, every - lasts)
        yield Blow(kind, at, lasts, chance.sample(CELLS, len(CELLS)), chance.sample(MEMBERS, len(MEMBERS)))
