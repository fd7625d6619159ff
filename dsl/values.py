"""JSON values: the only data that crosses a step, so that it is the same before and after a resume."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeAlias

import msgspec

from cellmesh.dsl.formats import Format

Json: TypeAlias = Any

MAX_BYTES = 16 * 1024 * 1024
"""Of what comes into a run: an input, a message or the result of an effect."""
MAX_COMPUTED_BYTES = 64 * 1024 * 1024
"""Of what a run makes of those, such as the results of a fan-out together.

Journalling one takes about nine times its size, which must fit the 1 GiB that the Helm chart gives a cell.
"""
MAX_DEPTH = 128
MAX_INT_BITS = 4096
DOUBLE_DIGITS = 15
"""A decimal of up to this many digits comes back from a double as it was written."""
MAX_EXACT_CENTS = 2.0**46
"""From here on doubles are over a hundredth apart."""
LOSES_DIGITS = "has more digits than a double holds: round it, or put it in quotes for a Decimal"

_ONE_LINE = re.compile(r"[^\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]*")


class NotJson(ValueError):
    """A value that JSON cannot carry, or that is past a limit."""


def plain(value: object, simpler: Callable[[Any], object] | None = None) -> Json:
    """Copy `value` as exact JSON types. Tuples become lists; what would not survive a resume is refused.

    `simpler` gives a replacement for a value of another type, or that same value if it has none. With it,
    keys that are not text are written as text.
    """
    if value is None or (type(value) is int and value.bit_length() <= MAX_INT_BITS):
        return value
    if type(value) is str and value.isascii() and len(value) < MAX_BYTES - 2:
        return value
    return _Copier(simpler).copy(value, 0)


def computed_limit(format: Format) -> int:
    return MAX_BYTES if format == 1 else MAX_COMPUTED_BYTES


def encode(value: Json, limit: int = MAX_BYTES) -> bytes:
    """The stored form of a value that is already plain."""
    data = msgspec.json.encode(value)
    if len(data) > limit:
        raise NotJson(f"the value is {len(data):,} bytes as JSON, past the limit of {limit:,}")
    return data


def decode(data: bytes | str, number: Callable[[str], float] | None = None) -> Json:
    """`number` is `double` or `checked_double`, for JSON that another program wrote."""
    try:
        return msgspec.json.Decoder(float_hook=number).decode(data) if number else msgspec.json.decode(data)
    except (ValueError, RecursionError) as error:
        if isinstance(error.__cause__, NotJson):
            raise NotJson(f"refused: {error.__cause__}") from None
        raise NotJson(f"not valid JSON: {error}") from None


def is_exact(number: float) -> bool:
    """Whether it stands for an amount that a double holds whole, so that a `Decimal` may be made of it."""
    return abs(number) < MAX_EXACT_CENTS and float(f"{number:.{DOUBLE_DIGITS}g}") == number


def double(text: str) -> float:
    """A JSON or YAML number with a fraction or an exponent. One that is rounded does not pass for exact."""
    number = float(text)
    if not math.isfinite(number):
        raise NotJson("a number is too large")
    if len(text) <= DOUBLE_DIGITS or not number or not is_exact(number) or _is_printed(text, number):
        return number
    return math.nextafter(number, math.inf if Decimal(text) > Decimal(repr(number)) else -math.inf)


def checked_double(text: str) -> float:
    """As `double`, for a sender who can be told that an amount would lose its cents. Raises `NotJson`."""
    number = double(text)
    if abs(number) >= MAX_EXACT_CENTS and "e" not in text.lower() and not _is_printed(text, number):
        raise NotJson(f"the number {text[:40]} {LOSES_DIGITS}")
    return number


def _is_printed(text: str, number: float) -> bool:
    """C and others print a double to any length, so that 0.10000000000000001 is their 0.1."""
    digits = _digits(text)
    return digits in (_digits(repr(number)), _digits(f"{number:.{max(len(digits), DOUBLE_DIGITS)}g}"))


def _digits(number: str) -> str:
    return number.lower().partition("e")[0].replace(".", "").strip("+-0")


def is_one_line(text: str) -> bool:
    """For keys and labels. Unlike `str.isprintable`, it lets ideographic spaces and joiners pass."""
    return _ONE_LINE.fullmatch(text) is not None


class _Copier:
    """Counts as it copies, so that a value which shares its parts many times over is refused early."""

    def __init__(self, simpler: Callable[[Any], object] | None) -> None:
        self.simpler = simpler
        self.size = 0
        self.trail: list[object] = []

    def copy(self, value: object, depth: int) -> Json:
        self.size += 2
        if self.size > MAX_BYTES:
            raise NotJson(f"the value is past the limit of {MAX_BYTES:,} bytes as JSON")
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, int):
            if value.bit_length() > MAX_INT_BITS:
                raise self.refuse(f"an integer of more than {MAX_INT_BITS} bits")
            return int(value)
        if isinstance(value, float):
            if not math.isfinite(value):
                raise self.refuse("NaN" if math.isnan(value) else "infinity")
            return float(value)
        return self.compound(value, depth)

    def compound(self, value: object, depth: int) -> Json:
        if depth >= MAX_DEPTH:
            raise NotJson(f"the value is nested more than {MAX_DEPTH} deep, or contains itself")
        if isinstance(value, dict):
            copied = {self.key(key, depth): self.child(key, item, depth) for key, item in value.items()}
            if len(copied) < len(value):
                raise self.refuse("a map with two keys that are the same as text")
            return copied
        if isinstance(value, list | tuple):
            return [self.child(index, item, depth) for index, item in enumerate(value)]
        if self.simpler is not None and (other := self.simpler(value)) is not value:
            return self.copy(other, depth + (not isinstance(other, dict | list)))
        raise self.refuse(f"a {type(value).__name__}")

    def child(self, place: object, value: object, depth: int) -> Json:
        self.trail.append(place)
        copied = self.copy(value, depth + 1)
        self.trail.pop()
        return copied

    def key(self, key: object, depth: int) -> str:
        if isinstance(key, str):
            return self.text(key)
        if self.simpler is None or isinstance(written := self.copy(key, depth + 1), dict | list):
            raise self.refuse(f"a map with a key of type {type(key).__name__}")
        return written if isinstance(written, str) else encode(written).decode()

    def text(self, value: str) -> str:
        self.size += len(value)
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise self.refuse("text with a lone surrogate") from None
        return value if type(value) is str else str.__str__(value)

    def refuse(self, what: str) -> NotJson:
        place = "".join(f"[{part!r}]" for part in self.trail)
        return NotJson(f"{what}{f' at {place}' if place else ''} is not a JSON value")
