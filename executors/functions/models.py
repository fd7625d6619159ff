"""Where a pydantic model would not read back what it writes."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, TypeAlias

from cellmesh.dsl.faults import Place
from cellmesh.dsl.values import Json

Schema: TypeAlias = Mapping[str, Any]
"""A core schema of pydantic."""

HIDDEN = "**********"
_SECRETS = {"Secret", "SecretStr", "SecretBytes"}
_RECORDS = ("__dataclass_fields__", "__attrs_attrs__", "__struct_fields__", "__pydantic_fields_set__")


def is_record(cls: type) -> bool:
    """Whether it is written as a map of its fields."""
    return any(hasattr(cls, each) for each in (*_RECORDS, "__fields_set__"))


def parts(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """The value and all that it holds."""
    yield place, value
    inner: Any = ()
    if isinstance(value, Mapping):
        inner = ((str(key), each) for key, each in value.items())
    elif isinstance(value, list | tuple | deque):
        inner = enumerate(value)
    elif type(value).__module__ != "builtins" and is_record(cls := type(value)):
        names = getattr(cls, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
        inner = ((name, getattr(value, name, None)) for name in names)
    for key, each in inner:
        yield from parts(each, (*place, key))


def classes(value: Any) -> dict[Place, type]:
    """Of the records and enum members in it, whose JSON does not say what they are."""
    found = ((place, type(each)) for place, each in parts(value))
    return {
        place: cls
        for place, cls in found
        if cls.__module__ != "builtins" and (issubclass(cls, Enum) or is_record(cls))
    }


def hidden_secret(model: object, written: Json) -> Place | None:
    """The place of a secret field that was written as asterisks."""
    if any(type(each) is str and each == HIDDEN for _, each in parts(written)):
        for place, each in parts(model):
            if any(
                c.__name__ in _SECRETS and c.__module__.startswith("pydantic") for c in type(each).__mro__
            ):
                return place
    return None


def change(model: object, read: object) -> tuple[Place, str] | None:
    """The first part of a model that is of another class once it is read back, or has lost a field."""
    after = dict(parts(read))
    for place, own in parts(model):
        cls, other = type(own), after.get(place)
        if not (is_record(cls) and is_record(type(other))):
            continue
        if _generic(cls) is not _generic(type(other)):
            return place, (
                f"a {cls.__name__} would be read back as a {type(other).__name__}: name its class in the "
                "field's hint, and give the classes of a union a Literal field that tells them apart"
            )
        for each in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            if not each.init and getattr(own, each.name, None) != getattr(other, each.name, None):
                return (*place, each.name), "pydantic does not read back a field with init=False: remove that"
    return None


def _generic(cls: type) -> object:
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


class _OtherChoice(Exception):
    """The value was not written by this member of a union."""


class Renamer:
    """Gives fields the names that a model reads in place of those that it writes, and drops computed ones."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        found = [each for _, each in parts(schema) if isinstance(each, dict)]
        self._definitions = {each["ref"]: each for each in found if isinstance(each.get("ref"), str)}
        keys = ("serialization_alias", "validation_alias", "computed_fields")
        self._needed = any(each.get(key) for each in found for key in keys)

    def readable(self, value: Json) -> Json:
        return self._walk(self._schema, value, exact=False) if self._needed else value

    def _walk(self, schema: Schema, value: Json, exact: bool) -> Json:
        if type(value) not in (dict, list):
            return value
        kind, is_map = schema.get("type"), type(value) is dict
        if kind == "definition-ref":
            return self._walk(self._definitions[schema["schema_ref"]], value, exact)
        if kind in ("union", "tagged-union"):
            for choice in schema["choices"] if kind == "union" else schema["choices"].values():
                with suppress(_OtherChoice):
                    return self._walk(choice[0] if type(choice) is tuple else choice, value, exact=True)
        elif is_map and "fields" in schema:
            return self._fields(schema, value, exact)
        elif is_map and "values_schema" in schema:
            return {key: self._walk(schema["values_schema"], each, exact) for key, each in value.items()}
        elif not is_map and (items := schema.get("items_schema")):
            items = items if type(items) is list else [items]
            return [self._walk(items[min(at, len(items) - 1)], each, exact) for at, each in enumerate(value)]
        elif inner := schema.get("schema") or schema.get("json_schema") or schema.get("lax_schema"):
            return self._walk(inner, value, exact)
        elif kind in ("any", "function-plain"):
            return value
        if exact:
            raise _OtherChoice
        return value

    def _fields(self, schema: Schema, value: dict[str, Json], exact: bool) -> Json:
        fields = schema["fields"]
        fields = fields if type(fields) is dict else {each["name"]: each for each in fields}
        written = {each.get("serialization_alias") or name: name for name, each in fields.items()}
        computed = {each.get("alias") or each["property_name"] for each in schema.get("computed_fields", ())}
        paths = {name: _paths(each.get("validation_alias") or name) for name, each in fields.items()}
        read = {path[0]: name for name, each in paths.items() for path in each if len(path) == 1}
        if exact and not value.keys() <= {*written, *computed, *read}:
            raise _OtherChoice
        is_as_written = value.keys() == {*written, *computed}
        made: dict[str, Json] = {}
        for key, item in value.items():
            name, path = read.get(key), [key]
            if key in written and (
                is_as_written or not (name or any(each[0] in value for each in paths[written[key]]))
            ):
                name = written[key]
                path = paths[name][0]
            elif key in computed and (is_as_written or not name):
                continue
            _put(made, path, item if name is None else self._walk(fields[name]["schema"], item, exact))
        return made


def _paths(alias: Any) -> list[list[Any]]:
    """An alias is a name, a path, or a choice of paths."""
    return [[alias]] if type(alias) is str else alias if type(alias[0]) is list else [alias]


def _put(target: Any, path: list[Any], item: Json) -> Json:
    if not path:
        return item
    key = path[0]
    if type(key) is int:
        target = list(target) if type(target) is list else []
        target += [None] * (max(key + 1, -key) - len(target))
        target[key] = _put(target[key], path[1:], item)
    else:
        target = target if type(target) is dict else {}
        target[key] = _put(target.get(key), path[1:], item)
    return target
