"""Arithmetic, comparison and membership."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from cellmesh.dsl.expr.errors import ExpressionError, LimitError
from cellmesh.dsl.expr.integers import as_integer
from cellmesh.dsl.expr.kinds import (
    NOTHING,
    NUMBERS,
    UINT_MAX,
    Maybe,
    UInt,
    as_bool,
    as_double,
    checked_int,
    checked_uint,
    kind_of,
    to_key,
)
from cellmesh.dsl.expr.limits import Scope
from cellmesh.dsl.expr.time import Duration, Timestamp
from cellmesh.dsl.values import MAX_DEPTH

Binary: TypeAlias = Callable[[Scope, Any, Any], Any]
_Plain: TypeAlias = Callable[[Any, Any], Any]

ORDERED = (bool, *NUMBERS, str, bytes, Timestamp, Duration)


def too_deep() -> LimitError:
    return LimitError(f"a value is nested more than {MAX_DEPTH} deep")


def equal(scope: Scope, left: Any, right: Any, depth: int = 0, alike: _Plain | None = None) -> bool:
    """`alike` may accept two values, at any depth, that would otherwise differ."""
    kind = type(left)
    if kind is not type(right):
        if kind in NUMBERS and type(right) in NUMBERS:
            return bool(_comparable(left, right) == _comparable(right, left))
        return alike is not None and alike(left, right)
    if kind is str or kind is bytes:
        if len(left) == len(right):
            scope.spend_text(len(left))
    elif kind is list or kind is dict or kind is Maybe:
        if depth >= MAX_DEPTH:
            raise too_deep()
        return _equal_parts(scope, left, right, depth + 1, alike)
    return bool(left == right) or (alike is not None and alike(left, right))


def _equal_parts(scope: Scope, left: Any, right: Any, depth: int, alike: _Plain | None) -> bool:
    if type(left) is Maybe:
        scope.spend(2)
        return (left is NOTHING) == (right is NOTHING) and equal(scope, left.value, right.value, depth, alike)
    if len(left) != len(right):
        return False
    scope.spend(2 + 2 * len(left))
    if type(left) is dict:
        if not all(contains(scope, key, right) if type(key) is str else key in right for key in left):
            return False
        left, right = left.values(), map(right.get, left)
    for one, other in zip(left, right, strict=True):  # noqa: SIM110 - all() would add a frame to each level
        if not equal(scope, one, other, depth, alike):
            return False
    return True


def _comparable(number: Any, other: Any) -> Any:
    """CEL rounds a 64-bit integer to a double before it compares the two."""
    return float(number) if type(other) is float and abs(number) <= UINT_MAX else number


def contains(scope: Scope, item: Any, container: Any) -> bool:
    if type(container) is dict:
        if type(item) is str:
            scope.spend_text(len(item))
        return to_key(item) in container
    if type(container) is not list:
        advice = "; for text use contains()" if type(container) is str else ""
        raise ExpressionError(f"'in' needs a list or a map on its right, not {kind_of(container)}{advice}")
    if type(item) is str:
        # Python's own search is right for text, and several items cost what one step does.
        scope.spend_text(len(container) * (2 + len(item) // 16))
        return item in container
    scope.spend(len(container))
    return any(equal(scope, item, other) for other in container)


def _mismatch(sign: str, left: Any, right: Any) -> ExpressionError:
    advice = (
        "; convert one with string(), int() or double()"
        if (type(left) is str) != (type(right) is str)
        else ""
    )
    return ExpressionError(f"'{sign}' does not apply to {kind_of(left)} and {kind_of(right)}{advice}")


def _ordering(sign: str, compare: _Plain) -> Binary:
    def apply(scope: Scope, left: Any, right: Any) -> Any:
        kind = type(left)
        if kind is type(right) and kind in ORDERED:
            if kind is str or kind is bytes:
                scope.spend_text(min(len(left), len(right)))
            return compare(left, right)
        if kind in NUMBERS and type(right) in NUMBERS:
            return compare(_comparable(left, right), _comparable(right, left))
        raise _mismatch(sign, left, right)

    return apply


def _arithmetic(
    sign: str, whole: _Plain, real: _Plain | None, others: dict[tuple[type, type], Binary]
) -> Binary:
    def apply(scope: Scope, left: Any, right: Any) -> Any:
        one, other = type(left), type(right)
        if one is int and other is int:
            return checked_int(whole(left, right))
        if real and (one is float or other is float) and one in NUMBERS and other in NUMBERS:
            return real(as_double(left), as_double(right))
        if one is UInt and other is UInt:
            return checked_uint(whole(left, right))
        if overload := others.get((one, other)):
            return overload(scope, left, right)
        raise _mismatch(sign, left, right)

    return apply


def quotient(left: int, right: int) -> int:
    """Rounded towards zero."""
    if not right:
        raise ExpressionError("division by zero")
    return left // right if (left < 0) == (right < 0) else -(-left // right)


def _remainder(left: int, right: int) -> int:
    whole = quotient(left, right)
    return left - right * (whole if type(left) is UInt else checked_int(whole))


def _ratio(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def _exact_quotient(left: int, right: int) -> float:
    """An integer where that is exact, so that it keeps every digit and can still index a list."""
    whole = quotient(left, right)
    return checked_int(whole) if whole * right == left else as_double(left) / as_double(right)


def _divide_data(scope: Scope, left: Any, right: Any) -> Any:
    if type(left) is int and type(right) is int:
        return _exact_quotient(left, right)
    if type(left) in NUMBERS and type(right) in NUMBERS and not right:
        raise ExpressionError("division by zero")
    return BINARY["/"](scope, left, right)


def _on_integers(sign: str) -> Binary:
    return lambda scope, left, right: BINARY[sign](scope, as_integer(left), as_integer(right))


def _join_text(scope: Scope, left: Any, right: Any) -> Any:
    scope.spend_text(len(left) + len(right))
    return left + right


def _join_lists(scope: Scope, left: list[Any], right: list[Any]) -> list[Any]:
    scope.spend(len(left) + len(right))
    return left + right


def _timed(result: type[Timestamp] | type[Duration], sign: int) -> Binary:
    def apply(_: Scope, left: Any, right: Any) -> Timestamp | Duration:
        nanos = left.nanos + sign * right.nanos
        if result is Duration:
            return Duration(nanos)
        return Timestamp(nanos, (left if type(left) is Timestamp else right).zone)

    return apply


def _negate(value: Any) -> Any:
    if type(value) is int:
        return checked_int(-value)
    if type(value) is float:
        return -value
    raise ExpressionError(f"'-' does not apply to {kind_of(value)}")


UNARY: dict[str, Callable[[Any], Any]] = {"-": _negate, "!": lambda value: not as_bool(value, "'!'")}
BINARY: dict[str, Binary] = {
    "==": equal,
    "!=": lambda scope, left, right: not equal(scope, left, right),
    "in": contains,
    "<": _ordering("<", operator.lt),
    "<=": _ordering("<=", operator.le),
    ">": _ordering(">", operator.gt),
    ">=": _ordering(">=", operator.ge),
    "+": _arithmetic(
        "+",
        operator.add,
        operator.add,
        {
            (str, str): _join_text,
            (bytes, bytes): _join_text,
            (list, list): _join_lists,
            (Timestamp, Duration): _timed(Timestamp, 1),
            (Duration, Timestamp): _timed(Timestamp, 1),
            (Duration, Duration): _timed(Duration, 1),
        },
    ),
    "-": _arithmetic(
        "-",
        operator.sub,
        operator.sub,
        {
            (Timestamp, Duration): _timed(Timestamp, -1),
            (Timestamp, Timestamp): _timed(Duration, -1),
            (Duration, Duration): _timed(Duration, -1),
        },
    ),
    "*": _arithmetic("*", operator.mul, operator.mul, {}),
    "/": _arithmetic("/", quotient, _ratio, {}),
    "%": _arithmetic("%", _remainder, None, {}),
}
WHOLE_DIVISION = _on_integers("/")
ON_DATA: dict[str, Binary] = {"/": _divide_data, "%": _on_integers("%")}
"""In place of those above where an operand comes from data, which may spell one number as `7` or `7.0`."""
