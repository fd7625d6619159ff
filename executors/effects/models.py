"""The provider of models: one chat completion on an OpenAI-compatible endpoint."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import msgspec
from msgspec.structs import replace

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.completions import Completion, CutOff, is_stream
from cellmesh.executors.effects.config import Model
from cellmesh.executors.effects.http import BadRequest, Http
from cellmesh.executors.effects.model_requests import ModelRequest, OverBudget, is_over_limit
from cellmesh.executors.effects.policy import Policy
from cellmesh.executors.effects.secrets import inject, inject_all, inject_url
from cellmesh.executors.machine import Effect
from cellmesh.executors.ports import Context, Host, ReplyText, Transient, Used
from cellmesh.executors.replies import MAX_REQUEST_TOKENS, Reply
from cellmesh.executors.usage import Spent, decimal

_STREAMING: dict[str, Json] = {"stream": True, "stream_options": {"include_usage": True}}
_REFUSALS = {"stream_options": r"stream_options|include_usage", "stream": r"\bstream(ing)?\b"}
"""By field, how an endpoint that does not take it says so."""


class Models:
    def __init__(self, models: Mapping[str, Model], host: Host) -> None:
        self._host = host
        self._policy = Policy("models", models, host)
        self._http = Http(host.secrets)
        self._refused: dict[str, frozenset[str]] = defaultdict(frozenset)
        """By model, the fields for streaming without which its endpoint has answered."""
        self._streaming: set[str] = set()
        """The models whose replies have come piece by piece, and so can be stopped midway."""

    def offers(self) -> Collection[str]:
        return self._policy.entries.keys()

    async def perform(self, effect: Effect, arguments: Json, context: Context) -> object:
        name, model = effect.name, self._policy.check(effect.name, context)
        what = f"model {name!r}"
        request = ModelRequest.of(what, name, model, arguments, context.budget)

        def heard(text: str) -> None:
            if text:
                context.send(ReplyText(text))
            if (
                request.affordable is not None
                and not request.limit
                and completion.estimated_output > request.affordable
            ):
                raise OverBudget(f"{what} was stopped midway, at the end of the budget")

        completion = Completion(what, self._host.secrets, heard)
        try:
            limit = await self._ask(what, name, model, request, completion)
        finally:
            spent = _spent(name, model, completion, request)
            context.send(Used(spent))
        try:
            text, calls, send_back = completion.result()
        except CutOff:
            if request.affordable in limit.values():
                raise OverBudget(f"{what} was cut off at the end of the budget") from None
            if list(limit.values()) == [MAX_REQUEST_TOKENS] and not request.limit:
                raise Transient(
                    f"{what} was cut off at {MAX_REQUEST_TOKENS:,} tokens, since its quota refused more"
                ) from None
            raise
        cost = None if spent.cost is None else float(spent.cost)
        return msgspec.to_builtins(
            Reply(text, calls, spent.input_tokens, spent.output_tokens, send_back or None, cost)
        )

    async def close(self) -> None:
        await self._http.close()

    async def _ask(
        self, what: str, name: str, model: Model, request: ModelRequest, completion: Completion
    ) -> dict[str, int]:
        """Asks again without a field that we added and the endpoint refuses. Gives the limit that it sent."""
        refused, unwatched = self._refused[name], request.unwatched_limit
        while True:
            streams = model.stream and "stream" not in refused
            asked = {key: value for key, value in _STREAMING.items() if streams and key not in refused}
            limit = unwatched if request.limit or not (streams and name in self._streaming) else {}
            is_precaution = bool(limit) and not request.limit
            body = request.body | limit | {"stream": False} | asked
            try:
                await self._post(what, name, model, body, completion)
            except Transient as error:
                is_high = is_precaution and max(limit.values()) > MAX_REQUEST_TOKENS
                if completion.begun or not (is_high and is_over_limit(str(error))):
                    raise
                unwatched = dict.fromkeys(limit, MAX_REQUEST_TOKENS)  # Its quota is charged by the limit.
            except BadRequest as error:
                if limit and is_over_limit(str(error)):
                    unwatched = {}  # The model's own limit is lower, and keeps the budget.
                elif is_precaution and "max_tokens" in limit and "max_completion_tokens" in str(error):
                    unwatched = {"max_completion_tokens": limit["max_tokens"]}
                elif fields := [
                    key for key in _REFUSALS if key in asked and re.search(_REFUSALS[key], str(error), re.I)
                ]:
                    refused |= {fields[0]}
                else:
                    raise
            else:
                self._refused[name] = refused
                return limit

    async def _post(self, what: str, name: str, model: Model, body: Json, completion: Completion) -> None:
        from yarl import URL

        secrets = self._host.secrets
        headers = inject_all(model.headers, secrets)
        if model.api_key is not None:
            headers["Authorization"] = f"Bearer {inject(model.api_key, secrets)}"
        base = URL(inject_url(model.url, secrets))
        url = base.with_path(f"{base.raw_path.rstrip('/')}/chat/completions", encoded=True, keep_query=True)
        data = msgspec.json.encode(body)
        async with self._http.opened(
            what, "POST", url, headers=headers, body=data, seconds=model.timeout_seconds, harmless=True
        ) as response:
            await completion.read(response, model.stall_seconds)
            if completion.pieces > 1:
                self._streaming.add(name)
            elif not is_stream(response):
                self._streaming.discard(name)


def _spent(name: str, model: Model, completion: Completion, request: ModelRequest) -> Spent:
    """A request counts as free until some of its completion has come."""
    spent = Spent(name, *completion.tokens(request.input_tokens)) if completion.begun else Spent(name)
    if model.model not in (None, name):
        spent = replace(spent, requested=model.model)
    if (prices := model.prices) is None:
        return spent
    cost = prices.cost(spent.input_tokens, spent.output_tokens, spent.cached_tokens)
    listed = decimal(prices.input), decimal(prices.output), decimal(prices.of_cached_input)
    return replace(spent, cost=decimal(cost), prices=listed)
