"""The provider of tools: every call passes policy and schema before it leaves the cell."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Protocol

from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json
from cellmesh.executors.effects.config import Server
from cellmesh.executors.effects.extras import require
from cellmesh.executors.effects.mcp_schemas import checkable
from cellmesh.executors.effects.policy import Policy
from cellmesh.executors.machine import Effect
from cellmesh.executors.ports import Context, Denied, Host, Rejected
from cellmesh.executors.tool import DESCRIBE

MAX_NAMES_SHOWN = 20


class Source(Protocol):
    async def listing(self, wanted: str) -> Mapping[str, Json]:
        """Each tool's `description` and `parameters`. Not from a cache, if that lacks `wanted`."""

    async def call(self, tool: str, arguments: dict[str, Json], context: Context) -> Json: ...

    async def close(self) -> None: ...


class Tools:
    def __init__(self, servers: Mapping[str, Server], host: Host) -> None:
        self._host = host
        self._policy = Policy("tools", servers, host, Denied)
        self._sources: dict[str, Source] = {}
        self._schemas: dict[str, tuple[Json, Schema]] = {}
        """By tool, its schema as listed and as checked."""

    def offers(self) -> Collection[str]:
        return [
            f"{name}.{tool}"
            for name, server in self._policy.entries.items()
            for tool in server.endpoints or "*"
        ]

    async def perform(self, effect: Effect, arguments: Json, context: Context) -> object:
        name, _, tool = effect.name.partition(".")
        server = self._policy.check(name, context, tool)
        source = await self._source(name, server)
        listing = await source.listing(tool)
        if tool not in listing:
            known = ", ".join(sorted(listing)[:MAX_NAMES_SHOWN]) or "none"
            raise Rejected(f"the server {name!r} has no tool {tool!r}: it has {known}")
        schema = listing[tool]["parameters"]
        if effect.op == DESCRIBE:
            # MCP lets a schema leave out `properties`, and chat endpoints refuse one that does.
            return listing[tool] | {"parameters": {"type": "object", "properties": {}} | schema}
        if not isinstance(arguments, dict):
            raise Rejected(f"the arguments of tool {effect.name!r} must be a map of names to values")
        if faults := self._schema(effect.name, server, schema).faults(arguments):
            raise Rejected(
                f"the arguments of tool {effect.name!r} do not fit its schema: {'; '.join(faults)}"
            )
        return await source.call(tool, arguments, context)

    async def _source(self, name: str, server: Server) -> Source:
        if name in self._sources:
            return self._sources[name]
        if server.endpoints:
            from cellmesh.executors.effects.endpoints import Endpoints

            return self._sources.setdefault(name, Endpoints(name, server, self._host.secrets))
        await require("mcp", "mcp", f"the tool server {name!r}")
        from cellmesh.executors.effects.mcp_server import McpServer

        return self._sources.setdefault(name, McpServer(name, server, self._host.secrets))

    def _schema(self, name: str, server: Server, source: Json) -> Schema:
        """An endpoint's schema is the config's own guard, which nobody else checks, so all of it counts."""
        if name not in self._schemas or self._schemas[name][0] != source:
            try:
                schema = Schema(source, string_formats=False) if server.endpoints else checkable(source)
            except ValueError as error:
                raise Rejected(
                    f"tool {name!r} was not called, as its schema cannot be checked: {error}"
                ) from None
            self._schemas[name] = source, schema
        return self._schemas[name][1]

    async def close(self) -> None:
        await asyncio.gather(*(source.close() for source in self._sources.values()))
