"""Choosing a cell, with peers that only record what they are given."""

import random

import pytest
from msgspec.structs import replace

from cellmesh.cell.sharing.fair_queue import Holdings
from cellmesh.cell.sharing.limiter import Limits
from cellmesh.cell.worker.dispatcher import Dispatcher
from cellmesh.cell.worker.members import Member
from cellmesh.coordinator.core.requests import Placed
from cellmesh.coordinator.driver.ports import Claimant, Job
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.placement.ladder import DEFAULT_LEVELS, Candidate, Requirements

NEED = Requirements("skill:work")
JOB = Job("run", 1, bytes(32), (("one", None),), 1, Effect(EffectKind.SKILL, "work"), b"{}", NEED, "t", "w")
STEP = Claimant(("t", "run"), "run", JOB.path, 1, JOB.effect)


class Peer:
    def __init__(self, lease, name, *, offers=("skill:work",), busy=0, cost=1.0, **equipment):
        self.member = Member(name=name, certificate=b"", lease=lease)
        self.offers, self.busy, self.cost = frozenset(offers), busy, cost
        self.equipment = equipment
        self.reachable, self.given, self.refused = True, 0, set()
        self.held, self.asked = Holdings(), 0

    def ask(self):
        self.asked += 1

    def refuses(self, need):
        return need in self.refused

    def candidate(self, reserved):
        busy = self.busy + self.given + reserved
        return Candidate(self.member.name, self.offers, cost=self.cost, slots=4, busy=busy, **self.equipment)

    def start(self, job, report, stopping):
        self.given += 1


def dispatcher_of(*peers, home=None):
    dispatcher = Dispatcher(home or Peer(0, "home", offers=()), DEFAULT_LEVELS, Limits(None, 0))
    dispatcher.worker_handles |= {peer.member.lease: peer for peer in peers}
    return dispatcher


def place(dispatcher, need=NEED):
    claim = dispatcher.reserve(need, STEP, lambda: None)
    return claim.assignment and claim.assignment.cell


def test_an_unreachable_cell_is_used_only_when_no_other_fits():
    cheap, dear = Peer(1, "cheap", cost=0), Peer(2, "dear")
    cheap.reachable = False
    assert place(dispatcher_of(cheap, dear)) == "dear"
    assert place(dispatcher_of(cheap)) == "cheap"


def test_a_cell_that_refused_a_job_is_not_given_its_like_again():
    cheap, dear = Peer(1, "cheap", cost=0), Peer(2, "dear")
    cheap.refused.add(NEED)
    assert place(dispatcher_of(cheap, dear)) == "dear"
    assert dispatcher_of(cheap).reserve(NEED, STEP, lambda: None).stranded


def test_a_step_waits_at_its_coordinator_for_a_full_peer_which_is_told_so():
    full, unfit = Peer(1, "full", busy=4), Peer(2, "unfit", offers=())
    dispatcher = dispatcher_of(full, unfit)
    assert [place(dispatcher), place(dispatcher)] == [None, None]
    assert full.asked and dispatcher.demand(full).waiting == ((STEP.party, 2),)
    assert not unfit.asked and not dispatcher.demand(unfit).waiting


def test_a_step_looks_at_as_few_cells_among_a_hundred_as_among_ten(monkeypatch):
    real = Peer.candidate

    def looks(cells):
        dispatcher, seen = dispatcher_of(*(Peer(n, f"cell-{n}") for n in range(1, cells + 1))), []
        place(dispatcher)
        with monkeypatch.context() as patch:
            patch.setattr(Peer, "candidate", lambda *given: seen.append(1) or real(*given))
            assert all(place(dispatcher) for _ in range(20))
        return len(seen)

    assert looks(100) == looks(10)


