"""What one skill returns, the next gets as it was, or one of the two steps fails and says why."""

import enum
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import Literal

import attrs
import pytest
from pydantic import AliasPath, BaseModel, ConfigDict, Field, SecretStr, computed_field, create_model

from cellmesh.dsl.values import NotJson
from cellmesh.executors.functions.arguments import Mismatch, converted, converter, unchanged
from cellmesh.executors.functions.hints import Hint, Scope
from cellmesh.executors.functions.results import to_json


@dataclass
class Card:
    amount: int


@dataclass
class Refund:
    amount: int


@dataclass
class Noted:
    amount: int
    note: str = ""


@dataclass
class Late:
    total: Decimal = field(init=False, default=Decimal(0))


@attrs.define
class LateAttrs:
    _total: Decimal = attrs.field(init=False, default=Decimal(0))


@dataclass
class Add:
    left: "Add | Multiply | int"
    kind: Literal["add"] = "add"


@dataclass
class Multiply:
    left: "Add | Multiply | int"
    kind: Literal["multiply"] = "multiply"


class Aliased(BaseModel):
    n: int = Field(0, serialization_alias="count")
    count: int = Field(0, serialization_alias="n")
    m: int = Field(0, validation_alias="em")
    deep: int = Field(0, validation_alias=AliasPath("a", 1, "b"))


class Computed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    a: int

    @computed_field
    @property
    def b(self) -> int:
        return self.a + 1


class Tree(BaseModel):
    items: dict[str, list[Computed | Aliased | None]]
    below: "Tree | None" = None


class Base(BaseModel):
    a: int


class Sub(Base):
    extra: int


Size, Shirt = enum.Enum("Size", {"S": "s"}), enum.Enum("Shirt", {"S": "s"})
ALIASED = Aliased(n=1, count=2, em=3, a=[0, {"b": 4}])


def late(cls, name):
    setattr(made := cls(), name, Decimal("7.5"))
    return made


def deep(levels):
    return Multiply(deep(levels - 1)) if levels else 1


def boxed(hint, value):
    return create_model("Box", item=(hint, ...))(item=value)


def passed(value, hint):
    return converted({"x": to_json(value)}, {"x": converter(Hint(hint, Scope(globals())))}, unchanged)["x"]


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (Card(1), Noted | Card),
        (Sub(a=1, extra=2), Base | Sub),
        (date(2026, 1, 2), datetime | date),
        ([], list[Card] | list[Refund]),
        (deep(30), Add | Multiply),
        (late(Late, "total"), Late),
        (late(LateAttrs, "_total"), LateAttrs),
        (ALIASED, Aliased),
        (Computed(a=1), Computed),
        (Tree(items={}, below=Tree(items={"k": [ALIASED, None, Computed(a=1)]})), Tree),
    ],
)
def test_it_arrives_as_it_was(value, hint):
    assert passed(value, hint) == value


@pytest.mark.parametrize(
    ("value", "hint", "error"),
    [
        (Refund(5), Card | Refund, "x: it could be a Card or a Refund"),
        ([Refund(5)], list[Card] | list[Refund], r"x\[0\]: it could be a Card or a Refund"),
        (Shirt.S, Size | Shirt, "a Size or a Shirt"),
        (boxed(Card | Refund, Refund(5)), dict, "Box.item: a Refund would be read back as a Card"),
        (boxed(Base, Sub(a=1, extra=2)), dict, "Box.item: a Sub would be read back as a Base"),
        (boxed(Late, late(Late, "total")), dict, "Box.item.total: .* init=False"),
        (boxed(list[SecretStr], ["abc"]), dict, r"Box.item\[0\]: a secret field"),
        (boxed(float, float("nan")), dict, "NaN"),
    ],
)
def test_it_is_refused_by_name(value, hint, error):
    with pytest.raises((Mismatch, NotJson), match=error):
        passed(value, hint)
