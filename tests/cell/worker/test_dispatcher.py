"""Seating, with peers that only record what they are given."""

from cellmesh.cell.worker.dispatcher import Dispatcher
from cellmesh.cell.worker.members import Member
from cellmesh.coordinator.driver.ports import Job
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.journal.records import Kind, Record
from cellmesh.placement.ladder import DEFAULT_LEVELS, Candidate, Requirements

NEED = Requirements("skill:work")
JOB = Job("run", 1, bytes(32), (("one", None),), 1, Effect(EffectKind.SKILL, "work"), b"{}", NEED, "t", "w")


class Peer:
    def __init__(self, lease, name, *, offers=("skill:work",), busy=0, cost=1.0):
        self.member = Member(name=name, certificate=b"", lease=lease)
        self.offers, self.busy, self.cost = frozenset(offers), busy, cost
        self.reachable, self.given, self.refused = True, 0, set()

    def refuses(self, need):
        return need in self.refused

    def candidate(self, reserved):
        busy = self.busy + self.given + reserved
        return Candidate(self.member.name, self.offers, cost=self.cost, slots=4, busy=busy)

    def start(self, job, report, stopping):
        self.given += 1


def dispatcher_of(*peers):
    dispatcher = Dispatcher(Peer(0, "home", offers=()), DEFAULT_LEVELS)
    dispatcher.hands |= {peer.member.lease: peer for peer in peers}
    return dispatcher


def seat(dispatcher):
    claim = dispatcher.reserve(NEED, lambda: None)
    return claim.seat and claim.seat.cell


def test_an_unreachable_cell_is_used_only_when_no_other_fits():
    cheap, dear = Peer(1, "cheap", cost=0), Peer(2, "dear")
    cheap.reachable = False
    assert seat(dispatcher_of(cheap, dear)) == "dear"
    assert seat(dispatcher_of(cheap)) == "cheap"


def test_a_cell_that_refused_a_job_is_not_given_its_like_again():
    cheap, dear = Peer(1, "cheap", cost=0), Peer(2, "dear")
    cheap.refused.add(NEED)
    assert seat(dispatcher_of(cheap, dear)) == "dear"
    assert dispatcher_of(cheap).reserve(NEED, lambda: None).stranded


def test_one_job_and_no_more_queues_at_a_peer_that_others_keep_full():
    dispatcher = dispatcher_of(Peer(1, "full", busy=4))
    assert [seat(dispatcher), seat(dispatcher)] == ["full", None]


def test_an_attempt_on_an_unknown_cell_is_lost_only_once_the_store_has_been_asked():
    dispatcher, reports = dispatcher_of(), []
    for lease in (7, 8):
        executing = Record(Kind.EXECUTING, 0, JOB.path, 1, cell=f"cell-{lease}", detail={"lease": lease})
        dispatcher.attach(executing).start(JOB, reports.append)
    assert reports == []

    late = dispatcher.hands[7] = Peer(7, "cell-7")
    dispatcher.settle(7)
    dispatcher.settle(8)
    assert late.given == 1
    assert [(report.cell, report.detail["fault"]) for report in reports] == [("cell-8", "lost")]
