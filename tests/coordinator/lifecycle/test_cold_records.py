"""A run whose records have moved to the blob store behaves as any other finished run."""

import asyncio
import json
import math
import shutil
import subprocess
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home import doctor, level_rotation
from cellmesh.cell.home.connect import connected
from cellmesh.cell.runtime import recovery
from cellmesh.coordinator.lifecycle import cold_records, relocation, retention_policy
from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, LegalHold, Retention
from cellmesh.coordinator.runs import clock, keys, summaries
from cellmesh.journal.store.blobs import FolderBlobs
from cellmesh.journal.store.contract import StoreError, scan
from tests.support.cli import Cli
from tests.support.cold import in_blocks
from tests.support.needs import ROOT, program
from tests.support.runs import until, write
from tests.support.skills import COMMON
from tests.support.upkeep import ECHO, WAITS, upkept

TAGGED = "metadata: {name: tagged, attributes: {value: '${{ input.value }}'}}" + ECHO
ORDER = """
metadata: {name: order, attributes: {value: '${{ input.value }}'}}
nodes:
  file: {type: skill, skill: paper, retry: {attempts: 2, backoff: 1ms}}
  child: {type: subgraph, workflow: child.yaml, input: {value: 1}}
  tell: {type: service_call, service: messaging, op: send, input: {agent: desk, message: hello}}
"""


def paper() -> cellmesh.File:
    if cellmesh.context().attempt == 1:
        raise OSError("no paper")  # Its traceback is a log.
    file = cellmesh.File.create("letter.txt")
    file.path.write_text("Dear reader")
    return file


async def tagged(mesh, name):
    return (await mesh.run(TAGGED, {"value": name}, label=name, correlation=name)).id


async def move(mesh, keep=0):
    await mesh.archive()
    await mesh.checkpoint()
    runs = len([item async for item in scan(mesh.store.hot, keys.archived(""))]) - keep
    assert await mesh.store.mover.move(keep, runs) == runs


async def listed(mesh, **filters):
    found, cursor = [], None
    while True:
        page = await mesh.client.runs(limit=2, cursor=cursor, **filters)
        found += [run.id for run in page.runs]
        if (cursor := page.cursor) is None:
            return found


async def cold(mesh):
    return {entry.key: entry.value for entry in await in_blocks(mesh.store, mesh.storage.blobs.direct)}


async def test_users_see_the_same_and_the_store_keeps_nothing_of_a_run(tmp_path, etcd_address):
    async with upkept(tmp_path, etcd_address, [*COMMON, paper]) as mesh:
        client = mesh.client
        write(mesh.folder, ECHO, "child")
        order = await mesh.run(ORDER, {"value": "a"}, label="first", correlation="c", key="k")
        runs = [order.id, (await mesh.run(WAITS)).id, await tagged(mesh, "a")]
        runs.append((await mesh.finish((await client.rerun(order.id, node="child")).id)).id)
        live = await mesh.start("nodes: {hear: {type: inbox, agent: nobody}}")
        filters = [{}, {"status": "completed"}, {"live": True}, {"workflow": "order"}, {"label": "first"}]
        filters += [{"correlation": "c"}, {"search": "IRS"}, {"key": "k"}, {"attributes": {"value": "a"}}]

        async def seen():
            return (
                [(await client.get(run), await client.wait(run), await client.verify(run)) for run in runs],
                [await client.export(run) for run in runs],
                [line async for line in client.logs(order.id, follow=True)],
                [await listed(mesh, **each) for each in filters],
                (await client.download(order.id, order.output["file"], tmp_path)).read_text(),
                (await client.select("rerun", {"status": "completed"})).runs,
            )

        await mesh.archive()
        await mesh.checkpoint()
        before = await seen()
        assert all(before) and all(before[3])
        for keep in (3, 0):
            (tmp_path / "letter.txt").unlink()
            await move(mesh, keep)
            assert await seen() == before
        assert (await client.start(write(mesh.folder, ORDER), {"value": "a"}, key="k")).id == order.id
        await sweep(mesh.storage, Retention(), clock.now() + 8 * DAY)
        left = [item.key async for item in scan(mesh.store.hot, "")]
        assert not [key for key in left if key.startswith(("file", "key/", "sent/"))]
        assert not [k for k in left for run in runs if run in k or summaries.backwards(run) in k]

        with pytest.raises(cellmesh.Conflict, match="rerun already"):
            await client.rerun(order.id)
        again = (await mesh.finish((await client.rerun(runs[-1], node="child")).id)).id
        await client.cancel(live)
        await mesh.finish(live)
        await mesh.store.mover.flush()
        with pytest.raises(cellmesh.Conflict, match=again):
            await client.rerun(runs[-1])
        assert (await mesh.audit()).verdict == "complete"


