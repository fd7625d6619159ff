"""What the parts of one run's driver share."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol

from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.driver.appends import Appender
from cellmesh.coordinator.driver.storage import Storage
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.coordinator.plans import Plan
from cellmesh.journal.records import Record
from cellmesh.journal.store.contract import Write


class Desk(Protocol):
    storage: Storage
    run: Run
    plan: Plan
    summary: Summary
    appender: Appender

    def soon(self, call: Callable[[], object]) -> None:
        """Have the driver make a call while the core is at rest, which is when `apply` may be used."""

    def apply(self, record: Record, writes: Sequence[Write] = ()) -> bool:
        """Give the core a record. If it is accepted, the writes land in the commit that journals it."""

    def durably(self, call: Callable[[], object]) -> None:
        """Make a call once all that is decided so far is durable, and only while the lease holds."""

    def spawn(self, errand: Coroutine[Any, Any, None]) -> None:
        """Run a task that keeps the run from parking and ends with the driver."""

    def now(self) -> int: ...
