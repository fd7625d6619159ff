"""Starting what hosts a cell's skills: its worker processes, and the lifespans of its own."""

import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

from cellmesh.cell.config import Config
from cellmesh.cell.worker.pool import Pool
from cellmesh.cell.worker.skills import Skills
from cellmesh.executors.effects.config import load_secrets
from cellmesh.executors.functions.loading import Source, is_name, load

CELL_PID = "CELLMESH_CELL_PID"
_TRACE_HEADERS = ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS")
_CREDENTIALS = ("CELLMESH_STORE", "CELLMESH_BLOBS", "CELLMESH_CLIENT_", *_TRACE_HEADERS)
"""How their names begin."""
_S3_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


@asynccontextmanager
async def started(config: Config, sources: Iterable[Source] = ()) -> AsyncIterator[Skills]:
    """The config's skills and these. Workers load while the caller goes on. Raises `SkillError`."""
    given, secrets = [*config.skills, *sources], load_secrets(config)
    async with AsyncExitStack() as stack:
        pool = None
        if names := [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]:
            pool = Pool(names, secrets, _environment(config.blobs), config.workers)
            stack.push_async_callback(pool.close)
        own = load([each for each in given if not is_name(each)])
        await stack.enter_async_context(own.opened(secrets))
        yield Skills(own, pool, config.release)


def _environment(blobs: str | None) -> dict[str, str]:
    """The cell's own, without its credentials."""
    on_s3 = (blobs or os.environ.get("CELLMESH_BLOBS", "")).startswith("s3://")
    hidden = (*_CREDENTIALS, *(_S3_CREDENTIALS if on_s3 else ()))
    kept = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    return kept | {CELL_PID: str(os.getpid())}