async def test_erasure_redaction_rotation_and_retention_reach_the_blocks(mesh):
    erased, redacted, held, old = [await tagged(mesh, name) for name in ("erased", "redacted", "held", "old")]
    await move(mesh)
    before, summary = await cold(mesh), (await summaries.read(mesh.store, erased))[0]

    assert (await mesh.client.erase(correlation="erased")).runs == [erased]
    await asyncio.to_thread(Cli(mesh.folder, CELLMESH_HOME=mesh.home.path), "redact", redacted, "--yes")
    entries = await in_blocks(mesh.store, mesh.storage.blobs.direct)
    gone = {before[key(run)] for key in (keys.data_key, keys.attributes) for run in (erased, redacted)}
    assert not [
        e for e in entries if e.value in gone or any(i[3:-1] in f"{e.key}{e.value}" for i in summary.indexes)
    ]
    assert not await listed(mesh, label="erased") and not await listed(mesh, attributes={"value": "redacted"})
    assert {(await mesh.client.verify(run)).verdict for run in (erased, redacted)} == {"redacted"}

    assert (await level_rotation.rotate(mesh.home, mesh.storage, None)).rewrapped
    entries = await in_blocks(mesh.store, mesh.storage.blobs.direct)
    assert not [entry for entry in entries if mesh.storage.keyring.rewrapped(entry.key, entry.value)]
    assert (await mesh.finish(old)).label == "old"

    root = mesh.home.root_key("test")
    await retention_policy.publish(mesh.storage, root, windows := Retention(finished_run_days=1e-9))
    await retention_policy.place_hold(mesh.storage, root, "case", LegalHold(runs=(held,), placed=clock.now()))
    await sweep(mesh.storage, windows, clock.now() + 1)
    assert await listed(mesh) == [held]
    with pytest.raises(cellmesh.NotFound):
        await mesh.client.get(old)
    await mesh.checkpoint()
    await mesh.store.mover.purge()
    assert [key for key in await cold(mesh) if old in key or summaries.backwards(old) in key] == [
        f"cold/removed/{old}"
    ]


async def test_without_the_blob_store_old_runs_give_an_error_and_live_ones_go_on(tmp_path):
    async with upkept(tmp_path) as mesh:
        live, old = await mesh.start(WAITS), await tagged(mesh, "old")
        await move(mesh)
    blobs = tmp_path / "home/blobs"
    blobs.rename(tmp_path / "away")
    async with upkept(tmp_path) as mesh:
        for ask in (mesh.client.get(old), mesh.client.runs(), mesh.client.runs(label="old")):
            with pytest.raises((cellmesh.ClientError, StoreError), match="blob store") as refused:
                await ask
            assert not isinstance(refused.value, cellmesh.NotFound)
        assert await listed(mesh, live=True) == [live]
        await mesh.client.send("desk", "hello")
        await mesh.finish(live)

        shutil.rmtree(blobs, ignore_errors=True)
        (tmp_path / "away").rename(blobs)
        await relocation.move(
            mesh.store, [FolderBlobs(blobs)], FolderBlobs(tmp_path / "new"), accept_loss=False
        )
    async with upkept(tmp_path, blobs="new") as mesh:
        assert (await mesh.finish(old)).label == "old"
        shutil.rmtree(tmp_path / "new/cold")
        found = await doctor.examine(mesh.home, configure(tmp_path / "upkept.json"))
        assert [each.health for each in found if "old runs cannot be read" in each.text] == ["bad"]
        target = mesh.storage.blobs.direct
        with pytest.raises(StoreError, match="records of old runs were found nowhere"):
            await relocation.move(mesh.store, [], target, accept_loss=False)
        await relocation.move(mesh.store, [], target, accept_loss=True)
        assert await listed(mesh) == [live]


