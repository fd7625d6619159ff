"""What a restored store remembers of starts, and that a copy of the blob store is not the mesh's."""

import shutil
from contextlib import ExitStack
from functools import partial

import pytest

import cellmesh
from cellmesh.coordinator.lifecycle import relocation
from cellmesh.coordinator.runs import marks
from cellmesh.coordinator.runs.blobs import FOREIGN, MeshBlobs
from cellmesh.journal.store.blobs import FolderBlobs
from cellmesh.journal.store.contract import StoreError
from tests.deploy.test_restore import Site
from tests.deploy.test_unannounced_restore import copy_store, put_back
from tests.support.etcd import Etcd
from tests.support.runs import write
from tests.support.upkeep import upkept

FLOW = "nodes: {go: {type: parallel}}"
WAITS = "nodes: {go: {type: inbox, agent: desk}}"


async def test_a_recovered_run_keeps_its_key_and_whoever_notices_starts_nothing(tmp_path):
    store, backup = tmp_path / "home/store.db", tmp_path / "backup.db"
    async with upkept(tmp_path) as bench:
        copy_store(store, backup)
        archived = await bench.run(FLOW, {"n": 1}, key="archived")
        await bench.archive()
        await bench.run(FLOW, key="lost")
    put_back(backup, store)
    async with upkept(tmp_path) as bench:
        for key in "lost", None:
            with pytest.raises(cellmesh.Conflict, match="nothing was started"):
                await bench.start(FLOW, key=key)
        assert await bench.start(FLOW, {"n": 1}, key="archived") == archived.id
    async with upkept(tmp_path) as bench:
        with pytest.raises(cellmesh.Conflict, match="other input"):
            await bench.start(FLOW, {"n": 2}, key="archived")
        assert (await bench.run(FLOW, key="lost")).status == "completed"


async def test_a_copy_of_the_blob_folder_is_the_meshs_only_after_a_move(tmp_path):
    async with upkept(tmp_path) as bench:
        await bench.echo()
        await bench.archive()
        original = tmp_path / "home/blobs"
        (tmp_path / "alias").symlink_to(original)
        copy = MeshBlobs(bench.store, FolderBlobs(shutil.copytree(original, tmp_path / "copy")))
        assert await MeshBlobs(bench.store, FolderBlobs(tmp_path / "alias")).writable()
        assert await copy.is_foreign() and not await copy.writable()
        await relocation.move(bench.store, [copy.direct], copy.direct, accept_loss=False)
        assert await copy.writable() and await bench.storage.blobs.is_foreign()


async def test_a_copy_at_the_same_path_of_another_host_is_told_once_a_cell_has_started(tmp_path):
    async with upkept(tmp_path) as bench:
        assert await bench.storage.blobs.writable()
        elsewhere = FolderBlobs(shutil.copytree(tmp_path / "home/blobs", tmp_path / "copy"))
        elsewhere.address = bench.storage.blobs.direct.address
        assert await MeshBlobs(bench.store, bench.storage.blobs.direct).announce("one") is None
        assert await MeshBlobs(bench.store, elsewhere).announce("other") == FOREIGN


def test_a_copy_of_an_etcd_store_is_refused_until_it_has_its_own_blobs_or_takes_over(tmp_path):
    with Etcd(tmp_path / "etcd") as etcd, Etcd(tmp_path / "other/etcd") as other:
        site, elsewhere = Site(tmp_path, etcd), Site(tmp_path / "other", other)
        original, copy = site.cli, partial(site.cli, env={"CELLMESH_STORE": other.address})
        run = original.json("run", write(tmp_path, FLOW))["run"]
        site.follow("Back up {}")
        shutil.copy(tmp_path / "backup.db", tmp_path / "other")
        elsewhere.restore()
        (tmp_path / "mount").symlink_to(blobs := tmp_path / "home/blobs")
        for command in "runs", "recover":
            assert "recover --take-over" in copy(command, status=2).stderr
        for target in blobs, tmp_path / "mount":
            assert "name an empty folder" in copy("blobs", "move", target, status=2).stderr
        assert "is a copy" in copy("doctor", status=1).stdout

        copy("blobs", "move", own := tmp_path / "own")
        original("show", run, env={"CELLMESH_STORE": other.address, "CELLMESH_BLOBS": own})
        original("show", run)

        shutil.rmtree(tmp_path / "other/etcd/member0.old")
        elsewhere.restore()
        copy("recover", "--take-over")
        copy("show", run)
        assert "recover --take-over" in original("runs", status=2).stderr
        copy("store", "move", moved := f"{other.address}/moved")
        original("show", run, env={"CELLMESH_STORE": moved})


@pytest.mark.parametrize("kind", ["sqlite", "etcd"])
def test_a_staging_copy_holds_its_own_runs_and_none_of_its_original(tmp_path, kind):
    with ExitStack() as stack:
        etcd = stack.enter_context(Etcd(tmp_path / "etcd")) if kind == "etcd" else None
        original = (site := Site(tmp_path, etcd)).cli
        original("run", write(tmp_path, FLOW))
        run = original("start", write(tmp_path, WAITS, "waits")).stdout.strip()
        site.follow("Back up {}")
        address = tmp_path / "backup.db"
        if etcd:
            other = stack.enter_context(Etcd(tmp_path / "other/etcd"))
            shutil.copy(address, tmp_path / "other")
            Site(tmp_path / "other", other).restore()
            address = other.address
        original("blobs", "move", own := tmp_path / "own", env={"CELLMESH_STORE": address})
        copy = partial(original, env={"CELLMESH_STORE": address, "CELLMESH_BLOBS": own})

        assert "was restored" in copy("run", write(tmp_path, FLOW), status=2).stderr
        assert run in copy("runs", "--status", "held").stdout
        copy("run", write(tmp_path, FLOW))

        original("run", write(tmp_path, FLOW))
        assert run not in original("runs", "--status", "held").stdout


def test_a_cell_that_outlived_a_take_over_stops_and_leaves_the_blob_store_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(marks, "INSPECT_SECONDS", 0.1)
    with Etcd(tmp_path / "etcd") as etcd, Etcd(tmp_path / "other/etcd") as other:
        site, blobs = Site(tmp_path, etcd), tmp_path / "home/blobs"
        site.cli("run", write(tmp_path, FLOW))
        site.follow("Back up {}")
        shutil.copy(tmp_path / "backup.db", tmp_path / "other")
        Site(tmp_path / "other", other).restore()
        copy = partial(site.cli, env={"CELLMESH_STORE": other.address})
        (mount := tmp_path / "mount").symlink_to(blobs)
        monkeypatch.setenv("CELLMESH_BLOBS", str(mount))
        refused = pytest.raises(StoreError, match="a copy or a predecessor")
        with refused, cellmesh.open(tmp_path / "home", store=etcd.address) as mesh:
            run = mesh.start(write(tmp_path, WAITS, "waits")).id
            copy("recover", "--take-over")
            mesh.wait(run, timeout=30)
        copy("run", write(tmp_path, FLOW))
