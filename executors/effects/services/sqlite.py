"""Statements on SQLite, each in a helper process that is kept for the next."""

import asyncio
import marshal
import signal
import sqlite3
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from pathlib import Path
from typing import Any

from cellmesh.dsl.values import MAX_BYTES, Json, encode
from cellmesh.executors.effects.config import Database
from cellmesh.executors.effects.services import sqlite_process
from cellmesh.executors.effects.services.repeats import Record
from cellmesh.executors.effects.services.rows import Rows, Statement, overdue
from cellmesh.executors.effects.services.sqlite_process import GRACE_SECONDS, LENGTH_BYTES, MAX_MEMORY, framed
from cellmesh.executors.ports import Rejected, Transient, Uncertain

MAX_BUILT_IN_PAGES = 1024**3 // 4096
MAX_KEPT_BYTES = 64 * 1024**2
MAX_IDLE = 4
PATIENCE_SECONDS = 5.0
"""How long a helper holds the write lock for a cell that does not answer. It doubles with each try."""


class Sqlite:
    def __init__(self) -> None:
        self._idle: list[Process] = []

    async def run(
        self,
        what: str,
        path: Path,
        database: Database,
        statement: Statement,
        writes: bool,
        built_in: bool,
        record: Record | None = None,
        tries: int = 0,
    ) -> Json | bytes:
        """The `record` is committed with the statement. If it is there already, that gives its bytes."""
        mode = "ro" if database.read_only else "rwc" if writes or built_in else "rw"
        request = {
            "address": f"{path.as_uri()}?mode={mode}",
            "sql": statement.sql,
            "params": _bound(statement.params),
            "writes": writes,
            "seconds": database.timeout_seconds,
            "patience": PATIENCE_SECONDS * 2**tries,
            "max_pages": MAX_BUILT_IN_PAGES,
            "key": record and record.key,
            "max_kept": MAX_KEPT_BYTES,
            "max_rows": database.max_rows,
            "max_bytes": MAX_BYTES,
        }
        helper, may_have_written = await self._helper(), False
        try:
            answer = await _exchange(helper, request)
            result = answer.get("kept")
            if "rows" in answer:
                rows = Rows(what, database)
                for values in answer["rows"]:
                    rows.add(answer["columns"], values)
                result, may_have_written = rows.result(answer["changed"]), writes
                answer = await _exchange(helper, record.holding(result) if record else True)
        except (asyncio.IncompleteReadError, ConnectionError):
            if await helper.wait() == -signal.SIGALRM:
                raise overdue(what, database) from None
            if helper.returncode == sqlite_process.STALLED:
                return await self.run(what, path, database, statement, writes, built_in, record, tries + 1)
            kind = Uncertain if may_have_written else Transient
            raise kind(f"the process that ran the statement on {what} ended") from None
        except BaseException:
            await _dismiss(helper)
            raise
        if len(self._idle) < MAX_IDLE:
            self._idle.append(helper)
        else:
            await _dismiss(helper)
        if "error" in answer:
            raise _verdict(what, database, answer["code"], answer["error"])
        return result

    async def _helper(self) -> Process:
        while self._idle:
            if (helper := self._idle.pop()).returncode is None:
                return helper
        # In a session of its own, Ctrl-C is for the cell alone.
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", sqlite_process.__file__),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            start_new_session=True,
        )

    async def close(self) -> None:
        while self._idle:
            await _dismiss(self._idle.pop())


async def _exchange(helper: Process, message: object) -> Any:
    if helper.stdin is None or helper.stdout is None or helper.stdin.is_closing():
        raise ConnectionError
    helper.stdin.write(framed(message))
    length = int.from_bytes(await helper.stdout.readexactly(LENGTH_BYTES))
    return marshal.loads(await helper.stdout.readexactly(length))


async def _dismiss(helper: Process) -> None:
    """What it has not committed is rolled back."""
    if helper.stdin is not None:
        helper.stdin.close()
    with suppress(ProcessLookupError):
        helper.terminate()
    try:
        async with asyncio.timeout(GRACE_SECONDS):
            await helper.communicate()
    except TimeoutError:
        with suppress(ProcessLookupError):
            helper.kill()
        await helper.communicate()


def _bound(params: Json) -> Json:
    def scalar(value: Json) -> Json:
        return encode(value).decode() if isinstance(value, dict | list) else value

    if isinstance(params, dict):
        return {key: scalar(value) for key, value in params.items()}
    return [scalar(value) for value in params or ()]


def _verdict(what: str, database: Database, code: int, error: str) -> Exception:
    match code:
        case sqlite3.SQLITE_INTERRUPT:
            return overdue(what, database)
        case sqlite3.SQLITE_NOMEM:
            return Rejected(f"{what} stopped the statement at {MAX_MEMORY >> 20} MiB of memory: ask for less")
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
            return Transient(f"{what} is locked by another writer")
        case sqlite3.SQLITE_AUTH:
            return Rejected(
                f"{what} forbids this: a statement cannot attach a file, set a pragma, end its transaction "
                f"or use {sqlite_process.RESULTS}"
            )
        case sqlite3.SQLITE_READONLY:
            return Rejected(
                f"{what} is open for reading only: a change needs the op execute and a writable file"
            )
        case sqlite3.SQLITE_CANTOPEN:
            return Rejected(f"{what} cannot be opened: check that {database.sqlite} exists on this cell")
    return Rejected(f"{what} refused the statement: {error}")
