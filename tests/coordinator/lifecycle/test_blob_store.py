"""Nothing leaves the store unless the mesh's blob store has it, and a mesh can change its blob store."""

import os
import shutil
import stat
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.driver import coordinator
from cellmesh.coordinator.lifecycle import archive
from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import clock, keys
from cellmesh.coordinator.runs.blobs import MeshBlobs
from cellmesh.journal.store.addresses import open_blobs
from cellmesh.journal.store.contract import Unavailable
from tests.support.cli import Cli
from tests.support.runs import until
from tests.support.upkeep import LARGE, WAITS, upkept

HUGE = "nodes: {make: {type: skill, skill: text, input: {size: 2000000}}}"


@contextmanager
def unmounted(folder):
    """What is written to the mount point meanwhile is hidden when the mount comes back."""
    away = folder.rename(folder.with_name("away"))
    folder.mkdir()
    try:
        yield
    finally:
        shutil.rmtree(folder)
        away.rename(folder)


async def is_parked(mesh, run):
    return await mesh.store.get(keys.live(run)) is None


async def test_runs_and_large_values_outlive_a_mount_that_drops(mesh):
    folder, before = mesh.home.path / "blobs", await mesh.echo(LARGE)
    await mesh.archive()
    with unmounted(folder):
        runs = [await mesh.echo(LARGE), await mesh.echo()]
        huge = (await mesh.run(HUGE)).id
        await mesh.client.send("desk", LARGE)
        await mesh.archive()
        assert not list(folder.iterdir())
        with pytest.raises(Unavailable, match="check its mount"):
            await mesh.storage.journal(before)
    await mesh.archive()
    assert not await mesh.keys("journal/")
    outputs = [(await mesh.finish(run)).output for run in (before, *runs, huge)]
    assert outputs == [{"say": LARGE}, {"say": LARGE}, {"say": "hello"}, {"make": "x" * 2_000_000}]
    assert LARGE in str((await mesh.run("nodes: {hear: {type: inbox, agent: desk}}")).output)


async def test_runs_that_wait_for_the_blob_store_keep_no_other_from_being_taken_over(tmp_path, monkeypatch):
    async with upkept(tmp_path) as mesh:
        large = await mesh.start(WAITS, {"value": LARGE})
        small = await mesh.start(WAITS.replace("desk", "door"))
        for run in large, small:
            await until(partial(is_parked, mesh, run))
    tries = []

    async def away(self, name):
        tries.append(name)
        raise Unavailable("the blob store is away")

    monkeypatch.setattr(coordinator, "LOADS_AT_ONCE", 1)
    async with upkept(tmp_path) as mesh:
        with monkeypatch.context() as outage:
            outage.setattr(MeshBlobs, "get", away)
            await mesh.client.send("desk", 1)
            await until(lambda: tries)
            await mesh.client.send("door", 2)
            assert (await mesh.finish(small)).output == {"hear": 2}
        assert (await mesh.finish(large)).output == {"hear": 1}


@pytest.mark.parametrize("comes_back", [False, True])
async def test_a_mount_that_drops_under_the_write_of_a_bundle_costs_nothing(mesh, monkeypatch, comes_back):
    run, direct = await mesh.echo(LARGE), mesh.storage.blobs.direct
    outage, put = unmounted(mesh.home.path / "blobs"), direct.put

    async def astray(name, data):
        outage.__enter__()
        await put(name, data)
        if comes_back:
            outage.__exit__(None, None, None)

    monkeypatch.setattr(direct, "put", astray)
    with suppress(Unavailable):
        await mesh.archive()
    if not comes_back:
        outage.__exit__(None, None, None)
    assert await mesh.keys(keys.journal(run))
    assert (await mesh.finish(run)).output == {"say": LARGE}


async def test_a_mount_that_drops_under_the_write_of_a_value_costs_nothing(mesh, monkeypatch):
    blobs, outage = mesh.storage.blobs, unmounted(mesh.home.path / "blobs")
    assert await blobs.shared()
    put = blobs.direct.put
    monkeypatch.setattr(blobs.direct, "put", lambda name, data: outage.__enter__() or put(name, data))
    await blobs.put("runs/one/value", b"value")
    outage.__exit__(None, None, None)
    assert await blobs.get("runs/one/value") == b"value"


async def test_a_deletion_while_the_mount_is_away_is_finished_when_it_is_back(mesh):
    await mesh.echo(LARGE)
    await mesh.archive()
    with unmounted(mesh.home.path / "blobs"), pytest.raises(Unavailable, match="check its mount"):
        await sweep(mesh.storage, Retention(finished_run_days=1), clock.now() + 2 * DAY)
    await sweep(mesh.storage, Retention(finished_run_days=1), clock.now() + 2 * DAY)
    assert not mesh.blobs()


