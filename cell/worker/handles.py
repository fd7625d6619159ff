"""The cells that a dispatcher gives jobs to, and the jobs that it has given them."""

from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from cellmesh.cell.sharing.fair_queue import Holdings
from cellmesh.cell.worker.members import Member
from cellmesh.cell.worker.worker import Worker
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import clock
from cellmesh.dsl.model import ERROR
from cellmesh.executors.machine import Fault, Result
from cellmesh.journal.records import Record
from cellmesh.placement.ladder import Candidate, Requirements


class Handle(Protocol):
    """A started job. The methods are those of its reservation."""

    @property
    def seconds(self) -> float:
        """How long its call took. Infinite if that is not known."""

    def stop(self) -> None: ...

    def release(self) -> None: ...

    def detach(self) -> None: ...


class WorkerHandle(Protocol):
    """A cell that this one can give jobs to."""

    @property
    def member(self) -> Member: ...

    @property
    def reachable(self) -> bool:
        """False while jobs can get there only through the store."""

    @property
    def given(self) -> int:
        """How many of this cell's jobs a peer has."""

    @property
    def held(self) -> Holdings:
        """Who has its slots."""

    def ask(self) -> None:
        """More runs wait for its slots than it was last told of."""

    def refuses(self, need: Requirements) -> bool:
        """It has turned such a job down, whatever its member record says."""

    def candidate(self, reserved: int) -> Candidate:
        """With its load as it is known here, counting jobs that have a slot there but are not started."""

    def start(self, job: Job, report: Callable[[Record], None], stopping: bool) -> Handle: ...


class LocalHandle:
    reachable = True
    given = 0

    def __init__(self, member: Member, candidate: Candidate, worker: Worker) -> None:
        self.member, self._candidate, self._worker = member, candidate, worker
        self.held = Holdings()

    def ask(self) -> None:
        pass

    def refuses(self, need: Requirements) -> bool:
        return False

    def candidate(self, reserved: int) -> Candidate:
        busy = self._worker.busy + reserved
        return replace(self._candidate, busy=busy, ours=busy)

    def start(self, job: Job, report: Callable[[Record], None], stopping: bool) -> Handle:
        return self._worker.start(job, report, stopping)


def lost(job: Job, cell: str, how: str = "was lost while it had the step") -> Record:
    """The coordinator's word that no receipt will come for an attempt."""
    result = Result(None, ERROR, Fault.LOST, f"the cell {cell} {how}")
    return closing(result, clock.now(), job.path, job.attempt, cell, unreported=True)
