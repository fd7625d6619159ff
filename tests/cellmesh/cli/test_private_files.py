"""Under the usual umask, no file that holds users' data is open to other users."""

import os
import stat

import pytest

from cellmesh.cell.home.folder import Home
from tests.support.cli import Cli
from tests.support.effects import EVERYONE, bench

FLOW = """
cellmesh: 1
metadata: {name: flow}
nodes:
  table: {type: service_call, service: data, op: execute, sql: create table notes (body text)}
  put: {type: service_call, service: storage, op: put, input: {key: a/b, text: private}}
"""


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


def test_exports_reports_and_the_services_of_a_home_in_an_open_folder_are_private(tmp_path):
    cli = Cli(tmp_path)
    cli.home.mkdir()
    (tmp_path / "flow.yaml").write_text(FLOW)
    (tmp_path / "report.html").write_text("an earlier report")
    cli("export", cli.json("run", "flow.yaml")["run"], "-o", "run.bundle")
    cli("export", "--all", "-o", "all.export")
    cli("verify", "run.bundle", "--report", "report.html")
    assert modes(*(tmp_path / name for name in ("run.bundle", "all.export", "report.html"))) == {0o600}
    assert modes(*cli.home.glob("services/**/*")) == {0o600, 0o700}


def test_git_ignores_the_services_of_a_home_in_a_project_folder(tmp_path):
    (tmp_path / "flow.yaml").touch()
    assert "/services/" in (Home(tmp_path).create().path / ".gitignore").read_text().split()


@pytest.mark.parametrize(("root", "made"), [(0o755, {0o700, 0o600}), (0o2750, {0o2750, 0o640})])
async def test_a_folder_bucket_is_shared_only_with_a_group_that_it_was_given_to(tmp_path, root, made):
    folder = tmp_path / "exports"
    folder.mkdir()
    folder.chmod(root)
    async with bench(
        tmp_path, services={"buckets": {"default": {"folder": str(folder), "allow": EVERYONE}}}
    ) as cell:
        await cell.service("storage", "put", {"key": "a/b", "text": "private"})
        assert modes(*folder.rglob("*")) == made
        (folder / "acme").chmod(root | 0o055)
        await cell.service("storage", "list", {})
    assert modes(*folder.rglob("*")) == made and modes(folder) == {root}


async def test_a_declared_database_is_made_private_and_one_that_exists_keeps_its_mode(tmp_path):
    (tmp_path / "old").touch(0o644)
    databases = {name: {"sqlite": str(tmp_path / name), "allow": EVERYONE} for name in ("old", "new")}
    async with bench(tmp_path, services={"databases": databases}) as cell:
        for name in databases:
            await cell.service(f"data.{name}", "execute", {"sql": "create table notes (body text)"})
    assert (modes(tmp_path / "old"), modes(tmp_path / "new")) == ({0o644}, {0o600})
