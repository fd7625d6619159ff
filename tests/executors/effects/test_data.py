import asyncio
import sqlite3
from contextlib import closing

import psycopg
import pytest

from cellmesh.executors.effects.services.sqlite_process import SETTINGS
from cellmesh.executors.ports import Rejected, Transient
from tests.support.effects import EVERYONE, bench
from tests.support.needs import free_port
from tests.support.postgres import postgres

ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select {} from n"


@pytest.fixture(scope="module")
def admin():
    with postgres() as address:
        with psycopg.connect(address) as connection:
            connection.execute("create role app login; create table payroll (amount int)")
            connection.execute("create role reader login in role pg_read_server_files")
        yield address


@pytest.fixture(params=["sqlite", "postgres"])
def engine(request):
    return request.param


@pytest.fixture
async def sql(engine, request, tmp_path):
    place = str(tmp_path / "orders.sqlite")
    if engine == "postgres":
        address = request.getfixturevalue("admin")
        with psycopg.connect(address) as connection:
            connection.execute("drop schema if exists app cascade; create schema app authorization app")
        place = address.replace("admin@", "app@")
    database = {engine: place, "allow": [{"tenants": ["acme"]}], "max_rows": 3, "timeout_seconds": 1}
    databases = {"orders": database, "viewed": database | {"read_only": True}}
    async with bench(tmp_path, services={"databases": databases}) as cell:

        def run(op, text, params=None, name="orders", **changes):
            text = text.replace(":id", "%(id)s").replace("?", "%s") if engine == "postgres" else text
            return cell.service(f"data.{name}", op, {"sql": text, "params": params}, **changes)

        await run("execute", "create table orders (id text primary key, amount int)")
        yield run


async def test_parameters_are_bound_and_stay_data(sql):
    name = "x'); drop table orders; --"
    assert await sql("execute", "insert into orders values (?, ?)", [name, 9]) == {"rows": [], "changed": 1}
    found = await sql("query", "select * from orders where id = :id and id like 'x' || '_'", {"id": "x"})
    assert found == {"rows": []}
    assert await sql("query", "select * from orders where id like 'x%'") == {
        "rows": [{"id": name, "amount": 9}]
    }
    changed = await sql("execute", "update orders set amount = amount + 1 returning amount")
    assert changed == {"rows": [{"amount": 10}], "changed": 1}


async def test_a_list_is_not_taken_for_one_value_of_an_in(sql, engine):
    await sql("execute", "insert into orders values ('a', 1), ('b', 1)")
    for text, params in [
        ("delete from orders where id not in (:id)", {"id": ["a"]}),
        ("delete from orders where amount = ? and id NOT IN ( ? )", [1, []]),
    ]:
        with pytest.raises(Rejected, match="as one value: write"):
            await sql("execute", text, params)
    listed = "= any(?)" if engine == "postgres" else "in (select value from json_each(?))"
    found = await sql("query", f"select id from orders where amount in (?) and id {listed}", [1, ["b", "c"]])
    assert found == {"rows": [{"id": "b"}]}


@pytest.mark.parametrize(
    ("op", "text", "options"),
    [
        ("query", "insert into orders values ('a', 1) returning id", {}),
        ("execute", "insert into orders values ('a', 1)", {"name": "viewed"}),
        ("execute", "insert into orders values ('a', 1)", {"tenant": "other"}),
        ("execute", "insert into orders values ('a', 1); select 1", {}),
        ("query", "commit; insert into orders values ('a', 1) returning id", {}),
        ("execute", "insert into orders values ('a', 1), ('a', 2)", {}),
        ("execute", "insert into orders values ('a', 1), ('b', 1), ('c', 1), ('d', 1) returning id", {}),
        ("execute", "insert into orders values (:id, 1)", {"params": {"other": 1}}),
        ("execute", "insert into orders values ('a', ?)", {"params": [2**70]}),
        ("query", "select 1 as a, 2 as a", {}),
        ("query", "select * from absent", {}),
    ],
)
async def test_a_statement_that_is_refused_changes_nothing(sql, op, text, options):
    with pytest.raises(Rejected):
        await sql(op, text, **options)
    assert await sql("query", "select * from orders", name="viewed") == {"rows": []}


