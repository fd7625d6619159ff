"""`join`: the only node that merges alternatives."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from cellmesh.dsl.model import Merge
from cellmesh.executors.machine import Arrivals, Executor, Result, Turn, failure


class Strategy(StrEnum):
    ALL = "all"
    ANY = "any"
    QUORUM = "quorum"


class Rest(StrEnum):
    FINISH = "finish"
    CANCEL = "cancel"


class Join(Executor, frozen=True, kw_only=True):
    """Merge branches: all that were taken, the first one, or the first `count`."""

    strategy: Strategy = Strategy.ALL
    count: Annotated[int, Meta(ge=1)] | None = None
    rest: Annotated[Rest, Meta(description="What becomes of branches that come too late.")] = Rest.FINISH

    def faults(self) -> Iterator[tuple[str, str]]:
        if self.strategy is Strategy.QUORUM and self.count is None:
            yield "strategy", "a quorum needs a `count`"
        if self.strategy is not Strategy.QUORUM and self.count is not None:
            yield "count", "`count` goes with `strategy: quorum`"
        if self.strategy is Strategy.ALL and self.rest is Rest.CANCEL:
            yield "rest", "`strategy: all` waits for every branch, so none is left to cancel"

    def merge(self) -> Merge:
        return Merge(1 if self.strategy is Strategy.ANY else self.count, self.rest is Rest.CANCEL)

    def start(self, turn: Turn) -> Result:
        arrivals = turn.arrivals or Arrivals({}, None)
        needed = self.merge().count or 1
        if len(arrivals.outputs) < needed:
            cause = arrivals.absorbed
            why = f"{cause.node}: {cause.error}" if cause else "the others were not taken"
            return failure(f"{len(arrivals.outputs)} of the {needed} needed branches arrived ({why})")
        if self.strategy is Strategy.ANY:
            return Result(next(iter(arrivals.outputs.values())))
        return Result(arrivals.outputs)
