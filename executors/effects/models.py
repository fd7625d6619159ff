"""The provider of models: one chat completion on an OpenAI-compatible endpoint."""

from collections.abc import Collection, Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.config import Model
from cellmesh.executors.effects.http import BadRequest, Http, excerpt
from cellmesh.executors.effects.model_requests import BYTES_PER_TOKEN, ModelRequest, is_over_limit
from cellmesh.executors.effects.policy import Policy
from cellmesh.executors.effects.secrets import inject, inject_all, inject_url
from cellmesh.executors.machine import Effect
from cellmesh.executors.ports import Context, Host, Rejected, Transient
from cellmesh.executors.replies import Call, Reply

_Count = Annotated[int, Meta(ge=0, le=2**32)] | None
_REASONING = ("reasoning_content", "reasoning_details", "extra_content")
"""Of DeepSeek, OpenRouter and Gemini. Other endpoints refuse them, so each goes back only if it came."""


class _Function(Struct):
    name: str
    arguments: str = ""


class _ToolCall(Struct):
    function: _Function
    id: str | None = None
    extra_content: dict[str, Json] | None = None


class _Part(Struct):
    type: str
    text: str = ""


class _Message(Struct):
    content: str | list[_Part] | None = None
    """Some endpoints give a list, in which a model's reasoning is a part of its own."""
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning_content: Json = None
    reasoning_details: Json = None
    extra_content: Json = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class _InputDetails(Struct):
    cached_tokens: _Count = None


class _Usage(Struct):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    total_tokens: _Count = None
    prompt_tokens_details: _InputDetails | None = None


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage | None = None


class Models:
    def __init__(self, models: Mapping[str, Model], host: Host) -> None:
        self._host = host
        self._policy = Policy("models", models, host)
        self._http = Http(host.secrets)

    def offers(self) -> Collection[str]:
        return self._policy.entries.keys()

    async def perform(self, effect: Effect, arguments: Json, context: Context) -> object:
        model = self._policy.check(effect.name, context)
        what = f"model {effect.name!r}"
        request = ModelRequest.of(what, effect.name, model, arguments)
        try:
            return await self._complete(what, model, request.body | request.limit)
        except BadRequest as error:
            if not request.limit or not is_over_limit(str(error)):
                raise
        # The model cannot write as much as is left, so its own limit keeps the budget.
        return await self._complete(what, model, request.body)

    async def _complete(self, what: str, model: Model, request: Json) -> object:
        from yarl import URL

        secrets = self._host.secrets
        headers = inject_all(model.headers, secrets)
        if model.api_key is not None:
            headers["Authorization"] = f"Bearer {inject(model.api_key, secrets)}"
        base = URL(inject_url(model.url, secrets))
        url = base.with_path(f"{base.raw_path.rstrip('/')}/chat/completions", encoded=True, keep_query=True)
        body = msgspec.json.encode(request | {"stream": False})
        answer = await self._http.request(
            what, "POST", url, headers=headers, body=body, seconds=model.timeout_seconds, harmless=True
        )
        try:
            completion = msgspec.json.decode(answer.body, type=_Completion)
        except (ValueError, RecursionError) as error:
            start = excerpt(answer.body.decode(errors="replace"), secrets)
            raise Transient(f"{what} did not answer with a chat completion ({error}): {start}") from None
        return msgspec.to_builtins(_reply(what, model, completion, len(body)))

    async def close(self) -> None:
        await self._http.close()


def _reply(what: str, model: Model, completion: _Completion, request_bytes: int) -> Reply:
    message, finish = completion.choices[0].message, completion.choices[0].finish_reason
    if finish in ("length", "model_length"):
        raise Rejected(f"{what} was cut off at its token limit: raise `max_tokens`, or ask for less")
    if message.refusal or finish == "content_filter":
        raise Rejected(f"{what} declined to answer: {message.refusal or 'its content filter stopped it'}")
    if finish in ("error", "abort"):
        raise Transient(f"{what} stopped midway with the reason {finish!r}")
    text = message.content or ""
    if isinstance(text, list):
        text = "".join(part.text for part in text if part.type == "text")
    calls = [
        Call(call.id or f"call_{index}", call.function.name, call.function.arguments, call.extra_content)
        for index, call in enumerate(message.tool_calls or ())
    ]
    if not calls and (not text.strip() or finish == "tool_calls"):
        raise Transient(f"{what} gave neither an answer nor a tool call")
    usage = completion.usage or _Usage()
    written = len(text.encode()) + sum(len(call.arguments) for call in calls)
    reasoning = {name: value for name in _REASONING if (value := getattr(message, name)) is not None}
    if isinstance(message.reasoning_content, str):
        written += len(message.reasoning_content.encode())
    input_tokens = usage.prompt_tokens or request_bytes // BYTES_PER_TOKEN + 1
    # Some endpoints count a model's reasoning in the total alone.
    output_tokens = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - input_tokens)
    output_tokens = output_tokens or written // BYTES_PER_TOKEN + 1
    cached = min((usage.prompt_tokens_details or _InputDetails()).cached_tokens or 0, input_tokens)
    cost = model.prices and model.prices.cost(input_tokens, output_tokens, cached)
    return Reply(text, calls, input_tokens, output_tokens, reasoning or None, cost)
