"""When a `delay` or a `timeout` is over: after a duration or at a timestamp, written or computed."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from cellmesh.dsl.durations import DAY, MAX_DAYS, parse_duration, time_left
from cellmesh.dsl.expr import ExpressionError, Template, Timestamp
from cellmesh.dsl.model import Time

_DATE = re.compile(r"[0-9]{4}-[0-9]")
_CALENDAR = re.compile(r"[0-9]+ ?(?:M|mo|months?|y|years?)")
_BARE = re.compile(r"(?:input|nodes|vars|state|item|now|timestamp|duration)\b")


class Deadline(Struct, frozen=True, array_like=True):
    at: int
    """Milliseconds since 1970."""
    left: int
    """Milliseconds from when it was worked out. Negative if it had passed."""
    fixed: bool
    """It is a moment, which does not move if the work begins later."""

    def __str__(self) -> str:
        if self.fixed:
            return f"by its deadline of {Timestamp.from_millis(self.at)}"
        return f"within its timeout of {self.left / 1000:g} s"


def parse_time(value: object) -> int | Timestamp:
    """Raises ValueError with the fix."""
    if not (isinstance(value, str) and _DATE.match(value := value.strip())):
        if isinstance(value, str) and _CALENDAR.fullmatch(value):
            raise ValueError("months and years differ in length: write ${{ now.addMonths(N, 'ZONE') }}")
        if isinstance(value, str) and _BARE.match(value):
            raise ValueError("an expression goes inside ${{ }} here")
        return parse_duration(value)
    try:
        return Timestamp.parse(value)
    except ExpressionError as error:
        raise ValueError(str(error)) from None


def deadline(key: str, setting: Time, now: int, names: Callable[[], Mapping[str, Any]]) -> Deadline:
    """Raises `ExpressionError`."""
    try:
        time = _computed(setting.render(names())) if isinstance(setting, Template) else setting
    except (ExpressionError, ValueError) as error:
        raise ExpressionError(f"{key!r} cannot be worked out: {error}") from None
    at = -(-time.nanos // 1_000_000) if isinstance(time, Timestamp) else now + time
    if at - now > MAX_DAYS * DAY:
        raise ExpressionError(f"{key!r} is {time}, which is past the limit of {MAX_DAYS}d from now")
    return Deadline(at, at - now, isinstance(time, Timestamp) or at <= now)


def _computed(value: object) -> int | Timestamp:
    if isinstance(value, str) and value.startswith("-") and time_left(value[1:]) != "0s":
        return -parse_duration(time_left(value[1:]))
    if isinstance(value, str | int | float):
        return parse_time(time_left(value))
    kind = "null" if value is None else "a list" if isinstance(value, list) else "a map"
    raise ValueError(f"its expression gives {kind}, and must give a duration or a timestamp")