@pytest.mark.parametrize("seed", range(5))
def test_a_kept_ranking_gives_what_a_new_one_would(seed):
    draw, needs, claims = random.Random(seed), [NEED, replace(NEED, gpu=True)], []
    peers = [Peer(n, f"cell-{n}", cost=draw.choice([1, 2]), gpu=n > 4) for n in range(1, 8)]
    kept = dispatcher_of(*peers, home=(home := Peer(0, "home")))
    for _ in range(200):
        peer, need, home.busy = draw.choice(peers), draw.choice(needs), draw.randrange(5)
        peer.busy, peer.reachable = draw.randrange(5), draw.random() < 0.9
        peer.refused = {need} if draw.random() < 0.1 else set()
        kept.changed(peer.member.lease)
        new = dispatcher_of(*peers, home=home)
        new.reserved = kept.reserved.copy()
        claims.append(claim := kept.reserve(need, STEP, lambda: None))
        assert claim.assignment == new.reserve(need, STEP, lambda: None).assignment
        if claim.assignment is None:
            claims.pop().release()
        elif len(claims) > 6:
            claims.pop(draw.randrange(7)).release()


equipped = pytest.mark.parametrize(
    ("need", "equipment"),
    [
        (replace(NEED, gpu=True), {"gpu": True}),
        (replace(NEED, model="large"), {"models": frozenset({"large"})}),
        (replace(NEED, data=("payroll",)), {"data": frozenset({"payroll"})}),
    ],
    ids=["gpu", "model", "data"],
)


@equipped
def test_a_step_waits_for_a_busy_peer_that_has_what_it_prefers(need, equipment):
    busy = Peer(1, "equipped", busy=3, **equipment)
    dispatcher = dispatcher_of(busy, Peer(2, "idle"), Peer(3, "full", busy=4), home=Peer(0, "home"))
    assert place(dispatcher, need) == "equipped"
    waiting = dispatcher.reserve(need, STEP, lambda: None)
    assert (waiting.assignment, waiting.stranded) == (None, False)
    assert place(dispatcher) == "home"

    busy.busy = 0
    dispatcher.changed(1)
    assert waiting.assignment.cell == "equipped"


@equipped
def test_a_step_that_waits_for_its_own_cell_takes_an_equal_that_joins(need, equipment):
    dispatcher = dispatcher_of(Peer(1, "idle"), home=Peer(0, "home", busy=4, **equipment))
    waiting = dispatcher.reserve(need, STEP, lambda: None)
    assert waiting.assignment is None

    dispatcher.worker_handles[2] = Peer(2, "equal", cost=9, **equipment)
    dispatcher.serve()
    assert (waiting.assignment.cell, waiting.assignment.detail["decided_by"]) == ("equal", "slots")


@equipped
def test_a_step_stops_waiting_when_the_last_equipped_cell_leaves(need, equipment):
    dispatcher = dispatcher_of(Peer(1, "equipped", busy=3, **equipment), Peer(2, "idle"))
    _, waiting = (dispatcher.reserve(need, STEP, lambda: None) for _ in range(2))
    assert waiting.assignment is None

    del dispatcher.worker_handles[1]
    dispatcher.serve()
    assert waiting.assignment.cell == "idle"


@equipped
def test_a_step_goes_through_the_store_to_the_only_cell_that_has_what_it_prefers(need, equipment):
    far = Peer(1, "far", **equipment)
    far.reachable = False
    assert place(dispatcher_of(far, Peer(2, "near")), need) == "far"
    assert place(dispatcher_of(far, Peer(2, "near", cost=9, **equipment)), need) == "near"


def test_an_attempt_on_an_unknown_cell_is_lost_only_once_the_store_has_been_asked():
    dispatcher, reports = dispatcher_of(), []
    for lease in (7, 8):
        dispatcher.attach(Placed(f"cell-{lease}", lease), STEP).start(JOB, reports.append)
    assert reports == []

    late = dispatcher.worker_handles[7] = Peer(7, "cell-7")
    dispatcher.settle(7)
    dispatcher.settle(8)
    assert late.given == 1
    assert [(report.cell, report.detail["fault"]) for report in reports] == [("cell-8", "lost")]
