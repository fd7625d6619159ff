"""What the parts of one run's driver share: the run, its journal, and the order in which they act."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVarTuple

from msgspec import Struct

from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.driver.appender import Appender
from cellmesh.coordinator.driver.lockstep import Lockstep, Place
from cellmesh.coordinator.plans import Plan
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.records import Record
from cellmesh.journal.store.contract import Write

_Ts = TypeVarTuple("_Ts")


class Agenda:
    """Calls that wait for the core to be at rest or for a commit, and the tasks that keep a run awake."""

    def __init__(self, lockstep: Lockstep) -> None:
        self.place = Place(lockstep)
        self.calls: deque[tuple[int, Callable[..., object], tuple[object, ...]]] = deque()
        """Each with the value of `written` when it came."""
        self.written = 0
        """The journal's time in the latest commit that was begun."""
        self.when_durable: list[tuple[Callable[..., object], tuple[object, ...]]] = []
        self.tasks: set[asyncio.Task[None]] = set()
        self._loop = lockstep.loop
        self._timed_out = False

    def soon(self, call: Callable[[*_Ts], object], *arguments: *_Ts) -> None:
        """Make a call while the core is at rest, which is when a record may be applied."""
        self.calls.append((self.written, call, arguments))
        if self.place.resume is not None:
            self.place.wake()

    def durably(self, call: Callable[[*_Ts], object], *arguments: *_Ts) -> None:
        """Make a call once all that is decided so far is durable, and only while the lease holds."""
        self.when_durable.append((call, arguments))

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a task that keeps the run from parking and ends with the driver."""
        task = self._loop.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(lambda _: self.soon(self._reap, task))

    def wake(self) -> None:
        self.place.wake()

    async def sleep(self, seconds: float | None) -> bool:
        """True if `wake` ends it first."""
        self._timed_out = False
        timer = None if seconds is None else self._loop.call_later(seconds, self._time_out)
        try:
            await self.place.sleep()
        finally:
            if timer is not None:
                timer.cancel()
        return not self._timed_out

    def _time_out(self) -> None:
        self._timed_out = self.place.resume is not None
        self.place.wake()

    def _reap(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        task.result()


class Apply(Protocol):
    def __call__(self, record: Record, writes: Sequence[Write] = ()) -> bool:
        """Give the core a record. If it is accepted, the writes land in the commit that journals it."""


class RunContext(Struct):
    storage: Storage
    run: Run
    summary: Summary
    """As it was when this coordinator took the run, so only for what never changes."""
    appender: Appender
    agenda: Agenda
    apply: Apply
    """Only while the run is driven."""

    @property
    def plan(self) -> Plan:
        return self.run.plan

    def now(self) -> int:
        return max(self.storage.clock.now(), self.run.now)
