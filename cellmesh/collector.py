"""The garbage collector's thresholds, for a process that has a cell."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

THRESHOLDS = (10_000, 2, 2)
"""A commit of fifty runs holds more young objects than Python allows by default, and collecting them took a
twelfth of each step. The older generations are collected about as often as before, so no garbage piles up."""
PYTHONS_OWN = (700, 2_000)


@contextmanager
def roomy() -> Iterator[None]:
    """A threshold that the program has set itself is left alone."""
    before = gc.get_threshold()
    if before[0] in PYTHONS_OWN:
        gc.set_threshold(*THRESHOLDS)
    try:
        yield
    finally:
        if before[0] in PYTHONS_OWN and gc.get_threshold()[0] == THRESHOLDS[0]:
            gc.set_threshold(*before)
