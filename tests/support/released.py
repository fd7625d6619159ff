"""The code of each released format, from this repository's history, for making what users have stored."""

import io
import subprocess
import sys
import tarfile

from tests.support.cli import environment
from tests.support.needs import ROOT, missing

COMMITS = {1: "cc4c38f"}
FILES = ("cellmesh", "cell", "coordinator", "dsl", "executors", "journal", "placement")
FILES += ("pyproject.toml", "uv.lock", "README.md")


def unpack(format, folder):
    """Gives a new folder in `folder`, from which the release can be imported or installed."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMITS[format], *FILES], capture_output=True)
    if archive.returncode:
        missing(f"the released commit {COMMITS[format]} is not in this checkout: clone the whole history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "released", filter="data")
    return folder / "released"


def run_released(format, folder, script):
    """Run a Python file in `folder`, where `import cellmesh` gives the release. Returns what it printed."""
    env = environment(PYTHONPATH=unpack(format, folder))
    done = subprocess.run([sys.executable, script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
