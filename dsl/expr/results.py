"""A computed value to JSON, within the limits of any value that crosses a step."""

import math
from typing import Any

import msgspec

from cellmesh.dsl.expr.errors import ExpressionError, LimitError
from cellmesh.dsl.expr.integers import respelt
from cellmesh.dsl.expr.kinds import Maybe, Type, UInt, from_key, kind_of
from cellmesh.dsl.expr.limits import Scope
from cellmesh.dsl.expr.operators import too_deep
from cellmesh.dsl.expr.time import Duration, Timestamp
from cellmesh.dsl.formats import Format
from cellmesh.dsl.values import MAX_DEPTH, Json, computed_limit, plain

_encode = msgspec.json.Encoder().encode
_ADVICE = {
    bytes: "use string() or base64.encode()",
    Maybe: "end it with orValue(...) or hasValue()",
    Type: "compare it, as in type(x) == int",
}


class TooBig(LimitError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the result is past the limit of {limit:,} bytes as JSON")


def finish(value: Any, format: Format) -> Json:
    kind = type(value)
    if value is None or kind is bool or kind is int:
        return value
    result, size, _ = _Finisher(limit := computed_limit(format)).convert(value, 0)
    if size > limit:
        raise TooBig(limit)
    return result


def bounded(value: Json, format: Format) -> Json:
    """Check the size and depth of a value that a node has put together. Raises `LimitError` or `NotJson`."""
    return plain(value) if format == 1 else finish(value, format)


def as_text(scope: Scope, value: Any, format: Format) -> str:
    """A value inside other text: a string as it is, anything else as JSON."""
    if type(value) is not str:
        value = finish(value, format)
    if type(value) is str:
        scope.spend_text(len(value))
        return value
    text = msgspec.json.encode(value if format == 1 else respelt(value)).decode()
    scope.spend(len(text) // 2)
    return text


class _Finisher:
    """Visits a shared part once, and copies only the parts that have to change."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.seen: dict[int, tuple[Json, int, int]] = {}

    def convert(self, value: Any, depth: int) -> tuple[Json, int, int]:
        """The JSON value, its size as text, and how deep it is nested."""
        kind = type(value)
        if kind is list or kind is dict:
            done = self.seen.get(id(value))
            if done is None and depth < MAX_DEPTH:
                done = self.seen[id(value)] = self.container(value, depth + 1)
            if done is None or depth + done[2] > MAX_DEPTH:
                raise too_deep()
            return done
        if kind is str and len(value) > self.limit:
            raise TooBig(self.limit)
        if kind is UInt or kind is Timestamp or kind is Duration:
            return self.convert(int(value) if kind is UInt else str(value), depth)
        if (
            kind is str
            or kind is int
            or value is None
            or kind is bool
            or (kind is float and math.isfinite(value))
        ):
            return value, len(_encode(value)), 0
        if kind is float:
            raise ExpressionError(f"the result holds {value}, which JSON cannot; look for a division by zero")
        advice = _ADVICE.get(kind, "pass JSON values")
        raise ExpressionError(
            f"the result holds a value of type {kind_of(value)}, which is not JSON; {advice}"
        )

    def container(self, value: Any, depth: int) -> tuple[Json, int, int]:
        result, size, height = value, max(1 + len(value), 2), 0
        if type(value) is dict:
            for key in value:
                if type(key) is not str:
                    kind = kind_of(from_key(key))
                    raise ExpressionError(f"the result has a map key of type {kind}; JSON needs string(key)")
                size += len(_encode(key)) + 1
        for place, item in value.items() if type(value) is dict else enumerate(value):
            converted, item_size, item_height = self.convert(item, depth)
            size += item_size
            if size > self.limit:
                raise TooBig(self.limit)
            if item_height > height:
                height = item_height
            if converted is not item:
                if result is value:
                    result = value.copy()
                result[place] = converted
        return result, size, height + 1
