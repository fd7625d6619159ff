"""Handing out slots: the ladder chooses the cell, and a fair queue chooses the attempt.

An attempt under a limit gets its permit first. The runs of peers compete for this cell's slots here too.
"""

import asyncio
import heapq
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from cellmesh.cell.home.service_folder import FolderId
from cellmesh.cell.sharing.fair_queue import FairQueue, Holdings, Party, Rank
from cellmesh.cell.sharing.limiter import Limits, Permit
from cellmesh.cell.sharing.peer_demand import MAX_LISTED_RUNS, Demand, PeerDemand
from cellmesh.cell.worker.members import Member
from cellmesh.cell.worker.step_times import StepTimes
from cellmesh.cell.worker.worker import Worker
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.requests import Placed
from cellmesh.coordinator.driver.lockstep import Lockstep
from cellmesh.coordinator.driver.ports import Assignment, Claimant, Job
from cellmesh.coordinator.runs import clock
from cellmesh.dsl.model import ERROR
from cellmesh.executors.machine import Fault, Result
from cellmesh.journal.records import Kind, Record
from cellmesh.placement.ladder import Candidate, Choice, Requirements, Rung, choose
from cellmesh.placement.ranking import Ranking

KEPT_NEEDS = 10_000
KEPT_RANKINGS = 1_000
AVOID_SECONDS = 300.0
"""Several of a step's longest pauses, so that the other cells get their turns."""

log = logging.getLogger("cellmesh")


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
            dispatcher.touch(lease)
        self._count(slot.cell)
        if self.times is not None:
            self.times.placed(self)

    def start(self, job: Job, report: Callable[[Record], None]) -> None:
        if (assignment := self.assignment) is None:
            return
        self._unreserve()
        dispatcher, lease = self._dispatcher, assignment.lease
        if (worker_handle := dispatcher.worker_handles.get(lease)) is not dispatcher.own:
            dispatcher.touch(lease)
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
            self._dispatcher.touch(self.assignment.lease)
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
            self._dispatcher.avoid(self.assignment.lease, self.need)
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


class _Cells:
    """The cells for one need, as of the dispatcher's change with the number `seen`."""

    def __init__(self, choice: Choice, ranking: Ranking, handles: dict[str, WorkerHandle], seen: int) -> None:
        self.ranking, self.summary = ranking, choice.summary
        self.handles, self.seen = handles, seen
        self.equipped = [handles[cell.name] for cell in choice.best_equipped()]
        self.standings: dict[int, tuple[bool, bool]] = {}
        """By lease. If one changes, they are all ranked again."""


def _standing(cell: WorkerHandle, need: Requirements) -> tuple[bool, bool]:
    """Whether it is willing, and whether it is reachable."""
    return not (cell.member.draining or cell.refuses(need)), cell.reachable


