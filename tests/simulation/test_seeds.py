"""The simulation's own command, since only a fresh process can fix the order of its sets.

No test names a seed for what it shows, so a change to the engine may shift every course.
"""

import os
import re
import subprocess
import sys

import pytest

from tests.simulation.features import SIGNS
from tests.simulation.planted import BUGS
from tests.support.needs import ROOT


def simulated(*arguments, **environment):
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    ended = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout
    return ended.stdout


@pytest.mark.timeout(600)
def test_the_promises_hold_through_every_fault_feature_and_node_type():
    said = simulated("--seeds", "0:60", "--cover")
    assert "60 passed, 0 failed" in said
    assert f"all {len(SIGNS)} kinds were seen" in said


@pytest.mark.timeout(600)
def test_a_seed_takes_the_same_course_whatever_ran_before_it_and_in_whichever_process():
    options = "--fingerprints", "--with", "remotes,schedules,archive,ledger"
    forwards = simulated("--seeds", "1,2,3", *options, PYTHONHASHSEED="0").splitlines()[:3]
    backwards = simulated("--seeds", "3,2,1", "--jobs", "2", *options, PYTHONHASHSEED="2").splitlines()[:3]
    assert forwards == backwards[::-1]
    assert len({line.split()[-1] for line in forwards}) == 3


@pytest.mark.timeout(600)
def test_every_planted_bug_is_caught():
    said = simulated("--seeds", "0:1000", "--plant", "all")
    assert re.findall(r"^(\w+): caught by 1 of ", said, re.MULTILINE) == list(BUGS)
