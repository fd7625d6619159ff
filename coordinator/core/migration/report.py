"""What a migration does to a run, and why it may not. No sentence holds any of the run's data."""

from cellmesh.executors.machine import Declined

MAX_LISTED = 100


class Report:
    """Each sentence is kept once. No change has a time or a count, so that the items of a `parallel` and the
    runs of a bulk migration give the same ones, among which a rare one stands out."""

    def __init__(self) -> None:
        self._changes: dict[str, None] = {}
        self._refusals: dict[str, None] = {}

    def note(self, change: str) -> None:
        self._changes[change] = None

    def refuse(self, reason: str) -> None:
        self._refusals[reason] = None

    def check(self) -> None:
        if self._refusals:
            raise Forbidden(_listed(self._refusals))

    @property
    def changes(self) -> tuple[str, ...]:
        return _listed(self._changes)


class Forbidden(Declined):
    """The run may not move to this document as it stands."""

    def __init__(self, reasons: tuple[str, ...]) -> None:
        super().__init__(". ".join(reasons))
        self.reasons = reasons


def _listed(sentences: dict[str, None]) -> tuple[str, ...]:
    more = [f"and {len(sentences) - MAX_LISTED:,} more"] if len(sentences) > MAX_LISTED else []
    return (*list(sentences)[:MAX_LISTED], *more)
