"""cellmesh installed outside the checkout runs a user's own files."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import environment
from tests.support.needs import ROOT, missing, program

TYPED = """
# pyright: reportUnnecessaryTypeIgnoreComment=true
from typing import assert_type

import cellmesh

async def status(client: cellmesh.Client) -> None:
    assert_type((await client.get("run")).status, cellmesh.Status)

with cellmesh.open() as mesh:
    assert_type(mesh.acting_for("ada").start("order"), cellmesh.Run)
    assert_type(mesh.runs(status="failed").runs, list[cellmesh.Run])
    assert_type(next(mesh.follow("run")).run, cellmesh.Run | None)
    mesh.get(rum="run")  # type: ignore
"""


def call(folder, *words):
    env = environment(PYRIGHT_PYTHON_IGNORE_WARNINGS=1)  # Or it would ask PyPI for a newer version.
    done = subprocess.run(list(map(str, words)), cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["sdist", "git", "editable"])
def test_an_installed_cellmesh_runs_a_users_files(origin, tmp_path, tmp_path_factory):
    uv = program("uv", "pip install uv")
    if origin == "git":
        package = [f"git+{ROOT.as_uri()}"] if (ROOT / ".git").exists() else missing("not a git checkout")
    elif origin == "editable":
        package = ["--editable", ROOT]
    else:  # This builds the wheel from the sdist. From git, it is built from the checkout.
        call(tmp_path, uv, "build", "--out-dir", "dist", ROOT)
        package = list((tmp_path / "dist").glob("*.whl"))
    call(tmp_path, uv, "venv", "--python", sys.executable, "venv")
    call(tmp_path, uv, "pip", "install", "--python", "venv", *package)

    project = shutil.copytree(ROOT / "examples/hello", tmp_path / "project")
    (project / "journal.py").write_text("raise SystemExit('the wrong journal was imported')")
    (project / "executors").mkdir()
    for command in ([tmp_path / "venv/bin/cellmesh"], [tmp_path / "venv/bin/python", "-m", "cellmesh"]):
        printed = call(project, *command, "run", "hello.yaml", "--skills", "skills.py", "--json")
        assert json.loads(printed)["output"] == "Hello, world."

    if origin != "git":  # It installs the same files as the sdist.
        (project / "typed.py").write_text(TYPED)
        python = tmp_path / "venv/bin/python"
        mypy = [sys.executable, "-m", "mypy", "--python-executable", python, "--warn-unused-ignores"]
        call(project, *mypy, "--cache-dir", tmp_path_factory.getbasetemp() / "mypy", "typed.py")
        call(project, sys.executable, "-m", "pyright", "--pythonpath", python, "typed.py")


def test_pyright_finds_every_module_that_the_source_imports(tmp_path):
    """One file with all the imports, since pyright takes a minute over the source itself."""
    source = "".join(
        file.read_text() for part in (ROOT / "cellmesh").iterdir() for file in python_files(part)
    )
    modules = set(
        re.findall(r"^ *(?:from (?=\S+ import )|import (?=[\w.]+(?: as \w+)?$))([\w.]+)", source, re.M)
    )
    modules -= {"annotationlib", "compression"}  # Imported only on Python 3.14 and later.
    modules.discard("zoneinfo._zoneinfo")  # The standard library's stubs leave it out.
    assert "cellmesh.dsl.values" in modules
    (tmp_path / "imports.py").write_text("".join(f"import {name}\n" for name in sorted(modules)))
    call(ROOT, sys.executable, "-m", "pyright", "--project", ROOT, tmp_path / "imports.py")


def python_files(path):
    return [path] if path.suffix == ".py" else path.rglob("*.py")
