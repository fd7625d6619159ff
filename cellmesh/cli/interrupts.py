"""Ctrl-C and SIGTERM: stop in good order if that is quick, and stop anyway if it is not."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable

GRACE_SECONDS = 4.0


class Interrupts:
    """The handlers stay until the process ends, since closing the workers can also hold up its exit."""

    def __init__(self, on_exit: Callable[[], object]) -> None:
        """`on_exit` is called once before the exit."""
        self.status = 0
        """What to exit with, once a signal has come."""
        self.received = asyncio.Event()
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._said = False
        # Not the loop's own handlers, which would never run while something blocks the loop.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def report_exit(self) -> None:
        with self._lock:
            if not self._said:
                self._said = True
                self._on_exit()

    def _handle(self, number: int, _frame: object) -> None:
        repeated, self.status = self.status != 0, 128 + number
        if not (repeated or self._loop.is_closed()):
            self._loop.call_soon_threadsafe(self.received.set)
        timer = threading.Timer(0 if repeated else GRACE_SECONDS, self._force)
        timer.daemon = True
        timer.start()

    def _force(self) -> None:
        """As safe as a crash: whatever was committed stays, and the rest is done again."""
        try:
            self.report_exit()
        finally:
            os._exit(self.status)
