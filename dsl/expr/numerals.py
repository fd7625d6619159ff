"""A `Decimal` travels as text, where '100' + '9' is '1009' and '100' < '9'. Such a result is an error."""

import operator
import re
from collections.abc import Callable, Iterable
from decimal import Context, Decimal
from functools import partial
from itertools import pairwise
from typing import Any

from cellmesh.dsl.expr import tree as t
from cellmesh.dsl.expr.errors import ExpressionError
from cellmesh.dsl.expr.kinds import NUMBERS, Maybe
from cellmesh.dsl.expr.limits import Scope
from cellmesh.dsl.expr.operators import Binary, contains, equal

_NUMERAL = re.compile(r"-?[0-9]{1,100}+(?:\.[0-9]{1,100}+)?(?:E[+-][0-9]{1,4})?").fullmatch
_CODE = re.compile(r"0[0-9]").match
"""No number is written with a leading zero."""
_COMPARISONS: dict[str, Callable[[Decimal, Decimal], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CONVERT = "put double() around each side to mean amounts, or string() to mean text, such as ids"
_EXACT = Context(prec=200)
_CONTAINERS = (list, dict, Maybe)
_PADDINGS = ["0" * count for count in range(1, 19)]


def means_text(tree: t.Tree) -> bool:
    """Whether the author has said so, with `string()`."""
    if isinstance(tree, t.Operation):
        return all(item.operator == "+" for item in tree.rest) and any(map(means_text, tree.children()))
    if isinstance(tree, t.List | t.Map):
        return any(map(means_text, tree.children()))
    if isinstance(tree, t.Macro):
        return tree.name == "map" and means_text(tree.bodies[-1])
    return isinstance(tree, t.Call) and tree.function == "string"


def guarded(sign: str, apply: Binary, text: bool) -> Binary:
    """The operator, which fails where it would give another result for the numbers that its texts spell.

    If `text` is meant, that leaves a text against a number, which it can never equal.
    """

    def add(scope: Scope, left: Any, right: Any) -> Any:
        if type(left) is str and type(right) is str and _NUMERAL(left) and _NUMERAL(right):
            raise _ambiguous("'+' would join them")
        return apply(scope, left, right)

    def compare(scope: Scope, left: Any, right: Any) -> Any:
        if type(left) in _CONTAINERS and sign in ("==", "!="):
            return _has_equal(scope, left, [right], sign, text) == (sign == "==")
        result = apply(scope, left, right)
        if (
            (type(left) is str or type(right) is str)
            and not (text and type(left) is type(right))
            and (one := _number(left)) is not None
            and (other := _number(right)) is not None
            and _COMPARISONS[sign](one, other) != result
        ):
            raise _ambiguous(f"'{sign}' has another answer for the numbers")
        return result

    def is_in(scope: Scope, item: Any, container: Any) -> bool:
        if type(item) in _CONTAINERS and type(container) is list:
            scope.spend(len(container))
            return _has_equal(scope, item, container, sign, text)
        if contains(scope, item, container):
            return True
        if any(_alike(text, item, other) for other in _candidates(item, container)):
            raise _ambiguous("'in' has another answer for the numbers")
        return False

    if sign == "in":
        return is_in
    return add if sign == "+" and not text else compare if sign in _COMPARISONS else apply


def check_order(ordered: Iterable[Any]) -> None:
    numbers = []
    for key in ordered:
        if type(key) is not str or (number := _number(key)) is None:
            return
        numbers.append(number)
    if any(one > other for one, other in pairwise(numbers)):
        raise _ambiguous(
            "the numbers have another order",
            "write sortBy(x, double(x)) to mean numbers, or sortBy(x, string(x)) to mean text",
        )


def check_distinct(kept: list[Any]) -> None:
    if len(set(map(_as_numbers, kept))) < len(kept):
        raise _ambiguous(
            "distinct() would keep two that are the same number",
            "put map(x, double(x)) before it to mean numbers, or map(x, string(x)) to mean text",
        )


def check_cases(value: Any, cases: Iterable[str]) -> None:
    """For a value that is none of a `switch`'s cases as text."""
    for case in cases:
        if _alike(False, value, case.upper()):  # A small double is spelt as in 1e-05.
            raise _ambiguous(
                f"the value is the same number as the case {case}, but spelt in another way",
                "put double() around the `switch` and write its cases as numbers to mean amounts, "
                "or string() to mean text, such as ids",
            )


def _alike(text: bool, left: Any, right: Any) -> bool:
    if text and type(left) is type(right):
        return False
    return (number := _number(left)) is not None and number == _number(right)


def _has_equal(scope: Scope, item: Any, others: list[Any], sign: str, text: bool) -> bool:
    """Each pair is walked once, so that the check takes nothing from the cost limit."""
    alike, in_doubt = partial(_alike, text), False
    for other in others:
        if equal(scope, item, other, alike=alike):
            if item == other or equal(scope, item, other):
                return True
            in_doubt = True
    if in_doubt:
        raise _ambiguous(f"'{sign}' has another answer for the numbers")
    return False


def _candidates(item: Any, container: list[Any] | dict[Any, Any]) -> list[Any]:
    """What may be the same number as the item. To parse all would take far longer than `in` is charged."""
    if (number := _number(item)) is None or abs(number.adjusted()) > 100:
        return []
    plain, values = f"{_normal(number):f}", (int(number), float(number))
    if type(container) is dict:
        stem = plain if "." in plain else f"{plain}."
        keys = [values[0], plain, *(stem + zeros for zeros in _PADDINGS)]
        return [key for key in keys if key in container]
    digits = plain.strip("-0.")
    return [
        other
        for other in container
        if ((other.strip("-0.") == digits or "E" in other) if type(other) is str else other in values)
    ]


def _as_numbers(value: Any) -> object:
    """Equal for values that differ only in how they spell numbers."""
    if type(value) is list:
        return tuple(map(_as_numbers, value))
    if type(value) is dict:
        return frozenset((key, _as_numbers(item)) for key, item in value.items())
    if (number := _number(value)) is not None:
        return str(_normal(number))  # Data could be chosen so that the hashes of numbers collide.
    return object() if type(value) in (*NUMBERS, Maybe) else repr(value)


def _normal(number: Decimal) -> Decimal:
    return number.normalize(_EXACT) if number else Decimal(0)


def _number(value: Any) -> Decimal | None:
    if type(value) is str:
        return Decimal(value) if _NUMERAL(value) and not _CODE(value) else None
    is_small = (type(value) is int or type(value) is float) and abs(value) < 1e100
    return Decimal(repr(value)) if is_small else None


def _ambiguous(cause: str, remedy: str = _CONVERT) -> ExpressionError:
    return ExpressionError(f"numbers are written as text here, as a Decimal is, and {cause}; {remedy}")
