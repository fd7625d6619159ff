"""A statement on the built-in database takes effect once, however often its step runs."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from cellmesh.executors.effects.services import sqlite
from cellmesh.executors.effects.services.sqlite_process import KEPT_SECONDS, RESULTS
from cellmesh.executors.ports import Rejected
from tests.support.effects import bench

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
        await sql("select zeroblob(10000)", str(step))
    assert outside(tmp_path, f"select count(*) from {RESULTS}") == [(5,)]
    with pytest.raises(Rejected, match="full"):
        for step in range(40):
            await sql("insert into t values (zeroblob(4000))", str(step))
    outside(tmp_path, f"update {RESULTS} set time = time - {KEPT_SECONDS}")
    assert (await sql("delete from t"))["changed"] >= 12
    assert outside(tmp_path, f"select count(*) from {RESULTS}") == [(1,)]
