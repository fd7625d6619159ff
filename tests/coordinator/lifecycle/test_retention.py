import asyncio

import pytest

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.coordinator.lifecycle import removal, retention, retention_policy
from cellmesh.coordinator.lifecycle.retention import sweep
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import clock, keys
from cellmesh.journal.store.contract import Put
from tests.support.runs import until, write
from tests.support.upkeep import ECHO, LARGE, WAITS


def after(days):
    return clock.now() + days * DAY


async def test_a_start_key_lasts_its_window_from_the_end_of_the_run(mesh):
    ended, waiting = await mesh.echo(key="a"), await mesh.start(WAITS, key="b")
    await sweep(mesh.storage, Retention(), after(6))
    assert await mesh.echo(key="a") == ended
    await sweep(mesh.storage, Retention(), after(8))
    assert await mesh.echo(key="a") != ended
    assert await mesh.start(WAITS, key="b") == waiting
    assert (await mesh.finish(ended)).output == {"say": "hello"}


async def test_a_message_id_and_its_blob_go_only_once_it_is_taken_and_old(mesh):
    await mesh.client.send("desk", LARGE, id="m")
    await sweep(mesh.storage, Retention(), after(8))
    assert not await mesh.client.send("desk", LARGE, id="m")
    [name] = mesh.blobs()
    assert LARGE in str((await mesh.run(WAITS)).output)
    await until(lambda: name not in mesh.blobs())
    await mesh.storage.blobs.put(name, b"as if its taker had died before deleting it")
    await sweep(mesh.storage, Retention(), after(6))
    assert not await mesh.client.send("desk", LARGE, id="m")
    assert name in mesh.blobs()
    await sweep(mesh.storage, Retention(), after(8))
    assert name not in mesh.blobs()
    assert await mesh.client.send("desk", "another", id="m")


async def test_a_message_that_outlives_its_sender_leaves_no_note_of_its_taker(mesh):
    tell = "{type: service_call, service: messaging, op: send, input: {agent: desk, message: paid}}"
    await mesh.run(f"nodes: {{tell: {tell}}}")
    await retention_policy.publish(mesh.storage, mesh.home.root_key("test"), Retention(finished_run_days=30))
    await sweep(mesh.storage, Retention(finished_run_days=30), after(31))
    assert not (await mesh.client.runs()).runs
    assert "paid" in str((await mesh.run(WAITS)).output)
    assert not await mesh.keys("taker/")


async def test_the_job_clears_waiters_of_runs_that_have_ended_and_no_others(mesh):
    ended, waiting = await mesh.echo(), await mesh.start(WAITS)
    real = await until(lambda: mesh.keys("waiter/"))
    await mesh.store.commit([Put(f"waiter/box/{ended}/step", b"{}")])
    job = asyncio.create_task(retention.keep_sweeping(mesh.storage, await mesh.session()))
    await until(lambda: mesh.store.get(retention.SWEPT))
    job.cancel()
    await asyncio.wait([job])
    assert await mesh.keys("waiter/") == real and waiting in real[0]


async def test_finished_runs_go_without_a_trace_but_for_the_ledger(etcd_mesh):
    mesh = etcd_mesh
    archived = await mesh.echo(LARGE, key="a", label="first")
    await mesh.archive()
    unarchived = await mesh.echo(LARGE)
    kept = await mesh.checkpoint()
    await sweep(mesh.storage, Retention(), after(10_000))
    await retention_policy.publish(mesh.storage, mesh.home.root_key("test"), Retention(finished_run_days=30))
    await sweep(mesh.storage, Retention(finished_run_days=30), after(29))
    assert len((await mesh.client.runs()).runs) == 2
    await sweep(mesh.storage, Retention(finished_run_days=30, start_key_days=60), after(31))

    found = await mesh.audit(kept)
    assert (found.verdict, found.missing) == ("complete", [])
    assert [each.run for each in found.removed] == [archived, unarchived]
    assert not mesh.blobs()
    left = {key.split("/")[0] for key in await mesh.keys("") if not key.startswith(keys.admin_placed(""))}
    assert not left & {"run", "ix", "key", "journal", "archived", "sealed", "placed", "leaf"}


