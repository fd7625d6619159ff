"""A skill as a model is told of it: its docstring, and a JSON Schema of the arguments that its hints take."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import count
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from cellmesh.dsl.values import Json
from cellmesh.executors.functions import hints
from cellmesh.executors.functions.arguments import MAPPINGS, SEQUENCES, is_pydantic, required_keys
from cellmesh.executors.functions.hints import Hint, Scope
from cellmesh.executors.functions.models import is_record
from cellmesh.executors.functions.results import is_scalar, is_text, to_json
from cellmesh.executors.functions.signatures import Signature

MAX_CLASSES = 1_000
"""Written out in one schema. Any further one is only said to be an object."""

_KEYWORDS = {
    "description": "description",
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
}
"""By the attribute that msgspec, pydantic and annotated-types all give to a note."""


def as_tool(signature: Signature) -> Json:
    """What a `partial` has bound is not offered."""
    partials = [layer for layer in signature.layers if isinstance(layer, partial)]
    bound, taken = {name for each in partials for name in each.keywords}, signature.parameters
    writer = _Writer()
    fields = {name: hint for name, hint in signature.hints.items() if name not in bound}
    if not taken.others:
        names = (name for name in (*taken.required, *taken.optional) if name not in bound)
        fields = {name: fields.get(name) or Hint(Any, Scope({})) for name in names}
    schema = writer.record(fields, taken.required, closed=not taken.others)
    definitions = {"$defs": writer.definitions} if writer.definitions else {}
    return {"description": _docstring(signature.layers), "parameters": schema | definitions}


def _docstring(layers: list[Any]) -> str:
    texts = (layer.__doc__ for layer in layers if not isinstance(layer, partial))
    return inspect.cleandoc(next((text for text in texts if text and isinstance(text, str)), ""))


class _Writer:
    def __init__(self) -> None:
        self.definitions: dict[str, Json] = {}
        self._open: list[object] = []
        self._numbers = count()

    def schema(self, hint: Hint) -> Json:
        """A hint that cannot be understood takes anything, as it does in a call."""
        hint = hint.resolved()
        if hint.type in self._open:
            return {"type": "object"} if isinstance(hint.type, type) else {}
        self._open.append(hint.type)
        try:
            return self._built(*hint)
        except Exception:
            return {}
        finally:
            self._open.pop()

    def record(self, fields: Mapping[str, Hint], required: Iterable[str], closed: bool) -> Json:
        properties = {name: self.schema(hint) for name, hint in fields.items()}
        schema = {"type": "object", "properties": properties, "required": list(required)}
        return schema | ({"additionalProperties": False} if closed else {})

    def _built(self, hint: Any, scope: Scope) -> Json:
        origin, arguments = get_origin(hint) or hint, get_args(hint)
        parts = [Hint(part, scope) for part in arguments]
        if origin is Annotated:
            return _noted(self.schema(parts[0]), arguments[1:])
        if origin is Union or origin is UnionType:
            return {"anyOf": [self.schema(part) for part in parts]}
        if origin is Literal:
            return _one_of(arguments)
        if hint is None or hint is NoneType:
            return {"type": "null"}
        if not isinstance(origin, type):
            return {}
        if is_pydantic(origin):
            return self._pydantic(hint)
        return self._container(origin, parts) or self._instance(origin, scope.applied(origin, arguments))

    def _container(self, cls: type, parts: list[Hint]) -> Json:
        if cls is tuple and parts and parts[-1].type is not ...:
            places = [self.schema(part) for part in parts]
            size = {"minItems": len(places), "maxItems": len(places)}
            return {"type": "array", "prefixItems": places, "items": {"anyOf": places}, **size}
        if cls is tuple or cls in SEQUENCES or cls is Iterable:
            return {"type": "array", "items": self.schema(parts[0]) if parts else {}}
        if cls in MAPPINGS:
            return {"type": "object"} | ({"additionalProperties": self.schema(parts[1])} if parts[1:] else {})
        return None

    def _instance(self, cls: Any, scope: Scope) -> Json:
        if issubclass(cls, Enum):
            return _one_of(cls)
        if issubclass(cls, Decimal):
            return {"anyOf": [{"type": "number"}, {"type": "string", "format": "decimal"}]}
        if is_text(cls):
            return {"type": "string"}
        if (base := next((each for each in cls.__mro__ if is_scalar(each)), None)) is not None:
            return msgspec.json.schema(base)
        typed_dict = hasattr(cls, "__required_keys__")
        if not (typed_dict or is_record(cls) or hasattr(cls, "_fields")):
            return {}
        if next(self._numbers) >= MAX_CLASSES:
            return {"type": "object"}
        declared = hints.fields(cls, scope)
        if typed_dict:
            return self.record(declared, required_keys(cls, declared), closed=False)
        return self._constructor(cls, declared, scope)

    def _constructor(self, cls: Any, declared: dict[str, Hint], scope: Scope) -> Json:
        written: dict[str, str] = {}
        if issubclass(cls, msgspec.Struct):
            written = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
        taken = inspect.signature(cls, **hints.LAZY).parameters.values()
        named = {
            written.get(p.name, p.name): p for p in taken if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }
        fields = {key: declared.get(each.name) or Hint(each.annotation, scope) for key, each in named.items()}
        return self.record(fields, (key for key, each in named.items() if each.default is each.empty), True)

    def _pydantic(self, hint: Any) -> Json:
        """Its definitions move to the top, under names that those of another argument do not have."""
        from pydantic import TypeAdapter

        prefix = f"m{next(self._numbers)}_"
        schema = TypeAdapter(hint).json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
        self.definitions |= {prefix + name: each for name, each in schema.pop("$defs", {}).items()}
        return schema


def _one_of(choices: Iterable[object]) -> Json:
    values = [to_json(each) for each in choices]
    return ({"type": "string"} if all(isinstance(each, str) for each in values) else {}) | {"enum": values}


def _noted(schema: Json, notes: Iterable[Any]) -> Json:
    """With the descriptions and bounds in the notes of an `Annotated`. Plain text is a description."""
    unit = "Items" if schema.get("type") == "array" else "Length"
    keywords = _KEYWORDS | {"min_length": f"min{unit}", "max_length": f"max{unit}"}
    for note in (each for outer in notes for each in (outer, *getattr(outer, "metadata", ()))):
        if isinstance(note, str):
            schema["description"] = note
        for attribute, keyword in keywords.items():
            with suppress(AttributeError):
                if type(value := getattr(note, attribute)) in (str, int, float):
                    schema[keyword] = value
    return schema
