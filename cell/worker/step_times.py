"""Which steps are brief: less work than handing them to another cell would be."""

import math
import time

BRIEF_SECONDS = 0.004
"""About what it costs the two cells to hand off one step by itself."""
BATCH_SECONDS = 0.1
"""How much brief work a cell is given before the next gets any."""
WEIGHT = 1 / 16
"""Of the latest attempt in the mean, or its equal share while there have been fewer than 16."""
SHORTEST_SECONDS = 0.00001
LONGEST_SECONDS = 1.0
"""A longer attempt counts as this, so that it is forgotten after about 90 empty ones."""
OVERDUE_SECONDS = 1.0
RECENT_SECONDS = 2.0
"""Completed attempts are counted in periods of this length, and forgotten when the next has ended."""
GROWTH = 2
"""A burst is more attempts under way than this many for each that has just completed."""


class StepTimes:
    """Of one node's attempts, as its coordinator has seen them."""

    __slots__ = ("_completed", "_earlier", "_mean", "_period", "_placed", "_timed")

    def __init__(self) -> None:
        self._mean, self._timed = LONGEST_SECONDS, 0
        self._period = self._completed = self._earlier = 0
        self._placed: dict[object, float] = {}
        """The attempts that have a slot, the oldest first."""

    @property
    def batch(self) -> int:
        """How many belong together on a cell: a power of two, so that few rankings are kept. 1 unless brief.

        Hours of work must not gather on one cell on the strength of old times. So an overdue attempt
        counts at once, and in a burst a batch has no more than have just completed.
        """
        now = time.monotonic()
        if self._mean >= BRIEF_SECONDS or now - next(iter(self._placed.values()), now) >= OVERDUE_SECONDS:
            return 1
        fitting = BATCH_SECONDS / self._mean
        self._turn(now)
        if len(self._placed) > GROWTH * (completed := self._completed + self._earlier):
            fitting = min(fitting, completed)
        return 1 << int(math.log2(max(fitting, 1)))

    def placed(self, attempt: object) -> None:
        self._placed[attempt] = time.monotonic()

    def completed(self, seconds: float) -> None:
        self._turn(time.monotonic())
        self._completed += 1
        self._timed += 1
        seconds = max(SHORTEST_SECONDS, min(LONGEST_SECONDS, seconds))
        self._mean += max(WEIGHT, 1 / self._timed) * (seconds - self._mean)

    def forget(self, attempt: object) -> None:
        self._placed.pop(attempt, None)

    def _turn(self, now: float) -> None:
        """A count that only decayed would let thousands of attempts vouch for a burst long after them."""
        if (period := int(now / RECENT_SECONDS)) != self._period:
            self._earlier = self._completed if period == self._period + 1 else 0
            self._period, self._completed = period, 0
