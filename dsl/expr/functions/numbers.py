"""The `math` namespace."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from cellmesh.dsl.expr.errors import ExpressionError
from cellmesh.dsl.expr.functions.table import Table
from cellmesh.dsl.expr.kinds import INT_MAX, NUMBERS, UINT_MAX, UInt, as_double, checked_int
from cellmesh.dsl.expr.limits import Scope

TABLE = Table()


def _extreme(pick: Callable[[list[Any]], Any], scope: Scope, numbers: list[Any]) -> Any:
    scope.spend(len(numbers))
    if not numbers or not set(map(type, numbers)).issubset(NUMBERS):
        raise ExpressionError("math.greatest() and math.least() need one or more numbers, and nothing else")
    return pick(numbers)


def _rounded(whole: Callable[[float], int], _: Scope, value: float) -> float:
    return float(whole(value)) if math.isfinite(value) else value


def _half_away_from_zero(value: float) -> int:
    return math.trunc(value) + math.trunc(2 * math.modf(value)[0])


def _bitwise(combine: Callable[[int, int], int], _: Scope, left: int, right: int) -> int:
    return _wrapped(combine(left, right), left)


def _wrapped(bits: int, like: int) -> int:
    bits &= UINT_MAX
    return UInt(bits) if type(like) is UInt else bits - (UINT_MAX + 1) * (bits > INT_MAX)


def _shifted(shift: Callable[[int, int], int], _: Scope, value: int, places: int) -> int:
    if places < 0:
        raise ExpressionError("a shift cannot be negative")
    return _wrapped(shift(value & UINT_MAX, min(places, 64)), value)


for _name, _pick in (("math.greatest", max), ("math.least", min)):
    TABLE.add(_name, [list], partial(_extreme, _pick))
    TABLE.add(_name, [NUMBERS], lambda _, value: value)
TABLE.add("math.ceil", [float], partial(_rounded, math.ceil))
TABLE.add("math.floor", [float], partial(_rounded, math.floor))
TABLE.add("math.trunc", [float], partial(_rounded, math.trunc))
TABLE.add("math.round", [float], partial(_rounded, _half_away_from_zero))
TABLE.add("math.isNaN", [float], lambda _, value: math.isnan(value))
TABLE.add("math.isInf", [float], lambda _, value: math.isinf(value))
TABLE.add("math.isFinite", [float], lambda _, value: math.isfinite(value))
TABLE.add("math.abs", [int], lambda _, value: checked_int(abs(value)))
TABLE.add("math.abs", [(UInt, float)], lambda _, value: type(value)(abs(value)))
TABLE.add(
    "math.sign",
    [NUMBERS],
    lambda _, value: type(value)(value > 0 or -(value < 0)) if value == value else value,
)
TABLE.add("math.sqrt", [NUMBERS], lambda _, value: math.sqrt(as_double(value)) if value >= 0 else math.nan)
for _kind in (int, UInt):
    TABLE.add("math.bitAnd", [_kind, _kind], partial(_bitwise, operator.and_))
    TABLE.add("math.bitOr", [_kind, _kind], partial(_bitwise, operator.or_))
    TABLE.add("math.bitXor", [_kind, _kind], partial(_bitwise, operator.xor))
    TABLE.add("math.bitNot", [_kind], lambda _, value: _wrapped(~value, value))
    TABLE.add("math.bitShiftLeft", [_kind, int], partial(_shifted, operator.lshift))
    TABLE.add("math.bitShiftRight", [_kind, int], partial(_shifted, operator.rshift))
