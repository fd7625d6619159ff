"""Handing out slots by the ladder, in turn, to the attempts of every run that this cell coordinates."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from cellmesh.cell.worker.members import Member
from cellmesh.cell.worker.worker import Worker
from cellmesh.coordinator.core.work import closing
from cellmesh.coordinator.driver import clock
from cellmesh.coordinator.driver.ports import Job, Seat
from cellmesh.dsl.model import ERROR
from cellmesh.executors.machine import Fault, Result
from cellmesh.journal.records import Record
from cellmesh.placement.ladder import Candidate, Choice, Requirements, choose

RANKED_IN_JOURNAL = 3


class Handle(Protocol):
    """A started job. The methods are those of its ticket."""

    def stop(self) -> None: ...

    def release(self) -> None: ...

    def detach(self) -> None: ...


class Hand(Protocol):
    """A cell that this one can give jobs to."""

    @property
    def member(self) -> Member: ...

    def candidate(self, reserved: int) -> Candidate:
        """With its load as it is known here, counting jobs that have a seat there but are not started."""

    def start(self, job: Job, report: Callable[[Record], None], stopping: bool) -> Handle: ...


class OwnHand:
    def __init__(self, member: Member, candidate: Candidate, worker: Worker) -> None:
        self.member, self._candidate, self._worker = member, candidate, worker

    def candidate(self, reserved: int) -> Candidate:
        return replace(self._candidate, busy=self._worker.busy + reserved)

    def start(self, job: Job, report: Callable[[Record], None], stopping: bool) -> Handle:
        return self._worker.start(job, report, stopping)


def lost(job: Job, cell: str) -> Record:
    """The coordinator's word that an attempt went down with its cell."""
    result = Result(None, ERROR, Fault.LOST, f"the cell {cell} was lost while it had the step")
    return closing(result, clock.now(), job.path, job.attempt, cell, unreported=True)


class Claim:
    """A `Ticket`."""

    __slots__ = ("_dispatcher", "_handle", "_reserved", "_stopping", "changed", "need", "seat", "stranded")

    def __init__(
        self, dispatcher: "Dispatcher", need: Requirements | None, changed: Callable[[], None]
    ) -> None:
        self._dispatcher, self.need, self.changed = dispatcher, need, changed
        self.seat: Seat | None = None
        self.stranded = False
        self._handle: Handle | None = None
        self._reserved = False
        self._stopping = False

    def sit(self, seat: Seat) -> None:
        self.seat, self.stranded, self._reserved = seat, False, True
        self._dispatcher.reserved[seat.detail["lease"]] += 1

    def start(self, job: Job, report: Callable[[Record], None]) -> None:
        if (seat := self.seat) is None:
            return
        self._unreserve()
        if (hand := self._dispatcher.hands.get(seat.detail["lease"])) is None:
            report(lost(job, seat.cell))
        else:
            self._handle = hand.start(job, report, self._stopping)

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
        if self._reserved and self.seat is not None:
            self._reserved = False
            self._dispatcher.reserved[self.seat.detail["lease"]] -= 1

    def _withdraw(self) -> None:
        self._unreserve()
        self._dispatcher.withdraw(self)


class Dispatcher:
    def __init__(self, own: Hand, levels: Sequence[str]) -> None:
        self._own, self._levels = own, levels
        self.hands: dict[int, Hand] = {own.member.lease: own}
        """By lease."""
        self.reserved: Counter[int] = Counter()
        self._lines: OrderedDict[Requirements, OrderedDict[Claim, None]] = OrderedDict()
        self._stranded: set[Requirements] = set()

    def reserve(self, need: Requirements, changed: Callable[[], None]) -> Claim:
        claim = Claim(self, need, changed)
        if need in self._lines or not self._seat(claim, need):
            claim.stranded = need in self._stranded
            self._lines.setdefault(need, OrderedDict())[claim] = None
        return claim

    def attach(self, executing: Record) -> Claim:
        claim = Claim(self, None, lambda: None)
        claim.seat = Seat(executing.cell or "", executing.detail or {})
        return claim

    def withdraw(self, claim: Claim) -> None:
        if claim.need is not None and claim in (line := self._lines.get(claim.need, OrderedDict())):
            del line[claim]
            if not line:
                del self._lines[claim.need]
        elif claim.seat is not None:
            self.serve()

    def serve(self) -> None:
        """Seat whoever can be seated now: a slot was freed, or the cells have changed. Lines take turns."""
        seated = True
        while seated and self._lines:
            seated = False
            for need, line in list(self._lines.items()):
                claim = next(iter(line))
                if self._seat(claim, need):
                    seated = True
                    del line[claim]
                    self._lines.move_to_end(need)
                    if not line:
                        del self._lines[need]
                    claim.changed()

    def choose(self, need: Requirements) -> tuple[Choice, dict[str, Hand]]:
        hands = {hand.member.name: hand for hand in self.hands.values() if not hand.member.draining}
        cells = [hand.candidate(self.reserved[hand.member.lease]) for hand in hands.values()]
        return choose(need, cells, self._levels, self._own.member.name), hands

    def _seat(self, claim: Claim, need: Requirements) -> bool:
        choice, hands = self.choose(need)
        if (not choice.ranked) != (need in self._stranded):
            self._stranded ^= {need}
            for waiting in self._lines.get(need, ()):
                waiting.stranded = not choice.ranked
                waiting.changed()
        if not choice.ranked or choice.ranked[0].full:
            return False
        hand = hands[choice.ranked[0].name]
        # The coordinator's own certificate is in the journal already.
        objects = () if hand is self._own else (hand.member.certificate,)
        claim.sit(Seat(hand.member.name, {"lease": hand.member.lease, **_reasons(choice)}, objects))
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
