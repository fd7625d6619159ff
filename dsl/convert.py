"""Plain values to typed ones, by their annotations, noting every fault on the way."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, Final, TypeVar

from msgspec import Meta, Struct, structs

from cellmesh.dsl.deadlines import parse_time
from cellmesh.dsl.durations import parse_duration, time_left
from cellmesh.dsl.expr import Expression, ExpressionError, Template
from cellmesh.dsl.faults import Findings, Place, TooManyFaults, choices, described, nearest, quoted
from cellmesh.dsl.formats import FORMAT, Format
from cellmesh.dsl.model import Computable, OfType, OneOrMany, case_text
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.shapes import Kind, Shape, fields_of
from cellmesh.dsl.values import Json

BAD: Final[Any] = object()
"""In place of a value whose fault has been noted."""

_S = TypeVar("_S", bound=Struct)
_NAME = Shape(Kind.TEXT, bounds=(Meta(min_length=1, max_length=255),))
_TAKE_ANYTHING = (Kind.ANY, Kind.TEMPLATE)
_TAKES: dict[Kind, tuple[tuple[type, ...], str]] = {
    Kind.NULL: ((type(None),), "empty"),
    Kind.BOOL: ((bool,), "true or false"),
    Kind.INT: ((int,), "a whole number"),
    Kind.FLOAT: ((int, float), "a number"),
    Kind.TEXT: ((str,), "text"),
    Kind.LIST: ((list,), "a list"),
    Kind.MAP: ((dict,), "a map"),
    Kind.STRUCT: ((dict,), "a map"),
    Kind.DURATION: ((str, int, float), "a duration such as 30s"),
    Kind.TIME: ((str, int, float), "a duration such as 30s, or a timestamp"),
    Kind.EXPRESSION: ((str, bool, int, float), "an expression"),
    Kind.SCHEMA: ((dict, bool), "a JSON Schema"),
    Kind.GRAPH: ((dict,), "a map with nodes"),
    Kind.NODE: ((dict,), "a map with a node's settings"),
}
_COMPARISONS = (
    ("ge", operator.ge, "at least"),
    ("gt", operator.gt, "more than"),
    ("le", operator.le, "at most"),
    ("lt", operator.lt, "less than"),
)


class _Pending(Template):
    """In place of a `Computable` setting, until its node runs."""

    __slots__ = ()


class Context:
    """Where a value sits. Outside a workflow that is nowhere: there are no names to check, and no nodes."""

    __slots__ = ("findings", "format")

    def __init__(self, findings: Findings, format: Format = FORMAT) -> None:
        self.findings = findings
        self.format = format

    def marked(self, marks: tuple[object, ...]) -> Context:
        return self

    def formula(self, kind: type[Expression | Template], source: Json, place: Place) -> Any:
        try:
            return kind(source, self.format)
        except ExpressionError as error:
            return self.refuse(place, str(error))

    def nested(self, kind: Kind, value: dict[str, Json], place: Place) -> Any:
        raise TypeError("only a workflow can hold nodes")

    def refuse(self, place: Place, message: str, hint: str = "", *, at_key: bool = False) -> Any:
        self.findings.add(place, message, hint, at_key=at_key)
        return BAD


def convert(shape: Shape, value: Json, place: Place, context: Context) -> Any:
    if shape.marks:
        context = context.marked(shape.marks)
        if Computable() in shape.marks and isinstance(value, str) and "${{" in value:
            return context.formula(_Pending, value, place)
        if OneOrMany() in shape.marks and not isinstance(value, list):
            value = [value]
        if key := next((mark.named_by for mark in shape.marks if isinstance(mark, OfType)), None):
            name = convert(_NAME, value, place, context)
            return BAD if name is BAD else context.nested(Kind.NODE, {key: name}, (*place[:-1], name))
    if not _takes(shape, value):
        return _mismatch(shape, value, place, context)
    converter = _CONVERTERS.get(shape.kind)
    result = value if converter is None else converter(shape, value, place, context)
    for bound in shape.bounds:
        if result is not BAD and (broken := _broken(bound, result)):
            unit = "ms" if isinstance(value, str) and isinstance(result, int) else ""
            return context.refuse(place, f"{subject(place)} must {broken}{unit}")
    return result


def convert_struct(
    struct: type[Struct], value: dict[str, Json], place: Place, context: Context, others: Collection[str] = ()
) -> Any:
    """`others` are keys of the same map that the caller deals with."""
    fields = fields_of(struct)
    given = {}
    misspelt = set()
    for key, item in value.items():
        if field := fields.get(key):
            given[field.name] = convert(field.shape, item, (*place, key), context)
        elif key not in others:
            refuse_key(key, [*fields, *others], place, context)
            misspelt.add(nearest(key, [*fields, *others]))
    for key in _required(struct):
        if key not in value:
            given[fields[key].name] = BAD
            if key not in misspelt:
                context.refuse(place, f"{subject(place)} needs {key!r}", at_key=True)
    # Rules across keys would only repeat the fault of one that is misspelt.
    if BAD in given.values() or (misspelt and not misspelt.isdisjoint(fields)):
        return BAD
    try:
        return struct(**given)
    except ValueError as error:
        return context.refuse(place, str(error), at_key=True)


def computed(settings: _S, names: Callable[[], Mapping[str, Any]]) -> _S:
    """With each `Computable` setting evaluated, and checked as if it had been written."""
    values, context = {}, Context(Findings())
    for key, field in fields_of(type(settings)).items():
        if isinstance(pending := getattr(settings, field.name), _Pending):
            if (value := pending.render(names())) is None:
                raise ExpressionError(f"the expression for {key!r} gives null")
            if pending.format > 1 and Kind.DURATION in (part.kind for part in field.shape.parts):
                value = time_left(value)
            # Without its marks, a result that holds `${{` stays data.
            with suppress(TooManyFaults):
                values[field.name] = convert(structs.replace(field.shape, marks=()), value, (key,), context)
            if context.findings:
                raise ExpressionError(context.findings[0].message)
    return structs.replace(settings, **values) if values else settings


def is_computed(*settings: object) -> bool:
    """Whether any of these `Computable` settings is not known until its node runs."""
    return any(isinstance(setting, _Pending) for setting in settings)


@cache
def _required(struct: type[Struct]) -> tuple[str, ...]:
    return tuple(key for key, field in fields_of(struct).items() if field.required)


def refuse_key(key: str, known: Collection[str], place: Place, context: Context) -> None:
    hint = "put a space after the colon" if key.partition(":")[0] in known else choices(key, known)
    context.refuse((*place, key), f"unknown key {quoted(key)}", hint, at_key=True)


def subject(place: Place) -> str:
    if not place:
        return "the file"
    last = place[-1]
    return quoted(last) if isinstance(last, str) else f"item {last + 1} of {subject(place[:-1])}"


def _takes(shape: Shape, value: Json) -> bool:
    if taken := _TAKES.get(shape.kind):
        return type(value) in taken[0] or (shape.kind is Kind.INT and _is_whole(value))
    if shape.kind in _TAKE_ANYTHING:
        return True
    if shape.kind is Kind.CHOICE:
        return any(type(value) is type(choice) and value == choice for choice in shape.target)
    return _member(shape, value) is not None


def _is_whole(value: Json) -> bool:
    return type(value) is float and value.is_integer()


def _member(union: Shape, value: Json) -> Shape | None:
    first = union.parts[0]
    if (
        value is not None
        and len(union.parts) == 2
        and union.parts[1].kind is Kind.NULL
        and _takes(first, value)
    ):
        return first
    # A condition that was left blank must not read as "no condition".
    if value is None and any(part.kind is Kind.EXPRESSION for part in union.parts):
        return None
    fitting = [part for part in union.parts if OneOrMany() in part.marks or _takes(part, value)]
    return min(fitting, key=lambda part: part.kind in _TAKE_ANYTHING, default=None)


def _mismatch(shape: Shape, value: Json, place: Place, context: Context) -> Any:
    parts = shape.parts if shape.kind is Kind.UNION else (shape,)
    words = [case_text(choice) for part in parts if part.kind is Kind.CHOICE for choice in part.target]
    kinds = [part.kind for part in parts if part.kind in _TAKES and part.kind is not Kind.NULL]
    wanted = " or ".join(words + [_TAKES[kind][1] for kind in kinds])
    hint = ""
    if isinstance(value, str):
        if "${{" in value:
            hint = "this setting is fixed, and takes no expression"
        elif words:
            hint = choices(value, words)
        elif Kind.LIST in kinds:
            hint = "put it in [ ]"
    elif Kind.TEXT in kinds and isinstance(value, int | float):
        hint = "put it in quotes"
    return context.refuse(place, f"{subject(place)} must be {wanted}, but is {described(value)}", hint)


def _broken(bound: Meta, value: Any) -> str:
    if isinstance(value, (int, float)):
        for name, holds, words in _COMPARISONS:
            if (limit := getattr(bound, name)) is not None and not holds(value, limit):
                return f"be {words} {limit}"
    elif isinstance(value, (str, tuple, list, dict, set, frozenset)):
        unit = "characters" if isinstance(value, str) else "items"
        if bound.min_length is not None and len(value) < bound.min_length:
            return f"have at least {bound.min_length} {unit}" if bound.min_length > 1 else "not be empty"
        if bound.max_length is not None and len(value) > bound.max_length:
            return f"have at most {bound.max_length} {unit}"
        if bound.pattern is not None and isinstance(value, str) and not re.search(bound.pattern, value):
            return f"match {bound.pattern}"
    return ""


def _list(shape: Shape, value: Json, place: Place, context: Context) -> Any:
    items = [convert(shape.parts[0], item, (*place, index), context) for index, item in enumerate(value)]
    return BAD if any(item is BAD for item in items) else shape.target(items)


def _map(shape: Shape, value: Json, place: Place, context: Context) -> Any:
    keys, items = shape.parts
    result = {
        convert(keys, key, (*place, key), context): convert(items, item, (*place, key), context)
        for key, item in value.items()
    }
    return BAD if BAD in result or any(item is BAD for item in result.values()) else result


def _union(shape: Shape, value: Json, place: Place, context: Context) -> Any:
    member = _member(shape, value)
    return BAD if member is None else convert(member, value, place, context)


def _expression(shape: Shape, value: Json, place: Place, context: Context) -> Any:
    return context.formula(Expression, value if isinstance(value, str) else str(value).lower(), place)


def _nested(shape: Shape, value: Json, place: Place, context: Context) -> Any:
    return context.nested(shape.kind, value, place)


_Converter = Callable[[Shape, Json, Place, Context], Any]


def _calling(function: Callable[[Json], Any]) -> _Converter:
    def converter(shape: Shape, value: Json, place: Place, context: Context) -> Any:
        try:
            return function(value)
        except (ValueError, OverflowError) as error:
            return context.refuse(place, f"{subject(place)}: {error}")

    return converter


def _schema(shape: Shape, value: Json, place: Place, context: Context) -> Any:
    schema = _calling(partial(Schema, format=context.format))(shape, value, place, context)
    if schema is not BAD and context.findings.strict:
        for inner, hint in schema.slips():
            message = f"{quoted(str(inner[-1]))} is not a keyword of JSON Schema, so it would check nothing"
            context.refuse(place + inner, message, hint, at_key=True)
    return schema


_CONVERTERS: dict[Kind, _Converter] = {
    Kind.INT: _calling(int),
    Kind.FLOAT: _calling(float),
    Kind.CHOICE: lambda shape, value, place, context: shape.target[value],
    Kind.LIST: _list,
    Kind.MAP: _map,
    Kind.STRUCT: lambda shape, value, place, context: convert_struct(shape.target, value, place, context),
    Kind.UNION: _union,
    Kind.DURATION: _calling(parse_duration),
    Kind.TIME: _calling(parse_time),
    Kind.EXPRESSION: _expression,
    Kind.TEMPLATE: lambda shape, value, place, context: context.formula(Template, value, place),
    Kind.SCHEMA: _schema,
    Kind.GRAPH: _nested,
    Kind.NODE: _nested,
}
