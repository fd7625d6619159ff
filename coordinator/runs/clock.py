"""The wall clock, and the clock by which one mesh's runs go. Both count milliseconds since 1970."""

import itertools
import os
import time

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
    """A test's clock, which stands still until `time` is set. Every run that goes by it is marked so."""

    def __init__(self, start: int) -> None:
        self.time = start
        self._starts = itertools.count()

    def now(self) -> int:
        return self.time

    def run_id(self, started: int) -> str:
        """Many runs start at one instant, and must still be listed in order."""
        return run_id(started, next(self._starts).to_bytes(4) + os.urandom(6))
