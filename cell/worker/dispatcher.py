"""Handing out slots by the ladder, in turn, to the attempts of every run that this cell coordinates."""

import asyncio
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from cellmesh.cell.worker.members import Member
from cellmesh.cell.worker.worker import Worker
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.requests import Placed
from cellmesh.coordinator.driver.ports import Assignment, Job
from cellmesh.coordinator.runs import clock
from cellmesh.dsl.model import ERROR
from cellmesh.executors.machine import Fault, Result
from cellmesh.journal.records import Record
from cellmesh.placement.ladder import Candidate, Choice, Requirements, Rung, choose

RANKED_IN_JOURNAL = 3
KEPT_NEEDS = 10_000

log = logging.getLogger("cellmesh")


class Handle(Protocol):
    """A started job. The methods are those of its ticket."""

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

    def refuses(self, need: Requirements) -> bool:
        """It has turned such a job down, whatever its member record says."""

    def candidate(self, reserved: int) -> Candidate:
        """With its load as it is known here, counting jobs that have a seat there but are not started."""

    def start(self, job: Job, report: Callable[[Record], None], stopping: bool) -> Handle: ...


class LocalHandle:
    reachable = True
    given = 0

    def __init__(self, member: Member, candidate: Candidate, worker: Worker) -> None:
        self.member, self._candidate, self._worker = member, candidate, worker

    def refuses(self, need: Requirements) -> bool:
        return False

    def candidate(self, reserved: int) -> Candidate:
        return replace(self._candidate, busy=self._worker.busy + reserved)

    def start(self, job: Job, report: Callable[[Record], None], stopping: bool) -> Handle:
        return self._worker.start(job, report, stopping)


def lost(job: Job, cell: str, how: str = "was lost while it had the step") -> Record:
    """The coordinator's word that no receipt will come for an attempt."""
    result = Result(None, ERROR, Fault.LOST, f"the cell {cell} {how}")
    return closing(result, clock.now(), job.path, job.attempt, cell, unreported=True)


class Claim:
    """A `Ticket`."""

    __slots__ = (
        "_dispatcher",
        "_handle",
        "_reserved",
        "_stopping",
        "assignment",
        "changed",
        "need",
        "stranded",
    )

    def __init__(
        self, dispatcher: "Dispatcher", need: Requirements | None, changed: Callable[[], None]
    ) -> None:
        self._dispatcher, self.need, self.changed = dispatcher, need, changed
        self.assignment: Assignment | None = None
        self.stranded = False
        self._handle: Handle | None = None
        self._reserved = False
        self._stopping = False

    def sit(self, assignment: Assignment) -> None:
        self.assignment, self.stranded, self._reserved = assignment, False, True
        self._dispatcher.reserved[assignment.detail["lease"]] += 1

    def start(self, job: Job, report: Callable[[Record], None]) -> None:
        if (assignment := self.assignment) is None:
            return
        self._unreserve()
        dispatcher, lease = self._dispatcher, assignment.detail["lease"]
        if (worker_handle := dispatcher.worker_handles.get(lease)) is None:
            dispatcher.sought.setdefault(lease, {})[self] = job, report
            dispatcher.seeking.set()
        else:
            self._handle = worker_handle.start(job, report, self._stopping)

    def stop(self) -> None:
        self._stopping = True
        if self._handle is not None:
            self._handle.stop()

    def release(self) -> None:
        if self._handle is None:
            self._withdraw()
        else:
            self._handle.release()

    def detach(self) -> None:
        if self._handle is None:
            self._withdraw()
        else:
            self._handle.detach()

    def _unreserve(self) -> None:
        if self._reserved and self.assignment is not None:
            self._reserved = False
            self._dispatcher.reserved[self.assignment.detail["lease"]] -= 1

    def _withdraw(self) -> None:
        self._unreserve()
        self._dispatcher.withdraw(self)


