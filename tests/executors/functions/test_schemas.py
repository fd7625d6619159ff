from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, NotRequired, TypedDict

import jsonschema
import msgspec
import pydantic
import pytest

from cellmesh.executors.functions.arguments import Mismatch
from cellmesh.executors.functions.schemas import as_tool
from cellmesh.executors.functions.signatures import Signature


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclasses.dataclass
class Part:
    name: str
    parts: list[Part] = dataclasses.field(default_factory=list)


class Line(msgspec.Struct, rename="camel"):
    unit_price: float


class Note(TypedDict):
    text: str
    urgent: NotRequired[bool]


class Point(NamedTuple):
    x: int


class Street(pydantic.BaseModel):
    name: str


class Address(pydantic.BaseModel):
    street: Street


def tool(function):
    return as_tool(Signature(function, {}))


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (int, 1, "one"),
        (str | None, None, 1),
        (Literal["a", "b"], "a", "c"),
        (Speed, "fast", "FAST"),
        (date, "2030-01-31", 20300131),
        (Decimal, "1.50", []),
        (Path, "a/b", 1),
        (list[int], [1], ["one"]),
        (Iterable[int], [1], ["one"]),
        (tuple[int, str], [1, "a"], [1]),
        (dict[str, float], {"a": 1.5}, {"a": "much"}),
        (Part, {"name": "a", "parts": [{"name": "b"}]}, {"parts": []}),
        (Line, {"unitPrice": 2}, {"unit_price": 2}),
        (Note, {"text": "a"}, {"urgent": True}),
        (Point, {"x": 1}, {"y": 1}),
        (list[Address], [{"street": {"name": "a"}}], [{"street": {}}]),
        (Annotated[int, msgspec.Meta(ge=1)], 1, 0),
        (Annotated[str, pydantic.Field(max_length=2)], "ab", "abc"),
    ],
)
def test_a_schema_takes_what_the_skill_takes(hint, good, bad):
    def work(value):
        return value

    work.__annotations__["value"] = hint
    signature, schema = Signature(work, {}), tool(work)["parameters"]
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate({"value": good}, schema)
    signature.bound({"value": good})
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"value": bad}, schema)
    with pytest.raises(Mismatch):
        signature.bound({"value": bad})


def test_the_docstring_and_notes_describe_it_and_no_default_or_bound_value_is_shown():
    def logged(function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    def find(order: Annotated[str, "Such as A-7"], odd: Missing, token="hunter2", *, account: str):  # noqa: F821
        """Look an order up.

        It is quick.
        """

    properties = {"order": {"type": "string", "description": "Such as A-7"}, "odd": {}, "token": {}}
    assert tool(partial(logged(find), account="ours")) == {
        "description": "Look an order up.\n\nIt is quick.",
        "parameters": {
            "type": "object",
            "properties": properties,
            "required": ["order", "odd"],
            "additionalProperties": False,
        },
    }


def test_a_skill_that_takes_any_name_has_an_open_schema():
    assert tool(lambda first, **rest: None)["parameters"] == {
        "type": "object",
        "properties": {"first": {}},
        "required": ["first"],
    }
