"""The functions and methods that an expression may call. There is no way to add one from a document."""

from collections.abc import Callable
from typing import Any

from cellmesh.dsl.expr.errors import ExpressionError, quoted
from cellmesh.dsl.expr.functions import (
    calendar,
    conversions,
    formatting,
    lists,
    numbers,
    optionals,
    patterns,
    strings,
)
from cellmesh.dsl.expr.functions.table import Function
from cellmesh.dsl.expr.integers import as_integer
from cellmesh.dsl.expr.kinds import NOTHING, as_double, as_maybe, kind_of
from cellmesh.dsl.expr.limits import Scope

_Code = Callable[[Scope], Any]

_LAZY = (".or", ".orValue")
_VARIADIC = ("math.greatest", "math.least")
_READS_NO_TEXT = ("size", ".size", "type", "dyn", "optional.of", "optional.ofNonZeroValue")
_OVERLOADS: dict[str, dict[tuple[type, ...], Function]] = {}
for _module in (calendar, conversions, formatting, lists, numbers, optionals, patterns, strings):
    for _name, _signature, _function in _module.TABLE.rows:
        _OVERLOADS.setdefault(_name, {})[_signature] = _function


def is_known(name: str) -> bool:
    return name in _OVERLOADS or name in _LAZY


def resolve(name: str, arguments: list[_Code], lenient: bool) -> _Code:
    """The code of a call. An unknown function is an error only when it runs, so `||` can absorb it.

    A `lenient` call takes a whole number as an integer or as a double, whichever the function has.
    """
    if name in _LAZY and len(arguments) == 2:
        return _fallback(name, *arguments)
    overloads = _OVERLOADS.get(name, {})
    gathered = name in _VARIADIC and len(arguments) > 1
    reads_text = name not in _READS_NO_TEXT

    def run(scope: Scope) -> Any:
        values = [argument(scope) for argument in arguments]
        if gathered:
            values = [values]
        signature = tuple(map(type, values))
        function = overloads.get(signature)
        if function is None:
            function, values = _with_other_numbers(name, values, lenient)
        if reads_text and (str in signature or bytes in signature):
            scope.spend_text(sum([len(value) for value in values if type(value) in (str, bytes)]))
        return function(scope, *values)

    def unknown(_: Scope) -> Any:
        other = name[1:] if name.startswith(".") else f".{name}"
        advice = f"; write it as {'x' * other.startswith('.')}{other}(...)" if is_known(other) else ""
        raise ExpressionError(f"unknown function {quoted(name[:100].lstrip('.'))}{advice}")

    return run if is_known(name) else unknown


def _with_other_numbers(name: str, values: list[Any], lenient: bool) -> tuple[Function, list[Any]]:
    for convert in (as_integer, _widened):
        converted = [convert(value) for value in values] if lenient else values
        if function := _OVERLOADS[name].get(tuple(map(type, converted))):
            return function, converted
    raise _no_overload(name, values)


def _widened(value: Any) -> Any:
    return as_double(value) if type(value) is int else value


def _fallback(name: str, receiver: _Code, alternative: _Code) -> _Code:
    user = f"{name[1:]}()"

    def run(scope: Scope) -> Any:
        first = as_maybe(receiver(scope), user)
        if name == ".or":
            return as_maybe(alternative(scope), user) if first is NOTHING else first
        return alternative(scope) if first is NOTHING else first.value

    return run


def _no_overload(name: str, values: list[Any]) -> ExpressionError:
    kinds = [kind_of(value) for value in values[:6]]
    receiver = kinds.pop(0) if name.startswith(".") and kinds else ""
    return ExpressionError(f"there is no {receiver}{name}({', '.join(kinds)}); check the arguments' types")
