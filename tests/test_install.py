"""cellmesh installed outside the checkout runs a user's own files."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import environment
from tests.support.needs import ROOT, missing, program

TYPED = """
import cellmesh

async def status(client: cellmesh.Client) -> None:
    reveal_type((await client.get("run")).status)
"""


def call(folder, *words):
    done = subprocess.run(
        list(map(str, words)), cwd=folder, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", "sdist", "git", "editable"])
def test_an_installed_cellmesh_runs_a_users_files(origin, tmp_path, tmp_path_factory):
    uv = program("uv", "pip install uv")
    if origin == "git":
        package = [f"git+{ROOT.as_uri()}"] if (ROOT / ".git").exists() else missing("not a git checkout")
    elif origin == "editable":
        package = ["--editable", ROOT]
    else:  # Without `--wheel`, the wheel is built from the sdist.
        call(tmp_path, uv, "build", *(["--wheel"] if origin == "wheel" else []), "--out-dir", "dist", ROOT)
        package = list((tmp_path / "dist").glob("*.whl"))
    call(tmp_path, uv, "venv", "--python", sys.executable, "venv")
    call(tmp_path, uv, "pip", "install", "--python", "venv", *package)

    project = shutil.copytree(ROOT / "examples/hello", tmp_path / "project")
    (project / "journal.py").write_text("raise SystemExit('the wrong journal was imported')")
    (project / "executors").mkdir()
    for command in ([tmp_path / "venv/bin/cellmesh"], [tmp_path / "venv/bin/python", "-m", "cellmesh"]):
        printed = call(project, *command, "run", "hello.yaml", "--skills", "skills.py", "--json")
        assert json.loads(printed)["output"] == "Hello, world."

    (project / "typed.py").write_text(TYPED)
    mypy = [sys.executable, "-m", "mypy", "--python-executable", tmp_path / "venv/bin/python"]
    printed = call(project, *mypy, "--cache-dir", tmp_path_factory.getbasetemp() / "mypy", "typed.py")
    assert "Status" in printed
