"""The store's record of one limit: who holds its permits, the calls of the last period, and who waits.

Each limit has one key, which coordinators change by conditional commits. It is on no lease, for the reason
that coordinator/runs/owners.py gives, and its entries name their leases instead. It is never deleted, so a
commit that arrives late cannot find it as it once was.
"""

import msgspec
from msgspec import Struct

from cellmesh.cell.sharing.fair_queue import Holdings, Party
from cellmesh.coordinator.runs import keys
from cellmesh.executors.effects.config import Limit
from cellmesh.journal.records import Path
from cellmesh.journal.store.contract import Store

USAGE = "limit/"
MAX_UNSTARTED = 256
"""Permits of one limit whose steps have not started. It bounds the record, however high the rate."""
NO_LEASE = 0


class Holder(Struct, frozen=True, order=True, array_like=True):
    """An attempt that has a permit."""

    attempt: str
    run: str
    party: Party
    lease: int
    started: bool = False
    """Until then it counts against the rate as a call that may be made at any moment."""
    orphan: bool = False
    """Its coordinator has gone. The step may be running all the same, on another cell."""


class Calls(Struct, frozen=True, order=True, array_like=True):
    """Calls that started close together. While their coordinator lives, they expire by its clock alone."""

    last: int
    count: int
    lease: int


class Waiter(Struct, array_like=True, eq=False):
    """A run that waits at one coordinator."""

    party: Party
    lease: int
    steps: int
    granted: int = 0
    """Permits that it has won, and that its coordinator has yet to take."""


class Usage(Struct):
    holders: list[Holder] = []
    calls: list[Calls] = []
    waiters: list[Waiter] = []
    """Whoever was served last is at the end."""

    def running(self) -> int:
        """Against the concurrency. During a takeover two coordinators may name the same attempt."""
        return len({holder.attempt for holder in self.holders}) + self._granted()

    def unstarted(self) -> int:
        return sum(not holder.started for holder in self.holders) + self._granted()

    def called(self) -> int:
        """Against the rate."""
        return sum(calls.count for calls in self.calls) + self.unstarted()

    def grant(self, limit: Limit) -> None:
        """Share out what is free, in the same order as slots."""
        free = MAX_UNSTARTED - self.unstarted()
        if limit.concurrency is not None:
            free = min(free, limit.concurrency - self.running())
        if limit.rate is not None:
            free = min(free, limit.rate.calls - self.called())
        held = Holdings()
        for holder in self.holders:
            held.add(holder.party)
        for waiter in self.waiters:
            held.add(waiter.party, waiter.granted)
        for _ in range(free):
            if (winner := self._next(held)) is None:
                return
            winner.granted += 1
            held.add(winner.party)

    def _next(self, held: Holdings) -> Waiter | None:
        if not (waiting := [waiter for waiter in self.waiters if waiter.granted < waiter.steps]):
            return None
        tenant = min((waiter.party[0] for waiter in waiting), key=held.of)
        winner = min((w for w in waiting if w.party[0] == tenant), key=lambda w: held.of(*w.party))
        self.waiters.sort(key=lambda w: (w.party[0] == tenant, w.party == winner.party, w is winner))
        return winner

    def _granted(self) -> int:
        return sum(waiter.granted for waiter in self.waiters)


def key(name: str) -> str:
    return USAGE + keys.tag(name)


def attempt_id(run: str, path: Path, attempt: int) -> str:
    return keys.tag(run, path, attempt)


def encode(usage: Usage) -> bytes:
    """Sorted, so that a cell which has nothing to change writes nothing."""
    return msgspec.msgpack.encode(Usage(sorted(usage.holders), sorted(usage.calls), usage.waiters))


def decode(data: bytes) -> Usage:
    """A damaged record counts as empty: each live coordinator writes its own part again."""
    try:
        return msgspec.msgpack.decode(data, type=Usage)
    except msgspec.DecodeError:
        return Usage()


async def read(store: Store, name: str) -> tuple[Usage, int]:
    """With the revision at which it was written."""
    item = await store.get(key(name))
    return (Usage(), 0) if item is None else (decode(item.value), item.modified)
