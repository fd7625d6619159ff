"""`data`: one SQL statement in a transaction of its own."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.config import Database
from cellmesh.executors.effects.extras import require
from cellmesh.executors.effects.policy import Policy, rank
from cellmesh.executors.effects.secrets import inject_url
from cellmesh.executors.effects.services.calls import DEFAULT, Call, tenant_folder
from cellmesh.executors.effects.services.repeats import once
from cellmesh.executors.effects.services.rows import Statement
from cellmesh.executors.effects.services.sqlite import Sqlite
from cellmesh.executors.ports import Context, Host, Rejected

MAX_STATEMENTS_AT_ONCE = 4
"""For each database of a cell: it bounds the processes and connections that one can take."""


class Data:
    def __init__(self, databases: Mapping[str, Database], host: Host) -> None:
        self._host = host
        self._policy = Policy("services.databases", databases, host)
        self._sqlite = Sqlite()
        self._turns = {name: asyncio.Semaphore(MAX_STATEMENTS_AT_ONCE) for name in (DEFAULT, *databases)}

    async def perform(self, call: Call) -> Json:
        name, statement, writes = call.target or DEFAULT, call.read(Statement), call.op == "execute"
        what = f"database {name!r}"
        built_in = not call.target and DEFAULT not in self._policy.entries
        database = await self._own(call.context) if built_in else self._policy.check(name, call.context)
        if writes and database.read_only:
            raise Rejected(f"{what} is `read_only` in the cell's config: use the op query")
        self._check_level(name, database, call, changes=writes)
        statement.check_lists(what, postgres=database.postgres is not None)
        async with self._turns[name]:
            if database.postgres is not None:
                await require("psycopg", "postgres", what)
                from cellmesh.executors.effects.services import postgres

                address = inject_url(database.postgres, self._host.secrets)
                return await postgres.run(what, address, database, statement, writes)
            path = self._file(what, database)
            if writes or built_in:
                _create(path)
            run = partial(self._sqlite.run, what, path, database, statement, writes, built_in)
            return await (once(run, statement, call.context, self._host) if writes and built_in else run())

    async def close(self) -> None:
        await self._sqlite.close()

    def _check_level(self, name: str, database: Database, call: Call, changes: bool) -> None:
        """Rows have no level of their own, so all that a database holds is at its `clearance`."""
        levels = self._host.levels
        step, held = rank(call.context.clearance, self._host), rank(database.clearance, self._host)
        if step < held and not database.read_only:
            raise Rejected(
                f"database {name!r} holds {levels[held]!r} data and this step is {levels[step]!r}: "
                f"give the node `placement: {{clearance: {levels[held]}}}`"
            )
        if step > held and changes:  # The policy has refused it already for any that is declared.
            raise Rejected(
                f"the built-in database holds only {levels[0]!r} data and this step is {levels[step]!r}: "
                f"declare one with `clearance: {levels[step]}` in the config's `services.databases`"
            )

    async def _own(self, context: Context) -> Database:
        folder = await self._host.service_folder() / "data"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Database(sqlite=str(folder / f"{tenant_folder(context.tenant)}.sqlite"))

    def _file(self, what: str, database: Database) -> Path:
        path, store = Path(database.sqlite or "").expanduser().resolve(), self._host.store_file
        if store is not None and path.exists() and store.exists() and path.samefile(store):
            raise Rejected(f"{what} is the mesh's own store: point it at another file in the cell's config")
        return path


def _create(path: Path) -> None:
    """SQLite would make the file readable by all. If this fails, SQLite gives the reason."""
    with suppress(OSError):
        path.touch(0o600, exist_ok=False)
