"""Each row of docs/limits.md states a constant of the code, and a probe tries it just past that value.

The probes are in the `past_*.py` files, which pytest collects only when they are named.
"""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.limits.stated import ELSEWHERE, ROWS
from tests.support.cli import environment
from tests.support.needs import ROOT

PROBES = sorted(Path(__file__).parent.glob("past_*.py"))
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def test_the_page_states_the_codes_values_and_each_has_a_probe():
    for file in PROBES:
        importlib.import_module(f"tests.limits.{file.stem}")
    page, found = (ROOT / "docs/limits.md").read_text(), {}
    for row, value in re.findall(r"^\| (?!limit \|)(.+?) \| (.+?) \|", page, re.MULTILINE):
        number, unit = re.match(r"([\d,]+) ?(\w*)", value).groups()
        found[row] = int(number.replace(",", "")) * UNITS.get(unit, 1), value.endswith("†")
    assert found == ROWS
    for file, name in (test.split("::") for test in ELSEWHERE):
        assert f"def test_{name}(" in (ROOT / "tests" / file).read_text()


@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_every_limit_holds_just_past_its_value_under_a_cap_on_time_and_memory():
    command = [
        sys.executable,
        "-m",
        "tests.limits.capped",
        "-v",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *PROBES,
    ]
    # Otherwise malloc reserves 64 MiB of addresses for each thread.
    done = subprocess.run(
        command, cwd=ROOT, env=environment(MALLOC_ARENA_MAX=1), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