async def test_etcd_with_no_blob_store_keeps_everything_until_it_gets_one(tmp_path, etcd_address):
    async with upkept(tmp_path, etcd_address, blobs=None) as mesh:
        huge, redacted, deleted = (await mesh.run(HUGE)).id, await mesh.echo(LARGE), await mesh.echo(LARGE)
        assert "no blob store is named" in await mesh.storage.blobs.announce("first")
        await mesh.archive()
        await archive.rewrite(mesh.storage, redacted, lambda old: old.redacting(range(len(old.entries))))
        assert not (mesh.home.path / "blobs").exists()
        assert not await mesh.keys(f"blob/runs/{redacted}") and await mesh.keys(f"blob/runs/{deleted}")
    other = Home(tmp_path / "other")
    other.path.mkdir()
    for file in mesh.home.root_public_file, mesh.home.path / "levels.key":
        shutil.copy(file, other.path)
    async with connected(other, configure(store=etcd_address)) as storage:
        assert (await LocalClient(storage).get(huge)).output == {"make": "x" * 2_000_000}
        assert (await storage.journal(redacted)).redacted
    async with upkept(tmp_path, etcd_address, blobs="named") as mesh:
        await mesh.archive()
        assert not await mesh.keys("journal/")
        await sweep(mesh.storage, Retention(finished_run_days=1), clock.now() + 2 * DAY)
        assert not await mesh.keys("blob/")


async def test_a_mesh_that_archived_to_a_cells_own_disk_is_moved_off_it(tmp_path, etcd_address):
    async with upkept(tmp_path, etcd_address) as mesh:
        archived, stray = await mesh.echo(LARGE), await mesh.echo()
        await mesh.archive()
        spilled = await mesh.echo(LARGE)
        (name, file), *_ = [each for each in mesh.blobs().items() if stray.encode() in each[1].read_bytes()]
        await open_blobs(str(tmp_path / "beneath")).put(name, file.read_bytes())
        file.unlink()
    async with upkept(tmp_path, etcd_address, blobs=None) as mesh:
        held = set(mesh.blobs())
        kept = await mesh.echo(LARGE)
        await mesh.archive()
        assert (await mesh.finish(archived)).output == {"say": LARGE} and set(mesh.blobs()) == held

    cli = Cli(tmp_path, CELLMESH_HOME=mesh.home.path, CELLMESH_STORE=etcd_address)
    assert "is not here" in cli("blobs", "move", "new", status=2, env={"CELLMESH_BLOBS": "wrong"}).stderr
    assert stray in cli("blobs", "move", "new", status=2).stderr
    assert cli.json("blobs", "move", "new", "--from", "beneath")["lost"] == []
    async with connected(mesh.home, configure(store=etcd_address, blobs=mesh.home.blobs_address)) as old:
        assert await old.blobs.is_foreign()
    shutil.rmtree(mesh.home.blobs_address)
    async with upkept(tmp_path, etcd_address, blobs="new") as mesh:
        await mesh.archive()
        assert not await mesh.keys("journal/")
        for run in archived, stray, spilled, kept:
            assert (await mesh.finish(run)).status == "completed"


@pytest.mark.tampers
async def test_a_mesh_whose_blob_store_is_gone_can_take_another(tmp_path):
    async with upkept(tmp_path) as mesh:
        run = await mesh.echo()
        await mesh.archive()
    shutil.rmtree(mesh.home.blobs_address)
    cli = Cli(tmp_path, CELLMESH_HOME=mesh.home.path)
    assert cli.json("blobs", "move", "new", "--accept-loss") == {"copied": 0, "lost": [run]}
    async with upkept(tmp_path, blobs="new") as mesh:
        assert await mesh.storage.blobs.shared()


@pytest.mark.parametrize(("root", "folders", "files"), [(0o755, 0o700, 0o600), (0o2770, 0o2770, 0o660)])
async def test_blobs_are_private_unless_a_group_shares_their_folder(tmp_path, root, folders, files):
    umask = os.umask(0)
    try:
        await open_blobs(str(tmp_path / "new")).put("blob", b"")
        (tmp_path / "old/runs").mkdir(parents=True)
        (tmp_path / "old").chmod(root)
        await open_blobs(str(tmp_path / "old")).put("runs/one/blob", b"")
    finally:
        os.umask(umask)
    paths = "new", "new/blob", "old/runs", "old/runs/one", "old/runs/one/blob"
    modes = [stat.S_IMODE((tmp_path / path).stat().st_mode) for path in paths]
    assert modes == [0o700, 0o600, folders, folders, files]
