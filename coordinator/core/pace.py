"""Whether a loop with no limit on its passes is still waiting in them, or has begun to spin."""

from msgspec import Struct

MAX_IDLE_PASSES = 1_000


class Pace(Struct, omit_defaults=True):
    """A loop that catches up waits for moments that have passed, but for a new one in each pass."""

    idle: int = 0
    """Passes in a row that took nothing from outside, and waited for no new moment."""
    heard: bool = True
    latest: int | None = None
    previous: int | None = None
    """The latest moments that this pass and the one before it waited for."""

    def note(self, moment: int | None) -> None:
        if moment is None:
            self.heard = True
        else:
            self.latest = moment if self.latest is None else max(self.latest, moment)

    def may_go_on(self) -> bool:
        """Ask once before each pass."""
        self.idle = 0 if self.heard or self.latest not in (None, self.previous) else self.idle + 1
        self.heard, self.latest, self.previous = False, None, self.latest
        return self.idle <= MAX_IDLE_PASSES
