"""Conversions between types."""

import base64
import math
import re
from typing import Any

from cellmesh.dsl.expr.errors import ExpressionError, quoted
from cellmesh.dsl.expr.functions.table import Table
from cellmesh.dsl.expr.kinds import ANY, NUMBERS, TYPES, UInt, as_double, checked_int, checked_uint
from cellmesh.dsl.expr.limits import SLOW_STEPS, Scope
from cellmesh.dsl.expr.time import SECOND, Duration, Timestamp

TABLE = Table()

_INTEGER = re.compile(r"([+-]?)(?=\d)0*+(\d{0,20})", re.ASCII)
_DOUBLE = re.compile(r"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|(inf|infinity|nan))", re.ASCII | re.I)
_BOOLS = dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True) | dict.fromkeys(
    ("0", "f", "F", "false", "False", "FALSE"), False
)

for _name, _kinds in (
    ("dyn", ANY),
    ("bool", bool),
    ("bytes", bytes),
    ("timestamp", Timestamp),
    ("duration", Duration),
):
    TABLE.add(_name, [_kinds], lambda _, value: value)
TABLE.add("type", [ANY], lambda _, value: TYPES[type(value)])
TABLE.add("int", [(int, UInt)], lambda _, value: checked_int(int(value)))
TABLE.add("int", [str], lambda _, text: checked_int(_parse_integer(text)))
TABLE.add("int", [Timestamp], lambda _, value: value.nanos // SECOND)
TABLE.add("uint", [(int, UInt)], lambda _, value: checked_uint(value))
TABLE.add("uint", [str], lambda _, text: checked_uint(_parse_integer(text)))
TABLE.add("double", [NUMBERS], lambda _, value: as_double(value))
TABLE.add("bytes", [str], lambda _, text: text.encode())
TABLE.add("timestamp", [int], lambda _, seconds: Timestamp(seconds * SECOND))
TABLE.add("base64.encode", [bytes], lambda _, data: base64.b64encode(data).decode())


def _parse_integer(text: str) -> int:
    found = _INTEGER.fullmatch(text)
    if not found:
        raise ExpressionError(f"{quoted(text)} is not an integer of 64 bits")
    return int(f"{found[1]}0{found[2]}")


@TABLE.define("int", float)
def _double_to_int(_: Scope, value: float) -> int:
    if not abs(value) < 2.0**63:
        raise ExpressionError(f"{value} is out of range for an int")
    return int(value)


@TABLE.define("uint", float)
def _double_to_uint(_: Scope, value: float) -> UInt:
    if not 0 <= value < 2.0**64:
        raise ExpressionError(f"{value} is out of range for a uint")
    return UInt(value)


@TABLE.define("double", str)
def _parse_double(_: Scope, text: str) -> float:
    found = _DOUBLE.fullmatch(text)
    if not found or not (found[1] or math.isfinite(float(text))):
        raise ExpressionError(f"{quoted(text)} is not a number that a double can hold")
    return float(text)


@TABLE.define("bool", str)
def _parse_bool(_: Scope, text: str) -> bool:
    if text not in _BOOLS:
        raise ExpressionError(f"{quoted(text)} is neither true nor false")
    return _BOOLS[text]


@TABLE.define("timestamp", str)
def _parse_timestamp(scope: Scope, text: str) -> Timestamp:
    scope.spend(SLOW_STEPS)
    return Timestamp.parse(text)


@TABLE.define("duration", str)
def _parse_duration(scope: Scope, text: str) -> Duration:
    scope.spend(SLOW_STEPS)
    return Duration.parse(text)


@TABLE.define("string", (str, bytes, bool, *NUMBERS, Timestamp, Duration))
def to_string(scope: Scope, value: Any) -> str:
    kind = type(value)
    if kind is bool:
        return "true" if value else "false"
    if kind is bytes:
        try:
            return str(value, "utf-8")
        except UnicodeDecodeError:
            raise ExpressionError("the bytes are not valid UTF-8; use base64.encode()") from None
    if kind is float:
        scope.spend(4)
        text = repr(value).removesuffix(".0")
        return text.replace("nan", "NaN").replace("inf", "Infinity")
    if kind is Timestamp or kind is Duration:
        scope.spend(SLOW_STEPS)
    elif kind is int:
        scope.spend(value.bit_length() // 16)
    return str(value)


@TABLE.define("base64.decode", str)
def _decode(_: Scope, text: str) -> bytes:
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ExpressionError("the text is not valid base64") from None
