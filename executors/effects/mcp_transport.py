"""The SDK's two transports, fitted so that a cell can tell how a call or a server ended."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, cast

import anyio
import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from cellmesh.executors.effects.config import Server
from cellmesh.executors.effects.http import (
    CONNECT_SECONDS,
    IDLE_SECONDS,
    MAX_ANSWER_BYTES,
    status_error,
    too_large,
)
from cellmesh.executors.effects.secrets import inject, inject_all, inject_url
from cellmesh.executors.ports import Uncertain

MAX_STDERR_BYTES = 64 * 1024
_PROTOCOL_STATUSES = frozenset({400, 404, 405, 500})
"""These carry JSON-RPC errors, or tell the SDK which version of the protocol to speak."""


class Stderr(asyncio.Protocol):
    """The end of what a server wrote there. It may hold secrets, so it never goes to the cell's log."""

    def __init__(self) -> None:
        self.tail = b""

    def data_received(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-MAX_STDERR_BYTES:]


@asynccontextmanager
async def over_stdio(
    server: Server, secrets: Mapping[str, str], stderr: Stderr, ended: Callable[[], None]
) -> AsyncIterator[Any]:
    """Calls `ended` when the process goes, so that the next call starts another instead of failing."""
    command, *args = (inject(word, secrets) for word in server.command or ())
    parameters = StdioServerParameters(
        command=command, args=args, env=inject_all(server.env, secrets), cwd=server.cwd
    )
    ours, theirs = os.pipe()
    with open(ours, "rb", buffering=0) as reader, open(theirs, "w") as writer:
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: stderr, reader)
        with closing(pipe):
            async with stdio_client(parameters, writer) as (read, write), anyio.create_task_group() as group:
                relayed, received = anyio.create_memory_object_stream[Any]()

                async def relay() -> None:
                    with relayed, suppress(anyio.BrokenResourceError):
                        async for message in read:
                            await relayed.send(message)
                        ended()

                group.start_soon(relay)
                yield received, write
                group.cancel_scope.cancel()


class Classified(httpx2.RequestError):
    """Carries our verdict through the SDK, which would otherwise drop the status and its headers."""

    def __init__(self, verdict: Exception) -> None:
        super().__init__(str(verdict))
        self.verdict = verdict


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, what: str, stream: httpx2.AsyncByteStream) -> None:
        self._what = what
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            size += len(chunk)
            if size > MAX_ANSWER_BYTES:
                raise Classified(too_large(self._what, Uncertain))
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def over_http(what: str, server: Server, secrets: Mapping[str, str]) -> AsyncIterator[Any]:
    async def inspect(response: httpx2.Response) -> None:
        status = response.status_code
        if status >= 300 and status not in _PROTOCOL_STATUSES:
            raise Classified(status_error(what, status, response.headers, "", Uncertain))
        if response.request.method == "POST":
            response.stream = _Bounded(what, cast(httpx2.AsyncByteStream, response.stream))

    async with (
        httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity", **inject_all(server.headers, secrets)},
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=IDLE_SECONDS),
            event_hooks={"response": [inspect]},
            trust_env=False,
        ) as client,
        streamable_http_client(
            inject_url(server.url or "", secrets),
            http_client=client,
            max_sse_event_size=MAX_ANSWER_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams
