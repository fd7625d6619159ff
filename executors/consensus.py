"""`consensus`: settle on one of several answers. The order in which they came never matters."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from cellmesh.dsl.convert import computed
from cellmesh.dsl.expr import Expression, ExpressionError, Template
from cellmesh.dsl.model import Computable, Concurrent, Node, OfType, Outcomes, Sees
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.machine import (
    REFUSED,
    Executor,
    Machine,
    Names,
    Pass,
    Passes,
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


class Consensus(Executor, frozen=True, kw_only=True):
    """Find the answer that enough voters give."""

    answers: Annotated[Template | None, Meta(description="A list, or a map by agent.")] = None
    agents: dict[str, Annotated[Node, OfType("agent"), Concurrent()]] = {}  # noqa: RUF012
    method: Method = Method.MAJORITY
    weights: Annotated[dict[str, Annotated[float, Meta(ge=0, le=1e9)]], Computable()] = {}  # noqa: RUF012
    key: Annotated[Expression | None, Sees(("answer",))] = None
    threshold: Annotated[
        float | None, Meta(gt=0, le=1, description="The share that must agree."), Computable()
    ] = None
    judge: Annotated[Node | None, OfType("agent"), Sees(("answers",))] = None

    def faults(self) -> Iterator[tuple[str, str]]:
        if (self.answers is None) == (not self.agents):
            yield "answers", "a consensus needs exactly one of `answers` and `agents`"
        if bool(self.weights) != (self.method is Method.WEIGHTED):
            yield "weights" if self.weights else "method", "`weights` and `method: weighted` go together"
        if self.method in (Method.UNANIMOUS, Method.MEDIAN) and (self.judge or self.threshold):
            key = "judge" if self.judge else "threshold"
            yield key, f"`{key}` goes with the methods `majority` and `weighted`"

    def outcomes(self) -> Outcomes:
        return Outcomes(bad=(NO_CONSENSUS, REFUSED) if self.agents or self.judge else (NO_CONSENSUS,))

    def arguments(self, given: Json, names: Names) -> Json:
        answers = {} if self.answers is None else self.answers.render(names)
        if not isinstance(answers, list | dict) or len(answers) > MAX_ANSWERS:
            raise ExpressionError(f"`answers` must be a list or a map of up to {MAX_ANSWERS:,} answers")
        return answers

    def run(self, turn: Turn) -> Machine:
        return computed(self, lambda: turn.names)._settle(turn)

    def _settle(self, turn: Turn) -> Machine:
        given = turn.arguments
        answers: dict[Voter, Json] = dict(enumerate(given)) if isinstance(given, list) else given
        if self.agents:
            asked = [Pass(index, agent, {}) for index, agent in enumerate(self.agents.values())]
            results = yield Passes(asked, at_once=len(asked), tolerate=len(asked) - 1)
            if isinstance(results, Result):
                return passed_up(results)
            answers = {name: _said(result) for name, result in zip(self.agents, results, strict=True)}
        if strangers := [name for name in self.weights if name not in map(str, answers)]:
            return failure(f"`weights` names {strangers[0]!r}, who is not among the voters")
        names = turn.names
        keys = {voter: self._key(answer, names) for voter, answer in answers.items() if answer is not None}
        if not keys:
            return failure("nobody answered", NO_CONSENSUS, _output(None, 0.0, list(answers)))
        if self.method is Method.MEDIAN:
            return _median(answers, keys)
        return (yield from self._count(answers, keys, names))

    def _count(self, answers: dict[Voter, Json], keys: dict[Voter, str], names: Names) -> Machine:
        camps: dict[str, list[Voter]] = defaultdict(list)
        for voter in sorted(keys):
            camps[keys[voter]].append(voter)
        total = self._weight(list(answers)) or 1
        shares = {key: round(self._weight(voters) / total, DIGITS) for key, voters in camps.items()}
        support = max(shares.values())
        leaders = sorted(key for key, share in shares.items() if share == support)
        winner = leaders[0] if len(leaders) == 1 and self._enough(support) else None
        if len(leaders) > 1 and self.judge is not None and support >= (self.threshold or 0):
            tied = [answers[camps[key][0]] for key in leaders]
            results = yield Passes([Pass(len(self.agents), self.judge, {"answers": tied})])
            if isinstance(results, Result):
                return passed_up(results)
            ruling = self._key(_said(results[0]), names)
            winner = ruling if ruling in leaders else None
        if winner is None:
            why = "is tied" if len(leaders) > 1 else "is not enough"
            output = _output(None, support, list(answers))
            return failure(f"the best support, {support:.0%}, {why}", NO_CONSENSUS, output)
        dissent = [voter for voter in answers if keys.get(voter) != winner]
        return Result(_output(answers[camps[winner][0]], support, dissent))

    def _key(self, answer: Json, names: Names) -> str:
        """Equal values give equal text, whatever the order of their keys and whether 1 is written 1.0."""
        value = answer if self.key is None else self.key.evaluate({**names, "answer": answer})
        return json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)

    def _weight(self, voters: list[Voter]) -> float:
        return math.fsum(self.weights.get(str(voter), 1) for voter in voters)

    def _enough(self, support: float) -> bool:
        if self.method is Method.UNANIMOUS:
            return support == 1
        return support > 0.5 if self.threshold is None else support >= self.threshold


def _said(result: Result) -> Json:
    """An agent that failed abstains."""
    if result.fault:
        return None
    return result.output["text"].strip() if result.output["value"] is None else result.output["value"]


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _median(answers: dict[Voter, Json], keys: dict[Voter, str]) -> Result:
    numbers = {voter: decode(key) for voter, key in keys.items()}
    if any(type(number) not in (int, float) or abs(number) > 1e300 for number in numbers.values()):
        return failure("`method: median` needs answers that are numbers; `key` can convert them")
    middle = statistics.median(numbers.values())
    dissent = [voter for voter in answers if numbers.get(voter) != middle]
    return Result(_output(middle, round(1 - len(dissent) / len(answers), DIGITS), dissent))


def _output(answer: Json, support: float, dissent: list[Voter]) -> Json:
    return {"answer": answer, "support": support, "dissent": sorted(dissent)}
