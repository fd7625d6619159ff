"""Exponential backoff, for every loop that retries or polls the store."""

from collections.abc import Iterator

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 1.0


def backoff(first: float = FIRST_PAUSE, longest: float = LONGEST_PAUSE) -> Iterator[float]:
    """Pauses in seconds, without end: `first`, then twice as long each time, up to `longest`.

    The defaults suit a store that is unavailable. There is no jitter, so a simulated seed repeats exactly.
    """
    while True:
        yield first
        first = min(2 * first, longest)
