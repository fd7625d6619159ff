"""cellmesh installed outside the checkout runs a user's own files."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import environment
from tests.support.needs import ROOT, missing, program


def call(folder, *words):
    done = subprocess.run(
        list(map(str, words)), cwd=folder, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_cellmesh_runs_a_users_files(origin, tmp_path):
    uv = program("uv", "pip install uv")
    if origin == "wheel":
        call(tmp_path, uv, "build", "--wheel", "--out-dir", "dist", ROOT)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        package = (
            f"git+{ROOT.as_uri()}" if (ROOT / ".git").exists() else missing("this is not a git checkout")
        )
    call(tmp_path, uv, "venv", "--python", sys.executable, "venv")
    call(tmp_path, uv, "pip", "install", "--python", "venv", package)

    project = shutil.copytree(ROOT / "examples/hello", tmp_path / "project")
    (project / "journal.py").write_text("raise SystemExit('the wrong journal was imported')")
    (project / "executors").mkdir()
    for command in ([tmp_path / "venv/bin/cellmesh"], [tmp_path / "venv/bin/python", "-m", "cellmesh"]):
        printed = call(project, *command, "run", "hello.yaml", "--skills", "skills.py", "--json")
        assert json.loads(printed)["output"] == "Hello, world."
