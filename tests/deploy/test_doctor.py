"""`doctor` tells each fault from a healthy mesh, with its cause and the next step."""

from datetime import UTC, datetime, timedelta

import pytest
import trustme

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.doctor import Health, Part, examine
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.runs import clock
from tests.support.cells import mesh
from tests.support.cli import Cli
from tests.support.needs import free_port


@pytest.fixture
async def home(tmp_path):
    made = Home(tmp_path / "home").create()
    async with connected(made, configure()) as storage:
        await storage.blobs.shared()
    return made


async def said(home, health, **settings):
    return {
        each.part: each.text for each in await examine(home, configure(**settings)) if each.health is health
    }


def test_without_a_mesh_it_exits_1_and_makes_nothing(tmp_path):
    findings = Cli(tmp_path).json("doctor", status=1)["findings"]
    assert [each["part"] for each in findings if each["health"] == "bad"] == ["store", "certificates"]
    assert not list(tmp_path.iterdir())


async def test_a_store_that_does_not_answer(home):
    target = f"127.0.0.1:{free_port()}"
    bad = await said(home, Health.BAD, store=f"etcd://{target}")
    assert list(bad) == [Part.STORE]
    assert target in bad[Part.STORE]


async def test_the_store_of_another_mesh(home, tmp_path):
    bad = await said(Home(tmp_path / "other").create(), Health.BAD, store=home.store_address)
    assert f"belongs to mesh {home.trust().mesh}" in bad[Part.STORE]


async def test_a_blob_store_that_is_not_the_meshes(home, tmp_path):
    assert "CELLMESH_BLOBS" in (await said(home, Health.BAD, blobs=str(tmp_path / "other")))[Part.BLOBS]
    assert not (tmp_path / "other").exists()


async def test_a_cell_certificate_that_is_missing_or_ends_soon(home, tmp_path):
    Cli(tmp_path)("enroll", "--home", home.path, "--pool", "eu", "--days", 10, "--out", "cell")
    cell, where = Home(tmp_path / "cell"), {"store": home.store_address, "blobs": home.blobs_address}
    assert "expires in 9 days" in (await said(cell, Health.WARNING, name="eu-1", **where))[Part.CERTIFICATES]
    assert "has no certificate" in (await said(cell, Health.BAD, name="us-1", **where))[Part.CERTIFICATES]


@pytest.mark.parametrize(
    ("host", "days", "health", "text"),
    [
        ("cell.test", 90, Health.OK, "is valid for 89 more days"),
        ("cell.test", 5, Health.WARNING, "expires in 4 days"),
        ("cell.test", -1, Health.BAD, "has expired"),
        ("other.test", 90, Health.BAD, "not valid for 'cell.test'"),
    ],
)
async def test_the_tls_certificate_is_judged_as_a_peer_would(home, tmp_path, host, days, health, text):
    authority, both, ca = trustme.CA(), str(tmp_path / "cell.pem"), str(tmp_path / "ca.pem")
    issued = authority.issue_cert(host, not_after=datetime.now(UTC) + timedelta(days))
    issued.private_key_and_cert_chain_pem.write_to_path(both)
    authority.cert_pem.write_to_path(ca)
    settings = {"tls": {"cert": both, "key": both, "ca": ca}, "advertise": "https://cell.test:7400"}
    assert text in (await said(home, health, **settings))[Part.CERTIFICATES]


async def test_a_clock_that_differs_from_a_live_cells_and_a_cell_out_of_reach(tmp_path, monkeypatch):
    async with mesh(tmp_path) as cells:
        cell, now = await cells.add("a", relayed=True), clock.now
        assert set(await said(cells.home, Health.OK)) >= set(Part) - {Part.STORE}
        for seconds, health, text in ((300, Health.BAD, "ahead of a"), (-30, Health.WARNING, "behind a")):
            monkeypatch.setattr(clock, "now", lambda seconds=seconds: now() + seconds * 1000)
            assert text in (await said(cells.home, health))[Part.CLOCK]
        cell.peer_relay.close()
        assert "cannot reach a" in (await said(cells.home, Health.WARNING))[Part.PEERS]