async def test_endless_statements_stop_at_the_row_limit_or_the_deadline(sql):
    with pytest.raises(Rejected, match="more than 3 rows"):
        await sql("query", ENDLESS.format("i"))
    with pytest.raises(Rejected, match="timeout_seconds"):
        await sql("query", ENDLESS.format("max(i)"))


async def test_a_cancelled_statement_lets_go_of_the_database(sql):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(sql("execute", "insert into orders " + ENDLESS.format("'a', max(i)")), 0.2)
    assert (await sql("execute", "insert into orders values ('a', 1)"))["changed"] == 1


@pytest.mark.parametrize("engine", ["postgres"])
async def test_postgres_values_become_json_and_the_roles_grants_hold(sql):
    found = await sql(
        "query", "select 1.50 as n, date '2026-01-02' as d, ?::jsonb as j, ?::int[] as a", [{"a": 1}, [2]]
    )
    assert found["rows"] == [{"n": "1.50", "d": "2026-01-02", "j": {"a": 1}, "a": [2]}]
    for text in ("select * from payroll", "select pg_read_file('PG_VERSION')", "set role admin"):
        with pytest.raises(Rejected, match="permission denied"):
            await sql("execute", text)


@pytest.mark.parametrize("role", ["admin", "reader"])
async def test_a_role_that_could_reach_the_servers_files_is_refused(admin, tmp_path, role):
    database = {"postgres": admin.replace("admin@", f"{role}@"), "allow": EVERYONE}
    async with bench(tmp_path, services={"databases": {"default": database}}) as cell:
        with pytest.raises(Rejected, match="only the grants"):
            await cell.service("data", "query", {"sql": "select 1"})


async def test_a_postgres_that_is_away_is_transient(tmp_path):
    database = {"postgres": f"postgresql://app@127.0.0.1:{free_port()}/x", "allow": EVERYONE}
    async with bench(tmp_path, services={"databases": {"orders": database}}) as cell:
        with pytest.raises(Transient, match="cannot be reached"):
            await cell.service("data.orders", "query", {"sql": "select 1"})


async def test_with_no_set_up_each_tenant_has_a_database_of_its_own(tmp_path):
    async with bench(tmp_path) as cell:
        await cell.service("data", "execute", {"sql": "create virtual table notes using fts5(body)"})
        await cell.service(
            "data", "execute", {"sql": "insert into notes values (?)", "params": ["late parcel"]}
        )
        search = {"sql": "select body from notes where notes match 'parcel'"}
        assert await cell.service("data", "query", search) == {"rows": [{"body": "late parcel"}]}
        for tenant in ("other", "ACME", "../data/acme"):
            with pytest.raises(Rejected, match="no such table"):
                await cell.service("data", "query", search, tenant=tenant)


@pytest.mark.parametrize(
    "text",
    [
        "attach '{}' as other",
        "vacuum into '{}'",
        "pragma max_page_count = 9999999",
        "select load_extension('{}')",
    ],
)
@pytest.mark.parametrize("op", ["query", "execute"])
async def test_sqlite_reaches_no_other_file(tmp_path, op, text):
    async with bench(tmp_path) as cell:
        with pytest.raises(Rejected, match=r"forbids|not authorized|VACUUM"):
            await cell.service("data", op, {"sql": text.format(tmp_path / "other")})
    assert not (tmp_path / "other").exists()


