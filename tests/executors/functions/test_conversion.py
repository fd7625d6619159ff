"""Arguments are converted by their hints, and results by their types. Every hint here is text."""

# ruff: noqa: F401 - some names are used only in hints.
from __future__ import annotations

import enum
import functools
import ipaddress
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Optional,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
)
from uuid import UUID

import attrs
import msgspec
import numpy as np
import numpy.typing as npt
import pydantic
import pytest

import cellmesh
from cellmesh.executors.functions.failures import FailureKind
from tests.support.hosted import call, skill_of

if TYPE_CHECKING:
    from fractions import Fraction

    from not_installed import Missing

T = TypeVar("T")
Cents = NewType("Cents", int)
ID = "0b7e7dee-87b4-4c8e-9f6e-3a1d2c5b7a90"


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Level(enum.IntEnum):
    LOW = 1


@dataclass(frozen=True)
class Line:
    sku: str
    price: Decimal
    size: Size = Size.SMALL


@dataclass
class Order:
    lines: list[Line]
    client: Missing = None
    discount: InitVar[Decimal] = Decimal(0)
    total: Decimal = field(init=False)

    def __post_init__(self, discount):
        if not self.lines:
            raise ValueError("an order needs a line")
        self.total = sum(line.price for line in self.lines) - discount


@dataclass
class Page(Generic[T]):
    items: list[T]


@dataclass
class Days(Page[date]):
    pass


@dataclass
class Add:
    left: Add | Times | int
    op: Literal["+"]


@dataclass
class Times:
    left: Add | Times | int
    op: Literal["*"]


class Options(TypedDict):
    since: date
    limit: NotRequired[int]


class Point(NamedTuple):
    x: Decimal
    y: int = 0


class User(pydantic.BaseModel, strict=True):
    user_id: UUID = pydantic.Field(alias="userId")
    age: int = pydantic.Field(ge=0)


@attrs.define
class Account:
    _owner: str = attrs.field(validator=attrs.validators.min_len(2))
    opened: date
    count: int = attrs.field(default=0, converter=int)


class Event(msgspec.Struct, tag=True, rename="camel"):
    seen_on: date


class Bill(pydantic.BaseModel):
    rate: float
    total: Decimal


class Readable(Protocol):
    def read(self): ...


class Reference:
    def __init__(self, name):
        self.name = name

    def __cellmesh_to_json__(self):
        return {"ref": self.name}

    @classmethod
    def __cellmesh_from_json__(cls, value):
        return cls(value["ref"])

    def __repr__(self):
        return f"Reference({self.name})"


def taking(hint):
    def take(x):
        take.got = x
        return x

    take.__annotations__ = {"x": hint}
    return take


