"""Timestamps and durations, in whole nanoseconds."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from cellmesh.dsl.expr.errors import ExpressionError, quoted
from cellmesh.dsl.expr.zones import time_zone

SECOND = 10**9
UNITS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND}

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FIRST = -62_135_596_800 * SECOND
_END = 253_402_300_800 * SECOND
_TIMESTAMP = re.compile(
    r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9})\d*)?(Z|[+-]\d\d:[0-5]\d)", re.ASCII | re.IGNORECASE
)
_PART = r"(?=\.?\d)(\d{0,20})(?:\.(\d{0,20}))?(ns|us|µs|ms|s|m|h)"
_DURATION = re.compile(rf"[+-]?(?:0|(?:{_PART}){{1,8}})", re.ASCII)


@dataclass(frozen=True, order=True, slots=True)
class Timestamp:
    nanos: int
    """Since 1970, in UTC."""
    zone: str | None = field(default=None, compare=False, repr=False)
    """Whose offset its text has. Only a schedule's `due` has one, and what is counted from that."""

    def __post_init__(self) -> None:
        if not _FIRST <= self.nanos < _END:
            raise ExpressionError("the timestamp is out of range: years run from 1 to 9999")

    @classmethod
    def from_millis(cls, ms: int) -> "Timestamp":
        return cls(ms * 1_000_000)

    @classmethod
    def parse(cls, text: str) -> "Timestamp":
        refusal = f"{quoted(text)} is not a timestamp; write one like '2030-01-31T09:00:00Z'"
        found = _TIMESTAMP.fullmatch(text)
        if not found:
            raise ExpressionError(refusal)
        try:
            moment = datetime.fromisoformat((found[1] + found[3]).upper())
        except ValueError:
            raise ExpressionError(refusal) from None
        return cls((moment - _EPOCH) // timedelta(seconds=1) * SECOND + int((found[2] or "").ljust(9, "0")))

    @classmethod
    def on_the_clock(cls, local: datetime, zone: str | None, nanos: int = 0) -> "Timestamp":
        """A time that the zone repeats is its first, and one that it skips is later by the gap."""
        moment = local.replace(tzinfo=UTC if zone is None else time_zone(zone), fold=0)
        return cls((moment - _EPOCH) // timedelta(seconds=1) * SECOND + nanos)

    def local(self, zone: str | None = None) -> datetime:
        """To the second."""
        moment = _EPOCH + timedelta(seconds=self.nanos // SECOND)
        try:
            return moment if zone is None else moment.astimezone(time_zone(zone))
        except OverflowError:
            raise ExpressionError("in that time zone the timestamp is outside the years 1 to 9999") from None

    def __str__(self) -> str:
        text = self.local(self.zone).isoformat()
        return f"{text[:19]}{_fraction(self.nanos)}{text[19:].replace('+00:00', 'Z')}"


class Duration(Struct, frozen=True, order=True):
    nanos: int

    def __post_init__(self) -> None:
        if not -(2**63) <= self.nanos < 2**63:
            raise ExpressionError("the duration is out of range: the longest is about 292 years")

    @classmethod
    def parse(cls, text: str) -> "Duration":
        if not _DURATION.fullmatch(text):
            raise ExpressionError(
                f"{quoted(text)} is not a duration; write one like '1h30m', in h, m, s, ms, us or ns"
            )
        nanos = sum(
            int(whole + fraction) * UNITS[unit] // 10 ** len(fraction)
            for whole, fraction, unit in re.findall(_PART, text)
        )
        return cls(-nanos if text[0] == "-" else nanos)

    def __str__(self) -> str:
        return f"{'-' if self.nanos < 0 else ''}{abs(self.nanos) // SECOND}{_fraction(abs(self.nanos))}s"


def _fraction(nanos: int) -> str:
    return f".{nanos % SECOND:09}".rstrip("0").rstrip(".")