async def test_the_stores_file_is_refused_under_any_name(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as store:
        store.execute("create table kv (k)")
    (tmp_path / "alias").hardlink_to(tmp_path / "store.sqlite")
    database = {"sqlite": str(tmp_path / "alias"), "allow": EVERYONE}
    async with bench(tmp_path, services={"databases": {"orders": database}}) as cell:
        with pytest.raises(Rejected, match="the mesh's own store"):
            await cell.service("data.orders", "query", {"sql": "select * from kv"})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("select zeroblob(20000000)", "too big"),
        ("select " + ", ".join(f"zeroblob(16000000) || {n} as c{n}" for n in range(100)), "MiB of memory"),
        ("select " + ", ".join(f"zeroblob(16000000) as c{n}" for n in range(100)), "MiB of memory"),
        ("select " + ", ".join(f"zeroblob(9000000) as c{n}" for n in range(4)), "more than|past"),
    ],
    ids=["a value", "many texts", "many blobs", "a row"],
)
async def test_a_statement_that_wants_too_much_memory_is_refused_and_the_next_one_runs(tmp_path, text, said):
    async with bench(tmp_path) as cell:
        with pytest.raises(Rejected, match=said):
            await cell.service("data", "query", {"sql": text})
        assert await cell.service("data", "query", {"sql": "select 1 as n"}) == {"rows": [{"n": 1}]}


async def test_the_deadline_holds_inside_one_slow_function(tmp_path):
    text = "select instr(printf('%.16000000c', 'a'), printf('%.8000000c', 'a') || 'b')"
    database = {"sqlite": str(tmp_path / "slow.sqlite"), "allow": EVERYONE, "timeout_seconds": 0.1}
    async with bench(tmp_path, services={"databases": {"default": database}}) as cell:
        with pytest.raises(Rejected, match="timeout_seconds"):
            await cell.service("data", "execute", {"sql": text})


def test_a_sqlite_commit_is_synced_up_to_the_removal_of_its_journal(tmp_path):
    """SQLite ignores a setting that it does not know. The cap on memory would bind this whole process."""
    with closing(sqlite3.connect(tmp_path / "orders.sqlite")) as connection:
        connection.executescript("".join(f"PRAGMA {text};" for text in SETTINGS if "heap" not in text))
        assert connection.execute("SELECT * FROM pragma_synchronous, pragma_fullfsync").fetchall() == [(3, 1)]


@pytest.mark.parametrize("engine", ["sqlite"])
async def test_a_misspelt_name_in_double_quotes_is_not_read_as_a_string(sql):
    await sql("execute", """insert into "orders"("id", amount) values ('"a"', 1) -- it's "one" """)
    for text in [
        """delete from orders where "stauts" != 'x'""",
        """; /* ' */ update orders set id = 'it''s' || "stauts" -- '""",
        """create index late on orders (id) where "stauts" = 'x'""",
        """create table checked (status check ("stauts" != 'x'))""",
    ]:
        with pytest.raises(Rejected, match=r"no such column: stauts\. Correct .* 'single quotes'"):
            await sql("execute", text)
    await sql("execute", 'create view late as select "stauts" from orders')
    with pytest.raises(Rejected, match="no such column: stauts"):
        await sql("query", "select * from late")
    text = 'select "id", "amount"+1, 3 as "a""`b", 4 as [c"d] from orders where "amount" = ? order by "a""`b"'
    assert await sql("query", text, [1]) == {"rows": [{"id": '"a"', '"amount"+1': 2, 'a"`b': 3, 'c"d': 4}]}
    assert (await sql("query", 'explain query plan select "id" from orders'))["rows"]
    assert len((await sql("query", 'pragma table_info("orders")'))["rows"]) == 2


@pytest.mark.parametrize("engine", ["sqlite"])
async def test_an_integer_that_sqlite_cannot_hold_is_named(sql):
    with pytest.raises(Rejected, match="the parameter 'id' does not fit"):
        await sql("query", "select :low, :id", {"low": -(2**63), "id": 2**63})
    with pytest.raises(Rejected, match="the parameter 2 does not fit"):
        await sql("query", "select ?, ?", [1, 2**63])
