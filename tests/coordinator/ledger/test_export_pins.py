"""An export of the mesh while retention sweeps."""

import io

import pytest

from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.ledger import export, export_pins
from cellmesh.coordinator.lifecycle import removal, retention, retention_policy
from cellmesh.coordinator.lifecycle.retention_policy import Retention
from cellmesh.coordinator.runs import keys
from cellmesh.journal.store.contract import Unavailable
from tests.support.runs import until


async def outlived(mesh, later):
    """Gives a round of the sweep, for which three runs are due."""
    await mesh.echo()
    await mesh.finish(await mesh.family())
    await mesh.archive()
    await retention_policy.publish(mesh.storage, mesh.home.root_key(""), Retention(finished_run_days=1))
    later(days=2)
    session = await mesh.session()

    async def sweep():
        await retention.sweep_due(mesh.storage, session)
        return len(await mesh.keys(keys.RUNS))

    return sweep


def before_each_bundle(monkeypatch, act):
    real = export.MeshExport.bundle

    async def bundle(*given):
        await act()
        async for chunk in real(*given):
            yield chunk

    monkeypatch.setattr(export.MeshExport, "bundle", bundle)


@pytest.mark.parametrize("one_tenant", [False, True])
async def test_a_sweep_waits_for_an_export_and_then_goes_on(mesh, later, monkeypatch, one_tenant):
    sweep = await outlived(mesh, later)
    before_each_bundle(monkeypatch, sweep)
    data = b"".join([it async for it in mesh.client.export_tenant()]) if one_tenant else await mesh.exported()
    found = audit(io.BytesIO(data), mesh.home.trust(), None, one_tenant=one_tenant)
    assert (found.verdict, found.runs) == ("complete", 3)
    assert await sweep() == 0
    assert len((await mesh.audit()).removed) == 3


async def test_an_export_that_begins_just_before_a_deletion_stops_it(etcd_mesh, later, monkeypatch):
    sweep, real = await outlived(etcd_mesh, later), removal.remove

    async def overtaken(*given):
        async with export_pins.pinned(etcd_mesh.store):
            return await real(*given)

    with monkeypatch.context() as patch:
        patch.setattr(removal, "remove", overtaken)
        assert await sweep() == 3
    assert await sweep() == 0


async def test_a_sweep_waits_for_the_last_of_several_exports(mesh, later):
    sweep = await outlived(mesh, later)
    async with export_pins.pinned(mesh.store) as check:
        await mesh.exported()
        assert await sweep() == 3
        await check()


async def test_an_export_that_stalls_is_not_waited_for_and_says_so(mesh, later, monkeypatch):
    sweep = await outlived(mesh, later)

    async def stall():
        later(minutes=export_pins.LAPSE_MINUTES)
        assert await sweep() == 0

    before_each_bundle(monkeypatch, stall)
    with pytest.raises(Unavailable, match="export again"):
        await mesh.exported()


async def test_a_long_export_renews_its_pin(mesh, later, monkeypatch):
    async def is_renewed():
        return (await mesh.store.get(export_pins.PINS)).modified > before

    sweep = await outlived(mesh, later)
    monkeypatch.setattr(export_pins, "RENEW_SECONDS", 0.01)
    async with export_pins.pinned(mesh.store) as check:
        for _ in range(4):
            later(minutes=export_pins.LAPSE_MINUTES / 3)
            before = (await mesh.store.get(export_pins.PINS)).modified
            await until(is_renewed)
        assert await sweep() == 3
        await check()


async def test_exports_keep_retention_waiting_for_a_day_at_most(mesh, later):
    sweep = await outlived(mesh, later)
    for hours in (export_pins.MAX_HOURS - 1, 2):
        async with export_pins.pinned(mesh.store):
            assert await sweep() == 3
        later(hours=hours)
    async with export_pins.pinned(mesh.store) as check:
        assert await sweep() == 0
        with pytest.raises(Unavailable, match="put off for 24 hours"):
            await check()
    assert not await mesh.keys(export_pins.PUT_OFF)
