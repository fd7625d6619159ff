"""`doctor`, the docs and the Compose file agree on the oldest etcd that will do."""

import re

import pytest

from cellmesh.cell.config import configure
from cellmesh.cell.home.doctor import Health, examine
from cellmesh.cell.home.folder import Home
from cellmesh.journal.store.etcd.versions import ADVICE, is_recent
from tests.support.etcd import Etcd
from tests.support.needs import ROOT, free_port


@pytest.mark.parametrize("version", ["3.3.27", "3.4.45", "3.5.4", "3.5.32", "3.6.13", "3.7.0-rc.1", ""])
def test_an_old_release(version):
    assert not is_recent(version)


@pytest.mark.parametrize("version", ["3.5.33", "3.5.100", "3.6.14", "3.7.1", "3.10.0", "4.0.0"])
def test_a_recent_release(version):
    assert is_recent(version)


def test_the_docs_and_the_compose_file_have_the_same_minimum():
    assert ADVICE.removeprefix("upgrade to ") in (ROOT / "docs/stores.md").read_text()
    assert is_recent(re.search(r"etcd:v(\S+)", (ROOT / "deploy/compose/compose.yaml").read_text())[1])


async def test_doctor_judges_each_member_as_a_user_who_is_not_root(tmp_path, monkeypatch):
    with Etcd(tmp_path / "etcd") as etcd:
        etcd.require_login("cell", "secret")
        monkeypatch.setenv("CELLMESH_STORE_USER", "cell")
        monkeypatch.setenv("CELLMESH_STORE_PASSWORD", "secret")
        version, down = etcd.status()["version"], f"127.0.0.1:{free_port()}"
        found = await examine(Home(tmp_path / "home").create(), configure(store=f"{etcd.address},{down}"))

    up, silent = (each for each in found if each.text.startswith("etcd at "))
    assert up.text.startswith(f"etcd at {etcd.members[0].target} is {version}")
    assert (up.health is Health.OK, ADVICE not in up.text) == (is_recent(version),) * 2
    assert (silent.health, down in silent.text) == (Health.WARNING, True)
