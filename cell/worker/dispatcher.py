"""Handing out slots: the ladder chooses the cell, and a fair queue chooses the attempt.

An attempt under a limit gets its permit first. The runs of peers compete for this cell's slots here too.
"""

import asyncio
import heapq
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from cellmesh.cell.sharing.fair_queue import FairQueue, Holdings, Party, Rank
from cellmesh.cell.sharing.limiter import Limits, Permit
from cellmesh.cell.sharing.peer_demand import MAX_LISTED_RUNS, Demand, PeerDemand
from cellmesh.cell.worker.handles import Handle, WorkerHandle, lost
from cellmesh.cell.worker.rankings import Cells, Rankings
from cellmesh.cell.worker.step_times import StepTimes
from cellmesh.coordinator.core.requests import Placed
from cellmesh.coordinator.driver.lockstep import Lockstep
from cellmesh.coordinator.driver.ports import Assignment, Claimant, Job
from cellmesh.executors.machine import Fault
from cellmesh.journal.records import Kind, Record
from cellmesh.placement.ladder import Requirements

KEPT_NEEDS = 10_000

log = logging.getLogger("cellmesh")


class Claim:
    """A `Reservation`."""

    __slots__ = (
        "_dispatcher",
        "_handle",
        "_held",
        "_reserved",
        "_stopping",
        "assignment",
        "changed",
        "need",
        "permit",
        "step",
        "stranded",
        "times",
    )

    def __init__(
        self, dispatcher: "Dispatcher", need: Requirements, step: Claimant, changed: Callable[[], None]
    ) -> None:
        self._dispatcher, self.need, self.step, self.changed = dispatcher, need, step, changed
        self.assignment: Assignment | None = None
        self.permit: Permit | None = None
        self.stranded = False
        self.times: StepTimes | None = None
        """Of its node. None if there was no other cell to choose, or it is never brief."""
        self._handle: Handle | None = None
        self._held: Holdings | None = None
        """Where its slot is counted."""
        self._reserved = False
        self._stopping = False

    def assign(self, slot: "_Slot") -> None:
        self.assignment, self.stranded, self._reserved = slot.assignment, False, True
        dispatcher, lease = self._dispatcher, slot.assignment.lease
        dispatcher.reserved[lease] += 1
        if slot.cell is not dispatcher.own:  # Its own load is read anew for every ranking.
            dispatcher.rankings.touch(lease)
        self._count(slot.cell)
        if self.times is not None:
            self.times.placed(self)

    def start(self, job: Job, report: Callable[[Record], None]) -> None:
        if (assignment := self.assignment) is None:
            return
        self._unreserve()
        dispatcher, lease = self._dispatcher, assignment.lease
        if (worker_handle := dispatcher.worker_handles.get(lease)) is not dispatcher.own:
            dispatcher.rankings.touch(lease)
        if worker_handle is None:
            dispatcher.sought.setdefault(lease, {})[self] = job, report
            dispatcher.seeking.set()
            return
        if self._held is None:  # An earlier coordinator placed it.
            self._count(worker_handle)
            self.permit = dispatcher.limits.adopt(self.step)
        elif self.permit is not None:
            self.permit.start()
        self._handle = worker_handle.start(job, partial(self._reported, report), self._stopping)

    def stop(self) -> None:
        self._stopping = True
        if self._handle is not None:
            self._handle.stop()

    def release(self) -> None:
        if self.permit is not None:
            self.release_permit()
        if self._held is not None:
            self._uncount()
        if self._handle is None:
            self._withdraw()
        else:
            self._handle.release()

    def detach(self) -> None:
        if self.permit is not None and self.assignment is not None:
            self.permit.abandon()
        self.release_permit()
        self._uncount()
        if self.assignment is not None:
            self._dispatcher.rankings.touch(self.assignment.lease)
        if self._handle is None:
            self._withdraw()
        else:
            self._handle.detach()

    def release_permit(self) -> None:
        if self.permit is not None:
            self.permit.release()
            self.permit = None

    def _reported(self, report: Callable[[Record], None], record: Record) -> None:
        self._uncount()
        if self.times is not None and self._handle is not None and record.kind is Kind.COMPLETED:
            self.times.completed(self._handle.seconds)
        elif self.assignment is not None and (record.detail or {}).get("fault") == Fault.UNSTARTED:
            self._dispatcher.rankings.avoid(self.assignment.lease, self.need)
        report(record)

    def _count(self, cell: WorkerHandle) -> None:
        self._held = cell.held
        self._held.add(self.step.party)

    def _uncount(self) -> None:
        if self.times is not None:
            self.times.forget(self)
        if self._held is not None:
            self._held.add(self.step.party, -1)
            self._held = None

    def _unreserve(self) -> None:
        if self._reserved and self.assignment is not None:
            self._reserved = False
            self._dispatcher.reserved[self.assignment.lease] -= 1

    def _withdraw(self) -> None:
        self._unreserve()
        self._dispatcher.withdraw(self)


