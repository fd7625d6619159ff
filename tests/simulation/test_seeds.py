"""The simulation's own command, since only a fresh process can fix the order of its sets."""

import os
import re
import subprocess
import sys

import pytest

from cellmesh.executors.registry import NODE_TYPES
from tests.simulation.weather import KINDS
from tests.support.needs import ROOT

SEEDS = "0:2000"
"""For a planted bug. The simulation stops at the first seed that shows it."""


def simulated(*arguments, **environment):
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    ended = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert not ended.stderr
    return ended.stdout


@pytest.mark.timeout(600)
def test_the_promises_hold_through_every_fault_on_every_node_type():
    said = simulated("--seeds", "0:40")
    assert "40 passed, 0 failed" in said, said
    seen = set(re.findall(r"[:,] ([a-z_ ]+) \d+", said))
    assert seen >= {
        *KINDS,
        *NODE_TYPES.types,
        "approved call",
        "takeover",
        "held",
        "timer",
        "compensate",
        "finally",
        "cancel",
        "migrate",
        "zone",
        "snapshot",
        "trim",
        "rotation",
    }


def test_a_seed_takes_the_same_course_whatever_ran_before_it():
    forwards = simulated("--seeds", "1,2,3", "--fingerprints", PYTHONHASHSEED="1").splitlines()[:3]
    backwards = simulated("--seeds", "3,2,1", "--fingerprints", PYTHONHASHSEED="2").splitlines()[:3]
    assert forwards == backwards[::-1]
    assert len({line.split()[-1] for line in forwards}) == 3


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("bug", "seeds", "complaint"),
    [
        ("removed_fence", f"7,{SEEDS}", "promise 3: .* appended to "),
        ("ignored_lease", f"7,{SEEDS}", "promise 3: .* after its lease had ended"),
        ("effect_before_intent", SEEDS, "promise 2: .* before its intent was durable"),
        ("skipped_hard_rung", SEEDS, "promise 4: |this needs the key .* of the level"),
        ("forgotten_attempt", f"10,{SEEDS}", "promise 1: "),
        ("ignored_hold", SEEDS, "promise 2: .* without the operator"),
        ("forgetful_snapshot", SEEDS, "KeyError|not its replay's"),
        ("unconditional_permits", f"27,{SEEDS}", "limits: |a limit still has"),
        # Few seeds show these, and which they are changes with the engine.
        ("hasty_report", f"88,{SEEDS}", "stop means stop: "),
        ("unchecked_sender", f"43,{SEEDS}", "promise 3: .* from a past coordinator"),
    ],
)
def test_a_planted_bug_is_caught(bug, seeds, complaint):
    said = simulated("--seeds", seeds, "--plant", bug)
    assert re.search(complaint, said), said
