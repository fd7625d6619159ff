"""Finds the expressions, bodies and inline nodes in the settings of any node type."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import get_args

from msgspec import Struct, structs

from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.model import Graph, Node, Sees
from cellmesh.dsl.schemas import Schema

Part = Expression | Template | Graph | Node


def parts(value: object, sees: tuple[str, ...] = ()) -> Iterator[tuple[Part, tuple[str, ...]]]:
    """Each part, with the extra names that the node gives it."""
    if isinstance(value, Part):
        yield value, sees
    elif isinstance(value, Struct) and not isinstance(value, Schema):
        for name, extra in _fields(type(value)):
            if (held := getattr(value, name)) is not None:
                yield from parts(held, sees + extra)
    elif isinstance(value, dict | list | tuple):
        for held in value.values() if isinstance(value, dict) else value:
            yield from parts(held, sees)


@cache
def _fields(struct: type[Struct]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    return tuple((field.name, _seen(field.type)) for field in structs.fields(struct))


def _seen(annotation: object) -> tuple[str, ...]:
    if isinstance(annotation, Sees):
        return annotation.names
    return tuple(name for inner in get_args(annotation) for name in _seen(inner))
