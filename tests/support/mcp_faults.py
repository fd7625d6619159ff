"""An MCP server on the official SDK that pages its tools and fails on request. With a port it serves HTTP."""

import json
import os
import sys

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from starlette.responses import Response

TOOLS = ["fail", "die", "hang", "flood", "report"]


async def list_tools(context, params):
    page = int(params.cursor) if params and params.cursor else 0
    tool = types.Tool(name=TOOLS[page], input_schema={"type": "object"})
    return types.ListToolsResult(tools=[tool], next_cursor=str(page + 1) if page + 1 < len(TOOLS) else None)


async def call_tool(context, params):
    token = os.environ.get("TOKEN")
    if params.name == "die":
        print(f"giving up with {token}", file=sys.stderr, flush=True)
        os._exit(1)
    if params.name == "hang":
        await anyio.sleep_forever()
    report = {"pid": os.getpid(), "token": token, "key": params.meta["cellmesh/effect-key"]}
    report["traceparent"] = params.meta.get("traceparent")
    report["variables"] = sorted(os.environ)
    if context.request is not None:
        report["authorization"] = context.request.headers.get("authorization")
        report["session"] = context.request.headers.get("mcp-session-id")
    text = {"fail": "no such order", "flood": "x" * 17 * 1024 * 1024}.get(params.name) or json.dumps(report)
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=params.name == "fail")


def with_sessions(app):
    """As a server from before the protocol became stateless, which has no `server/discover`."""

    async def older(scope, receive, send):
        answer = (
            Response(status_code=400)
            if (b"mcp-method", b"server/discover") in scope.get("headers", ())
            else app
        )
        await answer(scope, receive, send)

    return older


async def main():
    server = Server("faults", on_list_tools=list_tools, on_call_tool=call_tool)
    if len(sys.argv) > 1:
        app = server.streamable_http_app()
        app = with_sessions(app) if "sessions" in sys.argv else app
        config = uvicorn.Config(app, port=int(sys.argv[1]), log_level="critical")
        await uvicorn.Server(config).serve()
    else:
        async with stdio_server() as (read, write):
            await server.run(read, write, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main)
