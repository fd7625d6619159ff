"""`climb`: the only loop. It runs a body again and again, each pass on the state of the last."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

from cellmesh.dsl.convert import computed
from cellmesh.dsl.expr import Expression, ExpressionError, Template
from cellmesh.dsl.model import Computable, Duration, Graph, Outcomes, Sees
from cellmesh.dsl.values import Json, plain
from cellmesh.executors.gate import Gate
from cellmesh.executors.machine import (
    REFUSED,
    Executor,
    Machine,
    Names,
    Pass,
    Passes,
    Result,
    Sleep,
    Stopped,
    Turn,
    failure,
    passed_up,
)

MAX_ITERATIONS = 100_000
EXHAUSTED = "exhausted"
STALLED = "stalled"
IN_A_PASS = Sees(("state", "iteration"))


class Budget(Struct, frozen=True):
    """Checked between passes."""

    time: Duration | None = None
    tokens: Annotated[int, Meta(ge=1)] | None = None


@dataclass(slots=True)
class _Best:
    state: Json
    score: float | None = None
    iterations: int = 0
    verdict: str | None = None
    passes_since: int = 0

    def offer(self, state: Json, score: float | None) -> None:
        better = state != self.state if score is None else self.score is None or score > self.score
        self.passes_since = 0 if better else self.passes_since + 1
        if better or score is None:
            self.state, self.score = state, score

    def output(self) -> Json:
        return {
            "state": self.state,
            "score": self.score,
            "iterations": self.iterations,
            "verdict": self.verdict,
        }


class Climb(Executor, frozen=True, kw_only=True):
    """Repeat a body until a condition holds or a score reaches its target."""

    body: Annotated[Graph, IN_A_PASS]
    max_iterations: Annotated[int, Meta(ge=1, le=MAX_ITERATIONS), Computable()]
    state: Template | None = None
    until: Annotated[Expression | None, IN_A_PASS] = None
    score: Annotated[Expression | None, IN_A_PASS] = None
    target: Annotated[float | None, Computable()] = None
    patience: Annotated[int | None, Meta(ge=1, description="Passes in a row with no gain."), Computable()] = (
        None
    )
    every: Annotated[Duration | None, Computable()] = None
    budget: Budget = Budget()
    gate: Annotated[Gate | None, IN_A_PASS] = None

    def faults(self) -> Iterator[tuple[str, str]]:
        if self.target is not None and self.score is None:
            yield "target", "`target` needs a `score` to compare with"
        elif self.until is None and self.target is None:
            yield "body", "a climb needs `until`, or `score` with `target`"

    def outcomes(self) -> Outcomes:
        return Outcomes(bad=(EXHAUSTED, STALLED, REFUSED))

    def checks(self) -> Gate | None:
        return self.gate

    def sources(self) -> tuple[object, ...]:
        return self.state, self.body

    def arguments(self, given: Json, names: Names) -> Json:
        return None if self.state is None else self.state.render(names)

    def run(self, turn: Turn) -> Machine:
        best = _Best(turn.arguments)
        try:
            return (yield from computed(self, lambda: turn.names)._climb(turn, best))
        except Stopped:
            return Result(best.output())

    def _climb(self, turn: Turn, best: _Best) -> Machine:
        state, began, tokens = best.state, turn.now, 0
        for iteration in range(1, self.max_iterations + 1):
            results = yield Passes([Pass(iteration, self.body, {"state": state, "iteration": iteration})])
            best.iterations = iteration
            if isinstance(results, Result):
                return passed_up(results, best.output())
            state, tokens = plain(results[0].output), tokens + results[0].tokens
            if ending := self._judge({**turn.names, "state": state, "iteration": iteration}, best):
                return ending
            if spent := self._spent(iteration, turn.now - began + (self.every or 0), tokens):
                break
            if self.every:
                yield Sleep(self.every, after=iteration)
        return failure(f"the climb used up {spent} before it got there", EXHAUSTED, best.output())

    def _judge(self, names: Names, best: _Best) -> Result | None:
        """Keep the pass if the gate lets it through, and say whether the climb ends with it."""
        if self.gate is not None:
            judged = self.gate.judge(self.gate.effects.render(names))
            best.verdict = judged.output and judged.output["verdict"]
            if judged.fault:
                return passed_up(judged, best.output())
        score = None if self.score is None else self.score.evaluate(names)
        if self.score is not None and type(score) not in (int, float):
            raise ExpressionError("`score` must give a number")
        best.offer(names["state"], score)
        on_target = score is not None and self.target is not None and score >= self.target
        if on_target or (self.until is not None and self.until.test(names)):
            return Result(best.output())
        if self.patience is not None and best.passes_since >= self.patience:
            return failure(f"the climb gained nothing in {self.patience} passes", STALLED, best.output())
        return None

    def _spent(self, iterations: int, time: int, tokens: int) -> str | None:
        if iterations == self.max_iterations:
            return f"its {iterations} iterations"
        if self.budget.time is not None and time >= self.budget.time:
            return "its time budget"
        if self.budget.tokens is not None and tokens >= self.budget.tokens:
            return "its token budget"
        return None
