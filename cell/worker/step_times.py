"""Which steps are brief: over sooner than they could be handed to another cell."""

import time

BRIEF_SECONDS = 0.0005
WEIGHT = 1 / 16
"""Of the latest attempt in the mean. A dozen empty ones make a node brief, and one of 8 ms ends that."""
LONGEST_SECONDS = 1.0
"""A longer attempt counts as this, so that it is forgotten after about 120 empty ones."""
OVERDUE_SECONDS = 1.0


class StepTimes:
    """Of one node's attempts, as its coordinator has seen them."""

    __slots__ = ("_mean", "_started")

    def __init__(self) -> None:
        self._mean = 2 * BRIEF_SECONDS
        self._started: dict[object, float] = {}
        """The attempts that are under way, the oldest first."""

    @property
    def brief(self) -> bool:
        """An attempt that is overdue counts at once, or hours of work could gather on one cell."""
        now = time.monotonic()
        return self._mean < BRIEF_SECONDS and now - next(iter(self._started.values()), now) < OVERDUE_SECONDS

    def started(self, attempt: object) -> None:
        self._started[attempt] = time.monotonic()

    def completed(self, seconds: float) -> None:
        self._mean += WEIGHT * (min(LONGEST_SECONDS, seconds) - self._mean)

    def forget(self, attempt: object) -> None:
        self._started.pop(attempt, None)
