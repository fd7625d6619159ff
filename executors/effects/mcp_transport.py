"""The SDK's two transports, fitted so that a cell can tell how a call or a server ended."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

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
from cellmesh.executors.effects.mcp_numbers import ENCODING, Lines
from cellmesh.executors.effects.proxies import inherited, proxy_for
from cellmesh.executors.effects.secrets import inject, inject_all, inject_url
from cellmesh.executors.ports import Uncertain

MAX_STDERR_BYTES = 64 * 1024
_PROTOCOL_STATUSES = frozenset({400, 404, 405, 500})
"""These carry JSON-RPC errors, or tell the SDK which version of the protocol to speak."""
_NO_SESSION_STATUSES = frozenset({400, 401, 403, 409, 410, 422})
"""A server may give one of these for a session that it does not know, where the protocol asks for 404."""
_PING = {"jsonrpc": "2.0", "id": "cellmesh/session", "method": "ping"}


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
    own = inject_all(server.env, secrets)
    overridden = {name.lower() for name in own}
    env = {name: value for name, value in inherited().items() if name.lower() not in overridden} | own
    parameters = StdioServerParameters(command=command, args=args, env=env, cwd=server.cwd, encoding=ENCODING)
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


class _Body(httpx2.AsyncByteStream):
    """Decompressed, bounded and with its numbers respelt. A GET lasts, so only its lines are bounded."""

    def __init__(self, what: str, response: httpx2.Response) -> None:
        self._what, self._lasts = what, response.request.method != "POST"
        coding = {"Content-Encoding": response.headers.pop("Content-Encoding", "identity")}
        self._source = httpx2.Response(200, headers=coding, stream=response.stream, request=response.request)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size, lines = 0, Lines()
        async for chunk in self._source.aiter_bytes():
            size = len(chunk) + (len(lines.pending) if self._lasts else size)
            if size > MAX_ANSWER_BYTES:
                raise Classified(too_large(self._what, Uncertain))
            yield lines.feed(chunk)
        yield lines.feed(b"", final=True)

    async def aclose(self) -> None:
        await self._source.aclose()


async def _session_is_gone(client: httpx2.AsyncClient, refusal: httpx2.Response) -> bool:
    """Whether a ping is refused in the same way. If not, the server may have run the call that it refused."""
    request = refusal.request
    if request.method != "POST" or "mcp-session-id" not in request.headers:
        return False
    copied = ("accept", "mcp-session-id", "mcp-protocol-version")
    headers = {name: request.headers[name] for name in copied if name in request.headers}
    with suppress(httpx2.HTTPError):
        async with client.stream(
            "POST",
            request.url,
            headers=headers,
            json=_PING,
            timeout=CONNECT_SECONDS,
            extensions={"probe": True},
        ) as answer:
            return answer.status_code == refusal.status_code
    return False


@asynccontextmanager
async def over_http(what: str, server: Server, secrets: Mapping[str, str]) -> AsyncIterator[Any]:
    async def inspect(response: httpx2.Response) -> None:
        if response.request.extensions.get("probe"):
            return
        if response.status_code in _NO_SESSION_STATUSES and await _session_is_gone(client, response):
            response.status_code = 404
        status = response.status_code
        if status >= 300 and status not in _PROTOCOL_STATUSES:
            raise Classified(status_error(what, status, response.headers, "", Uncertain))
        response.stream = _Body(what, response)

    url = inject_url(server.url or "", secrets)
    async with (
        httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity", **inject_all(server.headers, secrets)},
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=IDLE_SECONDS),
            event_hooks={"response": [inspect]},
            trust_env=False,
            proxy=proxy_for(url),
            verify=httpx2.create_ssl_context(trust_env=True),  # For SSL_CERT_FILE and SSL_CERT_DIR.
        ) as client,
        streamable_http_client(
            url,
            http_client=client,
            max_sse_event_size=MAX_ANSWER_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams
