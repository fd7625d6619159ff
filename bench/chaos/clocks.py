"""Wall clocks that are off. Each cell's offset is in a file, which the run changes while the cell reads it.

Only `time.time_ns` is changed, from which cellmesh takes the time. gRPC passes wall-clock deadlines from
Python to C and on to the kernel, so if any of them had another time it would fail as on no real machine.
"""

import mmap
import time
from pathlib import Path

OFF_SECONDS = 10
"""How far a clock is from the true time as a rule, either way."""
FAR_BEHIND_SECONDS = -72
"""Over a minute from every other cell, which then refuses its messages."""

true_ns = time.time_ns


class Clock:
    def __init__(self, file: Path) -> None:
        with file.open("a+b") as opened:
            opened.truncate(8)
            self._nanoseconds = memoryview(mmap.mmap(opened.fileno(), 8)).cast("q")

    @property
    def offset(self) -> float:
        return self._nanoseconds[0] / 1e9

    @offset.setter
    def offset(self, seconds: float) -> None:
        self._nanoseconds[0] = round(seconds * 1e9)

    def adopt(self) -> None:
        """Make it this process's."""
        time.time_ns = lambda: true_ns() + self._nanoseconds[0]
