"""Threads for sync skills. They are daemons, so a skill that hangs cannot keep its process alive.

Waking a thread costs more than a short skill does. So only one thread is woken at a time, and it wakes the
next only if calls are still waiting when it starts one: short skills share a thread, and no call ever
waits behind one that blocks.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from cellmesh.executors.ports import Transient

MAX_THREADS = 2048
"""Slots bound the skills that are wanted. This also bounds those that timed out and never returned."""

Ended = Callable[[object, BaseException | None], None]
"""Given what a call returned and what it raised, on the event loop."""


class Threads:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls: deque[tuple[Callable[[], object], Ended]] = deque()
        self._endings: deque[tuple[Ended, object, BaseException | None]] = deque()
        self._alarms: SimpleQueue[bool] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0
        self._waking = False
        self._delivering = False
        self._closed = False
        self._busy = 0

    def submit(self, call: Callable[[], object], ended: Ended) -> None:
        self._loop = loop = asyncio.get_running_loop()
        if self._busy == MAX_THREADS:
            full = Transient(f"all {MAX_THREADS} threads of this cell are in skills that have not returned")
            loop.call_soon(ended, None, full)
            return
        self._busy += 1
        self._calls.append((call, ended))
        if len(self._calls) == 1:
            loop.call_soon(self._wake_one)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for _ in range(self._idle):
                self._alarms.put(False)

    def _wake_one(self) -> None:
        with self._lock:
            if self._waking or not self._calls:
                return
            self._waking = True
            if self._idle:
                self._idle -= 1
                self._alarms.put(True)
                return
        threading.Thread(target=self._serve, name="cellmesh-skill", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._waking = False
            while self._run_one():
                pass
            with self._lock:
                if self._closed:
                    return
                self._idle += 1
            if not self._alarms.get():
                return

    def _run_one(self) -> bool:
        try:
            call, ended = self._calls.popleft()
        except IndexError:
            return False
        if self._calls and not self._waking:
            self._wake_one()
        try:
            self._endings.append((ended, call(), None))
        except BaseException as error:
            self._endings.append((ended, None, error))
        if not self._delivering and self._loop is not None:
            self._delivering = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._deliver)
        return True

    def _deliver(self) -> None:
        self._delivering = False
        while self._endings:
            ended, value, error = self._endings.popleft()
            self._busy -= 1
            ended(value, error)
