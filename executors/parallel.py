"""`parallel`: fan out to edges, or run a body for each item of a list."""

import re
from collections.abc import Iterator
from typing import Annotated, ClassVar, cast

from msgspec import Meta

from cellmesh.dsl.convert import computed
from cellmesh.dsl.expr import Expression, ExpressionError, Template
from cellmesh.dsl.model import Computable, Concurrent, Graph, Outcomes, Sees
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import (
    REFUSED,
    Answer,
    Executor,
    Iterate,
    Iteration,
    Names,
    Next,
    Result,
    Turn,
    described,
    passed_up,
)

MAX_ITEMS = 100_000
MAX_CONCURRENCY = 10_000

_BARE_READ = re.compile(r"(?:input|nodes|vars|errors|item|state)[.\[]")
"""YAML reads `over: [input.a]` as a list of text, which is never what its author meant."""


class Parallel(Executor, frozen=True, kw_only=True):
    """Alone, start every outgoing edge. With `over` and `body`, run the body once for each item."""

    takes_items: ClassVar[bool] = True

    over: Expression | Template | None = None
    body: Annotated[Graph | None, Sees(("item", "index")), Concurrent()] = None
    max_concurrency: Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY), Computable()] = MAX_CONCURRENCY
    tolerate: Annotated[int, Meta(ge=0, description="How many items may fail."), Computable()] = 0

    def faults(self) -> Iterator[tuple[str, str]]:
        if (self.over is None) != (self.body is None):
            yield "over" if self.body is None else "body", "`over` and `body` go together"
        elif isinstance(self.over, Template):
            if not isinstance(items := self.over.source, list):
                yield "over", "`over` must be a list, or an expression that gives one"
            elif any(isinstance(item, str) and _BARE_READ.match(item) for item in items):
                yield (
                    "over",
                    "these items would be text: put the whole list in quotes to make it an expression",
                )
        elif self.over is None and (self.tolerate or self.max_concurrency != MAX_CONCURRENCY):
            key = "tolerate" if self.tolerate else "max_concurrency"
            yield key, f"`{key}` applies to the items of `over`, and this node has none"

    def outcomes(self) -> Outcomes:
        return Outcomes(bad=() if self.body is None else (REFUSED,))

    def arguments(self, given: Json, names: Names) -> Json:
        if isinstance(self.over, Expression):
            items = self.over.evaluate(names)
        else:
            items = [] if self.over is None else self.over.render(names)
        if not isinstance(items, list):
            raise ExpressionError("`over` must give a list")
        if len(items) > MAX_ITEMS:
            raise ExpressionError(f"`over` gives {len(items):,} items, past the limit of {MAX_ITEMS:,}")
        return items

    def start(self, turn: Turn) -> Result | Next:
        if self.body is None:
            return Result([])
        limits = computed(self, lambda: turn.names)
        return Next(None, Iterate(0, len(turn.arguments), limits.max_concurrency, limits.tolerate))

    def iteration(self, turn: Turn, state: None, index: int) -> Iteration:
        return Iteration(cast(Graph, self.body), {"item": turn.arguments[index], "index": index})

    def resume(self, turn: Turn, state: None, answer: Answer) -> Result:
        if isinstance(answer, Result):
            return passed_up(answer)
        failed = [
            {"index": index, **described(result)} for index, result in enumerate(answer) if result.fault
        ]
        outputs = [None if result.fault else result.output for result in answer]
        return Result(outputs, tolerated=failed if self.tolerate else None)
