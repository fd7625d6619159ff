"""Statements on PostgreSQL. Each has a connection of its own, so no session state passes between runs."""

import asyncio
from contextlib import aclosing
from typing import Any

import psycopg
from psycopg.types.json import Jsonb

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.config import Database
from cellmesh.executors.effects.http import CONNECT_SECONDS
from cellmesh.executors.effects.services.rows import Rows, Statement, overdue
from cellmesh.executors.ports import Rejected, Transient, Uncertain

GRACE_SECONDS = 2
"""How long after the server's own deadline the cell gives up."""

_PREPARE = """
SELECT set_config('statement_timeout', %s, true), EXISTS (
    SELECT FROM pg_roles
    WHERE pg_has_role(session_user, oid, 'MEMBER') AND (rolsuper OR rolcreaterole OR rolname IN (
        'pg_read_server_files', 'pg_write_server_files',
        'pg_execute_server_program', 'pg_create_subscription')))
"""


async def run(what: str, address: str, database: Database, statement: Statement, writes: bool) -> Json:
    try:
        connection = await psycopg.AsyncConnection.connect(address, connect_timeout=CONNECT_SECONDS)
    except psycopg.OperationalError as error:
        raise Transient(f"{what} cannot be reached: {error}") from None
    except psycopg.Error:
        # The driver's message quotes part of the address, which may be part of a password.
        raise Rejected(
            f"the `postgres` of {what} is not an address: write postgresql://USER@HOST/NAME"
        ) from None
    committing = False
    try:
        async with asyncio.timeout(database.timeout_seconds + GRACE_SECONDS):
            await connection.set_read_only(not writes)
            result = await _statement(what, connection, database, statement, writes)
            if writes:
                committing = True
                await connection.commit()
            return result
    except (psycopg.errors.QueryCanceled, TimeoutError) as error:
        if committing and isinstance(error, TimeoutError):
            raise Uncertain(f"{what} did not confirm the commit in time") from None
        raise overdue(what, database) from None
    except psycopg.OperationalError as error:
        # Class 54 is a limit of the server, which another attempt would meet again.
        kind = Uncertain if committing and error.sqlstate is None else Transient
        raise (Rejected if (error.sqlstate or "")[:2] == "54" else kind)(f"{what} failed: {error}") from None
    except (psycopg.Error, TypeError) as error:
        raise Rejected(f"{what} refused the statement: {error}") from None
    finally:
        await connection.close()


async def _statement(
    what: str,
    connection: psycopg.AsyncConnection[Any],
    database: Database,
    statement: Statement,
    writes: bool,
) -> Json:
    cursor = await connection.execute(_PREPARE, [str(max(1, round(database.timeout_seconds * 1000)))])
    if (await cursor.fetchall())[0][1]:
        raise Rejected(
            f"the role of {what} could read the server's files, run its programs or make roles: "
            "connect as a role that has only the grants its workflows need"
        )
    rows, sql, params = Rows(what, database), statement.sql.encode(), _bound(statement.params)
    # Both ways use the extended protocol, which takes one statement and no more.
    if writes:
        await cursor.execute(sql, params, prepare=True)
        for values in await cursor.fetchmany(database.max_rows + 1) if cursor.description else ():
            rows.add([column.name for column in cursor.description or ()], values)
        return rows.result(cursor.rowcount)
    stream: Any = cursor.stream(sql, params)
    async with aclosing(stream):
        async for values in stream:
            rows.add([column.name for column in cursor.description or ()], values)
    return rows.result(None)


def _bound(params: Json) -> Json:
    def adapted(value: Json) -> object:
        nested = isinstance(value, list) and any(isinstance(item, dict) for item in value)
        return Jsonb(value) if nested or isinstance(value, dict) else value

    if isinstance(params, dict):
        return {key: adapted(value) for key, value in params.items()} or None
    return [adapted(value) for value in params or ()] or None
