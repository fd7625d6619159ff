"""The chaos run's judge passes a real run, and fails it for each thing that can be wrong with it."""

import copy
import os
import shutil
import time

import msgspec
import pytest
from msgspec.structs import replace

import cellmesh
from bench.chaos import faults
from bench.chaos.breaker import Breaker
from bench.chaos.cell import noting_signatures
from bench.chaos.clocks import Clock, true_ns
from bench.chaos.evidence import (
    EFFECTS,
    OBSERVED,
    SIGNED,
    Attempt,
    Effect,
    Evidence,
    Fault,
    Observed,
    Order,
    Sample,
    Trace,
)
from bench.chaos.judge import judge
from bench.chaos.layout import STEADY
from bench.chaos.namespaces import own_mounts
from bench.chaos.observer import MeshObserver, storage_of
from bench.chaos.reading import read
from bench.rig import BenchError
from cellmesh.cell.home.connect import ledger_identity
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.audit.period import Outcome
from cellmesh.journal import signatures
from tests.support.upkeep import upkept

MINUTES = 30
FLAKY = "nodes: {east: {type: skill, skill: flaky, retry: {attempts: 2, backoff: 5ms}}}"


@pytest.fixture
async def kept(tmp_path, monkeypatch):
    """The folder of a real run on a clock that is far ahead: one step, which completes at its second try."""
    (kept := tmp_path / "kept").mkdir()
    observed, effects = Observed(MINUTES * 60, {"local": "east"}), []
    monkeypatch.setattr(time, "time_ns", time.time_ns)  # So that it is put back.
    monkeypatch.setattr(signatures, "sign", noting_signatures(kept / SIGNED))
    Clock(tmp_path / "clock").adopt()
    Clock(tmp_path / "clock").offset = 600

    def flaky():
        step = cellmesh.context()
        effects.append(Effect(step.effect_key, step.attempt, step.cell, true_ns() // 1_000_000))
        if step.attempt == 1:
            raise OSError(28, os.strerror(28))
        return 7

    async with upkept(tmp_path, skills=[flaky]) as mesh:
        storage = await storage_of(mesh.home, mesh.store, mesh.storage.blobs.direct)
        await LocalClient(storage).add_caller("chaos", proofs=("asserted",))
        observer = MeshObserver(storage, observed, kept)
        observed.orders.append(Order("key", (await mesh.run(FLAKY)).id, {"east": 7}))
        await observer.collect(observed.orders[0])
        await observer.export(ledger_identity(mesh.home))
        await observer.keep_checkpoint(0)
        shutil.copy(mesh.home.root_public_file, kept)
    observed.faults = [Fault(kind, ["local"], 0, 1) for kind in [*faults.KINDS] * 300][:300]
    observed.samples = [Sample(seconds, 80, 50, 20, 10) for seconds in range(0, MINUTES * 60, 10)]
    (kept / OBSERVED).write_bytes(msgspec.json.encode(observed))
    (kept / EFFECTS).write_bytes(msgspec.json.Encoder().encode_lines(effects))
    return kept


@pytest.fixture
def evidence(kept):
    evidence = read(kept)
    [(run, hashes)] = evidence.journals.items()
    assert +evidence.traces == {Trace.AHEAD: len(hashes), Trace.FULL: 1}
    evidence.traces.update(Trace)
    evidence.sighted.update((run, seq, entry) for seq, entry in enumerate(hashes))
    return evidence


def test_a_traceback_and_an_entry_with_no_true_time_are_mishaps(kept, tmp_path):
    (kept / "local.log").write_text("Traceback (most recent call last):")
    (kept / SIGNED).write_text((kept / SIGNED).read_text()[:-3])
    untimed, traceback = read(kept).mishaps
    assert ("no cell noted that it signed" in untimed, traceback) == (True, "local logged 1 tracebacks")
    with pytest.raises(BenchError, match="not the folder of a chaos run"):
        read(tmp_path)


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
    ("enough faults, of every kind", lambda e: e.faults.pop()),
    ("enough faults, of every kind", lambda e: setattr(e, "faults", e.faults[1 : len(faults.KINDS)] * 20)),
    ("the faults reach the runs", lambda e: e.traces.pop(Trace.CRASHED)),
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
    passed = [finding.check for finding in judge(Evidence(MINUTES * 60, {})) if not finding.failures]
    assert passed == ["no crash, hang or refusal"]


def test_a_seed_plans_the_same_faults_of_every_kind_and_never_kills_the_steady_cell():
    planned = faults.plan(3, MINUTES * 60)
    assert planned == faults.plan(3, MINUTES * 60) != faults.plan(4, MINUTES * 60)
    blows = [blow for series in planned for blow in series]
    assert len(blows) >= 350
    assert {blow.kind for blow in blows} == set(faults.KINDS)
    for blow in blows:
        if (kind := faults.KINDS[blow.kind]).act in (
            Breaker.kill,
            Breaker.terminate,
            Breaker.restart_when_full,
        ):
            assert STEADY not in kind.victims(blow.cells, blow.members)


def test_without_root_it_says_so(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(BenchError, match="run it as root"):
        own_mounts()
