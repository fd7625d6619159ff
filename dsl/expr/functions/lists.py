"""Lists."""

from typing import Any

from cellmesh.dsl.expr.errors import ExpressionError
from cellmesh.dsl.expr.functions.table import Table
from cellmesh.dsl.expr.kinds import NUMBERS
from cellmesh.dsl.expr.limits import Scope
from cellmesh.dsl.expr.operators import ORDERED, equal, too_deep
from cellmesh.dsl.values import MAX_DEPTH

TABLE = Table()


@TABLE.define("lists.range", int)
def _range(scope: Scope, count: int) -> list[int]:
    if count < 0:
        raise ExpressionError("lists.range() needs a count that is not negative")
    scope.spend(2 * count)
    return list(range(count))


@TABLE.define(".reverse", list)
def _reverse(scope: Scope, items: list[Any]) -> list[Any]:
    scope.spend(len(items))
    return items[::-1]


@TABLE.define(".slice", list, int, int)
def _slice(scope: Scope, items: list[Any], start: int, end: int) -> list[Any]:
    if not 0 <= start <= end <= len(items):
        raise ExpressionError(f"slice() needs 0 <= start <= end <= {len(items)}, the size of the list")
    scope.spend(end - start)
    return items[start:end]


@TABLE.define(".flatten", list)
@TABLE.define(".flatten", list, int)
def _flatten(scope: Scope, items: list[Any], levels: int = 1) -> list[Any]:
    if levels < 0:
        raise ExpressionError("flatten() needs a depth that is not negative")
    for level in range(levels):
        scope.spend(2 * len(items))
        sizes = [len(item) for item in items if type(item) is list]
        if not sizes:
            break
        if level >= MAX_DEPTH:
            raise too_deep()
        scope.spend(sum(sizes))
        items = [part for item in items for part in (item if type(item) is list else (item,))]
    return items


@TABLE.define(".distinct", list)
def _distinct(scope: Scope, items: list[Any]) -> list[Any]:
    groups: dict[Any, list[Any]] = {}
    kept = []
    for item in items:
        group = groups.setdefault(_digest(scope, item, 0), [])
        scope.spend(3 + len(group))
        if not any(equal(scope, item, other) for other in group):
            group.append(item)
            kept.append(item)
    return kept


def _digest(scope: Scope, value: Any, depth: int) -> str:
    """Alike for equal values. It is text and not a hash, so that the cost is the same in every process."""
    kind = type(value)
    if depth > MAX_DEPTH:
        raise too_deep()
    if kind is list:
        text = ",".join([_digest(scope, item, depth + 1) for item in value])
    elif kind is dict:
        text = ",".join(sorted([_digest(scope, item, depth + 1) for item in value.values()]))
    elif kind in NUMBERS:
        text = (value + 0.0).hex() if abs(value) < 1e300 else ""
    else:
        text = value if kind is str else repr(value) if kind in ORDERED else ""
    scope.spend(3)
    scope.spend_text(len(text))
    return text


@TABLE.define(".sort", list)
def _sort(scope: Scope, items: list[Any]) -> list[Any]:
    return sorted_by(scope, items, items)


def sorted_by(scope: Scope, items: list[Any], keys: list[Any]) -> list[Any]:
    rounds = len(keys).bit_length()
    scope.spend(len(keys) * (2 + rounds // 2))
    kinds = {float if kind in NUMBERS else kind for kind in set(map(type, keys))}
    if len(kinds) > 1 or not kinds.issubset(ORDERED):
        raise ExpressionError(
            "sorting needs values of one type that has an order, such as numbers or strings"
        )
    if kinds & {str, bytes}:
        scope.spend_text(sum(map(len, keys)) * (1 + rounds // 8))
    return [items[index] for index in sorted(range(len(keys)), key=keys.__getitem__)]
