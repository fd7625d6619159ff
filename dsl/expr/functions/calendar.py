"""The parts of a timestamp or a duration, and arithmetic on the calendar of a time zone."""

import re
from calendar import monthrange
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from cellmesh.dsl.expr.errors import ExpressionError, quoted
from cellmesh.dsl.expr.functions.table import Table
from cellmesh.dsl.expr.limits import SLOW_STEPS, Scope
from cellmesh.dsl.expr.operators import quotient
from cellmesh.dsl.expr.time import SECOND, UNITS, Duration, Timestamp

TABLE = Table()

_LOCAL = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?)?", re.ASCII)
_PARTS: dict[str, Callable[[datetime], int]] = {
    ".getFullYear": lambda local: local.year,
    ".getMonth": lambda local: local.month - 1,
    ".getDate": lambda local: local.day,
    ".getDayOfMonth": lambda local: local.day - 1,
    ".getDayOfWeek": lambda local: local.isoweekday() % 7,
    ".getDayOfYear": lambda local: local.timetuple().tm_yday - 1,
    ".getHours": lambda local: local.hour,
    ".getMinutes": lambda local: local.minute,
    ".getSeconds": lambda local: local.second,
}


def _part(read: Callable[[datetime], int], scope: Scope, moment: Timestamp, zone: str | None = None) -> int:
    scope.spend(SLOW_STEPS)
    return read(moment.local(zone))


def _whole(unit: str, _: Scope, span: Duration) -> int:
    return quotient(span.nanos, UNITS[unit])


for _name, _read in _PARTS.items():
    TABLE.add(_name, [Timestamp], partial(_part, _read))
    TABLE.add(_name, [Timestamp, str], partial(_part, _read))
for _name, _unit in ((".getHours", "h"), (".getMinutes", "m"), (".getSeconds", "s")):
    TABLE.add(_name, [Duration], partial(_whole, _unit))


@TABLE.define(".getMilliseconds", Timestamp)
@TABLE.define(".getMilliseconds", Timestamp, str)
def _timestamp_millis(scope: Scope, moment: Timestamp, zone: str | None = None) -> int:
    return _part(lambda _: moment.nanos % SECOND // UNITS["ms"], scope, moment, zone)


@TABLE.define(".getMilliseconds", Duration)
def _duration_millis(scope: Scope, span: Duration) -> int:
    return _whole("ms", scope, span) - 1000 * _whole("s", scope, span)


def _days_later(local: datetime, days: int) -> datetime:
    return local + timedelta(days=days)


def _months_later(local: datetime, months: int) -> datetime:
    """A day that the month lacks becomes its last."""
    year, month = divmod(local.year * 12 + local.month - 1 + months, 12)
    first = local.replace(year, month + 1, 1)
    return first.replace(day=min(local.day, monthrange(year, month + 1)[1]))


def _moved(
    move: Callable[[datetime, int], datetime],
    scope: Scope,
    moment: Timestamp,
    count: int,
    zone: str | None = None,
) -> Timestamp:
    scope.spend(SLOW_STEPS)
    zone = moment.zone if zone is None else zone
    local = moment.local(zone)
    try:
        moved = move(local, count)
    except (OverflowError, ValueError):
        raise ExpressionError("the timestamp is out of range: years run from 1 to 9999") from None
    if not count:
        return moment
    return Timestamp(Timestamp.on_the_clock(moved, zone, moment.nanos % SECOND).nanos, moment.zone)


for _name, _move in ((".addDays", _days_later), (".addMonths", _months_later)):
    TABLE.add(_name, [Timestamp, int], partial(_moved, _move))
    TABLE.add(_name, [Timestamp, int, str], partial(_moved, _move))


@TABLE.define("timestamp", str, str)
def _local_timestamp(scope: Scope, text: str, zone: str) -> Timestamp:
    scope.spend(SLOW_STEPS)
    try:
        local = datetime.fromisoformat(text if _LOCAL.fullmatch(text) else "")
    except ValueError:
        raise ExpressionError(
            f"{quoted(text)} is not a local date or time; with a zone, write one like '2030-01-31' or "
            "'2030-01-31T09:00'"
        ) from None
    return Timestamp.on_the_clock(local, zone)