PEN, DAY = {"sku": "pen", "price": "1.50"}, date(2026, 1, 2)
LINE = Line("pen", Decimal("1.50"))


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        ("Decimal", "19.99", Decimal("19.99")),
        ("Decimal", 19.99, Decimal("19.99")),
        ("Decimal", 1234567890123.45, Decimal("1234567890123.45")),
        ("Decimal", 10**20 + 1, Decimal(10**20 + 1)),
        ("Bill", {"rate": 1e30, "total": 1.5}, Bill(rate=1e30, total=Decimal("1.5"))),
        ("float", 2, 2.0),
        ("int", 2.0, 2),
        ("int", 2**80, 2**80),
        ("bytes", "aGk=", b"hi"),
        ("datetime", "2026-01-02T03:04:05Z", datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)),
        ("datetime", "2026-01-02T03:04", datetime(2026, 1, 2, 3, 4)),
        ("pydantic.JsonValue", {"a": [1]}, {"a": [1]}),
        ("timedelta", "PT90S", timedelta(seconds=90)),
        ("UUID", ID, UUID(ID)),
        ("Path", "a/b", Path("a/b")),
        ("ipaddress.IPv4Address", "192.0.2.1", ipaddress.IPv4Address("192.0.2.1")),
        ("Size", "l", Size.LARGE),
        ("Literal[Size.LARGE, 1]", "l", Size.LARGE),
        ("Cents", 5, 5),
        ("Optional[Line]", PEN, LINE),
        (Optional["Line"], None, None),
        ("datetime | str", "2026-01-02T03:04:05Z", "2026-01-02T03:04:05Z"),
        ("Decimal | int", 3, 3),
        ("Missing | Line", PEN, LINE),
        ("Add | Times", {"left": {"left": 1, "op": "+"}, "op": "*"}, Times(Add(1, "+"), "*")),
        ("Sequence[date]", ["2026-01-02"], [DAY]),
        ("frozenset[Line]", [PEN], frozenset([LINE])),
        ("tuple[int, date]", [1, "2026-01-02"], (1, DAY)),
        ("tuple[Size, ...]", ["s"], (Size.SMALL,)),
        ("Mapping[int, Decimal]", {"1": "2"}, {1: Decimal(2)}),
        ("dict[Level, Any]", {"1": [1]}, {Level.LOW: [1]}),
        ("Page[Line]", {"items": [PEN]}, Page([LINE])),
        ("Days", {"items": ["2026-01-02"]}, Days([DAY])),
        ("Order", {"lines": [PEN], "client": {"a": 1}}, Order([LINE], {"a": 1})),
        ("Options", {"since": "2026-01-02", "more": 1}, {"since": DAY, "more": 1}),
        ("Point", {"x": 1}, Point(Decimal(1))),
        ("list[User]", [{"userId": ID, "age": 3}], [User(userId=UUID(ID), age=3)]),
        ("Account", {"owner": "al", "opened": "2026-01-02", "count": "3"}, Account("al", DAY, 3)),
        ("Event", {"seenOn": "2026-01-02"}, Event(DAY)),
        ("Annotated[Decimal, 'in euros']", "1", Decimal(1)),
        ("npt.NDArray[np.float32]", [[1, 2]], np.array([[1, 2]], np.float32)),
        ("list[Reference]", [{"ref": "a"}], [Reference("a")]),
        ("Missing.Part[int]", {"a": 1}, {"a": 1}),
        ("Readable", "text", "text"),
        ("the number of rows", "3", "3"),
        (42, "3", "3"),
        ("T", [1], [1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_argument_takes_its_hinted_type_and_comes_back_as_it_was_returned(hint, given, expected):
    take = taking(hint)
    stored = call(take, x=given)
    assert repr(take.got) == repr(expected), stored
    assert call(take, x=stored) == stored
    assert repr(take.got) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "given", "problem"),
    [
        ("bool", "no", "x: expected bool, got text"),
        ("bool", 0, "x: expected bool, got int"),
        ("int", True, "x: expected int, got bool"),
        ("int", 1.5, "x: expected int, got float"),
        ("Cents", "5", "x: expected int, got text"),
        ("str", None, "x: expected str, got null"),
        ("Decimal", "NaN", "x: expected a finite Decimal"),
        ("Decimal", 0.1 + 0.2, "x: a number this large or with over 15 digits"),
        ("Bill", {"rate": 1 / 3, "total": 1.123456789012345678}, "x.total: a number this large"),
        ("Decimal", 99999999999999.99, "x: a number this large or with over 15 digits"),
        ("Bill", {"rate": 1e30, "total": -12345678901234567.89}, "x.total: a number this large"),
        ("Annotated[list[Decimal], msgspec.Meta(min_length=1)]", [1e17], "x[0]: a number this large"),
        ("date", "31.01.2026", "x: expected date, written like 2026-01-31: Invalid"),
        ("Decimal", "1,234.50", "x: expected Decimal, written like 1234.50: Invalid"),
        ("Size", "xl", "x: expected one of 's', 'l'"),
        ("Literal[1]", True, "x: expected one of 1"),
        ("int | list[int] | None", "a", "x: expected int or list, got text"),
        ("list[str]", "abc", "x: expected a list, got text"),
        ("list[Missing]", {}, "x: expected a list, got a map"),
        ("tuple[int, int]", [1], "x: expected a list of 2"),
        ("dict[int, int]", {"a": 1}, "x.a: as a key, expected int"),
        ("Order | None", {"lines": [PEN, PEN | {"price": []}]}, "x.lines[1].price: expected Decimal"),
        ("Line", {"sku": "pen"}, "x.price: this field is missing"),
        ("Line", PEN | {"sise": "l"}, "x.sise: Line has no such field (did you mean 'size'?)"),
        ("Order", {"lines": []}, "x: an order needs a line"),
        ("Options", {"limit": 1}, "x.since: this field is missing"),
        ("User", {"userId": ID, "age": -1}, "x.age: Input should be greater than or equal to 0"),
        ("Account", {"owner": "a", "opened": "2026-01-02"}, "x: Length of '_owner' must be >= 2"),
        ("Annotated[int, msgspec.Meta(gt=0)]", 0, "x: Expected `int` >= 1"),
        ("Annotated[int, pydantic.Field(gt=0)]", 0, "x: Input should be greater than 0"),
        ("Annotated[bool, pydantic.Field(title='a')]", "no", "x: Input should be a valid boolean"),
        ("npt.NDArray[np.int64]", [1.5], "x: expected a list of int64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatch_is_rejected_by_field_before_the_call(hint, given, problem):
    take = taking(hint)
    failure = call(take, x=given)
    assert failure.kind is FailureKind.REJECTED and not hasattr(take, "got")
    assert failure.message.startswith(f"the skill 'take' cannot take its argument {problem}")


def test_a_deep_value_that_fits_no_member_of_a_recursive_union_is_rejected():
    value = "leaf"
    for _ in range(120):
        value = {"left": value, "op": "*"}
    assert "left.left: expected Add or Times or int" in call(taking("Add | Times"), x=value).message


def test_a_type_that_is_imported_only_for_checking_is_converted():
    def triple(share: Fraction, other: Missing):
        return [share * 3, other]

    assert call(triple, share="1/6", other="a") == ["1/2", "a"]


def test_a_hint_may_name_a_class_of_the_enclosing_function():
    @dataclass
    class Local:
        day: date

    @cellmesh.skill
    def year(of: Local, limit: int = None):  # noqa: RUF013
        return of.day.year

    assert call(year, of={"day": "2026-01-02"}, limit=None) == 2026


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({3, 1, 2}, [1, 2, 3]),
        ({Size.SMALL, Size.LARGE}, ["l", "s"]),
        (Counter([DAY, DAY]), {"2026-01-02": 2}),
        ({"a": 1}.values(), [1]),
        (deque([b"hi"]), ["aGk="]),
        (
            Order([LINE]),
            {"lines": [PEN | {"size": "s"}], "client": None, "total": "1.50"},
        ),
        ([np.int64(1), np.float32(0.5), np.bool_(True), np.str_("a")], [1, 0.5, True, "a"]),
        ({np.int64(1): np.eye(2, dtype=int)}, {"1": [[1, 0], [0, 1]]}),
        (np.array(["2026-01-02T03:04"], "datetime64[ns]"), ["2026-01-02T03:04:00.000000000"]),
        (type("Moment", (datetime,), {})(2026, 1, 2), "2026-01-02T00:00:00"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_result_is_converted_by_its_type(value, expected):
    assert repr(call(lambda: value)) == repr(expected)


def looped():
    page = Page([])
    page.items.append(page)
    return page


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Page([object()]), "at ['items'][0] is not a JSON value"),
        (np.array([1, np.nan]), "NaN at [1]"),
        (np.array(["NaT"], "datetime64[s]"), "NaN"),
        (Decimal("Infinity"), "infinity"),
        ({1: "a", "1": "b"}, "two keys that are the same"),
        ({(1, 2): 3}, "key of type tuple"),
        ((each for each in "ab"), "a generator"),
        (Line, "a type"),
        (looped(), "contains itself"),
        (Reference.__new__(Reference), "AttributeError"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_result_that_cannot_be_converted_is_unusable(value, cause):
    failure = call(lambda: value)
    assert failure.kind is FailureKind.UNUSABLE and cause in failure.message


def test_every_kind_of_parameter_is_given_by_name():
    def spread(first: Decimal, /, second: int = 2, *rest: Decimal, last: date | None = None):
        return [first * second, sum(rest), last and last.year]

    def loose(**prices: Decimal):
        return sum(prices.values())

    def unpacked(**options: Unpack[Options]):
        return options["since"].year

    assert call(spread, first="1.5") == ["3.0", 0, None]
    assert call(spread, first="1", rest=["1", "2"], last="2026-01-02") == ["2", "3", 2026]
    assert call(loose, a="1", b="2") == "3"
    assert call(unpacked, since="2026-01-02") == 2026


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        print(function.__name__, args, kwargs.keys())
        return function(*args, **kwargs)

    return wrapper


def with_count(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        kwargs["count"] = 3
        return function(*args, **kwargs)

    return wrapper


def with_first(function):
    return functools.wraps(function)(lambda **kwargs: function(3, **kwargs))


def total(count: int, price: Decimal):
    return price * count


class Till:
    @logged
    def total(self, count: int, price: Decimal):
        return price * count

    def __call__(self, count: int, price: Decimal):
        return price * count


@pytest.mark.parametrize(
    "function",
    [
        logged(logged(total)),
        functools.cache(total),
        pydantic.validate_call(total),
        functools.partial(logged(total)),
        Till().total,
        Till(),
        cellmesh.skill(Till().total),
        cellmesh.skill(name="other")(Till()),
    ],
)
def test_hints_and_names_are_read_through_what_passes_arguments_on(function):
    assert call(function, count=3, price="19.99") == "59.97"
    assert skill_of(function).description.parameters.objection(["count", "prise"]) == (
        "has no argument 'prise' (did you mean 'price'?), and needs the argument 'price'"
    )


@pytest.mark.parametrize(
    "function", [with_count(total), logged(with_first(total)), functools.partial(total, count=3)]
)
def test_an_argument_that_a_decorator_or_a_partial_supplies_is_not_missing(function):
    assert call(function, price="19.99") == "59.97"
    failure = call(function)
    assert failure.kind is FailureKind.REJECTED and "'price'" in failure.message
