"""Statements on PostgreSQL, each in a connection and a transaction of its own.

A pooler may give the server's session to someone else after any transaction. So no prepared statement has
a name, settings are local to the transaction, and the session is reset in the message that ends it.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any, TypeAlias

import psycopg
from psycopg import errors, generators
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.config import Database
from cellmesh.executors.effects.http import CONNECT_SECONDS
from cellmesh.executors.effects.services import postgres_values as values
from cellmesh.executors.effects.services.postgres_values import Type
from cellmesh.executors.effects.services.rows import Rows, Statement, overdue
from cellmesh.executors.ports import Rejected, Transient, Uncertain

GRACE_SECONDS = 2
"""How long after the server's own deadline the cell gives up."""

Connection: TypeAlias = psycopg.AsyncConnection[Any]

_BEGIN = """
BEGIN READ {access};
SET LOCAL statement_timeout = {milliseconds}; SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = iso_8601;
SET LOCAL extra_float_digits = 3; SAVEPOINT describing;
SELECT FROM pg_roles
WHERE pg_has_role(session_user, oid, 'MEMBER') AND (rolsuper OR rolcreaterole OR rolname IN (
    'pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program', 'pg_create_subscription'))
"""
_RESET = """
CLOSE ALL; RESET ROLE; RESET ALL; DEALLOCATE ALL; UNLISTEN *; DISCARD TEMP; DISCARD SEQUENCES;
SELECT pg_advisory_unlock_all()
"""
"""What DISCARD ALL does, which cannot share a message with a COMMIT."""
_TYPE = "SELECT typbasetype, typcategory = 'A', typelem, typdelim FROM pg_catalog.pg_type WHERE oid = %s"
_UNTYPED = (
    errors.AmbiguousFunction,
    errors.AmbiguousParameter,
    errors.DatatypeMismatch,
    errors.IndeterminateDatatype,
    errors.UndefinedFunction,
)
_COPYING = (ExecStatus.COPY_IN, ExecStatus.COPY_OUT, ExecStatus.COPY_BOTH)


async def run(what: str, address: str, database: Database, statement: Statement, writes: bool) -> Json:
    connection, committing = await _connect(what, address), False
    try:
        async with asyncio.timeout(database.timeout_seconds + GRACE_SECONDS):
            await _begin(what, connection, database, writes)
            result = await _execute(connection, statement, Rows(what, database), writes)
            if writes:
                committing = True
                await _commit(connection)
            return result
    except (errors.QueryCanceled, TimeoutError) as error:
        if committing and isinstance(error, TimeoutError):
            raise Uncertain(f"{what} did not confirm the commit in time") from None
        raise overdue(what, database) from None
    except psycopg.Error as error:
        raise _failure(what, error, connection.broken, committing) from None
    finally:
        await _close(connection)


async def _connect(what: str, address: str) -> Connection:
    try:
        return await psycopg.AsyncConnection.connect(
            address,
            autocommit=True,
            prepare_threshold=None,
            context=values.ADAPTERS,
            client_encoding="UTF8",
            connect_timeout=CONNECT_SECONDS,
        )
    except psycopg.OperationalError as error:
        raise Transient(f"{what} cannot be reached: {error}") from None
    except psycopg.Error:
        # The driver's message quotes part of the address, which may be part of a password.
        raise Rejected(
            f"the `postgres` of {what} is not an address: write postgresql://USER@HOST/NAME"
        ) from None


def _failure(what: str, error: psycopg.Error, broken: bool, committing: bool) -> Exception:
    state = error.sqlstate or ""
    # Class 54 is a limit of the server, which another attempt would meet again.
    if broken or (isinstance(error, psycopg.OperationalError) and not state.startswith("54")):
        # Class 08 is also how a pooler says that it lost the server, and 57P is a server that stops.
        lost = broken or not state or state.startswith(("08", "57P"))
        return (Uncertain if committing and lost else Transient)(f"{what} failed: {error}")
    untyped = isinstance(error, errors.IndeterminateDatatype | errors.AmbiguousParameter)
    advice = "\nGive the parameter a type, as in %s::text" if untyped else ""
    return Rejected(f"{what} refused the statement: {error}{advice}")


