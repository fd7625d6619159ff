"""The values that workflows bind and read, on a real PostgreSQL, directly and behind a real PgBouncer."""

import asyncio
import json
from contextlib import asynccontextmanager

import psycopg
import pytest

from cellmesh.executors.ports import Rejected, Transient, Uncertain
from tests.support.effects import EVERYONE, bench
from tests.support.postgres import pgbouncer, postgres
from tests.support.runs import until

SCHEMA = """
create role app login; create schema app authorization app;
alter role app set timezone = 'UTC'; alter role app set datestyle = 'German';
create type mood as enum ('glad', 'sad'); create domain document as jsonb; create domain tags as text[];
create domain quantity as int check (value > 0)
"""
AWKWARD = ["", "NULL", None, 'a "b", {c}', "back\\slash", " é😀 "]
DOCUMENTS = [[], {}, ["a"], [1, 2.5], [[], [1]], [1, "a", None], {"a": []}, "a", "12", "[]", 7, 2.5, True]
SAME = {
    "jsonb": [*DOCUMENTS, None, "'; --", AWKWARD],
    "json": DOCUMENTS,
    "document": [[], ["a"], "a", 7],
    "jsonb[]": [[], [{"a": 1}, [1], "a", 2]],
    "text": ["", "é😀", "{}", "100%s", None],
    "text[]": [[], AWKWARD, [["a", "b"], ["c", "d"]]],
    "tags": [[], ["a"]],
    "mood": ["glad"],
    "mood[]": [[], ["glad", "sad"]],
    "quantity[]": [[1, 2]],
    "int[]": [[], [1, None], [[1], [2]]],
    "bigint": [2**63 - 1, -(2**63) + 1],
    "boolean[]": [[True, False]],
    "real": [0.1],
    "float8": [0.1 + 0.2, 1e300, "NaN", "Infinity", "-Infinity"],
    "float8[]": [[1.5, "NaN"]],
    "numeric": ["0.00000001", "12345678901234567890.123456789", "NaN"],
    "date": ["2026-01-02", "infinity", "-infinity", "0044-03-15 BC", "12026-01-02"],
    "time": ["09:30:00", "24:00:00"],
    "timestamp": ["2026-01-02T03:04:05.000006", "infinity", "-infinity"],
    "timestamptz": ["2026-01-02T03:04:05Z", "infinity", "-infinity"],
    "timestamptz[]": [["2026-01-02T03:04:05Z", "infinity"]],
    "interval": ["P1M", "P1Y2M3DT4H5M6.5S", "P-1D"],
    "daterange": ["[2026-01-02,infinity)", "empty"],
    "int4multirange": ["{[1,3),[5,7)}"],
    "uuid[]": [["6f1c0d52-3a57-4b0e-9d3c-0a4f3f2b7e11"]],
    "inet": ["192.0.2.1/24"],
    "box[]": [["(1,1),(0,0)", "(3,3),(2,2)"]],
}
CONVERTED = [
    ("numeric", 12345678901234.56, "12345678901234.56"),
    ("numeric[]", [1, 2.5], ["1", "2.5"]),
    ("float8[]", [1, 2.5], [1.0, 2.5]),
    ("money", 19.99, "$19.99"),
    ("int[]", [1, 2.0], [1, 2]),
    ("int", 199.0, 199),
    ("text", 5, "5"),
    ("text", [], "[]"),
    ("text", ["a"], '["a"]'),
    ("timestamptz", "2026-01-02T03:04:05+02:00", "2026-01-02T01:04:05Z"),
]
EXPRESSIONS = [
    *(("%s", [value], value) for value in DOCUMENTS),
    *(("jsonb_build_array(%s)", [value], [value]) for value in DOCUMENTS),
    ("%s * %s", [200, 200], 40000),
    ("10 * %s", [1.25], 12.5),
    ("7 = any(%s)", [[]], False),
    ("'a' = any(%s)", [["a"]], True),
    ("7 < %s", [2**40], True),
    ("0.1::real = %s", [0.1], True),
    ("1234567890123456.78 + %s", [0.01], "1234567890123456.79"),
    ("date '2026-01-02' + %s > %s", [1, "2026-01-02"], True),
    ("(select sum(n) from unnest(%s) n)", [[1, 2.5]], 3.5),
    ("(select max(n) from unnest(%s) n)", [["a", "b"]], "b"),
    ("(select sum(n) from jsonb_to_recordset(%s) as t(n int))", [[{"n": 1}, {"n": 2}]], 3),
    ("'[5, 6]'::jsonb -> %s", [1], 6),
    ("to_jsonb(1.000000000000000001)", [], 1.0000000000000002),
    ("""'["a", "b"]'::jsonb @> %s""", [["a"]], True),
    ("%s::text::jsonb", ['{"a": 1}'], {"a": 1}),
    ("decode(%s, 'base64')", ["AP8="], "AP8="),
    ("%(a)s is null or 'x' like %(a)s || '%%'", {"a": "x", "unused": 1}, True),
    ("%(a)s is null", {"a": None}, True),
]


