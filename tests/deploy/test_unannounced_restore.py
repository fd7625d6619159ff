"""A store that is put back without `cellmesh recover` repeats no step, and nothing else is taken for that."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.runtime import recovery
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import clock, marks
from cellmesh.coordinator.runs.mark_copies import CHANGES
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.journal.store.blobs import FolderBlobs
from cellmesh.journal.store.contract import Put, StoreError
from tests.deploy.test_restore import Site, archived, chain, step
from tests.support.cells import SKILLS, mesh
from tests.support.cli import Cli, eventually
from tests.support.etcd import Etcd
from tests.support.needs import ROOT
from tests.support.runs import opened, until, write
from tests.support.upkeep import WAITS, upkept

MARKS = "home/marks", "home/blobs/marks"
PAYS = chain("{type: inbox, agent: desk}", "{type: skill, skill: pay}")


def copy_store(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def put_back(backup, store):
    for part in store.parent.glob(f"{store.name}*"):
        shutil.rmtree(part) if part.is_dir() else part.unlink()
    shutil.copy(backup, store)


async def is_held(bench, run):
    return (await bench.client.get(run)).status == "held"


@pytest.fixture
def pay():
    @cellmesh.skill
    def pay():
        paid.append(cellmesh.context().run)

    paid = []
    return pay, paid


async def test_an_embedded_cell_holds_the_runs_of_a_store_that_was_copied_back(tmp_path, pay):
    (skill, paid), store, backup = pay, tmp_path / "home/store.db", tmp_path / "backup.db"
    async with opened(tmp_path, [skill]) as bench:
        run = await bench.start(PAYS)
    async with connected(bench.home, configure()) as storage:
        await LocalClient(storage).send("desk", "go")
    copy_store(store, backup)
    for payments in 1, 2:
        async with opened(tmp_path, [skill]) as bench:
            await bench.finish(run)
        put_back(backup, store)
        async with connected(bench.home, configure()) as storage:
            for _ in range(50):  # Clients take the store's revision past the mark's.
                await storage.store.commit([Put("other", b"")])
            async with opened(tmp_path, [skill]) as bench:
                assert await is_held(bench, run)
                with pytest.raises(cellmesh.Conflict, match="cellmesh release"):
                    await bench.client.resume(run)
            assert paid == [run] * payments
            assert await recovery.release(storage, None) == [run]


def test_the_command_line_holds_a_run_that_was_killed_just_after_its_payment(tmp_path):
    cli, effects = Cli(tmp_path, TEST_MESH_FOLDER=tmp_path), tmp_path / "effects.jsonl"
    command = (
        "run",
        write(tmp_path, chain(step("go"), step(), step("never"))),
        "--skills",
        SKILLS,
        "--key",
        "k",
    )
    with cli.spawn(*command):
        eventually(effects.exists)
        copy_store(cli.home / "store.db", tmp_path / "backup.db")
        (tmp_path / "gates").mkdir()
        (tmp_path / "gates/go").touch()
        eventually(lambda: '"n2"' in effects.read_text())
    before, run = effects.read_text(), cli.json("runs")["runs"][0]["id"]
    (tmp_path / "gates/never").touch()
    for again in command, ("resume", run, "--skills", SKILLS):
        put_back(tmp_path / "backup.db", cli.home / "store.db")
        assert "cellmesh release" in cli(*again, status=2).stderr
        assert effects.read_text() == before
    assert cli.json("resume", run, "--skills", SKILLS)["status"] == "completed"


async def test_a_store_of_an_earlier_release_is_held_when_it_is_put_back(tmp_path):
    shutil.copytree(kept := ROOT / "tests/fixtures/1/home", tmp_path / "home")
    async with upkept(tmp_path) as bench:
        assert not (await bench.client.runs(status="held")).runs
        await bench.echo()
    put_back(kept / "store.db", tmp_path / "home/store.db")
    shutil.copytree(kept / "blobs", tmp_path / "home/blobs", dirs_exist_ok=True)
    async with upkept(tmp_path) as bench:
        assert len((await bench.client.runs(status="held")).runs) == 2


async def test_a_store_that_goes_back_under_an_open_cell_is_noticed(tmp_path, pay):
    (skill, paid), store = pay, tmp_path / "home/store.db"
    async with opened(tmp_path, [skill]) as bench:
        run = await bench.start(PAYS)
        await bench.step(run, "message")
        copy_store(store, tmp_path / "backup.db")
        await bench.client.send("desk", "go")
        await bench.finish(run)
        copy_store(tmp_path / "backup.db", store)
        await bench.client.send("desk", "go")
        await until(lambda: is_held(bench, run))
    assert paid == [run]


@pytest.mark.parametrize("cells_are", ["running", "restarted on new machines"])
async def test_a_snapshot_of_etcd_is_noticed(tmp_path, cells_are):
    with Etcd(tmp_path / "etcd") as etcd:
        site = Site(tmp_path, etcd)
        async with mesh(tmp_path, site.address) as cells:
            started = await cells.several("ab", lease=20 if cells_are == "running" else 3)
            ends = await cells.start(chain(step("after"), step()))
            goes_on = await cells.start(chain(step("after"), step(), step("released")))
            await until(lambda: len(cells.effects()) == 2)
            await cells.client.save_person("ann", roles=["finance"])
            site.follow("Back up {}")
            await cells.client.save_person("ann", roles=["sales"])
            assert len(await cells.client.people()) == 1
            cells.open_gate("after")
            await cells.effect(run=goes_on, node="n2")
            await archived(cells, ends)
            effects = cells.effects()
            if cells_are != "running":
                await until(lambda: is_saved(tmp_path))
                for cell in started:
                    cell.kill()
                shutil.rmtree(tmp_path / "home/marks")
            await asyncio.to_thread(site.restore)
            if cells_are != "running":
                await cells.several("cd")

            async def recovered():
                restore, _ = await marks.read_restore(cells.storage.store)
                return restore.generation and restore.recovered

            await until(lambda: retrying(recovered))
            assert await is_held(cells, goes_on)
            assert [each.roles for each in await cells.client.people()] == [("sales",)]
            assert (await cells.client.get(ends)).status == "completed"
            fresh = (await cells.run(chain(step()))).id
            assert [each for each in cells.effects() if each["run"] != fresh] == effects
            cells.open_gate("released")
            await recovery.release(cells.storage, None)
            assert (await cells.finish(goes_on)).status == "completed"


def is_saved(folder):
    """Whether the blob store has the marks that the home has."""
    local, shared = (
        {file.read_bytes() for file in folder.glob(f"{at}/*/[!~]*") if file.name != CHANGES} for at in MARKS
    )
    return local - {b""} <= shared


@pytest.mark.parametrize("left", [lambda mark: mark, lambda mark: b"", lambda mark: mark[:40] + bytes(216)])
async def test_archiving_retention_and_a_torn_mark_are_no_restore(tmp_path, left):
    async with upkept(tmp_path) as bench:
        waiting = await bench.start(WAITS)
        await bench.step(waiting, "message")
        await bench.echo()
        await bench.archive()
        await bench.echo()
        await sweep(bench.storage, Retention(finished_run_days=1), clock.now() + 2 * DAY)
    for file in tmp_path.glob("home/marks/*/*"):
        file.write_bytes(left(file.read_bytes()))
    async with upkept(tmp_path) as bench:
        await bench.echo()
        assert await bench.store.get(marks.RESTORE) is None


async def test_a_stale_read_is_no_restore(tmp_path, monkeypatch):
    async with upkept(tmp_path) as bench:
        await bench.echo()
        get, stale = bench.store.hot.get, iter(range(8))
        monkeypatch.setattr(
            bench.store.hot, "get", lambda key: get(key if next(stale, None) is None else "absent")
        )
        await bench.storage.marks.inspect()
        assert next(stale, None) is None and await get(marks.RESTORE) is None


async def test_another_store_or_a_new_one_at_the_same_place_is_no_restore(tmp_path):
    for store in None, str(tmp_path / "other.db"), None, "removed", None:
        if store == "removed":
            (tmp_path / "home/store.db").unlink()
            shutil.rmtree(tmp_path / "home/blobs/probe")
            continue
        async with upkept(tmp_path, store, blobs="other" if store else "home/blobs") as bench:
            await bench.echo()
            assert await bench.store.get(marks.RESTORE) is None


async def test_a_cell_that_can_read_no_mark_does_not_join(tmp_path, monkeypatch):
    async def refused(self, folder):
        raise StoreError("access is refused")
        yield

    async with upkept(tmp_path) as bench:
        await bench.echo()
    shutil.rmtree(tmp_path / "home/marks")
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="whether the store was restored"):
        patch.setattr(FolderBlobs, "names", refused)
        async with upkept(tmp_path):
            pass


async def test_a_failover_of_etcd_and_a_killed_cell_are_no_restore(tmp_path):
    with Etcd(tmp_path / "etcd", members=3) as etcd:
        async with mesh(tmp_path, etcd.address) as cells:
            cell = await cells.add("a", lease=3)
            run = await cells.start(chain(step(), step("after"), step()))
            await cells.effect(run=run, node="n1")
            etcd.leader().kill()
            cell.kill()
            await cells.add("b")
            cells.open_gate("after")
            assert (await cells.finish(run)).status == "completed"
            assert await cells.storage.store.get(marks.RESTORE) is None
