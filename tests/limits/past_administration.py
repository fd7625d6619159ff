"""The admin log and legal holds."""

import pytest

from cellmesh.cell.service import auditing
from cellmesh.coordinator.audit import administration
from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.ledger import export_pins
from cellmesh.coordinator.lifecycle import retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import LegalHold
from cellmesh.journal.encoding import Malformed
from tests.limits.stated import async_edge, elsewhere, stated
from tests.support.upkeep import upkept

elsewhere(
    "Hours for which exports keep retention waiting",
    export_pins.MAX_HOURS,
    "coordinator/ledger/test_export_pins.py::exports_keep_retention_waiting_for_a_day_at_most",
)


@pytest.fixture
async def mesh(tmp_path):
    async with upkept(tmp_path) as mesh:
        yield mesh


def hold(mesh, name, runs=0):
    held = LegalHold(frozenset(map(first_id_at, range(runs))), placed=1)
    return retention_policy.place_hold(mesh.storage, mesh.home.root_key("test"), name, held)


@stated("Admin records in an export that its ledger lacks", administration.MAX_STRAYS)
def test_strays(most):
    checker = administration.Administration(None)
    for _ in range(most):
        checker.take(b"")
    with pytest.raises(Malformed, match="that its ledger lacks"):
        checker.take(b"")


@stated("Admin records that a page of the log looks at", auditing.MAX_EXAMINED, lowered=1)
async def test_examined(most, mesh, monkeypatch):
    monkeypatch.setattr(auditing, "MAX_EXAMINED", most)
    for name in ("first", "second"):
        await mesh.client.save_person(name)
    page = await mesh.client.admin_log(subject="first")
    assert not page.records and (await mesh.client.admin_log(subject="first", cursor=page.cursor)).records


@stated("Legal holds", retention_policy.MAX_HOLDS, lowered=1)
async def test_holds(most, mesh, monkeypatch):
    monkeypatch.setattr(retention_policy, "MAX_HOLDS", most)
    await async_edge(lambda n: hold(mesh, f"case-{n}"), most, ValueError, "lift one")


@stated("Runs that legal holds name, together", retention_policy.MAX_HELD_RUNS)
async def test_held_runs(most, mesh):
    await hold(mesh, "large", most)
    with pytest.raises(ValueError, match="lift one"):
        await hold(mesh, "more", 1)
