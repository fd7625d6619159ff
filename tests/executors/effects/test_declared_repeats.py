"""A statement on a declared database is not repeated unless its author or an operator says so."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from cellmesh.dsl.load import restore
from cellmesh.executors.effects.services.sqlite import Sqlite
from cellmesh.executors.ports import Uncertain
from cellmesh.executors.registry import NODE_TYPES
from tests.support.effects import EVERYONE
from tests.support.plays import document
from tests.support.runs import opened, until

ADD = "type: service_call, service: data, op: execute, sql: insert into t values (1)"


@pytest.mark.parametrize("fault", ["cell stops", "commit unconfirmed"])
@pytest.mark.parametrize(
    ("keys", "status", "rows"),
    [
        ("database: orders", "held", 1),
        ("database: default", "held", 1),
        ("database: orders, on_crash: rerun", "completed", 2),
    ],
)
async def test_a_statement_that_may_have_committed_is_held(tmp_path, monkeypatch, fault, keys, status, rows):
    file, config = tmp_path / "orders.sqlite", tmp_path / "cell.yaml"
    declared = {"sqlite": str(file), "allow": EVERYONE}
    config.write_text(json.dumps({"services": {"databases": {"orders": declared, "default": declared}}}))
    real, committed = Sqlite.run, asyncio.Event()

    def outside(text):
        with closing(sqlite3.connect(file)) as database:
            return database.execute(text).fetchall()

    async def unconfirmed(*given):
        monkeypatch.setattr(Sqlite, "run", real)
        await real(*given)
        committed.set()
        if fault == "cell stops":
            await asyncio.Event().wait()
        raise Uncertain("the commit was not confirmed")

    outside("create table t (n)")
    monkeypatch.setattr(Sqlite, "run", unconfirmed)
    async with opened(tmp_path, config=config) as mesh:
        run = await mesh.start(f"nodes: {{add: {{{ADD}, {keys}, retry: {{attempts: 2, backoff: 1ms}}}}}}")
        await until(committed.is_set)
        if fault == "commit unconfirmed":
            await until(lambda: mesh.entries(run, status))
    async with opened(tmp_path, config=config) as mesh:
        if fault == "cell stops":
            await mesh.client.resume(run)

        async def at_rest():
            return {(await mesh.client.get(run)).status} & {"held", "completed", "failed"}

        assert await until(at_rest) == {status}
        if status == "held":
            await mesh.client.resolve(run, "skip")
        assert (await mesh.finish(run)).status == "completed"
    assert outside("select count(*) from t") == [(rows,)]


@pytest.mark.parametrize(("format", "named"), [(1, "rerun"), (2, "hold")])
def test_reads_the_built_in_database_and_runs_of_format_1_still_repeat(format, named):
    workflow = document(f"""
        cellmesh: 1
        metadata: {{name: flow}}
        nodes:
          named: {{{ADD}, database: orders}}
          built_in: {{{ADD}}}
          read: {{type: service_call, service: data, op: query, sql: select 1, database: orders}}
    """)
    nodes = restore(workflow.digest, {workflow.digest: workflow.source}, NODE_TYPES, format).graph.nodes
    assert [nodes[id].on_crash for id in ("named", "built_in", "read")] == [named, "rerun", "rerun"]
