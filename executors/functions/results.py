"""From what a skill returned to JSON, by the type of each value."""

import dataclasses
import math
import sys
from collections import deque
from collections.abc import Mapping, MappingView, Set
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

import msgspec

from cellmesh.dsl.faults import Place, place_text
from cellmesh.dsl.values import Json, NotJson, plain
from cellmesh.executors.functions import models

# By name, so that a worker need not import them all.
_SCALARS = {
    "builtins": {"bool", "int", "float", "str", "bytes", "bytearray"},
    "datetime": {"datetime", "date", "time", "timedelta"},
    "decimal": {"Decimal"},
    "uuid": {"UUID"},
}
_TEXTS = {"pathlib", "ipaddress", "fractions"}


def to_json(value: object) -> Json:
    """Raises `NotJson`, or whatever the value's own serializer raises."""
    return plain(value, _simpler)


def is_scalar(cls: type) -> bool:
    """Whether msgspec converts exactly this class to and from one JSON value."""
    return cls.__name__ in _SCALARS.get(cls.__module__, ())


def is_text(cls: type) -> bool:
    """Whether the class is written with `str`, and read back by its constructor."""
    return cls.__module__.partition(".")[0] in _TEXTS


def _simpler(value: Any) -> object:
    """One step closer to JSON, or the value itself if there is none."""
    cls = type(value)
    if hasattr(cls, "__cellmesh_to_json__"):
        return value.__cellmesh_to_json__()
    if isinstance(value, Enum):
        return value.value
    if (fields := _fields(value)) is not value:
        return fields
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return _from_numpy(numpy, value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, MappingView | deque):
        return list(value)  # type: ignore[arg-type]
    if isinstance(value, Set):
        with suppress(TypeError):
            return sorted(value)
        return sorted(map(to_json, value), key=repr)
    if is_text(cls) or cls.__module__.startswith("pydantic.networks"):
        return str(value)
    return _scalar(value) if any(map(is_scalar, cls.__mro__)) else value


def _scalar(value: Any) -> object:
    if hasattr(value, "is_finite") and not value.is_finite():
        return float(value)  # So that it is refused as a float would be.
    if value != value:  # NaT, the missing time of pandas.
        return math.nan
    with suppress(TypeError):
        return msgspec.to_builtins(value)
    return value.isoformat() if hasattr(value, "isoformat") else value  # A subclass, such as pandas has.


def _fields(value: Any) -> object:
    cls = type(value)
    if hasattr(cls, "__pydantic_serializer__"):
        return _checked(value, cls.__pydantic_serializer__.to_python(value, mode="json", by_alias=True))
    if hasattr(cls, "__get_validators__") and hasattr(cls, "parse_obj"):  # pydantic 1
        return _checked(value, msgspec.json.decode(value.json(by_alias=True)))
    if dataclasses.is_dataclass(cls):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(cls)}
    if hasattr(cls, "__attrs_attrs__"):
        names = {each.name: getattr(each, "alias", each.name.lstrip("_")) for each in cls.__attrs_attrs__}
        return {written: getattr(value, name) for name, written in names.items()}
    if isinstance(value, msgspec.Struct):
        config, held = value.__struct_config__, msgspec.structs.astuple(value)
        pairs = zip(cls.__struct_encode_fields__, held, strict=True)
        tag = {} if config.tag is None else {config.tag_field: config.tag}
        return tag | {name: each for name, each in pairs if each is not msgspec.UNSET}
    return value


def _checked(model: Any, written: Json) -> Json:
    """What a pydantic model wrote, unless a later step would read something else from it and not notice."""
    cls: Any = type(model)

    def refused(place: Place, problem: str) -> NotJson:
        return NotJson(f"{place_text((cls.__name__, *place))}: {problem}")

    if (place := models.hidden_secret(model, written)) is not None:
        raise refused(
            place,
            "a secret field would arrive as asterisks: put it in the cell's `secrets`, or make it a str",
        )
    found = None
    if dataclasses.is_dataclass(cls) or len(models.classes(model)) > 1:
        with suppress(Exception):  # What its own class cannot read is refused by the step that takes it.
            data = msgspec.json.encode(_renamer(cls).readable(written))
            found = models.change(model, cls.__pydantic_validator__.validate_json(data))
    if found is not None:
        raise refused(*found)
    return written


@lru_cache(maxsize=256)
def _renamer(cls: Any) -> models.Renamer:
    return models.Renamer(cls.__pydantic_core_schema__)


def _from_numpy(numpy: Any, value: Any) -> object:
    """`tolist` alone would give a time in nanoseconds as a bare number."""
    if value.dtype.kind in "Mm" and numpy.isnat(value).any():
        return math.nan
    if value.dtype.kind == "M":
        return numpy.asarray(numpy.datetime_as_string(value)).tolist()
    if value.dtype.kind == "m":
        return value.astype("timedelta64[us]").tolist()
    return float(value) if isinstance(value, numpy.floating) else value.tolist()
