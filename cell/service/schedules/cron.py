"""The due times of a cron expression in a time zone, as seconds since 1970."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime
from itertools import islice, takewhile

from cronsim import CronSim, CronSimError

from cellmesh.cell.client.errors import Invalid
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.expr.zones import time_zone

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Cron:
    def __init__(self, expression: str, zone: str) -> None:
        """Raises `Invalid`."""
        try:
            self._zone = time_zone(zone)
        except ExpressionError as error:
            raise Invalid(f"timezone: {error}", "timezone") from None
        expression = _NICKNAMES.get(expression.strip().lower(), expression)
        try:
            self._seconds = sorted(CronSim(expression, datetime.now(self._zone)).seconds)
        except CronSimError as error:
            raise Invalid(
                f"cron {expression!r}: {str(error).lower()}. Write MINUTE HOUR DAY MONTH WEEKDAY, "
                "as in '30 9 * * mon-fri'",
                "cron",
            ) from None
        # cronsim follows cron's rule for daylight saving only with five fields, so seconds are added here.
        self._minutes = " ".join(expression.split()[-5:])

    def after(self, moment: int) -> int | None:
        return next(self.following(moment), None)

    def earliest_of_last(self, count: int, first: int, now: int) -> int:
        """Of the due times from `first`, which is one, until `now`. It costs little however many they are."""

        def few_follow(moment: int) -> bool:
            passed = takewhile(lambda due: due <= now, self.following(moment))
            return next(islice(passed, count, None), None) is None

        if few_follow(first - 1):
            return first
        moments = range(first, now + 1)
        return next(self.following(moments[bisect_left(moments, True, key=few_follow)]))

    def following(self, moment: int) -> Iterator[int]:
        """Strictly rising, which cronsim's are not from within an hour that the clocks repeat."""
        for minute in CronSim(self._minutes, datetime.fromtimestamp(moment - 60, self._zone)):
            start = int(minute.timestamp())
            for second in self._seconds:
                if start + second > moment:
                    moment = start + second
                    yield moment
