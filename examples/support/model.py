"""A scripted stand-in for a model, on an OpenAI-compatible endpoint: `python model.py`."""

import asyncio
import json
import re
from typing import Any

from aiohttp import web

SECONDS_PER_WORD = 0.1


def next_message(messages: list[dict[str, Any]]) -> dict[str, Any]:
    last = messages[-1]
    if last["role"] == "tool":
        return {"content": f"Here is what I have: {last['content']}"}
    numbers = [
        n for each in messages if each["role"] == "user" for n in re.findall(r"[A-Z]-\d+", each["content"])
    ]
    if last["content"] == "bye" or not numbers:
        return {"content": "Goodbye." if last["content"] == "bye" else "Which order is it about?"}
    name, arguments = "find_order", {"order": numbers[-1]}
    if "refund" in last["content"]:
        name, arguments = "refund", {**arguments, "amount": 90}
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"index": 0, "id": f"call-{len(messages)}", "function": function}]}


async def complete(request: web.Request) -> web.StreamResponse:
    message = next_message((await request.json())["messages"])
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(delta: dict[str, Any], finish: str | None = None) -> None:
        chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

    for word in re.findall(r"\S+\s*", message.pop("content", "")):
        await send({"content": word})
        await asyncio.sleep(SECONDS_PER_WORD)
    await send(message, "tool_calls" if message else "stop")
    await response.write(b"data: [DONE]\n\n")
    return response


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=8000)
