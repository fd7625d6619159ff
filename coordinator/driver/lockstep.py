"""Running the drivers that are ready together, one stage at a time.

The code between one commit and the next does not fit the processor's caches and branch predictor, and that of
one stage does. So the same work takes less time if every run finishes a stage before any begins the next.
Yielding to the event loop would give that order too, but costs more than a switch here.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Generator
from contextvars import Context, copy_context
from types import coroutine
from typing import Any


class Lockstep:
    """Resumes the drivers of one cell in turn, within one callback of the loop, until none is ready."""

    def __init__(self) -> None:
        self.loop, self._context = asyncio.get_running_loop(), copy_context()
        self.ready: deque[Place] = deque()
        self._due = False

    def add(self, place: "Place") -> None:
        self.ready.append(place)
        if not self._due:
            self._due = True
            self.loop.call_soon(self._run, context=self._context)

    def _run(self) -> None:
        try:
            while self.ready:
                place = self.ready.popleft()
                context, resume = place.waiters.pop()
                context.run(resume, place)
        finally:
            self._due = bool(self.ready)
            if self._due:  # A KeyboardInterrupt has come through a task.
                self.loop.call_soon(self._run, context=self._context)


class Place:
    """Where the task of one driver waits. To the task it is a future, which the `Lockstep` completes."""

    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep, self._ready = lockstep, lockstep.ready
        self.waiters: list[tuple[Context, Callable[[Place], object]]] = []
        self.asleep = False
        self._asyncio_future_blocking = False

    @coroutine
    def next_stage(self) -> Generator[Any, None, None]:
        """Let the other drivers that are ready catch up, if there are any."""
        if self._ready:
            self._ready.append(self)
            self._asyncio_future_blocking = True
            yield self

    @coroutine
    def sleep(self) -> Generator[Any, None, None]:
        self.asleep = self._asyncio_future_blocking = True
        yield self

    @coroutine
    def join(self) -> Generator[Any, None, None]:
        """Go on together with the drivers that become ready in this pass of the loop."""
        self._lockstep.add(self)
        self._asyncio_future_blocking = True
        yield self

    def wake(self) -> None:
        if self.asleep:
            self.asleep = False
            self._lockstep.add(self)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._lockstep.loop

    def add_done_callback(self, resume: Callable[["Place"], object], *, context: Context) -> None:
        self.waiters.append((context, resume))

    def result(self) -> None:
        pass

    def cancel(self, msg: object = None) -> bool:
        """False makes the task raise `CancelledError` itself when it is resumed."""
        self.wake()
        return False
