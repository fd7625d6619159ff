"""What a run's state holds of its budgets."""

from typing import TypeAlias

from msgspec import Struct

from cellmesh.executors.replies import COST_DIGITS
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

    def fits(self, room: "Spend") -> bool:
        return self.tokens <= room.tokens and self.cost <= room.cost


class Account(Struct, omit_defaults=True):
    spent: Spend = Spend()
    reserved: Spend = Spend()
    holders: int = 0
    """How many requests and children have a reservation."""
    waiting: dict[int, bool] = {}
    """The frames of those that wait for room, in order."""


class Reservation(Struct, frozen=True):
    amount: Spend
    accounts: tuple[AccountKey, ...]


class Rates(Struct, frozen=True, array_like=True):
    """Of a million tokens."""

    input: float
    output: float

    def cost(self, read: int, written: int) -> float:
        return round((read * self.input + written * self.output) / 1e6, COST_DIGITS)
