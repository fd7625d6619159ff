"""What steps leave beside their results: logs and files."""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from cellmesh.cell.client.errors import Conflict, Invalid
from cellmesh.cell.client.operations import Media, Stream, operation
from cellmesh.cell.client.requests import MAX_PATH_TEXT, OfRun
from cellmesh.cell.client.views import Scope
from cellmesh.dsl.values import Json
from cellmesh.executors.file_references import reference


class LogLine(Struct, frozen=True, kw_only=True):
    """One line of an attempt's log."""

    run: str
    """The run that was asked for, or one of its children."""
    node: str
    """The step's path. For a step of a child, it begins with the node that started the child."""
    attempt: int
    cell: str
    time: datetime
    source: str
    """`stdout`, `stderr`, `traceback`, a log record's level such as `info`, or `cellmesh` for a gap."""
    text: str


@operation("logs", Scope.READ, "GET /v1/runs/{run}/logs", Media.LINES, lingers=True, personal=True)
class GetLogs(OfRun[Stream[LogLine]], frozen=True):
    """Stream what the steps of a `run` and its children printed, logged and raised, attempt by attempt.

    `node` chooses a step by its id or path. With `follow`, the stream goes on until the run has ended.
    Raises `NotFound`, and `Misplaced` from a cell that may not serve the run's payloads.
    """

    node: Annotated[str, Meta(min_length=1, max_length=MAX_PATH_TEXT)] | None = None
    follow: bool = False


@operation("read_file", Scope.READ, "GET /v1/runs/{run}/files/{file}", Media.BYTES, personal=True)
class ReadFile(OfRun[bytes], frozen=True):
    """Get a `part`, counted from 0, of the `file` with this id in a `run`. Parts are 4 MiB, but for the last.

    Raises `NotFound`, and `Misplaced` from a cell that may not serve the run's payloads.
    """

    file: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
    part: Annotated[int, Meta(ge=0, lt=1_000_000)] = 0


async def download(call: Callable[[ReadFile], Awaitable[bytes]], run: str, value: Json, to: Path) -> Path:
    """The target appears only once it is whole and has the right hash."""
    if (file := reference(value)) is None:
        raise Invalid("file: give a File as a run's output holds it, a map with the key '$file'", "file")
    target = to / file.name if to.is_dir() else to
    draft, hashed, part = target.with_name(f".{file.id}.part"), hashlib.sha256(), 0
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as content:
            while content.tell() < file.size and (data := await call(ReadFile(run, file.id, part))):
                await asyncio.to_thread(content.write, data)
                hashed.update(data)
                part += 1
        if hashed.hexdigest() != file.sha256:
            raise Conflict(
                f"the file {file.name!r} does not have the hash that the journal holds: "
                "restore it in the blob store from a backup"
            )
        return draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
