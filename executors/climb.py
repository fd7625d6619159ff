"""`climb`: the only loop. It runs a body again and again, each pass on the state of the last."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from cellmesh.dsl.convert import computed
from cellmesh.dsl.expr import Expression, ExpressionError, Template
from cellmesh.dsl.expr.results import bounded
from cellmesh.dsl.model import Budget, Computable, Duration, Graph, Outcomes, Sees
from cellmesh.dsl.pauses import always_pauses
from cellmesh.dsl.values import Json
from cellmesh.executors.gate import Gate
from cellmesh.executors.machine import (
    EXHAUSTED,
    OVER_BUDGET,
    REFUSED,
    Answer,
    Executor,
    Iterate,
    Iteration,
    MachineState,
    Names,
    Next,
    Result,
    Sleep,
    Turn,
    failure,
    passed_up,
)

MAX_ITERATIONS = 100_000
STALLED = "stalled"
IN_A_PASS = Sees(("state", "iteration"))


class ClimbBudget(Budget, frozen=True):
    time: Annotated[Duration | None, Meta(description="Checked between passes.")] = None


class Limits(Struct, frozen=True):
    """The settings that may be computed, as they were when the attempt began."""

    max_iterations: int | None
    target: float | None
    patience: int | None
    every: Duration | None


class ClimbState(MachineState, frozen=True):
    limits: Limits
    began: int
    latest: Json
    best: Json
    score: float | int | None = None
    iterations: int = 0
    verdict: str | None = None
    without_gain: int = 0
    tokens: int = 0
    sleeping: bool = False

    def keeping(self, score: float | None) -> "ClimbState":
        """With the latest state as the best, if it is better. Without a score, any other state is."""
        better = self.latest != self.best if score is None else self.score is None or score > self.score
        kept = replace(self, best=self.latest, score=score) if better or score is None else self
        return replace(kept, without_gain=0 if better else self.without_gain + 1)

    def next_pass(self) -> Next:
        return Next(self, Iterate(self.iterations + 1, endless=self.limits.max_iterations is None))

    def output(self) -> Json:
        return {
            "state": self.best,
            "score": self.score,
            "iterations": self.iterations,
            "verdict": self.verdict,
        }


class Climb(Executor, frozen=True, kw_only=True):
    """Repeat a body until a condition holds or a score reaches its target."""

    body: Annotated[Graph, IN_A_PASS]
    max_iterations: Annotated[int | None, Meta(ge=1, le=MAX_ITERATIONS), Computable()] = None
    state: Template | None = None
    until: Annotated[Expression | None, IN_A_PASS] = None
    score: Annotated[Expression | None, IN_A_PASS] = None
    target: Annotated[float | None, Computable()] = None
    patience: Annotated[int | None, Meta(ge=1, description="Passes in a row with no gain."), Computable()] = (
        None
    )
    every: Annotated[Duration | None, Computable()] = None
    budget: ClimbBudget = ClimbBudget()
    gate: Annotated[Gate | None, IN_A_PASS] = None

    def faults(self) -> Iterator[tuple[str, str]]:
        if self.target is not None and self.score is None:
            yield "target", "`target` needs a `score` to compare with"
        elif self.until is None and self.target is None:
            never = "" if self.max_iterations else "; `until: false` goes on until the run is ended"
            yield "body", f"a climb needs `until`, or `score` with `target`{never}"
        if self.max_iterations is None and not (self.every or always_pauses(self.body)):
            ways = "give it `every`, or put a `delay`, an inbox or an approval on each way through its body"
            yield "max_iterations", f"a climb needs 'max_iterations' unless each pass waits: {ways}"

    def pauses(self) -> bool:
        return always_pauses(self.body)

    def outcomes(self) -> Outcomes:
        return Outcomes(bad=(EXHAUSTED, STALLED, REFUSED))

    def checks(self) -> Gate | None:
        return self.gate

    def spending_limit(self) -> Budget:
        return self.budget

    def sources(self) -> tuple[object, ...]:
        return self.state, self.body

    def arguments(self, given: Json, names: Names) -> Json:
        return None if self.state is None else self.state.render(names)

    def start(self, turn: Turn) -> Next:
        settings = computed(self, lambda: turn.names)
        limits = Limits(settings.max_iterations, settings.target, settings.patience, settings.every)
        return ClimbState(limits, turn.now, turn.arguments, turn.arguments).next_pass()

    def iteration(self, turn: Turn, state: ClimbState, index: int) -> Iteration:
        return Iteration(self.body, {"state": state.latest, "iteration": index})

    def output_so_far(self, state: ClimbState) -> Json:
        return state.output()

    def resume(self, turn: Turn, state: ClimbState, answer: Answer) -> Result | Next:
        if state.sleeping:
            return replace(state, sleeping=False).next_pass()
        state = replace(state, iterations=state.iterations + 1)
        if isinstance(answer, Result):
            if OVER_BUDGET in answer.types:
                return replace(answer, output=state.output(), outcome=EXHAUSTED)
            return passed_up(answer, state.output())
        latest = bounded(answer[0].output, turn.workflow.format)
        state = replace(state, latest=latest, tokens=state.tokens + answer[0].tokens)
        judged = self._judge({**turn.names, "state": state.latest, "iteration": state.iterations}, state)
        if isinstance(judged, Result):
            return judged
        if spent := self._spent(judged, turn):
            return failure(f"the climb used up {spent} before it got there", EXHAUSTED, judged.output())
        if every := state.limits.every:
            return Next(replace(judged, sleeping=True), Sleep(every, after=state.iterations))
        return judged.next_pass()

    def _judge(self, names: Names, state: ClimbState) -> Result | ClimbState:
        """Keep the latest state if the gate lets it through, and say whether the climb ends with it."""
        if self.gate is not None:
            judged = self.gate.weigh(self.gate.effects.render(names), names)
            state = replace(state, verdict=judged.output and judged.output["verdict"])
            if judged.fault:
                return passed_up(judged, state.output())
        score = None if self.score is None else self.score.evaluate(names)
        if self.score is not None and type(score) not in (int, float):
            raise ExpressionError("`score` must give a number")
        state, target, patience = state.keeping(score), state.limits.target, state.limits.patience
        on_target = score is not None and target is not None and score >= target
        if on_target or (self.until is not None and self.until.test(names)):
            return Result(state.output())
        if patience is not None and state.without_gain >= patience:
            return failure(f"the climb gained nothing in {patience} passes", STALLED, state.output())
        return state

    def _spent(self, state: ClimbState, turn: Turn) -> str | None:
        if state.iterations == state.limits.max_iterations:
            return f"its {state.iterations} iterations"
        elapsed = turn.now - state.began + (state.limits.every or 0)
        if self.budget.time is not None and elapsed >= self.budget.time:
            return "its time budget"
        if self.budget.tokens is not None and state.tokens >= self.budget.tokens:
            return "its token budget"
        if self.budget.cost is not None and turn.cost >= self.budget.cost:
            return "its cost budget"
        return None
