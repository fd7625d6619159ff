"""Lengths of time as people write them: `500ms`, `30s`, `1.5h`, `1h30m`, `2d`."""

import math
import re
from decimal import Decimal

from cellmesh.dsl.faults import described

DAY = 86_400_000
_UNITS = {"d": DAY, "h": 3_600_000, "m": 60_000, "s": 1_000, "ms": 1}
_PART = r"([0-9]{1,15})(?:\.([0-9]{1,9}))? ?(ms|s|m|h|d)"

PATTERN = f"^(?:{_PART} ?){{1,5}}$"
MAX_DAYS = 36_500


def parse_duration(value: object) -> int:
    """Milliseconds. Raises ValueError with the fix."""
    text = value.strip() if isinstance(value, str) else ""
    if type(value) in (int, float) or re.fullmatch(r"[0-9.]+", text):
        number = str(value).strip()[:20].lstrip("-")
        raise ValueError(f"a duration needs a unit: write {number}s for seconds, or use ms, m, h or d")
    if "${{" in text:
        raise ValueError("this duration is fixed, and takes no expression: write one like 30s")
    if not re.fullmatch(PATTERN, text):
        raise ValueError(f"{described(value)} is not a duration: write one like 500ms, 30s, 1h30m or 2d")
    total = 0
    for whole, fraction, unit in re.findall(_PART, text):
        milliseconds, rest = divmod(int(whole + fraction) * _UNITS[unit], 10 ** len(fraction))
        if rest:
            raise ValueError(f"{text} is finer than a millisecond: round it")
        total += milliseconds
    if total > MAX_DAYS * DAY:
        raise ValueError(f"{text} is past the limit of {MAX_DAYS}d")
    return total


def time_left(value: object) -> object:
    """A computed duration, as one that `parse_duration` takes.

    The time until a moment is negative once that has passed, which means no pause. It may also have a
    part of a millisecond, which is rounded up so that the pause does not end early.
    """
    text = value.strip() if isinstance(value, str) else ""
    if text.startswith("-") and re.fullmatch(PATTERN, text[1:]):
        return "0s"
    if re.fullmatch(r"[0-9]{1,12}\.[0-9]{4,9}s", text):
        return f"{math.ceil(Decimal(text[:-1]) * 1000)}ms"
    return value
