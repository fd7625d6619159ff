"""`'%s is %.2f'.format([...])`."""

import math
import re
from typing import Any

from cellmesh.dsl.expr.errors import ExpressionError, LimitError, quoted
from cellmesh.dsl.expr.functions.conversions import to_string
from cellmesh.dsl.expr.functions.table import Table
from cellmesh.dsl.expr.kinds import NUMBERS, Maybe, Type, UInt, as_double, from_key, kind_of
from cellmesh.dsl.expr.limits import CALL_STEPS, MAX_PRECISION, Scope
from cellmesh.dsl.expr.operators import too_deep
from cellmesh.dsl.values import MAX_DEPTH

TABLE = Table()

_CLAUSE = re.compile(r"%(?:\.(\d{1,9}))?(.?)", re.ASCII | re.DOTALL)


@TABLE.define(".format", str, list)
def _format(scope: Scope, layout: str, values: list[Any]) -> str:
    scope.spend(2 * CALL_STEPS * layout.count("%"))
    remaining = iter(values)

    def fill(clause: re.Match[str]) -> str:
        if clause[0] == "%%":
            return "%"
        precision = int(clause[1] or 6)
        if precision > MAX_PRECISION:
            raise LimitError(f"format() gives at most {MAX_PRECISION} decimal places")
        for value in remaining:
            text = _clause(scope, clause[2], precision, value)
            scope.spend_text(len(text))
            return text
        raise ExpressionError(f"format() has more clauses than the {len(values)} values in its list")

    return _CLAUSE.sub(fill, layout)


def _clause(scope: Scope, verb: str, precision: int, value: Any) -> str:
    kind = type(value)
    if verb == "s":
        return _shown(scope, value, 0)
    if verb in ("d", "f", "e") and kind in NUMBERS:
        if verb == "d" or (kind is float and not math.isfinite(value)):
            return to_string(scope, value)
        return format(as_double(value), f".{precision}{verb}")
    if (verb in ("b", "o", "x", "X") and kind in (int, UInt)) or (verb == "b" and kind is bool):
        return format(int(value), verb)
    if verb in ("x", "X") and kind in (str, bytes):
        digits: str = (value.encode() if kind is str else value).hex()
        return digits.upper() if verb == "X" else digits
    message = f"format() cannot write {kind_of(value)} as {quoted('%' + verb)}; %s takes any value"
    if verb.isdigit() or verb == "-":
        raise ExpressionError(
            "CEL's format() has no widths or flags, such as the 02 of %02d; "
            "to pad a number, write (n < 10 ? '0' : '') + string(n)",
            in_format_1=message,
        )
    raise ExpressionError(message)


def _shown(scope: Scope, value: Any, depth: int) -> str:
    kind = type(value)
    if depth > MAX_DEPTH:
        raise too_deep()
    if kind is list:
        text = f"[{', '.join([_shown(scope, item, depth + 1) for item in value])}]"
    elif kind is dict:
        pairs = [
            (_shown(scope, from_key(key), 0), _shown(scope, item, depth + 1)) for key, item in value.items()
        ]
        text = f"{{{', '.join([f'{key}: {item}' for key, item in sorted(pairs)])}}}"
    elif kind is Maybe:
        raise ExpressionError("format() cannot write an optional; end it with orValue(...)")
    else:
        text = "null" if value is None else value.name if kind is Type else to_string(scope, value)
    scope.spend(CALL_STEPS)
    scope.spend_text(len(text))
    return text
