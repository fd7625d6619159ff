"""A statement on the built-in database takes effect once, however often its step runs."""

import asyncio
import sqlite3
from contextlib import closing
from functools import partial

import pytest

from cellmesh.cell.config import Config
from cellmesh.cell.home import level_rotation
from cellmesh.cell.home.connect import connected
from cellmesh.cell.runtime import recovery
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.runs import keys, outside_records
from cellmesh.executors.effects.services import sqlite
from cellmesh.executors.effects.services.rows import Rows
from cellmesh.executors.effects.services.sqlite_process import KEPT_SECONDS, RESULTS
from cellmesh.executors.ports import Rejected, Uncertain
from cellmesh.journal.records import Kind
from cellmesh.journal.store.addresses import open_store
from tests.deploy.test_unannounced_restore import copy_store, put_back
from tests.support.effects import bench
from tests.support.runs import opened, until, write
from tests.support.upkeep import upkept

ADD = "insert into t values (randomblob(8)) returning n"


@pytest.fixture
async def sql(tmp_path):
    async with bench(tmp_path) as cell:

        def run(text, key="step", op="execute"):
            return cell.service("data", op, {"sql": text}, effect_key=key)

        await run("create table t (n)")
        yield run


def outside(tmp_path, text):
    with closing(sqlite3.connect(tmp_path / "services/data/acme.sqlite")) as database, database:
        return database.execute(text).fetchall()


async def test_a_repeat_gives_the_first_result_also_at_once_and_on_another_cell(sql, tmp_path):
    first, second = await asyncio.gather(sql(ADD), sql(ADD))
    async with bench(tmp_path) as other:
        assert await other.service("data", "execute", {"sql": ADD}, effect_key="step") == first == second
    assert await sql(ADD, "another step") != first
    assert outside(tmp_path, "select count(*) from t") == [(2,)]


async def test_a_rerun_gets_the_first_result_unless_it_has_other_parameters(sql, tmp_path):
    async with bench(tmp_path) as cell:

        def add(n, run):
            asked = {"sql": "insert into t values (?) returning rowid", "params": [n]}
            return cell.service("data", "execute", asked, run=run)

        first, other = await add(1, "old"), await add(2, "old")
        assert [await add(1, "new"), await add(2, "new")] == [first, other]
    assert outside(tmp_path, "select n from t") == [(1,), (2,)]


CUSTOMER = """
nodes:
  table: {type: service_call, service: data, op: execute, sql: create table t (name)}
  add: {type: service_call, service: data, op: execute, sql: insert into t values (:n), input: "${{ input }}"}
  drop: {type: service_call, service: data, op: execute, sql: delete from t returning name}
edges: [{from: table, to: add}, {from: add, to: drop}]
"""


async def test_a_result_is_encrypted_and_erasure_destroys_its_key(tmp_path):
    async with opened(tmp_path, []) as mesh:
        run = await mesh.run(CUSTOMER, {"n": "Zebulon Quist"}, correlation="customer-7")
        [file] = tmp_path.glob("**/services/data/*.sqlite")
        assert b"Zebulon" not in file.read_bytes()
        [path] = [entry.path for entry in await mesh.entries(run.id, Kind.COMPLETED) if entry.node == "drop"]
        step = {"run": "rerun", "tenant": file.stem, "effect_key": keys.effect_key(run.id, path)}
        async with connected(mesh.home, Config()) as storage, bench(mesh.home.path) as cell:
            cell.cipher = partial(outside_records.cipher, storage.store, storage.keyring.up_to("public"))
            repeat = partial(cell.service, "data", "execute", {"sql": "delete from t returning name"}, **step)
            assert (await repeat())["rows"] == [{"name": "Zebulon Quist"}]
            assert (await mesh.client.erase(correlation="customer-7")).complete
            with pytest.raises(Uncertain, match=r"took effect .* erased"):
                await repeat()


async def test_no_backup_opens_a_result_once_the_retired_level_keys_are_destroyed(tmp_path):
    async with opened(tmp_path, []) as mesh:
        run = await mesh.run(CUSTOMER, {"n": "Zebulon Quist"})
        [path] = [entry.path for entry in await mesh.entries(run.id, Kind.COMPLETED) if entry.node == "drop"]
    [file] = tmp_path.glob("**/services/data/*.sqlite")
    step = {"run": "rerun", "tenant": file.stem, "effect_key": keys.effect_key(run.id, path)}
    copy_store(tmp_path / "home/store.db", backup := tmp_path / "backup.db")

    async def read_with_the_backup():
        async with connected(mesh.home, Config()) as storage, bench(mesh.home.path) as cell:
            old = await open_store(str(backup))
            try:
                cell.cipher = partial(outside_records.cipher, old, storage.keyring)
                return await cell.service("data", "execute", {"sql": "delete from t returning name"}, **step)
            finally:
                await old.close()

    async with connected(mesh.home, Config()) as storage:
        await level_rotation.rotate(mesh.home, storage, None)
    assert (await read_with_the_backup())["rows"] == [{"name": "Zebulon Quist"}]
    async with connected(mesh.home, Config()) as storage:
        await level_rotation.destroy_retired(mesh.home, storage)
    with pytest.raises(Uncertain, match=r"took effect .* retired level key"):
        await read_with_the_backup()


TAKES = """
metadata: {name: child, output: "${{ nodes.add.rows }}"}
nodes:
  table: {type: service_call, service: data, op: execute, sql: create table t (n)}
  add: {type: service_call, service: data, op: execute, sql: insert into t values (random()) returning n}
edges: [{from: table, to: add}]
"""
PARENT = """
metadata: {name: flow, output: "${{ nodes.child }}"}
nodes:
  before: {type: inbox, agent: desk}
  child: {type: subgraph, workflow: child.yaml, correlation: customer-7}
  after: {type: inbox, agent: desk}
edges: [{from: before, to: child}, {from: child, to: after}]
"""


