"""A statement on a declared database is not repeated unless its author or an operator says so."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from cellmesh.dsl.load import restore
from cellmesh.executors.effects.services.sqlite import Sqlite
from cellmesh.executors.ports import Transient, Uncertain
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
        ("on_failure: fail", "held", 1),
        ("on_crash: rerun", "completed", 2),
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
        assert await at_rest(mesh, run) == status
        if status == "held":
            await mesh.client.resolve(run, "skip")
        assert (await mesh.finish(run)).status == "completed"
    assert outside("select count(*) from t") == [(rows,)]


class Databases:
    """A home whose cell has the built-in database, or a declared `default`, from one start to the next."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.file, self.config = folder, folder / "orders.sqlite", folder / "cell.yaml"
        declared = {"sqlite": str(self.file), "allow": EVERYONE}
        self.config.write_text(json.dumps({"services": {"databases": {"default": declared}}}))
        self.faults, self.committed, real = [], asyncio.Event(), Sqlite.run

        async def run(*given):
            fault = self.faults.pop(0) if self.faults else None
            if fault == "locked":
                raise Transient("the database is locked")
            result = await real(*given)
            if fault == "cell stops":
                self.committed.set()
                await asyncio.Event().wait()
            if fault == "commit unconfirmed":
                raise Uncertain("the commit was not confirmed")
            return result

        monkeypatch.setattr(Sqlite, "run", run)

    def cell(self, kind):
        return opened(self.folder, config=self.config if kind == "declared" else None)

    async def rows(self, sql="select * from t"):
        """Of both together."""
        node = f"type: service_call, service: data, op: {'query' if 'select' in sql else 'execute'}"
        found = []
        for kind in ("declared", "built in"):
            async with self.cell(kind) as mesh:
                found += (await mesh.run(f"nodes: {{a: {{{node}, sql: '{sql}'}}}}")).output["a"]["rows"]
        return len(found)


@pytest.fixture
async def databases(tmp_path, monkeypatch):
    made = Databases(tmp_path, monkeypatch)
    await made.rows("create table t (n)")
    return made


async def at_rest(mesh, run):
    async def status():
        return {(await mesh.client.get(run)).status} & {"held", "completed", "failed", "cancelled"}

    return (await until(status)).pop()


@pytest.mark.parametrize("way", ["takeover", "rerun"])
@pytest.mark.parametrize("second", ["declared", "built in"])
@pytest.mark.parametrize("first", ["declared", "built in"])
async def test_only_the_built_in_database_gets_a_repeat_and_only_its_own(databases, first, second, way):
    databases.faults = ["cell stops"]
    async with databases.cell(first) as mesh:
        run = await mesh.start(f"nodes: {{add: {{{ADD}}}}}")
        await until(databases.committed.is_set)
        if way == "rerun":
            await mesh.client.cancel(run)
            await mesh.finish(run)
    async with databases.cell(second) as mesh:
        if way == "rerun":
            run = (await mesh.client.rerun(run)).id
        else:
            await mesh.client.resume(run)
        repeats = first == second == "built in"
        assert await at_rest(mesh, run) == ("completed" if repeats else "held")
        if not repeats:
            await mesh.client.resolve(run, "skip")
        assert (await mesh.finish(run)).status == "completed"
    assert await databases.rows() == 1


@pytest.mark.parametrize("first", ["declared", "built in"])
async def test_an_operator_may_have_it_repeated_and_a_known_failure_is_retried(databases, first):
    databases.faults = ["locked", "cell stops", "locked"]
    async with databases.cell(first) as mesh:
        run = await mesh.start(f"nodes: {{add: {{{ADD}, retry: {{attempts: 2, backoff: 1ms}}}}}}")
        await until(databases.committed.is_set)
    async with databases.cell("declared") as mesh:
        await mesh.client.resume(run)
        assert await at_rest(mesh, run) == "held"
        await mesh.client.resolve(run, "retry")
        assert (await mesh.finish(run)).status == "completed"
    assert await databases.rows() == 2


@pytest.mark.parametrize("first", ["declared", "built in"])
async def test_retrying_a_node_around_it_is_no_way_past_the_operator(databases, first):
    databases.faults = ["commit unconfirmed"]
    each = f"type: parallel, over: '[1]', on_failure: hold, body: {{nodes: {{add: {{{ADD}}}}}}}"
    async with databases.cell(first) as mesh:
        run = await mesh.start(f"nodes: {{each: {{{each}}}}}")
        if first == "declared":
            await mesh.step(run, "held")
            await mesh.client.resolve(run, "fail")
        await until(lambda: held_at(mesh, run, "each"))
    async with databases.cell("declared") as mesh:
        await mesh.client.resolve(run, "retry")
        await until(lambda: held_at(mesh, run, "each[0]/add"))
    assert await databases.rows() == 1


async def held_at(mesh, run, node):
    return any(step.state == "held" and step.node == node for step in (await mesh.client.get(run)).steps)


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