@pytest.mark.parametrize("erases", [False, True])
async def test_a_store_that_is_restored_from_before_a_move_has_every_run_once(tmp_path, erases):
    store, backup = tmp_path / "home/store.db", tmp_path / "backup.db"
    async with upkept(tmp_path) as mesh:
        runs = [await tagged(mesh, name) for name in ("deleted", "erased", "cold", "hot")]
        await retention_policy.publish(
            mesh.storage, mesh.home.root_key("test"), Retention(finished_run_days=1e-9)
        )
        await move(mesh, keep=1)
        subprocess.run(
            [program("sqlite3", "apt-get install sqlite3"), store, f".backup {backup}"], check=True
        )
        runs.append(await tagged(mesh, "later"))
        await move(mesh)
        if erases:
            ended = (await summaries.read(mesh.store, runs[0]))[0].ended
            await sweep(mesh.storage, Retention(finished_run_days=1), ended + DAY + 1)
            await mesh.client.erase(label="erased")
    for file in store.parent.glob("store.db*"):
        shutil.rmtree(file) if file.is_dir() else file.unlink()
    backup.rename(store)
    async with connected(mesh.home, configure(tmp_path / "upkept.json")) as storage:
        done = await recovery.recover(storage, lambda cells: None)
        assert (done.recovered, done.refused) == ([runs[-1]], {})
    async with upkept(tmp_path) as mesh:
        assert await listed(mesh) == runs[erases:][::-1]
        assert await listed(mesh, label="erased") == ([] if erases else [runs[1]])
        if erases:
            await sweep(mesh.storage, Retention(finished_run_days=1), ended + DAY + 1)
        await move(mesh)
        for run in runs[2:]:
            await mesh.finish(run)
        report = await mesh.audit()
        assert (report.problem, report.missing, report.runs) == (None, [], len(runs) - erases), report


async def test_the_runs_of_an_upgraded_home_move_too(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/1/home", tmp_path / "home")
    runs = json.loads((ROOT / "tests/fixtures/1/runs.json").read_text())
    async with upkept(tmp_path) as mesh:
        before = await listed(mesh, status="completed")
        await move(mesh)
        assert await listed(mesh, status="completed") == before
        for run in (runs["whole"], runs["archived"]):
            await mesh.finish(run)
        left = "".join([item.key async for item in scan(mesh.store.hot, "")])
        assert not [run for run in before if run in left or summaries.backwards(run) in left]


async def test_a_cell_that_does_not_lead_leaves_the_kept_runs_unread(mesh, monkeypatch):
    monkeypatch.setattr(cold_records, "ROUND_SECONDS", 0.001)
    monkeypatch.setattr(mesh.store.mover, "has_more_than", scans := AsyncMock(return_value=False))
    monkeypatch.setattr("cellmesh.coordinator.runs.background.MAX_SKIPPED_ROUNDS", math.inf)
    session = SimpleNamespace(leads=Mock(side_effect=lambda job: session.leads.call_count == 5))
    job = asyncio.create_task(cold_records.keep_moving(mesh.storage, session))
    await until(lambda: session.leads.call_count >= 7)
    job.cancel()
    await asyncio.wait([job])
    assert scans.await_count == 1


async def test_a_cell_moves_all_but_the_newest_runs(mesh, monkeypatch, later):
    monkeypatch.setattr(cold_records, "KEPT_RUNS", 1)
    monkeypatch.setattr(cold_records, "RUNS_PER_STEP", 2)
    runs = [await mesh.echo() for _ in range(3)]
    await mesh.archive()
    assert not await mesh.store.mover.move(1, 2, cold_records.AGE_SECONDS)
    later(minutes=2)

    async def only_the_newest():
        return [item.key async for item in scan(mesh.store.hot, keys.RUNS)] == [keys.summary(runs[-1])]

    job = asyncio.create_task(cold_records.keep_moving(mesh.storage, await mesh.session()))
    await until(only_the_newest)
    job.cancel()
    await asyncio.wait([job])
    assert await listed(mesh) == runs[::-1]