async def test_nothing_of_a_child_goes_while_its_parent_lives(mesh):
    parent = await mesh.family("  hear: {type: inbox, agent: desk}\n")
    await until(lambda: mesh.entries(parent, "child_ended"))
    await sweep(mesh.storage, Retention(finished_run_days=1), after(100))
    assert len(await mesh.keys(keys.RUNS)) == 2
    await mesh.client.send("desk", "go")
    await mesh.finish(parent)
    await sweep(mesh.storage, Retention(finished_run_days=1), after(100))
    assert not await mesh.keys(keys.RUNS)


async def test_a_sweep_deletes_many_runs_at_once_and_each_child_after_its_parent(mesh, monkeypatch):
    monkeypatch.setattr(retention, "KEYS_AT_ONCE", 5)
    write(mesh.folder, ECHO, "child")
    for _ in range(6):  # The delay makes a child's id sort after its parent's.
        await mesh.run("nodes: {ask: {type: subgraph, workflow: child.yaml, input: {value: 1}, delay: 5ms}}")
    remove, widths, parents_left = removal.remove, [], []

    async def watched(storage, runs, *rest):
        widths.append(len(runs))
        parents_left.extend([await mesh.store.get(keys.summary(run.parent)) for run, _ in runs if run.parent])
        return await remove(storage, runs, *rest)

    monkeypatch.setattr(removal, "remove", watched)
    await sweep(mesh.storage, Retention(finished_run_days=1), after(2))
    assert not await mesh.keys(keys.RUNS)
    assert (max(widths), parents_left) == (3, [None] * 6)


async def test_deleting_a_run_leaves_its_start_key_to_a_newer_run_that_has_it(mesh):
    old = await mesh.echo(key="a")
    await sweep(mesh.storage, Retention(), after(8))
    new = await mesh.start(ECHO + "  hear: {type: inbox, agent: desk}\n", {"value": 1}, key="a")
    await sweep(mesh.storage, Retention(finished_run_days=1), after(2))
    assert old != new and await mesh.keys(keys.RUNS) == [keys.summary(new)]
    assert len(await mesh.keys(keys.START_KEYS)) == 1


@pytest.mark.tampers
@pytest.mark.parametrize("prefix", ["archived/", keys.START_KEYS, keys.SENT])
async def test_a_damaged_record_is_named_and_does_not_stop_the_sweep(mesh, monkeypatch, caplog, prefix):
    monkeypatch.setattr(retention, "KEYS_AT_ONCE", 2)
    for number in range(5):
        await mesh.client.send("desk", number, id=str(number))
        await mesh.run(WAITS, key=str(number))
    await mesh.archive()
    damaged = (await mesh.keys(prefix))[0]
    await mesh.store.commit([Put(damaged, b"{}")])
    await sweep(mesh.storage, Retention(finished_run_days=1), after(8))
    assert await mesh.keys(prefix) == [damaged]
    assert "the sweep passes over" in caplog.text and damaged.removeprefix(prefix) in caplog.text
    assert len(await mesh.keys(keys.RUNS)) == (prefix != keys.SENT)


async def test_a_cell_with_another_blob_store_leaves_the_sweep_to_its_peers(
    mesh, tmp_path, monkeypatch, later
):
    await mesh.echo(LARGE)
    await mesh.archive()
    await retention_policy.publish(mesh.storage, mesh.home.root_key("test"), Retention(finished_run_days=1))
    later(days=2)

    async def once(what, seconds, round_):
        await round_()

    monkeypatch.setattr(retention, "repeatedly", once)
    async with connected(mesh.home, configure(blobs=str(tmp_path / "elsewhere"))) as other:
        await retention.keep_sweeping(other, await mesh.session())
    assert await mesh.keys(keys.RUNS)
    await retention.keep_sweeping(mesh.storage, await mesh.session())
    assert not await mesh.keys(keys.RUNS) and not mesh.blobs()
