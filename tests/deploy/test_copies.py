"""What a restored store remembers of starts, and that a copy of the blob store is not the mesh's."""

import shutil
from functools import partial

import pytest

import cellmesh
from cellmesh.coordinator.lifecycle import relocation
from cellmesh.coordinator.runs.blobs import FOREIGN, MeshBlobs
from cellmesh.journal.store.blobs import FolderBlobs
from tests.deploy.test_restore import Site
from tests.deploy.test_unannounced_restore import copy_store, put_back
from tests.support.etcd import Etcd
from tests.support.runs import write
from tests.support.upkeep import upkept

FLOW = "nodes: {go: {type: parallel}}"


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
        for command in ["runs"], ["recover"], ["blobs", "move", blobs], ["blobs", "move", tmp_path / "mount"]:
            assert "recover --take-over" in copy(*command, status=2).stderr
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
