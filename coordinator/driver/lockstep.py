"""Running the drivers that are ready together, one stage at a time.

Every run reaches its commit before any commit is sent, so they can share one. And the code of a stage stays
in the processor's caches. The event loop would give that order too, but a pass of it costs more than a switch
here, which a lone run would pay several times in each step.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Generator
from contextvars import Context, copy_context
from functools import partial
from types import NoneType, coroutine
from typing import Any, TypeAlias


class Lockstep:
    """Resumes the drivers of one cell in turn, within one callback of the loop, until none is ready."""

    def __init__(self) -> None:
        self.loop, self._context = asyncio.get_running_loop(), copy_context()
        self.ready: deque[Callable[[], object]] = deque()
        self._due = False

    def add(self, call: Callable[[], object]) -> None:
        """Call it after those that are ready now."""
        self.ready.append(call)
        if not self._due:
            self._due = True
            self.loop.call_soon(self._run, context=self._context)

    def run(self, first: Callable[[], object]) -> None:
        """From a callback of the loop: call it, and resume those that it wakes without a further pass."""
        self.ready.append(first)
        if not self._due:
            self._due = True
            self._run()

    def _run(self) -> None:
        ready = self.ready
        try:
            while ready:
                ready.popleft()()
        finally:
            self._due = bool(ready)
            if ready:  # A KeyboardInterrupt has come through a task.
                self.loop.call_soon(self._run, context=self._context)


class Place:
    """Where the task of one driver waits. To the task it is a future, which the `Lockstep` completes."""

    result = NoneType

    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep, self._loop = lockstep, lockstep.loop
        self.resume: Callable[[], object] | None = None
        """Set while the task waits."""
        self._asyncio_future_blocking = False

    @coroutine
    def sleep(self) -> Generator[Any, None, None]:
        self._asyncio_future_blocking = True
        yield self

    def wake(self) -> None:
        if (resume := self.resume) is not None:
            self.resume = None
            self._lockstep.add(resume)

    def add_done_callback(self, resume: Callable[["Place"], object], *, context: Context) -> None:
        self.resume = partial(context.run, resume, self)

    def cancel(self, msg: object = None) -> bool:
        """False makes the task raise `CancelledError` itself when it is resumed."""
        self.wake()
        return False


Stages: TypeAlias = Generator[Place | None, None, None]
"""It yields None to let the others that are ready catch up, or a place to wait there until that is woken."""


class Stager:
    """Runs stages for a task, which sleeps meanwhile. To resume a task costs as much as a short stage."""

    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep, self._place = lockstep, Place(lockstep)
        self._stages: Stages | None = None
        self._errors: list[BaseException] = []

    async def run(self, stages: Stages) -> None:
        """Raises what they raise. If the task is cancelled, they go no further."""
        self._stages = stages
        self._lockstep.add(self._go_on)
        try:
            await self._place.sleep()
        finally:
            self._stages = None
        if self._errors:
            raise self._errors.pop()

    def _go_on(self) -> None:
        if (stages := self._stages) is None or self._place.resume is None:
            return
        ready = self._lockstep.ready
        try:
            for place in stages:
                if place is not None:
                    place.resume = self._go_on
                    return
                if ready:
                    ready.append(self._go_on)
                    return
        except BaseException as error:
            self._errors.append(error)
        self._place.wake()
