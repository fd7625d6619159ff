"""`gate`: go on only if an action does no net harm."""

import math
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated, ClassVar, Literal

from msgspec import Meta
from msgspec.structs import replace

from cellmesh.dsl.convert import computed, is_computed
from cellmesh.dsl.expr import Template
from cellmesh.dsl.model import Computable, Outcomes
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import REFUSED, Executor, Names, Result, Turn, failure

DIGITS = 12
"""The net is rounded, so that 0.2 - 0.15 is on a threshold of 0.05 and not above it."""


class Verdict(StrEnum):
    POSITIVE = "net_positive"
    NEUTRAL = "net_neutral"
    NEGATIVE = "net_negative"
    INSUFFICIENT = "insufficient_data"


class Gate(Executor, frozen=True, kw_only=True):
    """Weigh what each affected party gains or loses, and refuse net harm."""

    overridable: ClassVar[bool] = False

    effects: Annotated[Template, Meta(description="Affected party to its gain or loss, from -1 to 1.")]
    threshold: Annotated[float, Meta(ge=0, le=1), Computable()] = 0.05
    floor: Annotated[
        float | None, Meta(ge=-1, le=1, description="The worst loss for any one party."), Computable()
    ] = None
    require: Literal["net_positive"] | None = None

    def faults(self) -> Iterator[tuple[str, str]]:
        if self.effects.constant and (problem := _malformed(self.effects.source)):
            yield "effects", problem

    def outcomes(self) -> Outcomes:
        return Outcomes(bad=(REFUSED,))

    def arguments(self, given: Json, names: Names) -> Json:
        return self.effects.render(names)

    def start(self, turn: Turn) -> Result:
        return self.weigh(turn.arguments, turn.names)

    def most_lenient(self) -> "Gate":
        """What it refuses, the gate refuses whatever its computed limits come to."""
        widest = 0.0 if self.require else 1.0
        threshold = widest if is_computed(self.threshold) else self.threshold
        return replace(self, threshold=threshold, floor=None if is_computed(self.floor) else self.floor)

    def weigh(self, effects: Json, names: Names) -> Result:
        """Limits that the document does not show are part of the output."""
        gate = computed(self, lambda: names)
        result = gate.judge(effects)
        if result.output is not None and is_computed(self.threshold, self.floor):
            result.output.update(threshold=gate.threshold, floor=gate.floor)
        return result

    def judge(self, effects: Json) -> Result:
        if problem := _malformed(effects):
            return failure(problem)
        total = math.fsum(effect for effect in effects.values() if effect is not None)
        net = max(-1.0, min(1.0, round(total, DIGITS)))
        verdict = self._verdict(effects, net)
        output = {"verdict": verdict.value, "net": net, "effects": effects}
        objection = self._objection(effects, verdict)
        return failure(objection, REFUSED, output) if objection else Result(output)

    def _verdict(self, effects: dict[str, float | None], net: float) -> Verdict:
        if not effects or None in effects.values():
            return Verdict.INSUFFICIENT
        if abs(net) <= self.threshold:
            return Verdict.NEUTRAL
        return Verdict.POSITIVE if net > 0 else Verdict.NEGATIVE

    def _objection(self, effects: dict[str, float], verdict: Verdict) -> str | None:
        if verdict in (Verdict.INSUFFICIENT, Verdict.NEGATIVE):
            return f"the gate's verdict is {verdict}"
        worst = min(effects, key=effects.__getitem__)
        if self.floor is not None and effects[worst] < -abs(self.floor):
            return f"the loss for {worst!r} is beyond the gate's floor of {self.floor:g}"
        if self.require and verdict is not Verdict.POSITIVE:
            return f"the gate's verdict is {verdict}, and it requires {self.require}"
        return None


def _malformed(effects: Json) -> str | None:
    if not isinstance(effects, dict):
        return "`effects` must be a map of affected parties to numbers"
    for party, effect in effects.items():
        if effect is not None and not (type(effect) in (int, float) and -1 <= effect <= 1):
            return f"the effect on {party!r} must be a number from -1 to 1, or null"
    return None
