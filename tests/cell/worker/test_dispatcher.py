"""Choosing a cell, with peers that only record what they are given."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from cellmesh.cell.sharing.fair_queue import Holdings
from cellmesh.cell.sharing.limiter import Limits
from cellmesh.cell.worker.dispatcher import Dispatcher
from cellmesh.cell.worker.members import Member
from cellmesh.coordinator.core.requests import Placed
from cellmesh.coordinator.driver.ports import Claimant, Job
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.journal.records import Kind, Record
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
        new.reserved.update(kept.reserved)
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


class Timed(Peer):
    """Its steps end when the test says, and took as long as it says."""

    seconds, slots = 0.0, 4

    def __init__(self, *places, **names):
        super().__init__(*places, **names)
        self.reports = []

    def candidate(self, reserved):
        return replace(super().candidate(reserved), ours=self.given + reserved, slots=self.slots)

    def start(self, job, report, stopping):
        self.given += 1
        self.reports.append(report)
        return self


def begin(dispatcher, steps, step=STEP):
    claims = [dispatcher.reserve(NEED, step, lambda: None) for _ in range(steps)]
    for claim in claims:
        claim.start(JOB, lambda _: None)
    return [claim.assignment.cell for claim in claims]


def end(dispatcher, seconds, kind=Kind.COMPLETED):
    for lease, cell in dispatcher.worker_handles.items():
        cell.seconds, cell.given = seconds, 0
        while cell.reports:
            cell.reports.pop()(Record(kind, 0))
        dispatcher.changed(lease)


def taught(home, kind=Kind.COMPLETED):
    dispatcher = dispatcher_of(Timed(1, "a"), Timed(2, "b"), home=home)
    for _ in range(12):
        begin(dispatcher, 1)
        end(dispatcher, 0.00002, kind)
    return dispatcher


def test_brief_steps_stay_on_their_coordinator_until_it_is_full_and_then_share_a_peer():
    assert begin(taught(Timed(0, "home")), 7) == 4 * ["home"] + 3 * ["a"]


def test_brief_steps_avoid_the_load_of_other_coordinators_and_still_go_to_a_cheaper_cell():
    dispatcher = taught(Timed(0, "home", cost=2))
    dispatcher.worker_handles[1].busy = 1
    dispatcher.changed(1)
    assert begin(dispatcher, 3) == ["b", "b", "b"]


@pytest.mark.parametrize(
    ("seconds", "shares"), [(0.0002, [80]), (0.002, [32, 32, 16]), (0.005, [16, 16, 16, 16, 16])]
)
def test_a_cell_gets_a_whole_batch_of_brief_work_before_the_next_gets_any(seconds, shares, monkeypatch):
    monkeypatch.setattr("cellmesh.cell.worker.step_times.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(Timed, "slots", 100)
    dispatcher = dispatcher_of(*(Timed(n, f"cell-{n}") for n in range(1, 5)), home=Timed(0, "home"))
    begin(dispatcher, 100)
    end(dispatcher, seconds)
    assert list(Counter(begin(dispatcher, 80)).values()) == shares


def test_steps_spread_unless_their_own_node_is_known_to_be_brief(monkeypatch):
    spread = ["home", "a", "b"]
    assert begin(taught(Timed(0, "home")), 3, replace(STEP, path=(("other", None),))) == spread
    assert begin(taught(Timed(0, "home"), Kind.FAILED), 3) == spread

    begin(dispatcher := taught(Timed(0, "home")), 1)
    end(dispatcher, 0.064)
    assert begin(dispatcher, 3) == spread

    begin(dispatcher := taught(Timed(0, "home")), 1)
    monkeypatch.setattr("cellmesh.cell.worker.step_times.OVERDUE_SECONDS", 0)
    assert begin(dispatcher, 2) == ["a", "b"]


def test_one_step_stays_on_its_busy_coordinator_to_show_whether_old_times_still_hold(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("cellmesh.cell.worker.step_times.time", clock)
    dispatcher = taught(Timed(0, "home"))
    clock.monotonic = lambda: 60
    assert begin(dispatcher, 1, replace(STEP, path=(("other", None),))) == ["home"]
    assert begin(dispatcher, 3) == ["home", "a", "b"]


def test_a_burst_spreads_unless_its_node_has_lately_completed_as_many(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("cellmesh.cell.worker.step_times.time", clock)
    dispatcher = taught(Timed(0, "home"))
    clock.monotonic = lambda: 60
    for together in (["home", "a", "b"], ["home", "home", "home"]):
        assert begin(dispatcher, 3) == together
        end(dispatcher, 0.00002)


@pytest.mark.parametrize(("pause", "cells"), [(2, ["home"] * 3), (4, ["home", "a", "b"])])
def test_a_burst_after_four_seconds_spreads_however_many_steps_came_before(pause, cells, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("cellmesh.cell.worker.step_times.time", clock)
    dispatcher = taught(Timed(0, "home"))
    for _ in range(100):
        begin(dispatcher, 4)
        end(dispatcher, 0.00002)
    clock.monotonic = lambda: pause
    assert begin(dispatcher, 3) == cells


async def test_cells_that_cannot_start_a_step_get_it_in_turn_and_are_forgiven(monkeypatch):
    monkeypatch.setattr("cellmesh.cell.worker.rankings.AVOID_SECONDS", 0)
    dispatcher, chosen = dispatcher_of(Peer(1, "dear", cost=9), home=Peer(0, "home")), []
    for _ in range(3):
        claim = dispatcher.reserve(NEED, STEP, lambda: None)
        chosen.append(claim.assignment.cell)
        dispatcher.rankings.avoid(claim.assignment.lease, NEED)
        claim.release()
    assert chosen == ["home", "dear", "home"]
    assert place(dispatcher, replace(NEED, gpu=True)) == "home"
    assert place(dispatcher) == "dear"
    await asyncio.sleep(0.001)  # Timers fire in order.
    assert place(dispatcher) == "home"
