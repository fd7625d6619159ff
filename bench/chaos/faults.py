"""What breaks and when. The faults of one series follow one another, and the four series overlap."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from random import Random

from msgspec import Struct

from bench.chaos.breaker import Breaker, Missed
from bench.chaos.clocks import OFF_SECONDS
from bench.chaos.evidence import Fault
from bench.chaos.hosts import Hosts
from bench.chaos.layout import CELLS, CRAMPED, LEASE_SECONDS, MEMBERS, S3, STEADY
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
    "fill a cell's disk": Kind(Breaker.fill, lambda cells, _: cells[:1], (6, 10)),
    "restart a cell on a full disk": Kind(
        Breaker.restart_when_full, lambda cells, _: _mortal(cells)[:1], (6, 10)
    ),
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
    "fill a member's disk": Kind(Breaker.fill_member, lambda *_: [CRAMPED], (4, 8)),
}
OF_WORKERS_AND_CLOCKS = {
    "kill -9 a cell's workers": Kind(Breaker.kill_workers, lambda cells, _: cells[:1], (0, 0)),
    "kill -9 their supervisors": Kind(Breaker.kill_supervisors, lambda cells, _: cells[:1], (0, 0)),
    "jump a cell's clock": Kind(Breaker.jump, lambda cells, _: cells[:1], (2, OFF_SECONDS)),
    "put a cell's clock over a minute back": Kind(Breaker.put_far_behind, lambda cells, _: cells[:1]),
}
OF_BLOBS = {
    "kill -9 the blob store": Kind(Breaker.kill, lambda *_: [S3]),
    "freeze the blob store": Kind(Breaker.freeze, lambda *_: [S3], (3, 12)),
    "cut all cells from the blob store": Kind(Breaker.isolate, lambda cells, _: [S3, *cells], (3, 12)),
    "drop the blob store's answers to a cell": Kind(Breaker.deafen, lambda cells, _: [cells[0], S3], (3, 12)),
}
SERIES = (OF_CELLS, 12), (OF_ETCD, 24), (OF_WORKERS_AND_CLOCKS, 20), (OF_BLOBS, 45)
"""Each with the seconds from one fault to the next: 355 in 30 minutes."""
KINDS = {name: kind for kinds, _ in SERIES for name, kind in kinds.items()}


def plan(seed: int, seconds: float, pace: float = 1) -> list[list[Blow]]:
    chance = Random(seed)
    return [list(_series(chance, kinds, seconds, every / pace)) for kinds, every in SERIES]


def _series(chance: Random, kinds: dict[str, Kind], seconds: float, every: float) -> Iterator[Blow]:
    """Kinds are dealt from a shuffled deck, so none is left out by luck."""
    deck: list[str] = []
    for slot in range(math.ceil(seconds / every)):
        deck = deck or chance.sample(list(kinds), len(kinds))
        kind = deck.pop()
        lasts = chance.uniform(*kinds[kind].seconds)
        at = slot * every + chance.uniform(0, max(every - lasts, 0))
        yield Blow(kind, at, lasts, chance.sample(CELLS, len(CELLS)), chance.sample(MEMBERS, len(MEMBERS)))


async def strike(
    breaker: Breaker, hosts: Hosts, blows: Sequence[Blow], note: Callable[[Fault], None]
) -> None:
    """One series. A fault that is late, because the one before it was slow to end, is still dealt."""
    zero = time.monotonic()
    for blow in blows:
        await asyncio.sleep(zero + blow.at - time.monotonic())
        kind, members = KINDS[blow.kind], list(blow.members)
        for kinds, names in (OF_CELLS, CELLS), (OF_ETCD, MEMBERS), (OF_BLOBS, [S3]):
            for name in names if blow.kind in kinds else ():
                hosts[name].revive()
        if blow.kind in OF_ETCD:
            members.sort(key=(await hosts.leader()).__ne__)
        elif blow.kind in OF_BLOBS:
            await hosts.blob_store()
        victims, began = kind.victims(list(blow.cells), members), clock.now()
        with suppress(Missed):
            await kind.act(breaker, victims, blow.seconds)
            note(Fault(blow.kind, victims, began, clock.now()))