@pytest.fixture(scope="module")
def servers():
    with postgres() as admin:
        with psycopg.connect(admin) as connection:
            connection.execute(SCHEMA)
        direct = admin.replace("admin@", "app@")
        with pgbouncer(direct) as pooled:
            yield {"admin": admin, "direct": direct, "pooled": pooled}


@asynccontextmanager
async def database(folder, address):
    declared = {"postgres": address, "allow": EVERYONE}
    async with bench(folder, services={"databases": {"default": declared}}) as cell:

        async def run(text, params=None, op="execute"):
            return (await cell.service("data", op, {"sql": text, "params": params}))["rows"]

        yield run


@pytest.fixture(params=["direct", "pooled"])
async def sql(servers, request, tmp_path):
    async with database(tmp_path, servers[request.param]) as run:
        await run("drop table if exists t")
        yield run


async def test_a_value_comes_back_from_its_column_as_it_was_bound(sql):
    columns = {kind: f"c{n}" for n, kind in enumerate({*SAME, *(kind for kind, _, _ in CONVERTED)})}
    await sql(f"create table t ({', '.join(f'{name} {kind}' for kind, name in columns.items())})")
    unchanged = [(kind, each, each) for kind in SAME for each in SAME[kind]]
    for kind, value, stored in unchanged + CONVERTED:
        found = await sql(f"insert into t ({columns[kind]}) values (%s) returning {columns[kind]} v", [value])
        assert json.dumps(found) == json.dumps([{"v": stored}]), kind


async def test_a_parameter_takes_the_type_that_its_place_needs(sql):
    for text, params, value in EXPRESSIONS:
        assert json.dumps(await sql(f"select {text} as v", params, "query")) == json.dumps([{"v": value}]), (
            text
        )


async def test_a_mistake_is_named_and_changes_nothing(sql):
    await sql("create table t (a text unique deferrable initially deferred)")
    for text, params, said in [
        ("insert into t values (%s)", ["cut\0short"], "NUL character"),
        ("insert into t values ('a')\0, (1 / 0)", None, "NUL character"),
        ("insert into t values (%s), (%s)", ["a"], r"no value for %s, \$2"),
        ("insert into t values (%s)", ["a", "b"], "has 2 values"),
        ("insert into t values (%(a)s)", ["a"], "takes a map"),
        ("insert into t values (%s || '%')", ["a"], "percent sign as %%"),
        ("insert into t values ('a'), ('a')", None, "duplicate key"),
        ("select %s::int[]", [[1, 2.5]], "invalid input syntax for type integer"),
        ("select current_date = %s, concat(%s)", ["2026-01-02", "a"], "Give the parameter a type"),
        ("copy t from stdin", None, "write an INSERT"),
        ("copy t to stdout", None, "write an INSERT"),
    ]:
        with pytest.raises(Rejected, match=said):
            await sql(text, params)
    assert await sql("select * from t") == []


async def test_statements_share_a_pooled_session_and_leave_nothing_in_it(servers, tmp_path):
    state = """select pg_backend_pid(), current_setting('search_path') path, to_regclass('scratch') scratch,
        (select count(*) from pg_locks where locktype = 'advisory') locks,
        (select count(*) from pg_prepared_statements) prepared, (select count(*) from pg_cursors) cursors"""
    async with database(tmp_path, servers["pooled"]) as sql:
        before = await sql(state, op="query")
        for text in (
            "set search_path = elsewhere",
            "create temp table scratch (a int)",
            "prepare kept as select 1",
            "declare kept cursor with hold for select 1",
            "select pg_advisory_lock(1)",
        ):
            await sql(text)
        await sql("select pg_advisory_lock(2)", op="query")
        with pytest.raises(Rejected, match="division by zero"):
            await sql("select 1 / 0")
        found = await asyncio.gather(*(sql("select %s as n", [n]) for n in range(8)))
        assert found == [[{"n": n}] for n in range(8)]
        assert await sql(state, op="query") == before


@pytest.mark.parametrize(("timing", "failure"), [("immediate", Transient), ("deferred", Uncertain)])
async def test_a_session_that_is_lost_in_the_commit_leaves_the_outcome_unknown(sql, servers, timing, failure):
    await sql("create table t (a int)")
    await sql(
        "create or replace function stall() returns trigger language plpgsql "
        "as 'begin perform pg_sleep(60); end'"
    )
    await sql(
        f"create constraint trigger stall after insert on t deferrable initially {timing} "
        "for each row execute function stall()"
    )
    insert = asyncio.create_task(sql("insert into t values (1)"))
    end = "select pg_terminate_backend(pid) from pg_stat_activity where wait_event = 'PgSleep'"
    with psycopg.connect(servers["admin"], autocommit=True) as admin:
        await until(lambda: admin.execute(end).fetchall())
    with pytest.raises(failure) as raised:
        await insert
    assert raised.type is failure


async def test_text_keeps_its_letters_in_a_database_of_another_encoding(servers, tmp_path):
    with psycopg.connect(servers["admin"], autocommit=True) as admin:
        admin.execute("create database old encoding 'LATIN1' locale 'C' template template0")
    async with database(tmp_path, servers["direct"].removesuffix("postgres") + "old") as sql:
        assert await sql("select 'é' as ä, length('é' || %s) as n", ["ü"]) == [{"ä": "é", "n": 2}]
