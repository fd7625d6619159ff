"""Retention is one policy, which only the root's key sets."""

import logging
import shutil

import pytest

from cellmesh.cell.home import rotation
from cellmesh.coordinator.lifecycle import retention, retention_policy, revocations
from cellmesh.coordinator.lifecycle.retention_policy import POLICY, Retention
from cellmesh.coordinator.runs import keys
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.keys import Key
from cellmesh.journal.store.contract import Delete, Put
from tests.support.cli import Cli

A_DAY = Retention(finished_run_days=1)


@pytest.fixture
def one_round(mesh, monkeypatch):
    monkeypatch.setattr(retention, "repeatedly", lambda what, seconds, round_: round_())

    async def go():
        await retention.keep_sweeping(mesh.storage, await mesh.session())

    return go


def set_policy(mesh, windows, key=None):
    return retention_policy.publish(mesh.storage, key or mesh.home.root_key("test"), windows)


def test_a_cell_with_windows_of_its_own_does_not_start(tmp_path):
    (tmp_path / "cell.yaml").write_text("retention: {finished_run_days: 0.00001}\n")
    assert "cellmesh retention set" in Cli(tmp_path)("cell", "--config", "cell.yaml", status=2).stderr


async def test_an_admin_sets_the_policy_and_each_deletion_is_logged(mesh, tmp_path, one_round, caplog, later):
    run, cli = await mesh.echo(key="once"), Cli(tmp_path, CELLMESH_HOME=mesh.home.path)
    (tmp_path / "cell").mkdir()
    shutil.copy(mesh.home.root_public_file, tmp_path / "cell")
    tiny = "retention", "set", "--finished-run-days", "0.00000001"
    as_a_cell = "--home", "cell", "--store", mesh.home.store_address
    assert "has no root.key" in cli(*tiny, "--yes", *as_a_cell, status=2).stderr
    assert "would delete 1 run" in cli(*tiny, status=2).stderr
    assert "above 0" in cli("retention", "set", "--start-key-days", "nan", status=2).stderr
    await retention_policy.publish(mesh.storage, mesh.home.root_key("test"), Retention(start_key_days=0.5))
    cli("retention", "set", "--finished-run-days", "1")
    shown = cli.json("retention", "show", *as_a_cell)
    assert (shown["start_key_days"], shown["message_id_days"], shown["finished_run_days"]) == (0.5, 7, 1)

    with caplog.at_level(logging.INFO):
        for _ in range(2):
            later(hours=13)
            await one_round()
    assert not await mesh.keys(keys.RUNS)
    assert f"retention deleted run {run}" in caplog.text and "start keys past 0.5 days: 1" in caplog.text


async def test_a_policy_that_the_root_did_not_sign_deletes_nothing(mesh, one_round, later):
    await mesh.echo(key="once")
    await set_policy(mesh, A_DAY, Key.generate())
    later(days=30)
    with pytest.raises(Untrusted, match="not signed by a root"):
        await one_round()
    assert await mesh.keys(keys.RUNS) and await mesh.keys(keys.START_KEYS)


@pytest.mark.parametrize("erased", [False, True])
async def test_an_earlier_policy_that_is_put_back_deletes_nothing(mesh, one_round, later, erased):
    await mesh.echo(key="once")
    await set_policy(mesh, A_DAY)
    earlier = await mesh.store.get(POLICY)
    later(seconds=1)
    await set_policy(mesh, Retention(start_key_days=400))
    await one_round()
    await mesh.store.commit([Delete(POLICY) if erased else Put(POLICY, earlier.value)])
    later(days=30)
    with pytest.raises(Untrusted, match="put back"):
        await one_round()
    assert await mesh.keys(keys.RUNS) and await mesh.keys(keys.START_KEYS)


@pytest.mark.tampers
async def test_a_policy_outlives_a_rotation_of_the_root_but_not_a_revocation(mesh):
    await set_policy(mesh, A_DAY)
    rotation.rotate_root(mesh.home)
    mesh.storage.trust = mesh.home.trust()
    assert (await retention_policy.read(mesh.storage))[0].windows == A_DAY
    signed, _ = rotation.revoke(mesh.home, mesh.storage.trust.roots[1], 0)
    await revocations.publish(mesh.storage, signed)
    with pytest.raises(Untrusted, match="cellmesh retention set"):
        await retention_policy.read(mesh.storage)


async def test_a_corrected_policy_stops_the_sweep_that_is_under_way(mesh, one_round, monkeypatch, later):
    for _ in range(3):
        await mesh.echo()
    await set_policy(mesh, A_DAY)
    later(days=2)
    monkeypatch.setattr(retention, "KEYS_AT_ONCE", 1)
    monkeypatch.setattr(retention.tidying, "tidy_all", lambda *_, drafts: set_policy(mesh, Retention()))
    await one_round()
    assert len(await mesh.keys(keys.RUNS)) == 2
