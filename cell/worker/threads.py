"""Threads for sync skills. They are daemons, so a skill that hangs cannot keep its process alive.

Waking a thread costs more than a short skill does. So only one thread is woken at a time, and it wakes the
next only if tasks are still waiting when it starts one: short skills share a thread, and no task ever
waits behind one that blocks.
"""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

NAME = "cellmesh-skill"


class Threads:
    def __init__(self) -> None:
        self.tasks: deque[Callable[[], object]] = deque()
        """After adding some, call `wake`, unless it is one of these threads that adds them."""
        self._lock = threading.Lock()
        self._idle: list[SimpleQueue[bool]] = []
        """What each idle thread waits on. On a shared queue, one that is woken would wake another too."""
        self._waking = False
        self._closed = False

    def wake(self) -> None:
        with self._lock:
            if self._waking or not self.tasks:
                return
            self._waking = True
            if self._idle:
                self._idle.pop().put(True)
                return
        try:
            threading.Thread(target=self._serve, name=NAME, daemon=True).start()
        except RuntimeError:  # The system allows no more, so the task waits for one that is busy.
            self._waking = False

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for alarm in self._idle:
                alarm.put(False)

    def _serve(self) -> None:
        alarm: SimpleQueue[bool] = SimpleQueue()
        while True:
            self._waking = False
            while self._run_one():
                pass
            with self._lock:
                if self._closed:
                    return
                self._idle.append(alarm)
            if not alarm.get():
                return

    def _run_one(self) -> bool:
        try:
            task = self.tasks.popleft()
        except IndexError:
            return False
        if self.tasks and not self._waking:
            self.wake()
        task()
        return True