async def _begin(what: str, connection: Connection, database: Database, writes: bool) -> None:
    milliseconds = max(1, round(database.timeout_seconds * 1000))
    begin = _BEGIN.format(access="WRITE" if writes else "ONLY", milliseconds=milliseconds)
    connection.pgconn.send_query(begin.encode())
    if (await _last(connection)).ntuples:
        raise Rejected(
            f"the role of {what} could read the server's files, run its programs or make roles: "
            "connect as a role that has only the grants its workflows need"
        )


async def _execute(connection: Connection, statement: Statement, rows: Rows, writes: bool) -> Json:
    text, params = values.numbered(statement.sql, statement.params)
    if "\0" in text:
        raise psycopg.ProgrammingError("it holds a NUL character")
    sql = text.encode()
    described = await _describe(connection, sql, params)
    wanted = [described.param_type(n) for n in range(len(params))]
    types = await _types(connection, [*wanted, *map(described.ftype, range(described.nfields))])
    bound = [values.bound(value, types[oid]) for value, oid in zip(params, wanted, strict=True)]
    columns = [(described.fname(n) or b"").decode() for n in range(described.nfields)]
    reader, changed = values.reader(connection, types), 0
    await connection.execute("RELEASE describing")
    # The extended protocol takes one statement and no more.
    connection.pgconn.send_query_params(sql, [data for _, data in bound], [oid for oid, _ in bound])
    connection.pgconn.set_single_row_mode()
    async for result in _results(connection):
        if result.ntuples:
            reader.set_pgresult(result, set_loaders=not rows.rows)
            rows.add(columns, reader.load_row(0, tuple) or ())
        changed = result.command_tuples or 0
    return rows.result(changed if writes else None)


async def _describe(connection: Connection, sql: bytes, params: list[Json]) -> PGresult:
    """The types of the parameters and columns. Only the server knows whether `[]` is JSON or an array."""
    kinds = [kind for kind in values.KINDS if kind in map(type, params)]
    failures = []
    for count in range(len(kinds) + 1):
        oids = [values.own_type(each) if type(each) in kinds[:count] else values.INFERRED for each in params]
        connection.pgconn.send_prepare(b"", sql, oids)
        try:
            await _last(connection)
        except _UNTYPED as error:
            failures.append(error)
            await connection.execute("ROLLBACK TO describing")
        else:
            connection.pgconn.send_describe_prepared(b"")
            return await _last(connection)
    raise failures[0]


async def _types(connection: Connection, oids: Iterable[int]) -> dict[int, Type]:
    async def find(oid: int) -> Type:
        if (known := values.built_in(oid)) is not None:
            return known
        [(base, is_array, element, delimiter)] = await (await connection.execute(_TYPE, [oid])).fetchall()
        if base:
            return await find(base)
        return Type(str(oid), oid, await find(element) if is_array else None, delimiter)

    return {oid: await find(oid) for oid in set(oids)}


async def _commit(connection: Connection) -> None:
    connection.pgconn.send_query(f"COMMIT; {_RESET}".encode())
    committed = False
    try:
        async for _ in _results(connection):
            committed = True
    except psycopg.Error:
        if not committed:
            raise


async def _close(connection: Connection) -> None:
    """A pooler drops the server's session if its client leaves in a transaction."""
    try:
        if connection.pgconn.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
            with suppress(psycopg.Error, TimeoutError):
                async with asyncio.timeout(GRACE_SECONDS):
                    await connection.execute(f"ROLLBACK; {_RESET}")
    finally:
        await connection.close()


async def _results(connection: Connection) -> AsyncIterator[PGresult]:
    """The answers to what was sent. An error is raised after the last, so that more can be sent."""
    failure = None
    await connection.wait(generators.send(connection.pgconn))
    while True:
        try:
            result = await connection.wait(generators.fetch(connection.pgconn))
        except psycopg.OperationalError as error:
            raise failure or error from None
        if result is None:
            break
        if result.status in _COPYING:
            raise psycopg.NotSupportedError("COPY has no stream to use here: write an INSERT or a SELECT")
        if result.status == ExecStatus.FATAL_ERROR:
            failure = failure or errors.error_from_result(result)
        else:
            yield result
    if failure is not None:
        raise failure


async def _last(connection: Connection) -> PGresult:
    return [result async for result in _results(connection)][-1]
