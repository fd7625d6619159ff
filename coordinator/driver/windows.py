"""How long a mesh keeps what it no longer needs for a live run."""

from typing import Annotated

from msgspec import Meta, Struct

DAY = 24 * 60 * 60 * 1000
SWEEPS_PER_WINDOW = 7

Days = Annotated[float, Meta(gt=0, le=36_500)]


class Retention(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Any cell may sweep, so give them all the same settings."""

    start_key_days: Days = 7
    """From the end of the run."""
    message_id_days: Days = 7
    """From the send, and until the message is taken."""
    finished_run_days: Days | None = None
    """From the end of the run. None keeps runs for ever."""

    @property
    def sweep_every(self) -> float:
        """In milliseconds. Seldom, since a sweep reads a key of every run that waits for a message."""
        shortest = min(self.start_key_days, self.message_id_days, self.finished_run_days or float("inf"))
        return min(shortest / SWEEPS_PER_WINDOW, 1) * DAY
