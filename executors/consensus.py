"""`consensus`: settle on one of several answers. The order in which they came never matters."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Annotated, cast

from msgspec import Meta, Struct
from msgspec.structs import replace

from cellmesh.dsl.convert import computed
from cellmesh.dsl.expr import Expression, ExpressionError, Template
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import Budget, Computable, Concurrent, Node, OfType, Outcomes, Sees
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.agent import Agent
from cellmesh.executors.agent_calls import CallChecks
from cellmesh.executors.conversation import as_text
from cellmesh.executors.machine import (
    EXHAUSTED,
    OVER_BUDGET,
    REFUSED,
    Answer,
    Captured,
    Executor,
    Iterate,
    Iteration,
    MachineState,
    Names,
    Next,
    Result,
    Turn,
    failure,
    passed_up,
)

NO_CONSENSUS = "no_consensus"
MAX_ANSWERS = 10_000
DIGITS = 12

Voter = str | int
"""An agent's name, or a place in a list of answers."""


class Method(StrEnum):
    MAJORITY = "majority"
    UNANIMOUS = "unanimous"
    WEIGHTED = "weighted"
    MEDIAN = "median"


class Tie(Struct, frozen=True):
    """What the judge is asked to settle."""

    answers: list[tuple[Voter, Json]]
    tied: list[Json]
    names: Captured
    """For `key`, which reads the judge's answer as it read the others."""


class ConsensusState(MachineState, frozen=True):
    weights: dict[str, float]
    threshold: float | None
    """Both as they were computed when the attempt began."""
    tie: Tie | None = None


class Consensus(Executor, frozen=True, kw_only=True):
    """Find the answer that enough voters give."""

    answers: Annotated[Template | None, Meta(description="A list, or a map by agent.")] = None
    agents: dict[str, Annotated[Node, OfType("agent"), Concurrent()]] = {}
    method: Method = Method.MAJORITY
    weights: Annotated[dict[str, Annotated[float, Meta(ge=0, le=1e9)]], Computable()] = {}
    key: Annotated[Expression | None, Sees(("answer",))] = None
    threshold: Annotated[
        float | None, Meta(gt=0, le=1, description="The share that must agree."), Computable()
    ] = None
    judge: Annotated[Node | None, OfType("agent"), Sees(("answers",))] = None
    budget: Budget = Budget()

    def faults(self) -> Iterator[tuple[str, str]]:
        if (self.answers is None) == (not self.agents):
            yield "answers", "a consensus needs exactly one of `answers` and `agents`"
        if bool(self.weights) != (self.method is Method.WEIGHTED):
            yield "weights" if self.weights else "method", "`weights` and `method: weighted` go together"
        if self.method in (Method.UNANIMOUS, Method.MEDIAN) and (self.judge or self.threshold):
            key = "judge" if self.judge else "threshold"
            yield key, f"`{key}` goes with the methods `majority` and `weighted`"

    def outcomes(self) -> Outcomes:
        return Outcomes(
            bad=(NO_CONSENSUS, REFUSED, EXHAUSTED) if self.agents or self.judge else (NO_CONSENSUS,)
        )

    def checks(self) -> CallChecks | None:
        inner = (node.settings.checks() for node in (*self.agents.values(), self.judge) if node is not None)
        nodes = tuple(node for each in inner if isinstance(each, CallChecks) for node in each.nodes)
        return CallChecks(nodes=nodes) if nodes else None

    def spending_limit(self) -> Budget:
        return self.budget

    def arguments(self, given: Json, names: Names) -> Json:
        answers = {} if self.answers is None else self.answers.render(names)
        if not isinstance(answers, list | dict) or len(answers) > MAX_ANSWERS:
            raise ExpressionError(f"`answers` must be a list or a map of up to {MAX_ANSWERS:,} answers")
        return answers

    def start(self, turn: Turn) -> Result | Next:
        settings = computed(self, lambda: turn.names)
        state, given, asked = (
            ConsensusState(settings.weights, settings.threshold),
            turn.arguments,
            len(self.agents),
        )
        if asked:
            return Next(state, Iterate(0, asked, at_once=asked, tolerate=asked - 1))
        return self._settle(
            turn, state, dict(enumerate(given)) if isinstance(given, list) else given, turn.names
        )

    def iteration(self, turn: Turn, state: ConsensusState, index: int) -> Iteration:
        if state.tie is None:
            return Iteration(list(self.agents.values())[index], {})
        return Iteration(cast(Node, self.judge), {"answers": state.tie.tied})

    def resume(self, turn: Turn, state: ConsensusState, answer: Answer) -> Result | Next:
        if isinstance(answer, Result):
            return replace(answer, outcome=EXHAUSTED) if OVER_BUDGET in answer.types else passed_up(answer)
        if state.tie is None:
            return self._count(turn, state, dict(zip(self.agents, answer, strict=True)))
        names, ruling = state.tie.names.names, _said(turn, cast(Node, self.judge), answer[0])
        moved = self._settle(
            turn, state, dict(state.tie.answers), names, self._key(turn, "judge", ruling, names)
        )
        why = f"the judge's answer, {quoted(as_text(ruling))}, is none of the tied `answers`"
        if isinstance(ruling, str) and not all(isinstance(each, str) for each in state.tie.tied):
            why += ": it is text, so give the judge an `output_schema`"
        return _explained(turn, moved, why)

    def _count(self, turn: Turn, state: ConsensusState, results: dict[str, Result]) -> Result | Next:
        answers: dict[Voter, Json] = {
            name: _said(turn, self.agents[name], result) for name, result in results.items()
        }
        moved = self._settle(turn, state, answers, turn.names)
        failed = {name: result for name, result in results.items() if result.fault}
        if not failed or not isinstance(moved, Result) or moved.outcome != NO_CONSENSUS:
            return moved
        if unheard := next((each for each in failed.values() if OVER_BUDGET in each.types), None):
            return replace(unheard, output=moved.output, tokens=0)
        name, first = next(iter(failed.items()))
        why = f"{len(failed)} of {len(results)} agents failed, such as {quoted(name)}: {first.error}"
        return _explained(turn, moved, why)

    def _settle(
        self,
        turn: Turn,
        state: ConsensusState,
        answers: dict[Voter, Json],
        names: Names,
        ruling: str | None = None,
    ) -> Result | Next:
        """`ruling` is the key of the judge's answer, once it has given one."""
        if strangers := [name for name in state.weights if name not in map(str, answers)]:
            return failure(f"`weights` names {strangers[0]!r}, who is not among the voters")
        keys = {
            voter: self._key(turn, voter, answer, names)
            for voter, answer in answers.items()
            if answer is not None
        }
        if not keys:
            return failure("nobody answered", NO_CONSENSUS, _output(None, 0.0, list(answers)))
        total = _weight(state, answers) or 1
        turnout = round(_weight(state, keys) / total, DIGITS)
        has_quorum = turnout > 0.5 or state.threshold is not None or turn.workflow.format == 1
        if self.method is Method.MEDIAN:
            if has_quorum:
                return _median(answers, keys)
            return failure(f"only {turnout:.0%} answered", NO_CONSENSUS, _output(None, 0.0, list(answers)))
        camps: dict[str, list[Voter]] = defaultdict(list)
        for voter in sorted(keys):
            camps[keys[voter]].append(voter)
        shares = {key: round(_weight(state, voters) / total, DIGITS) for key, voters in camps.items()}
        support = max(shares.values())
        leaders = sorted(key for key, share in shares.items() if share == support)
        winner = leaders[0] if len(leaders) == 1 and self._enough(support, state.threshold) else None
        if ruling is not None:
            winner = ruling if ruling in leaders else None
        elif len(leaders) > 1 and self.judge and has_quorum and support >= (state.threshold or 0):
            tie = Tie(list(answers.items()), [answers[camps[key][0]] for key in leaders], Captured(names))
            return Next(replace(state, tie=tie), Iterate(len(self.agents)))
        if winner is None:
            why = "is tied" if len(leaders) > 1 else "is not enough"
            output = _output(None, support, list(answers))
            return failure(f"the best support, {support:.0%}, {why}", NO_CONSENSUS, output)
        dissent = [voter for voter in answers if keys.get(voter) != winner]
        return Result(_output(answers[camps[winner][0]], support, dissent))

    def _key(self, turn: Turn, voter: Voter, answer: Json, names: Names) -> str:
        """Equal values give equal text, whatever the order of their keys and whether 1 is written 1.0."""
        try:
            value = answer if self.key is None else self.key.evaluate({**names, "answer": answer})
        except ExpressionError as error:
            if turn.workflow.format > 1:
                error.args = (f"`key` cannot read the answer of {quoted(str(voter))}: {error}",)
            raise
        return json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)

    def _enough(self, support: float, threshold: float | None) -> bool:
        if self.method is Method.UNANIMOUS:
            return support == 1
        return support > 0.5 if threshold is None else support >= threshold


