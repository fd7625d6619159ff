"""An embedded cell archives, applies retention and adds to the ledger."""

import asyncio
import itertools
import shutil
from contextlib import asynccontextmanager

import pytest

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime import upkeep
from cellmesh.coordinator.lifecycle import archive, cold_records, outsiders, retention_policy
from cellmesh.coordinator.lifecycle.portions import Portions
from cellmesh.coordinator.lifecycle.retention_policy import Retention
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.blobs import PROBE
from cellmesh.journal.store.blobs import FolderBlobs
from tests.support.cli import Cli
from tests.support.runs import Bench, until, write
from tests.support.stores import keys_under
from tests.support.upkeep import ECHO, Upkeep, upkept


@pytest.fixture(autouse=True)
def no_upkeep(monkeypatch):
    """Here it is on. A cell is idle only where a test says so, and does one portion as it closes."""
    for name, value in {"LOOK_SECONDS": 0.01, "IDLE_SECONDS": 3600, "CLOSING_SECONDS": 0}.items():
        monkeypatch.setattr(upkeep, name, value)
    monkeypatch.setattr(upkeep, "CLOSING_LIMITS", (60, 60, 60))


@asynccontextmanager
async def looking(folder):
    """The mesh with no cell."""
    async with connected(Home(folder / "home"), configure(folder / "upkept.json")) as storage:
        yield Upkeep(Bench(folder, None), storage)


async def stored(folder, prefix):
    async with looking(folder) as mesh:
        return await keys_under(mesh.store.hot, prefix)


async def call(folder, runs=1, **options):
    """A short life of a cell."""
    async with upkept(folder, **options) as mesh:
        started = [await mesh.start(ECHO, {"value": 1}) for _ in range(runs)]
        return [(await mesh.client.wait(run)).id for run in started]


async def keep_a_day(folder):
    async with looking(folder) as mesh:
        await retention_policy.publish(mesh.storage, mesh.home.root_key(""), Retention(finished_run_days=1))


async def emptied(mesh, *prefixes):
    async def is_empty():
        return not any([await mesh.keys(prefix) for prefix in prefixes])

    await until(is_empty)


@pytest.mark.parametrize("cause", ["IDLE_SECONDS", "OVERDUE_SECONDS"])
async def test_an_open_cell_works_once_it_is_idle_or_the_work_is_overdue(tmp_path, monkeypatch, later, cause):
    [old] = await call(tmp_path)
    await keep_a_day(tmp_path)
    later(days=2)
    async with upkept(tmp_path) as mesh:
        new = await mesh.echo()
        assert await mesh.keys(keys.journal(old)) and not mesh.blobs()
        monkeypatch.setattr(upkeep, cause, 0)
        await emptied(mesh, "journal/", keys.SEALED, keys.LEAVES)
        assert await mesh.keys(keys.RUNS) == [keys.summary(new)]
        await mesh.finish(new)
        found = await mesh.audit()
        assert (found.verdict, [each.run for each in found.removed]) == ("complete", [old])


