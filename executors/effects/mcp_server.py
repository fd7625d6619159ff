"""Tools on an MCP server. One session serves every call, and a new one is opened when it ends."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import httpx2
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from mcp.types import INTERNAL_ERROR, CallToolResult, TextContent

from cellmesh.dsl.values import Json, NotJson, decode, double
from cellmesh.executors.effects.config import Server
from cellmesh.executors.effects.http import MAX_EXCERPT, excerpt, trace_context
from cellmesh.executors.effects.mcp_logs import ours, unlogged
from cellmesh.executors.effects.mcp_transport import Classified, Stderr, over_http, over_stdio
from cellmesh.executors.effects.proxies import BadProxy
from cellmesh.executors.effects.secrets import mask, used_by
from cellmesh.executors.ports import Context, Rejected, Transient, Uncertain
from cellmesh.executors.tool import EFFECT_KEY

MAX_PAGES = 1_000
MAX_TOOLS = 10_000
LISTING_SECONDS = 60
START_SECONDS = 60


class _Session:
    """The SDK's client must be entered and left by one task, which therefore is none of the callers."""

    def __init__(self, what: str, server: Server, secrets: Mapping[str, str]) -> None:
        self.stderr = Stderr()
        self.ended = asyncio.Event()
        self.settled = asyncio.Event()
        self.client: Client | None = None
        self.failure: BaseException = ConnectionError("it was closed")
        self.tools: dict[str, Json] = {}
        self.listed = 0.0
        self.users = 0
        self.forgotten = False
        """By the server, or for its secrets. It stays open, so each user learns what came of its request."""
        self.secrets = used_by(server, secrets)
        transport = (
            over_stdio(server, secrets, self.stderr, self.ended.set)
            if server.command
            else over_http(what, server, secrets)
        )
        # The SDK would check results with Python's patterns, and so fail calls that have taken effect.
        client = Client(
            transport,
            read_timeout_seconds=max(server.timeout_seconds, START_SECONDS),
            cache=None,
            validate_tool_results=False,
        )
        self.task = asyncio.create_task(self._hold(client))

    async def _hold(self, client: Client) -> None:
        try:
            with unlogged():
                async with client:
                    self.client = client
                    self.settled.set()
                    await self.ended.wait()
        except Exception as error:
            self.failure = error
        finally:
            self.ended.set()
            self.settled.set()

    async def close(self) -> None:
        self.ended.set()
        if self.client is None:
            self.task.cancel()
        await asyncio.wait([self.task])


