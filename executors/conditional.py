"""`conditional`: choose among outgoing edges."""

from collections.abc import Iterator, Sequence

from msgspec import field

from cellmesh.dsl.expr import Expression
from cellmesh.dsl.expr.numerals import check_cases, means_text
from cellmesh.dsl.model import DEFAULT, MAX_CASE, Outcomes, case_text
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import Declined, Executor, Names, Result, Turn, failure


class Conditional(Executor, frozen=True, kw_only=True):
    """Take the edges whose `case` is the value of `if` or `switch`."""

    condition: Expression | None = field(default=None, name="if")
    switch: Expression | None = None

    def faults(self) -> Iterator[tuple[str, str]]:
        if (self.condition is None) == (self.switch is None):
            yield "if", "a conditional needs exactly one of `if` and `switch`"

    def outcomes(self) -> Outcomes:
        return Outcomes(good=("true", "false") if self.switch is None else None, needs_case=True)

    def arguments(self, given: Json, names: Names) -> Json:
        if self.condition is not None:
            return self.condition.test(names)
        return self.switch and self.switch.evaluate(names)

    def supplied(self, output: Json) -> Json:
        if self.switch is None and not isinstance(output, bool):
            raise Declined("an `if` gives true or false")
        if isinstance(output, list | dict):
            raise Declined("a `switch` gives text, a number, a bool or null, not a list or a map")
        return output

    def outcome_of(self, output: Json) -> str:
        text = case_text(output)
        return text if len(text) <= MAX_CASE else DEFAULT

    def check_default(self, output: Json, cases: Sequence[str]) -> None:
        if self.switch is not None and not any(map(means_text, self.switch.trees)):
            check_cases(output, cases)

    def start(self, turn: Turn) -> Result:
        value = turn.arguments
        if isinstance(value, list | dict):
            return failure("`switch` must give text, a number, a bool or null, not a list or a map")
        return Result(value, self.outcome_of(value))