async def test_a_cell_that_commits_between_its_looks_is_not_idle(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(upkeep, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(upkeep, "IDLE_SECONDS", 3)
    async with upkept(tmp_path) as mesh:
        for _ in range(10):
            await mesh.echo()
            now[0] += 2
        assert len(await mesh.keys(keys.SEALED)) == 10
        now[0] += 2
        await until(lambda: now.append(now.pop() + 0.1) or mesh.blobs())


async def test_short_lives_work_a_backlog_off_in_portions(tmp_path, monkeypatch, later):
    monkeypatch.setattr(upkeep, "LOOK_SECONDS", 3600)
    monkeypatch.setattr(upkeep, "CLOSING_RUNS", 4)
    await call(tmp_path, 12)
    await call(tmp_path, 0)
    assert len(await stored(tmp_path, keys.SEALED)) == 12
    await keep_a_day(tmp_path)
    later(days=2)
    left = 12
    while left:
        await call(tmp_path, 0)
        before, left = left, len(await stored(tmp_path, keys.RUNS))
        assert 1 <= before - left <= 4
    await call(tmp_path, 0)
    await call(tmp_path, 0)
    async with looking(tmp_path) as mesh:
        assert (await mesh.keys(keys.LEAVES), mesh.blobs()) == ([], {})
        assert (await mesh.audit()).verdict == "complete"


async def test_work_that_a_cell_left_is_done_beside_the_runs_of_the_next(tmp_path, monkeypatch, later):
    monkeypatch.setattr(upkeep, "CLOSING_RUNS", 4)
    await call(tmp_path, 12)
    later(minutes=2)
    await call(tmp_path, 0)
    assert len(await stored(tmp_path, keys.SEALED)) >= 8
    async with upkept(tmp_path) as mesh:
        await emptied(mesh, keys.SEALED)


async def test_old_records_go_cold(tmp_path, monkeypatch, later):
    monkeypatch.setattr(cold_records, "KEPT_RUNS", 2)
    monkeypatch.setattr(upkeep, "CLOSING_RUNS", 1)
    monkeypatch.setattr(upkeep, "LOOK_SECONDS", 3600)
    runs = await call(tmp_path, 8)
    for _ in range(8):
        later(minutes=2)
        await call(tmp_path, 0)
    # Five go in a step, and an older run that is archived after them follows.
    assert len(await stored(tmp_path, keys.RUNS)) in (2, 3)
    async with upkept(tmp_path) as mesh:
        await mesh.finish(runs[0])


async def test_a_portion_that_is_cut_off_at_any_write_loses_nothing(tmp_path, monkeypatch, later):
    async def hang(*_):
        reached.set()
        await asyncio.Future()

    async with upkept(tmp_path) as mesh:
        old = await mesh.echo()
        await keep_a_day(tmp_path)
        later(days=2)
        new, commit, session = await mesh.echo(), mesh.store.commit, await mesh.session()
        place = upkeep.blobs_place(mesh.home, configure(tmp_path / "upkept.json"))
        for allowed in itertools.count():
            reached, count = asyncio.Event(), itertools.count()

            async def cut(*given, count=count, allowed=allowed):
                revision = await commit(*given)
                return await hang() if next(count) == allowed else revision

            with monkeypatch.context() as patch:
                patch.setattr(mesh.store, "commit", cut)
                work = asyncio.create_task(Portions(mesh.storage, session, place).do(100))
                await until(lambda work=work, reached=reached: work.done() or reached.is_set())
                work.cancel()
                await asyncio.wait([work])
            if not work.cancelled():
                break
        await mesh.finish(new)
        found = await mesh.audit()
        assert (found.verdict, [each.run for each in found.removed]) == ("complete", [old])
        assert allowed > 3 and not await mesh.keys(keys.SEALED) + await mesh.keys("journal/")


async def test_a_blob_store_that_hangs_does_not_keep_a_cell_from_closing(tmp_path, monkeypatch, later):
    [run] = await call(tmp_path)
    later(minutes=2)
    monkeypatch.setattr(upkeep, "CLOSING_LIMITS", (0.2, 60, 60))
    with monkeypatch.context() as patch:
        patch.setattr(FolderBlobs, "swap", lambda *_: asyncio.Future())
        await call(tmp_path, 0)
    assert await stored(tmp_path, keys.journal(run))
    later(minutes=2)
    await call(tmp_path, 0)
    assert not await stored(tmp_path, keys.journal(run))


async def test_on_etcd_with_no_blob_store_runs_are_deleted_and_never_archived(tmp_path, etcd_address, later):
    await call(tmp_path, store=etcd_address, blobs=None)
    await keep_a_day(tmp_path)
    later(days=2)
    [new] = await call(tmp_path, store=etcd_address, blobs=None)
    async with looking(tmp_path) as mesh:
        assert await mesh.keys(keys.RUNS) == [keys.summary(new)] and await mesh.keys(keys.journal(new))
        assert not (mesh.blobs() or await mesh.keys(keys.LEAVES) or await mesh.keys(PROBE))


@pytest.mark.parametrize("theirs", [None, "elsewhere"])
async def test_nothing_is_archived_out_of_another_cells_reach(tmp_path, etcd_address, later, caplog, theirs):
    (other := tmp_path / "other").mkdir()
    await call(tmp_path, store=etcd_address)
    shutil.copytree(tmp_path / "home", other / "home", ignore=shutil.ignore_patterns("cell*", "blobs"))
    await call(other, store=etcd_address, blobs=theirs)
    later(minutes=2)
    await call(tmp_path, store=etcd_address)
    assert len(await stored(tmp_path, keys.SEALED)) == 3
    assert "the cell 'local' has not seen this blob store" in caplog.text
    await call(other, 0, store=etcd_address, blobs=str(tmp_path / "home/blobs"))
    later(minutes=2)
    await call(tmp_path, 0, store=etcd_address)
    assert not await stored(tmp_path, keys.SEALED)


async def test_a_folder_counts_once_the_other_hosts_have_seen_it(tmp_path, etcd_address, later, monkeypatch):
    async def on(host, runs):
        later(minutes=2)
        monkeypatch.setattr("socket.gethostname", lambda: host)
        await call(tmp_path, runs, store=etcd_address)
        return len(await stored(tmp_path, keys.SEALED))

    assert [await on("a", 1), await on("b", 1), await on("b", 1), await on("a", 0)] == [1, 2, 3, 0]


async def test_an_outsider_that_stays_away_is_forgotten(tmp_path, later):
    async with upkept(tmp_path) as mesh:
        await mesh.echo()
        await outsiders.report(mesh.storage, await mesh.session(), outsiders.BlobPlace(None, None))
    for days, waiting in (7, 1), (2, 0):
        later(days=days)
        await call(tmp_path, 0)
        assert len(await stored(tmp_path, keys.SEALED)) == waiting


async def test_a_job_that_fails_stops_neither_the_others_nor_the_program(
    tmp_path, monkeypatch, later, caplog
):
    async def broken(*_):
        raise KeyError("a payload")

    await call(tmp_path)
    later(minutes=2)
    monkeypatch.setattr(archive.Archiver, "portion", broken)
    await call(tmp_path)
    assert "archiving is put off: KeyError" in caplog.text and "a payload" not in caplog.text
    assert not await stored(tmp_path, keys.LEAVES)


def test_short_commands_alone_apply_the_policy(tmp_path):
    cli = Cli(tmp_path)
    flow = str(write(tmp_path, "nodes:\n  check: {type: conditional, if: 'true'}\n"))
    first = cli.json("run", flow)["run"]
    cli("retention", "set", "--finished-run-days", "1e-8", "--yes")
    cli("run", flow)
    assert first not in cli("runs", "--json").stdout
