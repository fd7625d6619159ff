"""Optional values. `or` and `orValue`, which may skip their argument, are with the calls."""

from typing import Any

from cellmesh.dsl.expr.errors import ExpressionError
from cellmesh.dsl.expr.functions.table import Table
from cellmesh.dsl.expr.kinds import ANY, NOTHING, Maybe, as_maybe
from cellmesh.dsl.expr.limits import Scope
from cellmesh.dsl.expr.time import Duration, Timestamp

TABLE = Table()

TABLE.add("optional.none", [], lambda _: NOTHING)
TABLE.add("optional.of", [ANY], lambda _, value: Maybe(value))
TABLE.add(".hasValue", [Maybe], lambda _, maybe: maybe is not NOTHING)
TABLE.add(".first", [list], lambda _, items: Maybe(items[0]) if items else NOTHING)
TABLE.add(".last", [list], lambda _, items: Maybe(items[-1]) if items else NOTHING)


@TABLE.define("optional.ofNonZeroValue", ANY)
def _of_non_zero(_: Scope, value: Any) -> Maybe:
    return Maybe(value) if (value.nanos if type(value) in (Duration, Timestamp) else value) else NOTHING


@TABLE.define(".value", Maybe)
def _value(_: Scope, maybe: Maybe) -> Any:
    if maybe is NOTHING:
        raise ExpressionError("value() of an empty optional; use orValue(...) or test hasValue() first")
    return maybe.value


@TABLE.define("optional.unwrap", list)
@TABLE.define(".unwrapOpt", list)
def _unwrap(scope: Scope, items: list[Any]) -> list[Any]:
    scope.spend(len(items))
    return [item.value for item in items if as_maybe(item, "unwrap()") is not NOTHING]
