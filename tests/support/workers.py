"""Looking at what tests/support/unruly_skills.py leaves behind."""

import subprocess
from pathlib import Path

UNRULY = Path(__file__).with_name("unruly_skills.py")


def survivors(folder):
    """Those of the noted processes that have not ended."""
    pids = ",".join((folder / "pids").read_text().split())
    rows = subprocess.run(["ps", "-o", "pid=,stat=", "-p", pids], capture_output=True, text=True).stdout
    return [int(pid) for pid, state in map(str.split, rows.splitlines()) if state[0] != "Z"]


async def faults(bench, run):
    return [(entry.node, entry.detail["fault"]) for entry in await bench.entries(run, "failed")]