class Dispatcher:
    def __init__(self, own: WorkerHandle, levels: Sequence[str], limits: Limits) -> None:
        self.own, self._levels, self.limits = own, levels, limits
        self.worker_handles: dict[int, WorkerHandle] = {own.member.lease: own}
        """By lease. `serve` must be called after one comes or goes, and `touch` after one changes."""
        self.reserved: Counter[int] = Counter()
        self.sought: dict[int, dict[Claim, tuple[Job, Callable[[Record], None]]]] = {}
        """By lease, the jobs of cells that have no worker handle. `seeking` is set while there are any."""
        self.seeking = asyncio.Event()
        self.known: list[Candidate] = []
        """Every cell as it last joined, live or not."""
        self.closed = False
        """No more slots are given out."""
        self.served: dict[str, int] = {}
        """Each tenant's last turn."""
        self.peer_demands: dict[PeerDemand, None] = {}
        """Of the coordinators that wait for this cell's slots."""
        self._lines: OrderedDict[Requirements, _Line] = OrderedDict()
        self._fitting: set[Requirements] = set()
        """Needs that this cell is known to meet."""
        self._avoided: dict[Requirements, set[int]] = {}
        """The leases of the cells that could not start a step with the need."""
        self._folder: FolderId | None = None
        """The one that has the built-in database and bucket, as far as is known here."""
        self._cells: dict[tuple[Requirements, int], _Cells] = {}
        """By need and size of batch."""
        self._times = lru_cache(KEPT_NEEDS)(lambda need, node: StepTimes())
        self._changes = 0
        self._touched: OrderedDict[int, int] = OrderedDict()
        """By lease and in order, the number of each cell's last change."""
        self._own_slot = _Slot(
            own, Assignment(own.member.name, own.member.lease, {"lease": own.member.lease})
        )
        self._serving_soon = False
        self._leases: set[int] = set()
        self._meet_cells()

    def reserve(self, need: Requirements, step: Claimant, changed: Callable[[], None]) -> Claim:
        claim = Claim(self, need, step, changed)
        if len(self.worker_handles) > 1 and not (need.gpu or need.model):  # Their work may look like waiting.
            claim.times = self._times(need, step.path[-1][0])
        lacks_permit = self.limits.declared and self._lacks_permit(claim)
        if lacks_permit and (found := self._ranked(need).ranking).ranked and found.need == need:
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

    def avoid(self, lease: int, need: Requirements) -> None:
        """For a while, such steps go to the other cells that fit. When all have failed, it begins anew."""

        def forget() -> None:
            del self._avoided[need]
            self._cells.clear()
            self.serve()

        if need not in self._avoided:
            asyncio.get_running_loop().call_later(AVOID_SECONDS, forget)
        self._avoided.setdefault(need, set()).add(lease)
        self._cells.clear()

    def prefer_folder(self, folder: FolderId | None) -> None:
        self._folder = folder
        self._cells.clear()
        self.serve()

    def _has_folder(self, member: Member, offer: str | None) -> bool:
        """Until one is claimed, any that peers can reach will do. The cell checks before it opens a file."""
        if offer is None or offer not in member.folders:
            return True
        if self._folder is None:
            return member.url is not None and member.folders[offer] is not None
        return member.folders[offer] == self._folder

    def freed(self, lockstep: Lockstep) -> None:
        """An attempt here has ended. Its slot is given out once its run no longer counts as the holder.

        That is before the run commits, so the next attempt of a fan-out is placed in the same commit.
        """
        if (self._lines or self.peer_demands) and not self._serving_soon:
            self._serving_soon = True
            lockstep.add(self.serve)

    def touch(self, lease: int) -> None:
        """A cell's load has changed, or whether it is willing or reachable."""
        self._changes += 1
        self._touched[lease] = self._changes
        self._touched.move_to_end(lease)

    def changed(self, lease: int) -> None:
        """As `touch`, when it may have a free slot now."""
        self.touch(lease)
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
        self._cells.clear()
        self._touched.clear()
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

    def _ranked(self, need: Requirements, batch: int = 1) -> _Cells:
        """Only the cells that have changed since the last time are looked at again."""
        key = need, batch
        if (cells := self._cells.get(key)) is not None and self._catch_up(cells, need):
            return cells
        self._cells.pop(key, None)
        choice, handles = self._choose(need)
        cells = _Cells(choice, Ranking(choice, self.own.member.name, batch), handles, self._changes)
        # What happens to a step that no live cell allows depends on the absent ones too.
        if choice.need is need and (choice.ranked or Rung.ALLOW not in choice.excluded.values()):
            if len(self._cells) >= KEPT_RANKINGS:
                del self._cells[next(iter(self._cells))]
            cells.standings = {lease: _standing(cell, need) for lease, cell in self.worker_handles.items()}
            self._cells[key] = cells
        return cells

    def _catch_up(self, cells: _Cells, need: Requirements) -> bool:
        """False if more than loads has changed."""
        self.touch(self.own.member.lease)  # Peers change its load too.
        for lease, change in reversed(self._touched.items()):
            if change <= cells.seen:
                break
            if (cell := self.worker_handles.get(lease)) is None:
                continue
            if _standing(cell, need) != cells.standings.get(lease):
                return False
            if cells.handles.get(cell.member.name) is cell:
                cells.ranking.move(cell.candidate(self.reserved[lease]))
        cells.seen = self._changes
        return True

    def _choose(self, need: Requirements) -> tuple[Choice, dict[str, WorkerHandle]]:
        """A cell that only the store can reach gets a job only if no other is as well equipped for it."""
        home = self.own.member.name
        willing = (cell for cell in self.worker_handles.values() if _standing(cell, need)[0])
        worker_handles = {cell.member.name: cell for cell in willing} | {home: self.own}
        cells = [
            worker_handle.candidate(self.reserved[worker_handle.member.lease])
            for worker_handle in worker_handles.values()
        ]
        holders = [cell for cell in cells if self._has_folder(worker_handles[cell.name].member, need.offer)]
        # If none fits, another cell gets the step, and says in the journal why it cannot start.
        if len(holders) < len(cells) and choose(need, holders, self._levels).ranked:
            cells = holders
        if avoided := self._avoided.get(need):
            others = [cell for cell in cells if worker_handles[cell.name].member.lease not in avoided]
            if choose(need, others, self._levels).ranked:
                cells = others
            else:
                avoided.clear()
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

    def _free_slot(self, need: Requirements, batch: int = 1) -> _Slot | None:
        """Also notes in the need's line what it waits for."""
        if self.closed:
            return None
        alone = len(self.worker_handles) == 1
        if alone and need in self._fitting:  # There is nothing to rank.
            return None if self._is_full() else self._own_slot
        cells = self._ranked(need, batch)
        ranked, allowed = cells.ranking.ranked, cells.ranking.need == need
        if alone and ranked and allowed and len(self._fitting) < KEPT_NEEDS:
            self._fitting.add(need)
        free = bool(ranked) and not ranked[0].full
        if not free or need in self._lines:
            self._note(self._line(need), cells, free)
        if not free:
            return None
        cell = cells.handles[ranked[0].name]
        # The coordinator's own certificate is in the journal already.
        objects = () if cell is self.own else (cell.member.certificate,)
        detail = {"lease": cell.member.lease, **cells.ranking.reasons()}
        return _Slot(cell, Assignment(cell.member.name, cell.member.lease, detail, objects), allowed)

    def _note(self, line: _Line, cells: _Cells, free: bool) -> None:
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
