"""An HTTP server on loopback that answers from a script, and the answers of a model to put in one."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web


@asynccontextmanager
async def scripted(*script):
    """Each item is a JSON value, a response, or an async function of the request that gives either."""
    server = SimpleNamespace(script=list(script), requests=[], url="")

    async def answer(request):
        body = await request.read()
        seen = SimpleNamespace(
            method=request.method, path=request.raw_path, headers=request.headers, body=body
        )
        seen.json = json.loads(body) if body else None
        server.requests.append(seen)
        reply = server.script.pop(0) if server.script else web.Response(status=410, text="the script is over")
        if callable(reply):
            reply = await reply(request)
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield server
    finally:
        await runner.cleanup()


def says(content, finish="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}


def asks_for(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = {"id": "call-1", "type": "function", "function": {"name": name, "arguments": text}}
    return says(None, "tool_calls", tool_calls=[call])


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


END = (
    delta("stop"),
    {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}},
    b"data: [DONE]\n\n",
)
CUT = object()


def streams(*items):
    """Text is content, a map is an event, bytes go as they are, a function is awaited, and `CUT` hangs up."""

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for item in items:
            if item is CUT:
                request.transport.close()
            elif callable(item):
                await item()
            elif isinstance(item, bytes):
                await response.write(item)
            else:
                event = delta(content=item) if isinstance(item, str) else item
                await response.write(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())
        return response

    return answer
