"""What an annotation asks of a value. The loader and the editor's schema both read this."""

from __future__ import annotations

from enum import Enum, IntEnum, auto
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.model import Computable, Duration, Graph, Node, Time
from cellmesh.dsl.schemas import Schema


class Kind(IntEnum):
    ANY = auto()
    NULL = auto()
    BOOL = auto()
    INT = auto()
    FLOAT = auto()
    TEXT = auto()
    CHOICE = auto()
    LIST = auto()
    MAP = auto()
    STRUCT = auto()
    UNION = auto()
    DURATION = auto()
    TIME = auto()
    EXPRESSION = auto()
    TEMPLATE = auto()
    SCHEMA = auto()
    GRAPH = auto()
    NODE = auto()


class Shape(Struct, frozen=True, eq=False):
    kind: Kind
    target: Any = None
    """The class of a struct or list, or for a choice what each written value stands for."""
    parts: tuple[Shape, ...] = ()
    """A list's item, a map's key and value, or a union's members."""
    bounds: tuple[msgspec.Meta, ...] = ()
    marks: tuple[object, ...] = ()


class Field(Struct, frozen=True):
    name: str
    shape: Shape
    required: bool
    default: Any


_SIMPLE: dict[Any, Kind] = {
    Any: Kind.ANY,
    object: Kind.ANY,
    NoneType: Kind.NULL,
    bool: Kind.BOOL,
    int: Kind.INT,
    float: Kind.FLOAT,
    str: Kind.TEXT,
    Duration: Kind.DURATION,
    Expression: Kind.EXPRESSION,
    Template: Kind.TEMPLATE,
    Schema: Kind.SCHEMA,
    Graph: Kind.GRAPH,
    Node: Kind.NODE,
}


def shape_of(annotation: Any) -> Shape:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner = shape_of(arguments[0])
        bounds = tuple(extra for extra in arguments[1:] if isinstance(extra, msgspec.Meta))
        marks = tuple(extra for extra in arguments[1:] if not isinstance(extra, msgspec.Meta))
        return replace(inner, bounds=inner.bounds + bounds, marks=inner.marks + marks)
    if origin in (Union, UnionType) and set(arguments) >= set(get_args(Time)):
        time = Shape(Kind.UNION, parts=(Shape(Kind.TIME), Shape(Kind.NULL)))
        return replace(time if NoneType in arguments else time.parts[0], marks=(Computable(),))
    if origin in (Union, UnionType):
        members = (shape_of(member) for member in arguments if member is not msgspec.UnsetType)
        return Shape(Kind.UNION, parts=tuple(members))
    if origin is Literal:
        return Shape(Kind.CHOICE, {getattr(value, "value", value): value for value in arguments})
    if origin in (list, set, frozenset) or (origin is tuple and arguments[1:] == (...,)):
        return Shape(Kind.LIST, origin, (shape_of(arguments[0]),))
    if origin is dict:
        return Shape(Kind.MAP, parts=tuple(map(shape_of, arguments)))
    if annotation in _SIMPLE:
        return Shape(_SIMPLE[annotation])
    if hasattr(annotation, "__supertype__"):
        return shape_of(annotation.__supertype__)
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return Shape(Kind.CHOICE, {member.value: member for member in annotation})
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return Shape(Kind.STRUCT, annotation)
    raise TypeError(f"a setting cannot have the type {annotation!r}")


@cache
def fields_of(struct: type[msgspec.Struct]) -> dict[str, Field]:
    """By the key that a document writes."""
    hints = get_type_hints(struct, include_extras=True)
    return {
        field.encode_name: Field(field.name, shape_of(hints[field.name]), field.required, field.default)
        for field in msgspec.structs.fields(struct)
    }
