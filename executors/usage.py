"""What requests to models have used: one attempt's, as its receipt states it, and a run's in all."""

from collections.abc import Mapping
from typing import Annotated, Self

from msgspec import Meta, Struct

from cellmesh.executors.replies import COST_DIGITS

Count = Annotated[int, Meta(ge=0, le=2**32)]
Decimal = Annotated[str, Meta(pattern=r"^[0-9]{1,16}(\.[0-9]{1,12})?\Z")]
"""An entry holds no floats."""


def decimal(amount: float) -> str:
    return f"{amount:.{COST_DIGITS}f}".rstrip("0").rstrip(".")


class Spent(Struct, frozen=True, omit_defaults=True):
    """Of one attempt at a turn, whether or not it succeeded."""

    model: str
    input_tokens: Count = 0
    output_tokens: Count = 0
    cached_tokens: Count = 0
    """Among the input tokens."""
    estimated: bool = False
    cost: Decimal | None = None
    prices: tuple[Decimal, Decimal, Decimal] | None = None
    """Of a million tokens of input, of output and of cached input."""
    requested: str | None = None
    """The endpoint's name for the model, if it differs."""


class TurnBudget(Struct, frozen=True, omit_defaults=True):
    """What one attempt at a turn may use, input and output together."""

    tokens: int | None = None
    cost: Decimal | None = None
    unpaid: tuple[int, int] | None = None
    """Tokens of input and output whose price is still to come out of `cost`."""


class ModelUsage(Struct, frozen=True):
    """What a run and its children have used of one model, in failed attempts too."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    """None if the model has no prices."""

    @classmethod
    def of(cls, spent: Spent) -> Self:
        return cls(
            1, spent.input_tokens, spent.output_tokens, None if spent.cost is None else float(spent.cost)
        )

    def plus(self, other: "ModelUsage") -> "ModelUsage":
        costs = [each.cost for each in (self, other) if each.cost is not None]
        return ModelUsage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            round(sum(costs), COST_DIGITS) if costs else None,
        )


def added(total: Mapping[str, ModelUsage], more: Mapping[str, ModelUsage]) -> dict[str, ModelUsage]:
    """Both are by the model's name."""
    return {**total, **{name: total.get(name, ModelUsage()).plus(each) for name, each in more.items()}}