@pytest.mark.parametrize("first_child", ["lost", "archived", "not begun"])
async def test_a_child_that_a_restore_starts_again_gets_the_first_results(tmp_path, first_child):
    store, backup = tmp_path / "home/store.db", tmp_path / "backup.db"
    write(tmp_path, TAKES, "child")
    async with upkept(tmp_path) as mesh:
        client = LocalClient(mesh.storage)  # It is no cell, so the start waits as mail.
        run = (await client.start(write(tmp_path, PARENT))).id
        if first_child != "not begun":
            await mesh.client.resume(run)
            await mesh.step(run, "message")
        copy_store(store, backup)
        await mesh.client.resume(run)
        await mesh.client.send("desk", 1)
        await until(lambda: mesh.entries(run, Kind.CHILD_ENDED))
        if first_child == "archived":
            await mesh.archive()
    put_back(backup, store)
    async with upkept(tmp_path) as mesh:
        await recovery.release(mesh.storage, None)
        for message in 1, 2:
            await mesh.client.send("desk", message)
        await mesh.client.resume(run)
        ended = await mesh.finish(run)
        await mesh.archive()
        assert not await mesh.keys(keys.family_key(""))
    [file] = tmp_path.glob("**/services/data/*.sqlite")
    with closing(sqlite3.connect(file)) as database:
        assert ended.output == [{"n": n} for (n,) in database.execute("select n from t")]


async def test_erasing_a_child_destroys_the_key_of_its_results_while_its_parent_goes_on(tmp_path):
    store, backup = tmp_path / "home/store.db", tmp_path / "backup.db"
    write(tmp_path, TAKES, "child")
    async with upkept(tmp_path) as mesh:
        run = await mesh.start(PARENT)
        await mesh.client.send("desk", 1)
        [ended] = await until(lambda: mesh.entries(run, Kind.CHILD_ENDED))
        [start] = await mesh.entries(child := ended.detail["run"], Kind.START)
        [file] = tmp_path.glob("**/services/data/*.sqlite")
        key = keys.effect_key(start.detail["key_scope"], [["table", None]])
        async with bench(mesh.home.path) as cell:
            cell.cipher = partial(outside_records.cipher, mesh.store, mesh.storage.keyring)
            step = {"run": run, "tenant": file.stem, "effect_key": key}
            repeat = partial(cell.service, "data", "execute", {"sql": "create table t (n)"}, **step)
            assert await repeat() == {"rows": [], "changed": 0}
            copy_store(store, backup)
            assert (await mesh.client.erase(correlation="customer-7")).runs == [child]
            with pytest.raises(Uncertain, match=r"took effect .* erased"):
                await repeat()
    put_back(backup, store)
    async with upkept(tmp_path) as mesh, bench(mesh.home.path) as cell:
        cell.cipher = partial(outside_records.cipher, mesh.store, mesh.storage.keyring)
        with pytest.raises(Uncertain, match=r"took effect .* erased"):
            await cell.service("data", "execute", {"sql": "create table t (n)"}, **step)


async def test_a_cell_that_stalls_before_its_commit_frees_the_file_and_tries_again(
    sql, tmp_path, monkeypatch
):
    add = Rows.add

    def stall(*given):
        monkeypatch.setattr(Rows, "add", add)
        outside(tmp_path, "insert into t values ('meanwhile')")  # It blocks until the helper lets go.
        add(*given)

    monkeypatch.setattr(sqlite, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(Rows, "add", stall)
    await sql("insert into t values ('stalled') returning n")
    assert outside(tmp_path, "select n from t") == [("meanwhile",), ("stalled",)]


async def test_a_statement_that_failed_runs_again(sql):
    with pytest.raises(Rejected, match="no such table"):
        await sql("insert into later values (1)")
    await sql("create table later (n)")
    assert (await sql("insert into later values (1)"))["changed"] == 1


async def test_statements_neither_reach_the_results_nor_trip_over_them(sql):
    for text in ("select * from {}", "delete from {}", "drop table {}", "alter table {} rename to x"):
        with pytest.raises(Rejected):
            await sql(text.format(RESULTS.upper()))
    listed = await sql("select name from sqlite_master where name not like 'sqlite_%'", op="query")
    assert listed["rows"] == [{"name": "t"}]
    assert await sql("analyze") == {"rows": [], "changed": 0}
    await sql("alter table t rename to u")


async def test_a_result_near_the_largest_is_kept(sql):
    await sql("insert into t select hex(randomblob(2700000)) from (values (1), (2), (3))")
    assert await sql("delete from t returning n") == await sql("delete from t returning n")


async def test_old_results_are_dropped_and_a_full_database_can_be_emptied(sql, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "MAX_KEPT_BYTES", 50_000)
    monkeypatch.setattr(sqlite, "MAX_BUILT_IN_PAGES", 20)
    for step in range(12):
        await sql("select hex(zeroblob(5000))", str(step))
    assert outside(tmp_path, f"select count(*) from {RESULTS}") == [(5,)]
    with pytest.raises(Rejected, match="full"):
        for step in range(40):
            await sql("insert into t values (zeroblob(4000))", str(step))
    outside(tmp_path, f"update {RESULTS} set time = time - {KEPT_SECONDS}")
    assert (await sql("delete from t"))["changed"] >= 12
    assert outside(tmp_path, f"select count(*) from {RESULTS}") == [(1,)]
