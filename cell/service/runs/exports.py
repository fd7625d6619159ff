"""A run and its children as a bundle."""

import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager, nullcontext

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import Conflict, Overloaded
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs.anchoring import Anchoring
from cellmesh.coordinator.ledger import export as exporting
from cellmesh.journal.bundles import Heading
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.pieces import Journal

MAX_LARGE_EXPORTS = 4
"""That a cell serves at once. Each takes its own windows of memory."""
_large_exports = threading.BoundedSemaphore(MAX_LARGE_EXPORTS)


@handles
async def export(call: Call, request: q.Export) -> AsyncGenerator[bytes, None]:
    call.may_serve(await call.summary(request.run))
    await anext(chunks := _bundle(call, request.run, Anchoring(call.storage, may_wait=request.wait)))
    return chunks


async def _bundle(call: Call, run: str, anchoring: Anchoring) -> AsyncGenerator[bytes, None]:
    """It first yields nothing, once it has read enough that most refusals come before any answer."""
    chunks = exporting.bundled(_served(call, run, anchoring), call.storage.trust.revocations)
    try:
        if (first := await anext(chunks, None)) is None:
            raise Conflict(f"the run {run} has no journal yet, since no cell has taken it")
        is_large = (second := await anext(chunks, None)) is not None
        with large_export(call) if is_large else nullcontext():
            yield b""
            yield first + (second or b"")
            async for chunk in chunks:
                yield chunk
    except Malformed as error:
        raise Conflict(f"the journal cannot be read: {error}") from None


@contextmanager
def large_export(call: Call) -> Iterator[None]:
    if call.serving is not None and not _large_exports.acquire(blocking=False):
        raise Overloaded(f"this cell is exporting {MAX_LARGE_EXPORTS} large runs: try again shortly")
    try:
        yield
    finally:
        if call.serving is not None:
            _large_exports.release()


async def _served(call: Call, run: str, anchoring: Anchoring) -> AsyncIterator[tuple[Heading, Journal]]:
    async for heading, piece in exporting.family(call.storage, run, anchoring):
        if heading.run != run and call.serving is not None:
            call.may_serve(await call.summary(run := heading.run))
        yield heading, piece