class McpServer:
    def __init__(self, name: str, server: Server, secrets: Mapping[str, str]) -> None:
        self._name = name
        self._what = f"the tool server {name!r}"
        self._server = server
        self._secrets = secrets
        self._session: _Session | None = None
        self._unclosed: set[_Session] = set()
        self._listing = asyncio.Lock()

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[tuple[_Session, Client]]:
        if (old := self._session) is not None and old.secrets != used_by(self._server, self._secrets):
            old.forgotten = True
            if not old.users:
                old.ended.set()
        if old is not None and old.ended.is_set():
            await asyncio.wait([old.task])
        if self._session is old and (old is None or old.forgotten or old.task.done()):
            self._session = new = _Session(self._what, self._server, self._secrets)
            self._unclosed.add(new)
            new.task.add_done_callback(lambda _: self._unclosed.discard(new))
        session = cast(_Session, self._session)
        session.users += 1
        try:
            await session.settled.wait()
            if session.client is None:
                raise self._verdict(session, session.failure, called=False)
            with ours():
                yield session, session.client
        finally:
            session.users -= 1
            if session.forgotten and not session.users:
                session.ended.set()

    async def listing(self, wanted: str) -> Mapping[str, Json]:
        try:
            return await self._listed(wanted)
        except _Forgotten:
            return await self._listed(wanted)

    async def _listed(self, wanted: str) -> Mapping[str, Json]:
        async with self._open() as (session, client), self._listing:
            if wanted not in session.tools or time.monotonic() - session.listed > LISTING_SECONDS:
                try:
                    session.tools, session.listed = await listed(self._what, client), time.monotonic()
                except (MCPError, ValueError) as error:
                    raise self._verdict(session, error, called=False) from None
        return session.tools

    async def call(self, tool: str, arguments: dict[str, Json], context: Context) -> Json:
        try:
            result = await self._call(tool, arguments, context)
        except _Forgotten:
            result = await self._call(tool, arguments, context)
        if result.is_error:
            text = "\n".join(block.text for block in result.content if isinstance(block, TextContent))
            raise Rejected(f"tool {f'{self._name}.{tool}'!r} failed: {excerpt(text, self._secrets)}")
        return _value(result)

    async def _call(self, tool: str, arguments: dict[str, Json], context: Context) -> CallToolResult:
        meta: Any = {EFFECT_KEY: context.effect_key} | trace_context(context)
        async with self._open() as (session, client):
            try:
                return await client.call_tool(tool, arguments, self._server.timeout_seconds, meta=meta)
            except Exception as error:
                raise self._verdict(session, error, called=True) from None

    def _verdict(self, session: _Session, error: BaseException, *, called: bool) -> Exception:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        error_type = Uncertain if called else Transient
        cause = error.__cause__ or error
        detail = excerpt(error.message if isinstance(error, MCPError) else str(error), self._secrets)
        if isinstance(cause, Classified):
            return (
                cause.verdict if called or not isinstance(cause.verdict, Uncertain) else Transient(str(cause))
            )
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
            return Transient(f"{self._what} cannot be reached: {excerpt(str(cause), self._secrets)}")
        if isinstance(error, BadProxy):
            return Rejected(f"{self._what} cannot be reached: {error}")
        if isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError):
            return Rejected(f"{self._what} cannot start ({detail}): install it, or correct its `command`")
        if isinstance(error, SessionNotFoundError):
            session.forgotten = True
            return _Forgotten(f"{self._what} has dropped the session")
        if isinstance(error, RequestTimeoutError):
            return error_type(f"{self._what} did not answer in time: see its `timeout_seconds`")
        if isinstance(error, ConnectionClosedError):
            words = mask(session.stderr.tail.decode(errors="replace"), self._secrets).strip()[-MAX_EXCERPT:]
            return error_type(
                f"{self._what} went away before it answered{f'. It last wrote: {words}' if words else ''}"
            )
        if isinstance(error, MCPError) and error.code != INTERNAL_ERROR:
            return Rejected(f"{self._what} refused the request: {detail}")
        return error_type(f"{self._what} failed: {detail}")

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self._unclosed))


class _Forgotten(Transient):
    """The server restarted and did not take the call, which can go again in a new session."""


async def listed(what: str, client: Client) -> dict[str, Json]:
    tools: dict[str, Json] = {}
    cursor = None
    for _ in range(MAX_PAGES):
        page, known = await client.list_tools(cursor=cursor), len(tools)
        for tool in page.tools:
            tools[tool.name] = {"description": tool.description or "", "parameters": tool.input_schema}
        if len(tools) > MAX_TOOLS:
            break
        # An empty cursor is a valid one. Older servers end with it, and answer it with their first page.
        if page.next_cursor is None or (cursor == "" and len(tools) == known):
            return tools
        cursor = page.next_cursor
    raise Rejected(f"{what} lists more than {MAX_TOOLS:,} tools or {MAX_PAGES:,} pages of them")


def _value(result: CallToolResult) -> Json:
    if result.structured_content is not None:
        return result.structured_content
    texts = [block.text for block in result.content if isinstance(block, TextContent)]
    if len(texts) < len(result.content):
        return [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]
    text = "\n".join(texts)
    # Servers that predate structured content send their JSON as text.
    if text.lstrip().startswith(("{", "[")):
        with suppress(NotJson):
            return decode(text, double)
    return text
