"""Which steps are brief: less work than handing them to another cell would be."""

import math
import time

BRIEF_SECONDS = 0.001
"""About what a hand-off costs the coordinator alone."""
WEIGHT = 1 / 16
"""Of the latest attempt in the mean. A dozen empty ones make a node brief, and one of 16 ms ends that."""
LONGEST_SECONDS = 1.0
"""A longer attempt counts as this, so that it is forgotten after about 120 empty ones."""
OVERDUE_SECONDS = 1.0
RECENT_SECONDS = 3.0
"""The time constant with which completed attempts are forgotten."""


class StepTimes:
    """Of one node's attempts, as its coordinator has seen them."""

    __slots__ = ("_completed", "_completed_at", "_mean", "_placed")

    def __init__(self) -> None:
        self._mean = 2 * BRIEF_SECONDS
        self._completed = self._completed_at = 0.0
        self._placed: dict[object, float] = {}
        """The attempts that have a slot, the oldest first."""

    @property
    def brief(self) -> bool:
        """Whether the next is. Hours of work must not gather on one cell on the strength of old times.

        So an overdue attempt counts at once, and no more are brief at a time than have just completed.
        """
        now = time.monotonic()
        return (
            self._mean < BRIEF_SECONDS
            and len(self._placed) < self._recently_completed(now)
            and now - next(iter(self._placed.values()), now) < OVERDUE_SECONDS
        )

    def placed(self, attempt: object) -> None:
        self._placed[attempt] = time.monotonic()

    def completed(self, seconds: float) -> None:
        now = time.monotonic()
        self._completed, self._completed_at = self._recently_completed(now) + 1, now
        self._mean += WEIGHT * (min(LONGEST_SECONDS, seconds) - self._mean)

    def forget(self, attempt: object) -> None:
        self._placed.pop(attempt, None)

    def _recently_completed(self, now: float) -> float:
        return self._completed * math.exp((self._completed_at - now) / RECENT_SECONDS)
