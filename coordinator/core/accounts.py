"""What a run's state holds of its budgets."""

import math
from typing import TypeAlias

from msgspec import Struct

from cellmesh.executors.details import Allowance
from cellmesh.executors.replies import COST_DIGITS, MAX_REQUEST_TOKENS
from cellmesh.journal.records import Path

AccountKey: TypeAlias = tuple[int, Path]
"""The memory that holds an account, and the path of its step."""


class Spend(Struct, frozen=True, array_like=True):
    """Either part is infinite where it has no limit."""

    tokens: float = 0.0
    cost: float = 0.0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(self.tokens + other.tokens, round(self.cost + other.cost, COST_DIGITS))

    def __sub__(self, other: "Spend") -> "Spend":
        return Spend(
            max(self.tokens - other.tokens, 0.0), max(round(self.cost - other.cost, COST_DIGITS), 0.0)
        )

    def least(self, *others: "Spend") -> "Spend":
        every = (self, *others)
        return Spend(float(min(each.tokens for each in every)), float(min(each.cost for each in every)))

    def most(self, other: "Spend") -> "Spend":
        return Spend(float(max(self.tokens, other.tokens)), float(max(self.cost, other.cost)))

    def finite(self) -> "Spend":
        """With nothing in place of no limit."""
        return Spend(*(0.0 if math.isinf(part) else part for part in (self.tokens, self.cost)))

    def fits(self, room: "Spend") -> bool:
        return self.tokens <= room.tokens and self.cost <= room.cost


class Account(Struct, omit_defaults=True):
    spent: Spend = Spend()
    unreported: Spend = Spend()
    """The part of `spent` that stands for attempts which were lost with their cells."""
    reserved: Spend = Spend()
    holders: int = 0
    """How many requests and children have a reservation."""
    waiting: dict[int, bool] = {}
    """The frames of those that wait for room, in order."""


class ModelCall(Struct, frozen=True, omit_defaults=True):
    """The attempts at one turn of a model, as budgets see them."""

    model: str
    read: int
    most: int | None = None
    """What its agent lets it write, if that is sent as a limit."""
    wants_all: bool = False
    """An attempt was cut off at the end of its share."""
    unpriced: int = 0
    """Attempts that were lost before any reply had brought the model's prices."""

    @property
    def written(self) -> int:
        """One more than `most`, so that a reply which reaches that is not taken to have used a budget up."""
        return MAX_REQUEST_TOKENS if self.most is None else self.most + 1


class Reservation(Struct, frozen=True):
    allowance: Allowance
    """All that its holder may use."""
    accounts: tuple[AccountKey, ...]


class Rates(Struct, frozen=True, array_like=True):
    """Of a million tokens."""

    input: float
    output: float

    def cost(self, read: int, written: int) -> float:
        return round((read * self.input + written * self.output) / 1e6, COST_DIGITS)