class _Slot(NamedTuple):
    """A free slot that the ladder has chosen."""

    cell: WorkerHandle
    assignment: Assignment
    allowed: bool = True
    """False if the cell gets the job only to refuse it."""


class _Line:
    """The attempts that wait with the same requirements."""

    def __init__(self, need: Requirements, served: dict[str, int]) -> None:
        self.need = need
        self.queue: FairQueue[Claim] = FairQueue(served)
        self.stranded = False
        self.cells: list[WorkerHandle] = []
        """The full cells that it waits for."""


class Dispatcher:
    def __init__(self, own: WorkerHandle, levels: Sequence[str], limits: Limits) -> None:
        self.own, self.limits = own, limits
        self.worker_handles: dict[int, WorkerHandle] = {own.member.lease: own}
        """By lease. `serve` must be called after one comes or goes, and `changed` after one changes."""
        self.reserved: Counter[int] = Counter()
        self.rankings = Rankings(own, self.worker_handles, self.reserved, levels, self.serve)
        self.sought: dict[int, dict[Claim, tuple[Job, Callable[[Record], None]]]] = {}
        """By lease, the jobs of cells that have no worker handle. `seeking` is set while there are any."""
        self.seeking = asyncio.Event()
        self.closed = False
        """No more slots are given out."""
        self.served: dict[str, int] = {}
        """Each tenant's last turn."""
        self.peer_demands: dict[PeerDemand, None] = {}
        """Of the coordinators that wait for this cell's slots."""
        self._lines: OrderedDict[Requirements, _Line] = OrderedDict()
        self._fitting: dict[Requirements, _Slot] = {}
        """Needs that this cell is known to meet."""
        self._times = lru_cache(KEPT_NEEDS)(lambda need, node: StepTimes())
        self._serving_soon = False
        self._leases: set[int] = set()
        self._meet_cells()

    def reserve(self, need: Requirements, step: Claimant, changed: Callable[[], None]) -> Claim:
        claim = Claim(self, need, step, changed)
        if len(self.worker_handles) > 1 and not (need.gpu or need.model):  # Their work may look like waiting.
            claim.times = self._times(need, step.path[-1][0])
        lacks_permit = self.limits.declared and self._lacks_permit(claim)
        if lacks_permit and (found := self.rankings.of(need).ranking).ranked and found.need == need:
            self._await_permit(claim)
        else:
            self._enqueue(claim)
        return claim

    def waiting(self) -> tuple[int, int]:
        """How many attempts wait for a free slot, and how many for an eligible cell."""
        stranded = sum(len(line.queue) for line in self._lines.values() if line.stranded)
        return sum(len(line.queue) for line in self._lines.values()) - stranded, stranded

    def demand(self, peer: WorkerHandle) -> Demand:
        """What this cell's runs want of a peer."""
        lines = [line for line in self._lines.values() if peer in line.cells][:MAX_LISTED_RUNS]
        waiting: Counter[Party] = Counter()
        for line in () if self.closed else lines:
            waiting.update(line.queue.front(MAX_LISTED_RUNS // len(lines)))
        return Demand(tuple(waiting.items()), self.reserved[peer.member.lease])

    @property
    def held(self) -> Holdings:
        return self.own.held

    def set_aside(self, number: int) -> None:
        """Keep slots of this cell for a peer, or with a negative number give them back."""
        self.reserved[self.own.member.lease] += number

    def attach(self, placed: Placed, step: Claimant) -> Claim:
        claim = Claim(self, Requirements(), step, lambda: None)
        claim.assignment = Assignment(placed.cell, placed.lease, {"lease": placed.lease})
        return claim

    def withdraw(self, claim: Claim) -> None:
        if claim.assignment is not None:
            self.sought.get(claim.assignment.lease, {}).pop(claim, None)
            self.changed(claim.assignment.lease)
        elif (line := self._lines.get(claim.need)) is not None:
            self._dequeue(line, claim)

    def settle(self, lease: int) -> None:
        """A cell that was sought has a worker handle now, or else the store says that its lease has ended."""
        for claim, (job, report) in self.sought.pop(lease).items():
            if lease in self.worker_handles:
                claim.start(job, report)
            elif claim.assignment is not None:
                report(lost(job, claim.assignment.cell))

    def freed(self, lockstep: Lockstep) -> None:
        """An attempt here has ended. Its slot is given out once its run no longer counts as the holder.

        That is before the run commits, so the next attempt of a fan-out is placed in the same commit.
        """
        if (self._lines or self.peer_demands) and not self._serving_soon:
            self._serving_soon = True
            lockstep.add(self.serve)

    def changed(self, lease: int) -> None:
        """A cell may have a free slot now."""
        self.rankings.touch(lease)
        self.serve()

    def serve(self) -> None:
        """Give out every slot that somebody waits for: one was freed, or the cells have changed."""
        self._serving_soon = False
        if self.worker_handles.keys() != self._leases:
            self._meet_cells()
        if not (self._lines or self.peer_demands):
            return
        queues: list[_Line | PeerDemand] = [*self._lines.values(), *self.peer_demands]
        # Each slot that is given out makes the other bids stale. One is made again when it reaches the top.
        bids = [(bid[0], at, 0, bid[1]) for at, each in enumerate(queues) if (bid := self._bid(each))]
        heapq.heapify(bids)
        given = 0
        while bids:
            _, at, made_at, take = heapq.heappop(bids)
            if made_at == given:
                take()
                given += 1
            if bid := self._bid(queues[at]):
                heapq.heappush(bids, (bid[0], at, given, bid[1]))

    def _bid(self, waiting: _Line | PeerDemand) -> tuple[Rank, Callable[[], None]] | None:
        """If there is a slot for the first in a queue: its rank on that cell, and how it takes the slot."""
        if not waiting.queue:
            return None
        if isinstance(waiting, PeerDemand):
            if self.closed or self._is_full():
                return None
            rank, party = waiting.queue.first(self.own.held)
            return rank, partial(waiting.grant, party)
        if (slot := self._free_slot(waiting.need)) is None:
            return None
        rank, claim = waiting.queue.first(slot.cell.held)
        return rank, partial(self._take, waiting, claim, slot)

    def _take(self, line: _Line, claim: Claim, slot: _Slot) -> None:
        self._lines.move_to_end(line.need)
        self._dequeue(line, claim)
        if slot.allowed and self._lacks_permit(claim):  # Its limit came with a cell that joined later.
            self._await_permit(claim)
        else:
            line.queue.count_turn(claim.step.party)
            claim.assign(slot)
        claim.changed()

    def _enqueue(self, claim: Claim) -> None:
        others_first = self._serving_soon or claim.need in self._lines
        batch = 1 if claim.times is None else claim.times.batch
        if not others_first and (slot := self._free_slot(claim.need, batch)) is not None:
            claim.assign(slot)
            return
        line = self._line(claim.need)
        if line.stranded:
            claim.stranded = True
            claim.release_permit()
        if line.queue.add(claim.step.party, claim):
            for cell in line.cells:
                cell.ask()

    def _dequeue(self, line: _Line, claim: Claim) -> None:
        if line.queue.remove(claim.step.party, claim) and not line.queue:
            del self._lines[line.need]

    def _line(self, need: Requirements) -> _Line:
        if (line := self._lines.get(need)) is None:
            line = self._lines[need] = _Line(need, self.served)
        return line

    def _meet_cells(self) -> None:
        self._leases = set(self.worker_handles)
        self.rankings.clear()
        self.limits.declare(worker_handle.member.limits for worker_handle in self.worker_handles.values())

    def _lacks_permit(self, claim: Claim) -> bool:
        return bool(self.limits.declared) and claim.permit is None and self.limits.covers(claim.step)

    def _await_permit(self, claim: Claim) -> None:
        def granted() -> None:
            if not self.limits.covers(claim.step):  # The limit was lifted, and may come back.
                claim.release_permit()
            self._enqueue(claim)
            claim.changed()

        claim.permit = self.limits.request(claim.step, granted)

    def _is_full(self) -> bool:
        return self.own.candidate(self.reserved[self.own.member.lease]).full

    def _free_slot(self, need: Requirements, batch: int = 1) -> _Slot | None:
        """Also notes in the need's line what it waits for."""
        if self.closed:
            return None
        alone = len(self.worker_handles) == 1
        if alone and need in self._fitting:  # There is nothing to rank.
            return None if self._is_full() else self._fitting[need]
        cells = self.rankings.of(need, batch)
        ranked, allowed = cells.ranking.ranked, cells.ranking.need == need
        if alone and ranked and allowed and len(self._fitting) < KEPT_NEEDS:
            self._fitting[need] = self._slot(self.own, need, {})
        free = bool(ranked) and not ranked[0].full
        if not free or need in self._lines:
            self._note(self._line(need), cells, free)
        if not free:
            return None
        return self._slot(cells.handles[ranked[0].name], need, cells.ranking.reasons(), allowed)

    def _slot(
        self, cell: WorkerHandle, need: Requirements, reasons: Mapping[str, object], allowed: bool = True
    ) -> _Slot:
        # The coordinator's own certificate is in the journal already.
        objects = () if cell is self.own else (cell.member.certificate,)
        detail = {"lease": cell.member.lease, **reasons}
        if need.offer in cell.member.folders:
            detail["built_in"] = True
        return _Slot(cell, Assignment(cell.member.name, cell.member.lease, detail, objects), allowed)

    def _note(self, line: _Line, cells: Cells, free: bool) -> None:
        if line.stranded != (not cells.ranking.ranked):
            line.stranded = not line.stranded
            if line.stranded:
                log.warning("a step waits for a cell to join: %s", cells.summary())
            for claim in line.queue:
                claim.stranded = line.stranded
                claim.release_permit()  # Steps that can run have a better use for it.
                claim.changed()
        if not free and line.cells is not cells.equipped:
            before, line.cells = set(line.cells), cells.equipped
            for cell in line.cells:
                if cell not in before:
                    cell.ask()
