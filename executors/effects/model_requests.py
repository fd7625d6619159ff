"""The request that a model's turn becomes: its body, and the limit that keeps it within what is left."""

import math
import re
from typing import Self

import msgspec
from msgspec import Struct

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.config import Model
from cellmesh.executors.ports import Rejected
from cellmesh.executors.replies import BYTES_PER_TOKEN, MAX_REQUEST_TOKENS, most_tokens
from cellmesh.executors.usage import TurnBudget

_NOT_FORWARDED = ("max_tokens", "output_schema")
_STRICT_KEYWORDS = frozenset(
    {"type", "title", "description", "enum", "properties", "required", "additionalProperties", "items"}
)


class OverBudget(Rejected):
    """What is left of a budget does not pay for the turn."""


class ModelRequest(Struct, frozen=True):
    body: dict[str, Json]
    input_tokens: int
    """Estimated."""
    limit: dict[str, int]
    """The field to add to the body, if what is left is less than the model would write anyway."""
    unwatched_limit: dict[str, int]
    """The same if there is one, or else the limit for an endpoint that may not stream."""
    affordable: int | None
    """The tokens that the turn's `budget` lets the model write."""

    @classmethod
    def of(cls, what: str, name: str, model: Model, turn: dict[str, Json], budget: TurnBudget | None) -> Self:
        """Raises `OverBudget`, or `Rejected` for a budget in money and a model with no prices."""
        given = {key: value for key, value in turn.items() if key not in _NOT_FORWARDED}
        body = {**model.options, **given, **_response_format(model, turn), "model": model.model or name}
        read = len(msgspec.json.encode(given)) // BYTES_PER_TOKEN + 1
        affordable = None if budget is None else _affordable(what, model, budget, most_tokens(given))
        left = min((each for each in (affordable, turn.get("max_tokens")) if each is not None), default=None)
        unwatched = _limit(model, left, unwatched=affordable is not None)
        limit = _limit(model, left, unwatched=False) if model.stream else unwatched
        return cls(body, read, limit, unwatched, affordable)


def is_over_limit(error: str) -> bool:
    """An endpoint that does not know the field is not asked again, since nothing would keep the budget."""
    about_size = re.search(r"too (large|high|long)|at most|less than|exceed|range|maximum|<=", error, re.I)
    return about_size is not None and "token" in error.lower()


def _affordable(what: str, model: Model, budget: TurnBudget, read: int) -> int | None:
    """How many tokens the model may write, once it has read so many."""
    limits = [] if budget.tokens is None else [budget.tokens - read]
    if budget.cost is not None:
        if model.prices is None:
            raise Rejected(
                f"{what} has no prices, so a budget's `cost` cannot be kept: "
                "give it `prices: {input: ..., output: ...}` in the cell's config"
            )
        left = float(budget.cost) - model.prices.cost(read, 0) - model.prices.cost(*budget.unpaid or (0, 0))
        if left < 0 or model.prices.output:
            limits.append(int(min(round(left * 1e6 / model.prices.output, 6), 2**53)) if left > 0 else 0)
    if limits and min(limits) < 1:
        raise OverBudget(f"the rest of the budget does not cover up to {read:,} tokens of input to {what}")
    return min(limits, default=None)


def _limit(model: Model, left: int | None, unwatched: bool) -> dict[str, int]:
    """A reply that does not stream cannot be stopped at the end of a budget, so it always gets a limit."""
    fields = (model.max_tokens_field, "max_completion_tokens", "max_tokens")
    field = next((name for name in fields if name in model.options), model.max_tokens_field)
    most = model.options.get(field)
    highest = most - 1 if isinstance(most, int) else math.inf if unwatched else MAX_REQUEST_TOKENS
    return {field: left} if left is not None and left <= highest else {}


def _response_format(model: Model, turn: dict[str, Json]) -> dict[str, Json]:
    """Endpoints take only the schema of an object."""
    schema = turn.get("output_schema")
    usable = model.structured_output == "with_tools" if turn.get("tools") else model.structured_output
    if not usable or not isinstance(schema, dict) or schema.get("type") != "object":
        return {}
    named = {"name": "answer", "schema": schema, "strict": _is_strict(schema)}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def _is_strict(schema: Json) -> bool:
    """OpenAI enforces a schema only under `strict`, and then refuses one with an open or optional part."""
    if not isinstance(schema, dict) or "type" not in schema or not schema.keys() <= _STRICT_KEYWORDS:
        return False
    types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    properties = schema.get("properties", {})
    closed = schema.get("additionalProperties") is False and set(schema.get("required", ())) == set(
        properties
    )
    if ("object" in types and not closed) or ("array" in types and not _is_strict(schema.get("items"))):
        return False
    return all(map(_is_strict, properties.values()))
