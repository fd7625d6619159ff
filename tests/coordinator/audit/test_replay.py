"""What the verdict says of honest runs, of their children, and of damaged files."""

import random

import pytest
from msgspec.structs import replace

from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.coordinator.core.origin import Parent
from cellmesh.dsl.load import load_file
from cellmesh.dsl.model import Placement
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.records import Kind, Record
from tests.support.journals import Keys, Writer, anchor, write_bundle
from tests.support.plays import (
    EAST,
    KEYS,
    ORDER,
    REFUND,
    Play,
    at,
    awaiting_votes,
    document,
    person,
    refunded,
)

CHILD = """
cellmesh: 1
metadata: {name: ship, output: "${{ nodes.pack }}"}
nodes: {pack: {type: skill, skill: pack}}
"""
PARENT = """
cellmesh: 1
metadata: {name: order}
nodes:
  ship: {type: subgraph, workflow: ship.yaml, input: {box: 1}, placement: {topology: {region: eu}}}
"""


@pytest.fixture
def parent(tmp_path):
    (tmp_path / "ship.yaml").write_text(CHILD)
    (tmp_path / "order.yaml").write_text(PARENT)
    return Play(load_file(tmp_path / "order.yaml", NODE_TYPES), initiator="clerk")


def words(report):
    return {reliance.about: reliance.entries for reliance in report.on_word}


def refusal(report):
    assert report.verdict is Verdict.INVALID
    return report.problem.seq, report.problem.rule, report.problem.message


def test_an_honest_run_is_complete_and_says_what_only_the_coordinator_vouches_for():
    play = refunded()
    report, entries = play.verdict(), play.writer.read(KEYS.trust)
    assert (report.verdict, report.anchored, report.unchecked) == (Verdict.COMPLETE, False, ())
    unsigned = next(each.seq for each in entries if each.kind is Kind.VOTE and each.prover is None)
    assert words(report) == {"clock": (), "origin": (0,), "result": (3,), "vote": (unsigned,)}


def test_a_run_that_its_gate_refused_is_complete():
    report = Play(REFUND, ORDER | {"harm": 0.9}).work("assess", {}).verdict()
    assert (report.verdict, report.runs[0].outcome) == (Verdict.COMPLETE, "refused")


def test_a_journal_cut_after_any_entry_is_valid_so_far():
    play = refunded()
    while play.writer.links.pop() and play.writer.links:
        assert play.verdict().verdict is Verdict.VALID_SO_FAR


def test_a_run_with_an_inclusion_proof_is_anchored():
    play = refunded()
    assert verify(
        write_bundle([replace(play.journal, anchor=anchor(KEYS, play.writer))]), KEYS.trust
    ).anchored


def test_a_result_journalled_just_after_a_long_freeze_is_noted_and_not_refused():
    play = Play(REFUND, ORDER)
    play.apply(play.placing("assess"))
    play.now += 8 * 86_400_000
    report = play.apply(play.report("assess", {"customer": "c"})).verdict()
    assert (report.verdict, words(report)["late"]) == (Verdict.VALID_SO_FAR, (3,))


def test_flipping_a_bit_never_gives_complete():
    play = Play("cellmesh: 1\nmetadata: {name: one}\nnodes: {ask: {type: human_approval, approvers: [boss]}}")
    play.vote(person("boss"), node="ask")
    data = write_bundle([replace(play.journal, anchor=anchor(KEYS, play.writer))])
    assert verify(data, KEYS.trust).verdict is Verdict.COMPLETE
    chance = random.Random(1)
    for place in range(len(data)):
        flipped = bytearray(data)
        flipped[place] ^= 1 << chance.randrange(8)
        assert verify(bytes(flipped), KEYS.trust).verdict in (Verdict.INVALID, Verdict.UNTRUSTED_KEY), place


@pytest.mark.parametrize("payload", [b"", b"{", b"[" * 100_000, b"1e999", b'"\xff"'], ids=len)
@pytest.mark.parametrize("seq", [0, 3])
def test_a_signed_payload_that_is_no_json_is_invalid(seq, payload):
    writer = Writer(EAST)
    for entry in awaiting_votes().writer.read(KEYS.trust):
        writer.append(replace(entry.record, payload=payload) if entry.seq == seq else entry.record)
    assert refusal(verify(write_bundle([writer.journal]), KEYS.trust))[0] == seq


def test_a_small_bundle_cannot_have_one_large_payload_read_again_and_again():
    play = awaiting_votes()
    large = Record(Kind.VARIABLE, play.now, payload=b'{"a":"%s"}' % (b"x" * 500_000), salt=bytes(16))
    for _ in range(20):
        play.apply(large)
    assert "again and again" in refusal(play.verdict())[2]


def test_a_child_is_followed(parent):
    child = parent.child("ship").work("pack", "parcel")
    report = parent.hear("ship", child).verdict(child)
    assert (report.verdict, len(report.runs)) == (Verdict.COMPLETE, 2)
    assert [each.run for each in report.on_word if each.about == "origin"] == ["run-1"]
    assert "parent" in words(child.verdict())


def test_a_child_that_has_not_begun_is_listed_as_absent(parent):
    report = parent.verdict()
    assert (report.verdict, report.absent) == (Verdict.VALID_SO_FAR, (parent.child("ship").writer.run,))


def test_a_child_that_has_ended_must_be_in_the_bundle(parent):
    parent.hear("ship", parent.child("ship").work("pack"))
    assert refusal(parent.verdict())[:2] == (4, "child")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"input": {"box": True}}, "input"),
        ({"document": document(CHILD.replace("skill: pack", "skill: skim"))}, "document"),
        ({"tenant": "another"}, "tenant"),
        ({"initiator": None}, "initiator"),
        ({"inherited": Placement()}, "inherited placement"),
        ({"published": True}, "claim to be published"),
        ({"parent": Parent("run-2", at("ship"), 1)}, "parent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_child_must_start_as_its_parent_says(parent, changes, named):
    child = parent.child("ship", **changes).work("pack")
    _, rule, message = refusal(parent.hear("ship", child).verdict(child))
    assert rule == "child" and f"child's {named} is not" in message


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"told": {"seal": bytes(32)}}, "seal"),
        ({"outcome": "failed"}, "ended as"),
        ({"payload": b"{}"}, "result"),
    ],
)
def test_a_child_must_end_as_its_parent_says(parent, changes, named):
    child = parent.child("ship").work("pack", "parcel")
    seq, rule, message = refusal(parent.hear("ship", child, **changes).verdict(child))
    assert (seq, rule) == (4, "child") and named in message


def test_a_child_said_to_have_ended_must_be_sealed(parent):
    child = parent.child("ship").work("pack")
    parent.hear("ship", child)
    child.writer.links.pop()
    assert "no seal" in refusal(parent.verdict(child))[2]


def test_a_child_is_held_to_the_placement_that_it_inherited(parent):
    child = parent.child("ship").work("pack", None, KEYS.identity("abroad", topology={"region": "us"}))
    report = parent.hear("ship", child).verdict(child)
    assert (report.problem.run, report.problem.rule) == (child.writer.run, "placement")


def test_a_run_that_is_nobodys_child_cannot_ride_along():
    assert refusal(refunded().verdict(refunded(run="run-2")))[1] == "bundle"


def test_another_meshs_root_gives_untrusted_key():
    assert verify(refunded().bundle(), Keys("another").trust).verdict is Verdict.UNTRUSTED_KEY
