"""Which nodes of a graph have been called on, and when a node's incoming edges let it run."""

from collections.abc import Iterator
from enum import Enum, StrEnum, auto
from itertools import repeat

from msgspec import Struct

from cellmesh.coordinator.core.state import Frame
from cellmesh.dsl.model import OK, Address, Edge, Merge
from cellmesh.executors.machine import Result


class GraphProgress(Frame):
    address: Address
    called: dict[str, bool]
    """Nodes that run or are skipped, whatever their other edges may still bring. True once it is skipped."""
    failed: list[str]


class Closed(Struct, frozen=True, array_like=True):
    """An edge that was not taken."""

    blocked: bool = False
    """By a bad outcome upstream, and not by a choice of branch."""
    absorbed: Result | None = None
    """The failure behind it, where that has not ended the run because a race may still be won."""


DEAD = Closed()
BLOCKED = Closed(blocked=True)
PASSED_OVER = "passed_over"
"""The outcome of the `skipped` entry of a node that a migration has put where the run has been already."""


class How(StrEnum):
    RAN = "ran"
    STOPPED = "stopped"
    SKIPPED = "skipped"
    LOST = "lost"
    """Skipped because its race was won."""
    PASSED_OVER = "passed_over"


class Exit(Struct, frozen=True, gc=False, array_like=True):
    """How a node was left. A migration works out from these how the pass stands in another graph."""

    how: How = How.RAN
    outcome: str = OK
    bad: bool = False
    untaken: tuple[int, ...] = ()
    """Places among the node's outgoing edges."""
    closed: Closed = DEAD

    def edges(self, outgoing: tuple[Edge, ...]) -> Iterator[tuple[Edge, Closed | None]]:
        """None for an edge that is taken."""
        if not self.untaken:
            return zip(outgoing, repeat(None))
        untaken = set(self.untaken)
        # Two edges from one node to a merge are alternatives: the one not taken must not block the other.
        reached = {edge.target for at, edge in enumerate(outgoing) if at not in untaken}
        return (
            (edge, None if at not in untaken else DEAD if edge.target in reached else self.closed)
            for at, edge in enumerate(outgoing)
        )


class Call(Enum):
    WAIT = auto()
    RUN = auto()
    SKIP = auto()


class Tally(Struct, gc=False):
    undecided: int
    taken: dict[str, None] = {}
    closed: Closed | None = None
    """The gravest of the edges that were not taken."""

    def count(self, source: str, closed: Closed | None, merge: Merge | None) -> Call:
        self.undecided -= 1
        if closed is None:
            self.taken[source] = None
        elif self.closed is None or _gravity(closed) > _gravity(self.closed):
            self.closed = closed
        needed = None if merge is None else merge.count
        if needed is not None:
            out_of_reach = len(self.taken) + self.undecided < needed
            something_ran = self.taken or (self.closed and self.closed.absorbed)
            if len(self.taken) >= needed or (out_of_reach and something_ran):
                return Call.RUN
        # Even a skip waits for every edge: a late one may be blocked, and that must reach the joins below.
        if self.undecided:
            return Call.WAIT
        if self.closed is None:
            return Call.RUN
        merges_all = merge is not None and needed is None
        return Call.RUN if merges_all and self.taken and not self.closed.blocked else Call.SKIP


def _gravity(closed: Closed) -> int:
    return closed.blocked + (closed.absorbed is not None)
