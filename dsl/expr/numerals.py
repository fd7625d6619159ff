"""A `Decimal` travels as text, where '100' + '9' is '1009' and '100' < '9'. Such a result is an error."""

import operator
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import pairwise
from typing import Any

from cellmesh.dsl.expr import tree as t
from cellmesh.dsl.expr.errors import ExpressionError
from cellmesh.dsl.expr.limits import Scope
from cellmesh.dsl.expr.operators import Binary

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


def means_text(tree: t.Tree) -> bool:
    """Whether the author has said so, with `string()`."""
    if isinstance(tree, t.Operation):
        return all(item.operator == "+" for item in tree.rest) and any(map(means_text, tree.children()))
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


def _number(value: Any) -> Decimal | None:
    if type(value) is str:
        return Decimal(value) if _NUMERAL(value) and not _CODE(value) else None
    is_small = (type(value) is int or type(value) is float) and abs(value) < 1e100
    return Decimal(repr(value)) if is_small else None


def _ambiguous(cause: str, remedy: str = _CONVERT) -> ExpressionError:
    return ExpressionError(f"numbers are written as text here, as a Decimal is, and {cause}; {remedy}")
