"""What the driver tells a cell's telemetry. A cell without any has no observers, and pays nothing."""

from collections.abc import Sequence
from typing import Protocol

from cellmesh.journal.records import Path, Record


class RunObserver(Protocol):
    """Of one run, for as long as one cell drives it."""

    traced: bool
    """Tracing is on, so its attempts are given a `traceparent`."""

    async def resumed(self, fence: int, saved: bytes) -> None:
        """The run has a journal already, and this cell is about to go on with it."""

    def save(self) -> bytes:
        """What it has learnt from the entries so far. A snapshot keeps it for the next `resumed`."""

    def committed(self, records: Sequence[Record], seconds: float) -> None:
        """These are durable now, by a commit that took so long."""

    def traceparent(self, path: Path, attempt: int) -> str:
        """The W3C trace context of an attempt whose intent is durable."""
