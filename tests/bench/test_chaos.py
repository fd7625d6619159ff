"""The chaos run's judge passes a real run, and fails it for each thing that can be wrong with it."""

import copy
import io
import os

import pytest
from msgspec.structs import replace

import cellmesh
from bench.chaos import faults
from bench.chaos.evidence import Attempt, Effect, Evidence, Fault, Order, Sample
from bench.chaos.hosts import STEADY
from bench.chaos.judge import judge
from bench.chaos.network import Network
from bench.chaos.observer import read_journal, storage_of
from bench.rig import BenchError
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.audit.period import Outcome, audit
from cellmesh.coordinator.runs import clock
from cellmesh.journal.bundles import read_bundle
from tests.support.runs import opened
from tests.support.upkeep import upkept

MINUTES = 30
FLAKY = "nodes: {east: {type: skill, skill: flaky, retry: {attempts: 2, backoff: 5ms}}}"


@pytest.fixture
async def evidence(tmp_path):
    """The journal and the effects are real: one step, which completes at its second attempt."""
    evidence = Evidence(MINUTES * 60, {"local": "east"})

    def flaky():
        step = cellmesh.context()
        evidence.effects.append(Effect(step.effect_key, step.attempt, step.cell, clock.now()))
        if step.attempt == 1:
            raise cellmesh.Transient("not yet")
        return 7

    async with opened(tmp_path, [flaky]) as mesh:
        run = await mesh.run(FLAKY)
        read_journal(read_bundle(await mesh.client.export(run.id))[0], evidence)
        empty = audit(io.BytesIO(), mesh.home.trust(), None)
    hashes = evidence.journals[run.id]
    evidence.orders.append(Order("key", run.id, {"east": 7}, run.status.value, run.output, "complete"))
    evidence.sighted.update((run.id, seq, entry) for seq, entry in enumerate(hashes))
    evidence.leaves.update({(run.id, hashes[0]), (run.id, hashes[-1])})
    evidence.audit = replace(empty, verdict=Outcome.COMPLETE, problem=None, leaves=2, since=1)
    evidence.faults = [Fault("kill -9 a cell", ["local"], 0, 1)] * 200
    evidence.samples = [Sample(seconds, 80, 50, 20, 10) for seconds in range(0, MINUTES * 60, 10)]
    return evidence


async def test_the_trial_can_sign_the_grant_of_its_caller(tmp_path):
    async with upkept(tmp_path) as mesh:
        await LocalClient(await storage_of(mesh.home, mesh.store)).add_caller("chaos")
        assert [caller.name for caller in await mesh.client.callers()] == ["chaos"]


def failed(evidence):
    return [finding.check for finding in judge(evidence) if finding.failures]


def the_step(evidence):
    [attempts] = evidence.attempts.values()
    return attempts


def order(**changes):
    return lambda e: e.orders.append(replace(e.orders.pop(), **changes))


def first_effect(**changes):
    return lambda e: e.effects.append(replace(e.effects.pop(0), **changes))


def audited(**changes):
    return lambda e: setattr(e, "audit", replace(e.audit, **changes))


def grown(**changes):
    return lambda e: setattr(
        e, "samples", [replace(s, **changes) if s.seconds > 1200 else s for s in e.samples]
    )


def third_attempt(evidence):
    """Even with clocks that put it before the completion."""
    the_step(evidence)[3] = Attempt("east", "local", 0)
    evidence.effects.append(replace(evidence.effects[0], attempt=3))


SPOILERS = [
    ("enough faults", lambda e: e.faults.pop()),
    ("every acknowledged run completes", lambda e: e.orders.append(Order("other", "lost", 1))),
    ("every acknowledged run completes", lambda e: e.orders.append(Order("other", "run", 1, "failed"))),
    ("a key starts one run", lambda e: e.orders.append(replace(e.orders[0], run="twin"))),
    ("a key starts one run", lambda e: e.leaves.add(("unacknowledged twin", b""))),
    ("outputs are right", order(output={"east": 8})),
    ("no completed step begins again", lambda e: e.effects.append(e.effects[0])),
    ("no completed step begins again", first_effect(time=2**62)),
    ("no completed step begins again", third_attempt),
    ("effects and journals agree", first_effect(key="of no run")),
    ("effects and journals agree", first_effect(cell="elsewhere")),
    ("effects and journals agree", first_effect(time=0)),
    ("effects and journals agree", lambda e: e.effects.pop()),
    ("steps stay in their zone", lambda e: e.zones.update(local="west", other="east")),
    ("no journal forks", lambda e: e.sighted.add((e.orders[0].run, 1, b"another"))),
    ("no journal forks", lambda e: e.sighted.add((e.orders[0].run, 99, b"after the seal"))),
    ("no journal forks", lambda e: e.sighted.clear()),
    ("every bundle is `complete`", order(verdict="valid_so_far")),
    ("the ledger audits", lambda e: e.leaves.pop()),
    ("the ledger audits", audited(verdict=Outcome.INVALID)),
    ("the ledger audits", audited(since=None)),
    ("the ledger audits", lambda e: setattr(e, "audit", None)),
    ("no crash, hang or refusal", lambda e: e.mishaps.append("a cell ended by itself")),
    ("level: memory", grown(megabytes=89)),
    ("level: tasks", grown(tasks=66)),
    ("level: sockets", grown(sockets=28)),
    ("level: etcd's size in use", grown(etcd_megabytes=11.6)),
]


async def test_each_check_passes_a_sound_run_and_alone_fails_its_own_fault(evidence):
    assert failed(evidence) == []
    assert {check for check, _ in SPOILERS} == {finding.check for finding in judge(evidence)}
    for number, (check, spoil) in enumerate(SPOILERS):
        spoil(spoilt := copy.deepcopy(evidence))
        assert failed(spoilt) == [check], number


async def test_a_late_effect_is_excused_only_as_its_own_cell_wakes(evidence):
    frozen, thawed = the_step(evidence)[1].placed, the_step(evidence)[2].completed + 5000
    first_effect(time=thawed + 10)(evidence)
    freeze = Fault(faults.FREEZE_A_CELL, ["local"], frozen, thawed)

    def failed_with(fault):
        return failed(replace(evidence, faults=[*evidence.faults, fault]))

    assert failed_with(freeze) == []
    for change in {"hosts": ["other"]}, {"kind": "cut"}, {"ended": thawed - 2000}, {"began": frozen - 2000}:
        assert failed_with(replace(freeze, **change)) == ["no completed step begins again"], change


def test_no_check_of_a_promise_passes_on_nothing():
    passed = [finding.check for finding in judge(Evidence(60, {})) if not finding.failures]
    assert passed == ["no crash, hang or refusal"]


def test_a_seed_plans_the_same_faults_of_every_kind_and_never_kills_the_steady_cell():
    of_cells, of_etcd = planned = faults.plan(3, MINUTES * 60)
    assert planned == faults.plan(3, MINUTES * 60) != faults.plan(4, MINUTES * 60)
    blows = of_cells + of_etcd
    assert len(blows) >= 200
    assert {blow.kind for blow in blows} == set(faults.KINDS)
    for blow in blows:
        if (kind := faults.KINDS[blow.kind]).act in (faults.Breaker.kill, faults.Breaker.terminate):
            assert STEADY not in kind.victims(blow.cells, blow.members)


def test_without_root_it_says_so(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(BenchError, match="run it as root"):
        Network(None, [])
