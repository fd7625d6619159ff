"""The values of CEL that JSON lacks. They exist only during an evaluation."""

from collections.abc import Iterator, Mapping
from enum import Enum
from types import NoneType
from typing import Any

from msgspec import Struct

from cellmesh.dsl.expr.errors import ExpressionError, quoted
from cellmesh.dsl.expr.time import Duration, Timestamp

INT_MIN = -(2**63)
INT_MAX = 2**63 - 1
UINT_MAX = 2**64 - 1


class UInt(int):
    __slots__ = ()


class Maybe(Struct, frozen=True, eq=False):
    """An optional. The empty one is `NOTHING`, and is told by identity."""

    value: Any


NOTHING = Maybe(None)


class Unknown(Struct, frozen=True):
    """In a `Partial`, a value that exists and cannot be had."""

    reason: str


class Partial(Mapping[str, Any]):
    """Names or fields, of which some are `Unknown`. To read one, or to test for it, is an error.

    So `||`, `&&`, `all` and `exists` give an answer only if it is the same for any value in that place.
    """

    __slots__ = ("_values",)

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        if type(value := self._values[key]) is Unknown:
            raise ExpressionError(value.reason)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Type(Struct, frozen=True):
    name: str


class BoolKey(Enum):
    """A bool as the key of a map, where Python would take `True` for 1."""

    FALSE = False
    TRUE = True


TYPES: dict[type, Type] = {
    NoneType: Type("null_type"),
    bool: Type("bool"),
    int: Type("int"),
    UInt: Type("uint"),
    float: Type("double"),
    str: Type("string"),
    bytes: Type("bytes"),
    list: Type("list"),
    dict: Type("map"),
    Timestamp: Type("google.protobuf.Timestamp"),
    Duration: Type("google.protobuf.Duration"),
    Maybe: Type("optional_type"),
    Type: Type("type"),
}
TYPE_NAMES = {kind.name: kind for kind in TYPES.values()}
NUMBERS = (int, UInt, float)
ANY = tuple(TYPES)


def kind_of(value: object) -> str:
    """The name of a value's type, as messages give it."""
    kind = TYPES.get(type(value))
    name = kind.name if kind else type(value).__name__
    return name.removeprefix("google.protobuf.").removesuffix("_type").lower()


def checked_int(value: int) -> int:
    if INT_MIN <= value <= INT_MAX:
        return value
    raise ExpressionError("integer overflow: an int has 64 bits; use double() for larger numbers")


def checked_uint(value: int) -> UInt:
    if 0 <= value <= UINT_MAX:
        return UInt(value)
    raise ExpressionError("integer overflow: a uint has 64 bits and is never negative")


def as_double(value: float) -> float:
    try:
        return float(value)
    except OverflowError:
        raise ExpressionError("the integer is too large for a double") from None


def as_bool(value: object, user: str) -> bool:
    if type(value) is bool:
        return value
    raise ExpressionError(f"{user} needs true or false, not {kind_of(value)}")


def as_maybe(value: object, user: str) -> Maybe:
    if type(value) is Maybe:
        return value
    raise ExpressionError(f"{user} needs an optional, such as a.?b, not {kind_of(value)}")


def to_key(value: Any) -> Any:
    """The form in which a map holds, or is asked for, this key."""
    kind = type(value)
    if kind is str or kind in NUMBERS:
        return value
    if kind is bool:
        return BoolKey.TRUE if value else BoolKey.FALSE
    raise ExpressionError(f"a map key is a string, an int, a uint or a bool, not {kind_of(value)}")


def from_key(key: Any) -> Any:
    return key is BoolKey.TRUE if type(key) is BoolKey else key


def shown_key(key: Any) -> str:
    if type(key) is str:
        return quoted(key)
    return "that large" if type(key) is int and abs(key) > UINT_MAX else str(from_key(key)).lower()
