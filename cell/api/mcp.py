"""The Model Context Protocol over streamable HTTP, for a server that has only tools and keeps no session.

So any cell can answer any request. The SDK's server is for ASGI, and a cell need not have the SDK.
"""

import base64
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum
from importlib.metadata import version

import msgspec
from msgspec import UNSET, Struct, UnsetType

from cellmesh.cell.api.mcp_tools import UnknownTool, WorkflowTools
from cellmesh.cell.client.operations import TOKEN_PATH
from cellmesh.cell.client.views import Scope
from cellmesh.dsl.values import Json, NotJson, checked_double, decode

PATH = "/mcp"
RESOURCE_PATH = f"/.well-known/oauth-protected-resource{PATH}"
ISSUER_PATH = "/.well-known/oauth-authorization-server"
HANDSHAKE_VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSION = "2026-07-28"
"""It has no `initialize`: each request states its version."""

_META = "io.modelcontextprotocol/"
_SCOPES = (Scope.READ, Scope.DRIVE)


class _Code(IntEnum):
    PARSE = -32700
    REQUEST = -32600
    METHOD = -32601
    PARAMS = -32602
    HEADER = -32020
    VERSION = -32022


class _Refusal(Exception):
    def __init__(self, code: _Code, message: str, **more: Json) -> None:
        self.code, self.error = code, {"code": code.value, "message": message, **more}


class _Message(Struct):
    jsonrpc: str
    id: int | str | UnsetType = UNSET
    method: str | None = None
    params: dict[str, Json] | None = None


class _Addressed(Struct):
    id: int | str


class _Params(Struct):
    name: str = ""
    arguments: dict[str, Json] | None = None
    meta: dict[str, Json] | None = msgspec.field(default=None, name="_meta")
    wanted_version: str = msgspec.field(default="", name="protocolVersion")


async def answer(body: bytes, headers: Mapping[str, str], tools: WorkflowTools) -> tuple[int, Json]:
    """The HTTP status, and the message to send back, if any."""
    id: int | str | None = None
    stated = headers.get("MCP-Protocol-Version", HANDSHAKE_VERSIONS[0])
    try:
        message = _read(body)
        if message.id is UNSET or message.method is None:
            return 202, None
        id, params = message.id, _params(message)
        if stated == STATELESS_VERSION:
            _check_headers(message.method, params, headers)
        elif stated not in HANDSHAKE_VERSIONS:
            known = {"supported": [*HANDSHAKE_VERSIONS, STATELESS_VERSION], "requested": stated}
            raise _Refusal(_Code.VERSION, "this version of the protocol is not served", data=known)
        result = await _result(message.method, params, tools, stated == STATELESS_VERSION)
    except _Refusal as refusal:
        if refusal.code is _Code.PARSE:  # If only a number was refused, its client waits for this id.
            with suppress(ValueError, RecursionError):
                id = msgspec.json.decode(body, type=_Addressed).id
        in_band = stated in HANDSHAKE_VERSIONS and id is not None
        status = 200 if in_band else 404 if refusal.code is _Code.METHOD else 400
        return status, {"jsonrpc": "2.0", "id": id, "error": refusal.error}
    return 200, {"jsonrpc": "2.0", "id": id, "result": result}


def resource_metadata(origin: str) -> Json:
    """RFC 9728, by which a client finds where to get a token."""
    return {"resource": origin + PATH, "authorization_servers": [origin], "scopes_supported": _SCOPES}


def issuer_metadata(origin: str) -> Json:
    """RFC 8414."""
    return {
        "issuer": origin,
        "token_endpoint": origin + TOKEN_PATH,
        "grant_types_supported": ["client_credentials"],
        "response_types_supported": [],
        "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"],
        "scopes_supported": list(Scope),
    }


async def _result(method: str, params: _Params, tools: WorkflowTools, stateless: bool) -> Json:
    complete = {"resultType": "complete"} if stateless else {}
    uncached = complete | {"ttlMs": 0, "cacheScope": "private"} if stateless else {}
    match method:
        case "initialize" if not stateless:
            agreed = params.wanted_version in HANDSHAKE_VERSIONS
            chosen = params.wanted_version if agreed else HANDSHAKE_VERSIONS[-1]
            return {"protocolVersion": chosen, "capabilities": {"tools": {}}, "serverInfo": _server()}
        case "server/discover" if stateless:
            about = {"capabilities": {"tools": {}}, "_meta": {f"{_META}serverInfo": _server()}}
            return {"supportedVersions": [*HANDSHAKE_VERSIONS, STATELESS_VERSION], **about, **uncached}
        case "ping":
            return complete
        case "tools/list":
            return {"tools": await tools.listed(), **uncached}
        case "tools/call":
            try:
                return await tools.call(params.name, params.arguments or {}, params.meta or {}) | complete
            except UnknownTool as error:
                raise _Refusal(_Code.PARAMS, str(error)) from None
    raise _Refusal(_Code.METHOD, "this server has only tools")


def _server() -> Json:
    return {"name": "cellmesh", "version": version("cellmesh")}


def _read(body: bytes) -> _Message:
    try:
        message = msgspec.convert(decode(body, checked_double), _Message)
    except NotJson as error:
        raise _Refusal(_Code.PARSE, f"the body is {error}") from None
    except msgspec.ValidationError as error:
        raise _Refusal(_Code.REQUEST, f"the body is not one JSON-RPC message: {error}") from None
    if message.jsonrpc != "2.0":
        raise _Refusal(_Code.REQUEST, "`jsonrpc` must be 2.0")
    return message


def _params(message: _Message) -> _Params:
    try:
        return msgspec.convert(message.params or {}, _Params)
    except msgspec.ValidationError as error:
        raise _Refusal(_Code.PARAMS, str(error)) from None


def _check_headers(method: str, params: _Params, headers: Mapping[str, str]) -> None:
    """A gateway may have judged the request by its headers alone."""
    if (params.meta or {}).get(f"{_META}protocolVersion") != STATELESS_VERSION:
        raise _Refusal(_Code.HEADER, "the header MCP-Protocol-Version does not match `_meta`")
    if headers.get("Mcp-Method") != method:
        raise _Refusal(_Code.HEADER, "the header Mcp-Method does not match the body")
    spellings = params.name, f"=?base64?{base64.b64encode(params.name.encode()).decode()}?="
    if method == "tools/call" and headers.get("Mcp-Name") not in spellings:
        raise _Refusal(_Code.HEADER, "the header Mcp-Name does not match the body")
