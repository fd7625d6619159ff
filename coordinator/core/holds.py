"""Legal holds: which runs must be kept whole, whatever retention or an erasure would do."""

from msgspec import Struct

from cellmesh.coordinator.core.ids import time_of


class Hold(Struct, frozen=True, omit_defaults=True):
    """It goes by a run's id alone, which is all that an auditor can still check of a run that is gone."""

    runs: frozenset[str] = frozenset()
    """If there are none, it covers the runs that started from `since` and before `until`."""
    since: int = 0
    until: int | None = None

    def covers(self, run: str) -> bool:
        if self.runs:
            return run in self.runs
        return self.since <= (started := time_of(run)) and (self.until is None or started < self.until)