def _weight(state: ConsensusState, voters: Iterable[Voter]) -> float:
    return math.fsum(state.weights.get(str(voter), 1) for voter in voters)


def _explained(turn: Turn, moved: Result | Next, why: str) -> Result | Next:
    """Replay compares messages, so a run of format 1 keeps the short one."""
    if isinstance(moved, Result) and moved.outcome == NO_CONSENSUS and turn.workflow.format > 1:
        return replace(moved, error=f"{moved.error}; {why}")
    return moved


def _said(turn: Turn, agent: Node, result: Result) -> Json:
    """An agent that failed abstains. An operator may supply its answer alone, or its whole output."""
    match None if result.fault else result.output:
        case {"text": str(text), "value": value}:
            typed = cast(Agent, agent.settings).output_schema is not None and turn.workflow.format > 1
            return text.strip() if value is None and not typed else value
        case answer:
            return answer


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _median(answers: dict[Voter, Json], keys: dict[Voter, str]) -> Result:
    import statistics

    numbers = {voter: decode(key) for voter, key in keys.items()}
    if any(type(number) not in (int, float) or abs(number) > 1e300 for number in numbers.values()):
        return failure("`method: median` needs answers that are numbers; `key` can convert them")
    middle = statistics.median(numbers.values())
    dissent = [voter for voter in answers if numbers.get(voter) != middle]
    return Result(_output(middle, round(1 - len(dissent) / len(answers), DIGITS), dissent))


def _output(answer: Json, support: float, dissent: list[Voter]) -> Json:
    return {"answer": answer, "support": support, "dissent": sorted(dissent)}
