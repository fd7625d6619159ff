"""Tools and services."""

import asyncio

import pytest
from aiohttp import web
from mcp import Client, types
from mcp.server import Server

from cellmesh.cell.config import ConfigError, configure
from cellmesh.dsl.values import MAX_BYTES
from cellmesh.executors.effects import http, mcp_server, secrets
from cellmesh.executors.effects.config import MAX_CONCURRENCY, Database
from cellmesh.executors.effects.services import metrics, sqlite, sqlite_process, storage
from cellmesh.executors.ports import Rejected, Uncertain
from tests.limits.stated import async_edge, edge, elsewhere, stated
from tests.support.effects import EVERYONE, bench
from tests.support.scripted import scripted

elsewhere(
    "Earlier values of a changed secret that are still hidden",
    secrets.MAX_EARLIER,
    "executors/effects/test_cut_secrets.py::the_latest_earlier_values_of_a_secret_stay_hidden",
)


@pytest.fixture
async def service(tmp_path):
    async with bench(tmp_path) as cell:
        yield lambda service, op, **arguments: cell.service(service, op, arguments)


def shop(server, **more):
    return {"shop": {"url": server.url, "endpoints": {"find": {}}, "allow": EVERYONE, **more}}


@stated("An answer of a tool or model", http.MAX_ANSWER_BYTES)
async def test_answer(most, tmp_path):
    answers = [web.Response(text="x" * size) for size in (most - 2, most + 1)]
    async with scripted(*answers) as server, bench(tmp_path, tools=shop(server)) as cell:
        await async_edge(lambda _: cell.tool("shop.find", {}), most, Uncertain, "ask it for less")


@stated("`concurrency` of a skill, tool, model or service", MAX_CONCURRENCY)
def test_concurrency(most):
    edge(
        lambda n: configure(skill_policy={"limits": {"a": {"concurrency": n}}}), most, ConfigError, "<= 1000"
    )


async def listing(pages, tools):
    async def list_tools(context, params):
        page = int(params.cursor) if params and params.cursor else 1
        found = [types.Tool(name=f"t{page}_{n}", input_schema={"type": "object"}) for n in range(tools)]
        return types.ListToolsResult(tools=found, next_cursor=str(page + 1) if page < pages else None)

    async with Client(Server("long", on_list_tools=list_tools), cache=None) as client:
        [ending] = await asyncio.gather(mcp_server.listed("it", client), return_exceptions=True)
    if isinstance(ending, Exception):
        raise ending


@stated("Tools of an MCP server", mcp_server.MAX_TOOLS)
async def test_mcp_tools(most):
    await async_edge(lambda n: listing(1, n), most, Rejected, "lists more than")


@stated("Pages of an MCP server's tools", mcp_server.MAX_PAGES)
async def test_mcp_pages(most):
    await async_edge(lambda n: listing(n, 1), most, Rejected, "lists more than")


def rows(count, value):
    numbers = f"select 1 union all select n + 1 from c where n < {count}"
    return f"with recursive c(n) as ({numbers}) select {value} from c"


@stated("Rows of a statement: `max_rows`", Database(sqlite="any").max_rows)
async def test_rows(most, service):
    await async_edge(lambda n: service("data", "query", sql=rows(n, "n")), most, Rejected, "rows")


@stated("Rows of a statement, as JSON", MAX_BYTES)
async def test_row_bytes(most, service):
    sixteenth = f"hex(zeroblob({most // 32})) as v"
    await async_edge(lambda n: service("data", "query", sql=rows(n, sixteenth)), 15, Rejected, "bytes")


@stated("Memory of a statement on SQLite", sqlite_process.MAX_MEMORY)
async def test_statement_memory(most, service):
    def query(megabytes):
        values = ", ".join(f"length(hex(zeroblob(3000000 + {n}))) as v{n}" for n in range(megabytes // 6))
        return service("data", "query", sql=f"select {values}")

    await query(60)
    with pytest.raises(Rejected, match="memory"):
        await query(most // 10**6 + 6)


@stated("A tenant's built-in database", sqlite.MAX_BUILT_IN_PAGES * 4096, lowered=2**20)
async def test_database(most, service, monkeypatch):
    monkeypatch.setattr(sqlite, "MAX_BUILT_IN_PAGES", most // 4096)
    with pytest.raises(Rejected, match="full"):
        await service("data", "execute", sql=f"create table t as select zeroblob({most + 1})")
    await service("data", "execute", sql=f"create table t as select zeroblob({most - 4 * 4096})")


@stated("Results that a tenant's built-in database keeps for repeats", sqlite.MAX_KEPT_BYTES, lowered=2**16)
async def test_kept_results(most, service, monkeypatch):
    monkeypatch.setattr(sqlite, "MAX_KEPT_BYTES", most)
    first = await service("data", "execute", sql="select randomblob(16)")
    await service("data", "execute", sql=f"select hex(zeroblob({most // 2 - 500}))")
    assert await service("data", "execute", sql="select randomblob(16)") == first
    await service("data", "execute", sql="select zeroblob(1000)")
    assert await service("data", "execute", sql="select randomblob(16)") != first


@stated("A stored object", storage.MAX_OBJECT_BYTES)
async def test_object(most, service):
    await async_edge(lambda n: service("storage", "put", key="k", text="x" * n), most, Rejected, "the limit")


@stated("An object's key", storage.MAX_KEY_BYTES)
async def test_object_key(most, service):
    def put(size):
        return service("storage", "put", key=("k" * 99 + "/") * (size // 100) + "k" * (size % 100), text="")

    await async_edge(put, most, Rejected, "a key is at most")


@stated("A page of objects", storage.MAX_PAGE)
async def test_object_page(most, service):
    await async_edge(lambda n: service("storage", "list", limit=n), most, Rejected, "limit")


@stated("A tenant's series on a cell", metrics.MAX_SERIES_PER_TENANT)
async def test_series(most, service):
    for n in range(1, most):
        await service("metrics", "count", name="a", labels={"n": n})
    await async_edge(
        lambda n: service("metrics", "count", name="a", labels={"n": n}), most, Rejected, "series"
    )


@stated("Labels of a series", metrics.MAX_LABELS)
async def test_labels(most, service):
    def count(labels):
        return service("metrics", "count", name="a", labels={f"l{n}": 1 for n in range(labels)})

    await async_edge(count, most, Rejected, "labels of")


@stated("The value of such a label", metrics.MAX_LABEL_LENGTH)
async def test_label_length(most, service):
    def count(size):
        return service("metrics", "count", name="a", labels={"l": "x" * size})

    await async_edge(count, most, Rejected, "labels of")
