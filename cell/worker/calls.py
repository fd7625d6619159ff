"""One call in this process, on a thread or an event loop. A worker and a cell both make theirs this way."""

from __future__ import annotations

import contextvars
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable
from enum import Enum
from types import CoroutineType
from typing import TYPE_CHECKING

from cellmesh.cell.worker import leftovers, trace_context
from cellmesh.dsl.values import decode
from cellmesh.executors.functions.failures import Failure
from cellmesh.executors.ports import Heartbeat, Rejected

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Task

    from cellmesh.executors.functions.hosting import Skill
    from cellmesh.executors.ports import Context, Note

loading = threading.Event()
"""Set while this process is a worker that imports its skills and opens their lifespans."""


class Unbegun(Enum):
    """The outcome of a call that was stopped before it began. Any other is JSON or a `Failure`."""

    UNBEGUN = "unbegun"


class _Cancelled(threading.Event):
    watched = False

    def is_set(self) -> bool:
        self.watched = True
        return super().is_set()

    def wait(self, timeout: float | None = None) -> bool:
        self.watched = True
        return super().wait(timeout)


class Call:
    """A subclass says what its context is, where its loop is, and who hears of its notes and its end."""

    seconds = math.inf
    """How long it took, once it has ended."""

    def __init__(
        self,
        variables: contextvars.Context,
        traceparent: str | None,
        package: str | None = None,
    ) -> None:
        self.stopped = False
        self._pid = os.getpid()
        self.variables = variables.copy()
        self._task: Task[None] | None = None
        self._awaiting = False
        self.leftovers = leftovers.Leftovers(package)
        self.variables.run(leftovers.current.set, self.leftovers)
        if traceparent is not None:
            self.variables.run(trace_context.attach, traceparent)

    @property
    def cancelled(self) -> _Cancelled:
        """Made on demand, since few calls need one. Threads that ask at once get the same."""
        own: dict[str, _Cancelled] = vars(self)
        return own.get("_cancelled") or own.setdefault("_cancelled", _Cancelled())

    def context(self) -> Context:
        raise NotImplementedError

    def loop(self) -> AbstractEventLoop:
        raise NotImplementedError

    def ended(self, outcome: object) -> None:
        """Called once, on the call's thread or loop."""
        raise NotImplementedError

    def noted(self, note: Note) -> None:
        raise NotImplementedError

    def note(self, note: Note) -> None:
        if os.getpid() == self._pid:
            self.noted(note)
        elif isinstance(note, Heartbeat):
            raise Rejected(
                "heartbeat() was called in a process that the skill forked, which cannot reach the cell: "
                "call it in the skill itself, for example as each result of the pool arrives"
            )

    def may_begin(self) -> bool:
        return not self.stopped

    def lingers(self, outcome: object) -> bool:
        """Whether it has failed or was stopped, and has left something running that must end first."""
        if (self.stopped or isinstance(outcome, Failure)) and self.leftovers.running():
            self.leftovers.cancel()
            return True
        self.leftovers.close()
        return False

    def run(self, skill: Skill, arguments: bytes) -> None:
        """Call a sync skill on this thread."""
        if not self.may_begin():
            self.ended(Unbegun.UNBEGUN)
            return
        self.leftovers.private.add(threading.current_thread())
        began = time.monotonic()
        outcome = self.variables.run(skill.call, decode(arguments), self.context)
        self.seconds = time.monotonic() - began
        if type(outcome) is CoroutineType:  # An async skill behind a plain wrapper.
            self.loop().call_soon_threadsafe(self.spawn, lambda: outcome, True)
        else:
            del self.variables  # They refer to this call, and a cycle would keep its arguments in memory.
            self.ended(outcome)

    def spawn(self, work: Callable[[], Awaitable[object]], begun: bool = False) -> None:
        """On the loop. `work` must not raise."""
        self._task = self.variables.run(self.loop().create_task, self._drive(work, begun))
        del self.variables

    def stop(self) -> bool:
        """From any thread. False if the call is not likely to notice."""
        self.stopped = True
        self.cancelled.set()
        if self._task is not None:
            self.loop().call_soon_threadsafe(self._cancel)
        return self._task is not None or self.cancelled.watched

    def _cancel(self) -> None:
        if self._awaiting and self._task is not None:
            self._task.cancel()

    async def _drive(self, work: Callable[[], Awaitable[object]], begun: bool) -> None:
        if not (begun or self.may_begin()):
            self.ended(Unbegun.UNBEGUN)
            return
        self._awaiting = True
        self.leftovers.private.add(self._task)
        if self.stopped:
            self._cancel()
        began = time.monotonic() - (self.seconds if begun else 0)
        outcome = await work()
        self._awaiting, self.seconds = False, time.monotonic() - began
        self.ended(outcome)
        if self.leftovers.over:
            self._task = None  # It holds the variables.
