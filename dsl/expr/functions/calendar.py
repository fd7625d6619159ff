"""The parts of a timestamp or a duration."""

from collections.abc import Callable
from datetime import datetime
from functools import partial

from cellmesh.dsl.expr.functions.table import Table
from cellmesh.dsl.expr.limits import SLOW_STEPS, Scope
from cellmesh.dsl.expr.operators import quotient
from cellmesh.dsl.expr.time import SECOND, UNITS, Duration, Timestamp

TABLE = Table()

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