class Dispatcher:
    def __init__(self, own: WorkerHandle, levels: Sequence[str]) -> None:
        self._own, self._levels = own, levels
        self.worker_handles: dict[int, WorkerHandle] = {own.member.lease: own}
        """By lease."""
        self.reserved: Counter[int] = Counter()
        self.sought: dict[int, dict[Claim, tuple[Job, Callable[[Record], None]]]] = {}
        """By lease, the jobs of cells that are not among the hands. `seeking` is set while there are any."""
        self.seeking = asyncio.Event()
        self.known: list[Candidate] = []
        """Every cell as it last joined, live or not."""
        self.closed = False
        """Nobody is seated any more."""
        self._lines: OrderedDict[Requirements, OrderedDict[Claim, None]] = OrderedDict()
        self._stranded: set[Requirements] = set()
        self._fitting: set[Requirements] = set()
        """Needs that this cell is known to meet."""
        self._own_assignment = Assignment(own.member.name, {"lease": own.member.lease})

    def reserve(self, need: Requirements, changed: Callable[[], None]) -> Claim:
        claim = Claim(self, need, changed)
        if need in self._lines or not self._assignment(claim, need):
            claim.stranded = need in self._stranded
            self._lines.setdefault(need, OrderedDict())[claim] = None
        return claim

    def waiting(self) -> tuple[int, int]:
        """How many attempts wait for a free slot, and how many for an eligible cell."""
        stranded = sum(len(line) for need, line in self._lines.items() if need in self._stranded)
        return sum(map(len, self._lines.values())) - stranded, stranded

    def attach(self, placed: Placed) -> Claim:
        claim = Claim(self, None, lambda: None)
        claim.assignment = Assignment(placed.cell, {"lease": placed.lease})
        return claim

    def withdraw(self, claim: Claim) -> None:
        if claim.need is not None and claim in (line := self._lines.get(claim.need, OrderedDict())):
            del line[claim]
            if not line:
                del self._lines[claim.need]
                self._stranded.discard(claim.need)
        elif claim.assignment is not None:
            self.sought.get(claim.assignment.detail["lease"], {}).pop(claim, None)
            self.serve()

    def settle(self, lease: int) -> None:
        """A cell that was sought is among the hands now, or else the store says that its lease has ended."""
        for claim, (job, report) in self.sought.pop(lease).items():
            if lease in self.worker_handles:
                claim.start(job, report)
            elif claim.assignment is not None:
                report(lost(job, claim.assignment.cell))

    def serve(self) -> None:
        """Seat whoever can be seated now: a slot was freed, or the cells have changed. Lines take turns."""
        assigned = True
        while assigned and self._lines:
            assigned = False
            for need, line in list(self._lines.items()):
                claim = next(iter(line))
                if self._assignment(claim, need):
                    assigned = True
                    del line[claim]
                    self._lines.move_to_end(need)
                    if not line:
                        del self._lines[need]
                    claim.changed()

    def _choose(self, need: Requirements) -> tuple[Choice, dict[str, WorkerHandle]]:
        """A cell that only the store can reach gets a job only if no other is as well equipped for it."""
        home = self._own.member.name
        willing = (
            worker_handle
            for worker_handle in self.worker_handles.values()
            if not (worker_handle.member.draining or worker_handle.refuses(need))
        )
        worker_handles = {worker_handle.member.name: worker_handle for worker_handle in willing} | {
            home: self._own
        }
        cells = [
            worker_handle.candidate(self.reserved[worker_handle.member.lease])
            for worker_handle in worker_handles.values()
        ]
        choice = choose(need, cells, self._levels, home)
        forbidden = not choice.ranked and Rung.ALLOW in choice.excluded.values()
        if forbidden and not choose(need, self.known, self._levels).ranked:
            # No cell that allows it is merely away, so one that forbids it gets the job, and refuses it.
            need = need.asked_by(None)
            choice = choose(need, cells, self._levels, home)
        near = [cell for cell in cells if worker_handles[cell.name].reachable]
        if len(near) < len(cells) and any(
            worker_handles[cell.name].reachable for cell in choice.best_equipped()
        ):
            choice = choose(need, near, self._levels, home)
        return choice, worker_handles

    def _taker(self, choice: Choice, worker_handles: dict[str, WorkerHandle]) -> WorkerHandle | None:
        """One job may queue at a full peer. Else a peer that its own runs keep full would starve ours."""
        if not (first := choice.ranked[0]).full:
            return worker_handles[first.name]
        best = [worker_handles[cell.name] for cell in choice.best_equipped()]
        if self._own in best:
            return None
        return next(
            (
                worker_handle
                for worker_handle in best
                if not worker_handle.given + self.reserved[worker_handle.member.lease]
            ),
            None,
        )

    def _assignment(self, claim: Claim, need: Requirements) -> bool:
        if self.closed:
            return False
        if len(self.worker_handles) == 1 and need in self._fitting:  # Alone, there is nothing to rank.
            if self._own.candidate(self.reserved[self._own.member.lease]).full:
                return False
            claim.sit(self._own_assignment)
            return True
        choice, worker_handles = self._choose(need)
        if (
            len(self.worker_handles) == 1
            and choice.ranked
            and choice.need is need
            and len(self._fitting) < KEPT_NEEDS
        ):
            self._fitting.add(need)
        if (not choice.ranked) != (need in self._stranded):
            self._stranded ^= {need}
            if not choice.ranked:
                log.warning("a step waits for a cell to join: %s", choice.summary())
            for waiting in self._lines.get(need, ()):
                waiting.stranded = not choice.ranked
                waiting.changed()
        if not choice.ranked or (worker_handle := self._taker(choice, worker_handles)) is None:
            return False
        # The coordinator's own certificate is in the journal already.
        objects = () if worker_handle is self._own else (worker_handle.member.certificate,)
        claim.sit(
            Assignment(
                worker_handle.member.name, {"lease": worker_handle.member.lease, **_reasons(choice)}, objects
            )
        )
        return True


def _reasons(choice: Choice) -> dict[str, Any]:
    reasons: dict[str, Any] = {}
    if len(choice.ranked) > 1:
        reasons["ranked"] = [cell.name for cell in choice.ranked[:RANKED_IN_JOURNAL]]
    if choice.decided_by is not None:
        reasons["decided_by"] = choice.decided_by.value
    if choice.excluded:
        reasons["excluded"] = dict(Counter(rung.value for rung in choice.excluded.values()))
    return reasons
