"""The wall clock, and the clock by which one mesh's runs go. Both count milliseconds since 1970."""

import heapq
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cellmesh.coordinator.core.ids import run_id


def now() -> int:
    """For what a test must not move: credentials, certificates, peers, retention and rate limits."""
    return time.time_ns() // 1_000_000


class Clock:
    """The time of entries, messages, deadlines and schedules."""

    def now(self) -> int:
        return now()

    def run_id(self, started: int) -> str:
        return run_id(started, os.urandom(10))


class MovedClock(Clock):
    """A test's clock, which stands still until it is moved. Every run that goes by it is marked so."""

    def __init__(self, start: int) -> None:
        self.time = start
        self.idle: set[int] = set()
        self.busy: set[int] = set()
        """The sleepers that wait for nothing but time or mail, and those that wait for work to end."""
        self._numbers = itertools.count()
        self._alarms: list[tuple[int, int, Callable[[], None]]] = []
        """A heap, which keeps those of earlier sleeps until they come to its top or outnumber the rest."""

    def now(self) -> int:
        return self.time

    def run_id(self, started: int) -> str:
        """Many runs start at one instant, and must still be listed in order."""
        return run_id(started, next(self._numbers).to_bytes(4) + os.urandom(6))

    @contextmanager
    def sleeping(self, wake: Callable[[], None], until: int | None, *, idle: bool) -> Iterator[None]:
        sleeper, group = next(self._numbers), self.idle if idle else self.busy
        group.add(sleeper)
        if len(self._alarms) > 2 * (len(self.idle) + len(self.busy)):
            self._alarms = sorted(alarm for alarm in self._alarms if self._sleeps(alarm[1]))
        if until is not None:
            heapq.heappush(self._alarms, (until, sleeper, wake))
        try:
            yield
        finally:
            group.discard(sleeper)

    def next_alarm(self) -> int | None:
        while self._alarms and not self._sleeps(self._alarms[0][1]):
            heapq.heappop(self._alarms)
        return self._alarms[0][0] if self._alarms else None

    def move(self, to: int) -> None:
        """Never back. It wakes those whose time has come."""
        self.time = max(self.time, to)
        while (due := self.next_alarm()) is not None and due <= self.time:
            _, sleeper, wake = heapq.heappop(self._alarms)
            self.idle.discard(sleeper)
            wake()

    def _sleeps(self, sleeper: int) -> bool:
        return sleeper in self.idle or sleeper in self.busy
