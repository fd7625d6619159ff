"""In a worker: how much work a call was, which is little if it only waited. It guides placement."""

import os
import sys
import time
from typing import TypeAlias

NEGLIGIBLE_SECONDS = 0.00025
"""A shorter call is not worth a look at the processor time."""
WAITING_WEIGHT = 1 / 64
"""Waiting counts a little, since a call may wait for a server or a disk of the same machine."""

Reading: TypeAlias = tuple[float, int]
"""The processor time of this process, and how many times a call has begun or ended in it."""


def reading(begun: int, running: int) -> Reading:
    return time.process_time(), 2 * begun - running


def effort(seconds: float, before: Reading, begun: int, running: int) -> float:
    """Of a call that took `seconds`: the process's time meanwhile, for each call that came and went.

    Its thread's time would miss what pools and native libraries do for it. Another process's cannot be seen.
    """
    if seconds < NEGLIGIBLE_SECONDS or _may_have_children():
        return seconds
    used, events = reading(begun, running)
    share = (used - before[0]) / max((events - before[1]) / 2, 1)
    return max(min(share, seconds), seconds * WAITING_WEIGHT)


def _may_have_children() -> bool:
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True
