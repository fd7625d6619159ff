"""JSON values as PostgreSQL's parameters, and its columns as JSON values. Both travel as text."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Loader, Transformer
from psycopg.pq import Format
from psycopg.types.json import set_json_loads
from psycopg.types.string import TextLoader

from cellmesh.dsl.values import Json, double, encode

INFERRED = 0
"""In place of a parameter's type, this asks the server to work it out from the statement."""
KINDS = (bool, int, dict, list, float, str, NoneType)
"""Where the server cannot infer the types, values of these kinds are given their own, in this order."""

_BUILT_IN = psycopg.postgres.types
_PLACEHOLDER = re.compile(r"%(?:(%)|(?:\(([^)]+)\))?([sbt]))?")
_PARSED = {"bool", "bytea", "int2", "int4", "int8", "oid", "json", "jsonb", "record"}
"""psycopg reads these without loss. It would turn a month into 30 days, and fail on a range to infinity."""
_TIMES = {"date", "time", "timetz", "timestamp", "timestamptz"}


@dataclass(frozen=True)
class Type:
    """A domain is described by the type beneath it."""

    name: str
    oid: int
    element: "Type | None" = None
    delimiter: str = ","

    @property
    def is_json(self) -> bool:
        return self.name in ("json", "jsonb")


def built_in(oid: int) -> Type | None:
    if (known := _BUILT_IN.get(oid)) is None:
        return None
    base = Type(known.name, known.oid, delimiter=known.delimiter)
    return base if oid == known.oid else Type(f"{known.name}[]", oid, base)


def numbered(sql: str, params: dict[str, Json] | list[Json] | None) -> tuple[str, list[Json]]:
    """The statement with `$1`, `$2` and so on for its placeholders, and the values in that order."""
    if not params:
        return sql, []
    given: Mapping[str | int, Json] = dict(params.items() if isinstance(params, dict) else enumerate(params))
    numbers: dict[str | int, int] = {}

    def number(found: re.Match[str]) -> str:
        if found[1]:
            return "%"
        if not found[3]:
            raise psycopg.ProgrammingError("write a parameter as %s or %(name)s, and a percent sign as %%")
        if isinstance(params, dict) != bool(found[2]):
            raise psycopg.ProgrammingError("%s takes a list as `input`, and %(name)s takes a map")
        if (key := found[2] or len(numbers)) not in given:
            raise psycopg.ProgrammingError(f"`input` has no value for {found[0]}, ${len(numbers) + 1}")
        return f"${numbers.setdefault(key, len(numbers) + 1)}"

    sql = _PLACEHOLDER.sub(number, sql)
    if isinstance(params, list) and len(numbers) < len(params):
        raise psycopg.ProgrammingError(f"it has {len(numbers)} of %s, but `input` has {len(params)} values")
    return sql, [given[key] for key in numbers]


def own_type(value: Json) -> int:
    """The type of a value that the statement says nothing about."""
    if isinstance(value, list):
        names = {_type_name(item) for item in _leaves(value) if item is not None} or {"text"}
        if names <= {"int4", "int8", "float8"}:
            names = {max(names, key=["int4", "int8", "float8"].index)}
        if len(names) == 1 and "jsonb" not in names and _shape(value) is not None:
            return _BUILT_IN[names.pop()].array_oid
    return _BUILT_IN[_type_name(value)].oid


def _type_name(value: Json) -> str:
    match value:
        case bool():
            return "bool"
        case int():
            return "int4" if abs(value) < 2**31 else "int8" if abs(value) < 2**63 else "numeric"
        case float():
            return "float8"
        case dict() | list():
            return "jsonb"
    return "text"


def _leaves(value: Json) -> list[Json]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list) else [value]


def _shape(value: Json) -> tuple[int, ...] | None:
    """The lengths of an array's dimensions. None for lists that no array can hold."""
    if not isinstance(value, list):
        return ()
    shapes = set(map(_shape, value)) or {()}
    inner = shapes.pop()
    return None if shapes or inner is None or 0 in inner else (len(value), *inner)


def bound(value: Json, wanted: Type) -> tuple[int, bytes | None]:
    """The type and text to send, for a place where the server has inferred the type `wanted`."""
    if value is None:
        return wanted.oid, None
    text = _text(value, wanted)
    if "\0" in text:
        raise psycopg.DataError("PostgreSQL cannot hold text with a NUL character: send it as base64")
    if wanted.is_json or isinstance(value, str):
        oid = wanted.oid
    elif isinstance(value, dict | list):
        # The server also says `text` of a place that would take anything.
        oid = _BUILT_IN["jsonb"].oid if wanted.name == "text" else wanted.oid
    elif isinstance(value, float) and wanted.name in ("numeric", "float4"):
        oid = wanted.oid  # By way of float8, an amount would keep only 15 digits.
    elif isinstance(value, float) and wanted.name == "money":
        oid = _BUILT_IN["numeric"].oid  # The text of `money` depends on the server's locale.
    else:
        oid = own_type(value)  # The server takes the 1.2 in `quantity * 1.2` for an integer.
    return oid, text.encode()


def _text(value: Json, wanted: Type) -> str:
    if isinstance(value, list) and (element := wanted.element) is not None:
        return "{" + element.delimiter.join(_item(item, wanted, element) for item in value) + "}"
    if isinstance(value, str) and not wanted.is_json:
        return value
    return encode(value).decode()


def _item(value: Json, array: Type, element: Type) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, list) and not element.is_json and element.element is None:
        return _text(value, array)
    if isinstance(value, float) and value.is_integer() and element.name in ("int2", "int4", "int8"):
        value = int(value)
    return '"' + _text(value, element).replace("\\", "\\\\").replace('"', '\\"') + '"'


class _Float(Loader):
    def load(self, data: Buffer) -> float | str:
        number = float(text := bytes(data).decode())
        return number if math.isfinite(number) else text


class _Time(Loader):
    """One that Python cannot hold, such as `infinity`, `24:00:00` or a year BC, stays the server's text."""

    def __init__(self, oid: int, context: psycopg.abc.AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        usual = psycopg.adapters.get_loader(oid, Format.TEXT) or TextLoader
        self._usual = usual(oid, context)

    def load(self, data: Buffer) -> object:
        try:
            return self._usual.load(data)
        except psycopg.DataError:
            return bytes(data).decode()


def _adapters() -> AdaptersMap:
    adapters = AdaptersMap(psycopg.adapters)
    for known in _BUILT_IN:
        if known.name in _TIMES:
            adapters.register_loader(known.oid, _Time)
        elif known.name not in _PARSED:
            adapters.register_loader(known.oid, _Float if known.name in ("float4", "float8") else TextLoader)
    set_json_loads(lambda text: json.loads(text, parse_float=double), adapters)
    return adapters


ADAPTERS = _adapters()


def reader(connection: psycopg.AsyncConnection[object], types: Mapping[int, Type]) -> psycopg.abc.Transformer:
    """It reads arrays of the database's own types, such as enums, as lists too."""
    for oid, each in types.items():
        if each.element is not None and built_in(oid) is None:
            element = each.element
            psycopg.types.TypeInfo(each.name, element.oid, oid, delimiter=element.delimiter).register(
                connection
            )
    return Transformer(connection)
