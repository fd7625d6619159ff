"""Following a child into another mesh's bundle."""

import pytest
from msgspec.structs import replace

from cellmesh.coordinator.audit.replay import Verdict
from tests.support.journals import Keys
from tests.support.plays import Play

THEIRS = Keys("partner")
CHILD = """
cellmesh: 1
metadata:
  name: ship
  inputs: {type: object, properties: {speed: {default: slow}}}
  output: ${{ nodes.pack }}
nodes: {pack: {type: skill, skill: pack}}
"""
PARENT = """
cellmesh: 1
metadata: {name: order}
nodes: {ship: {type: subgraph, remote: partner, workflow: ship, input: {box: 1}}}
"""


@pytest.fixture
def parent():
    """Its step asks for a child on another mesh, with no such mesh running."""
    return Play(PARENT)


def theirs(box=1):
    play = Play(CHILD, {"box": box, "speed": "slow"}, run="far-1", coordinator=THEIRS.identity("depot"))
    return play.work("pack", "parcel")


def verdict(parent, heard, shown, **changes):
    parent.hear(
        "ship", heard, {"remote": "partner", "remote_run": "far-1", "mesh": THEIRS.trust.mesh}, **changes
    )
    return parent.verdict(bundles=shown, roots=[THEIRS.trust])


def test_without_its_bundle_it_is_listed_as_not_followed(parent):
    report = verdict(parent, theirs(), [])
    assert report.verdict is Verdict.COMPLETE and "remote" in [each.about for each in report.on_word]
    assert [(each.remote, each.run, each.followed) for each in report.remotes] == [
        ("partner", "far-1", False)
    ]


def test_with_its_bundle_and_root_it_is_followed(parent):
    child = theirs()
    report = verdict(parent, child, [child.bundle()])
    assert report.verdict is Verdict.COMPLETE and report.remotes[0].followed
    assert (report.runs[1].mesh, report.runs[1].run) == (THEIRS.trust.mesh, "far-1")


def test_another_history_of_that_run_is_invalid(parent):
    assert "seal" in verdict(parent, theirs(), [theirs().bundle()]).problem.message


def test_a_child_with_other_input_is_invalid(parent):
    child = theirs(box=2)
    assert "other input" in verdict(parent, child, [child.bundle()]).problem.message


def test_a_changed_output_is_invalid(parent):
    child = theirs()
    assert "result" in verdict(parent, child, [child.bundle()], payload=b'{"output":"gold"}').problem.message


def test_a_damaged_bundle_of_the_child_is_invalid(parent):
    child = theirs()
    child.writer.links[1] = replace(
        child.writer.links[1], signed=(child.writer.links[1].signed[0], bytes(64))
    )
    problem = verdict(parent, child, [child.bundle()]).problem
    assert (problem.run, problem.seq, problem.rule) == ("far-1", 1, "signature")
