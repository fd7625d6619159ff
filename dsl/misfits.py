"""How a value misses its schema, in words for the person who filled in a form."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from cellmesh.dsl.faults import Place
from cellmesh.dsl.string_formats import FORMATS

_BOUNDS = {
    "minimum": "must be {} or more",
    "maximum": "must be {} or less",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "multipleOf": "must be in steps of {}",
}
_SIZES = {
    "minLength": ("at least", "character"),
    "maxLength": ("at most", "character"),
    "minItems": ("at least", "item"),
    "maxItems": ("at most", "item"),
    "minProperties": ("at least", "answer"),
    "maxProperties": ("at most", "answer"),
}
_TYPES = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "boolean": "yes or no",
    "array": "a list",
    "object": "a group of fields",
    "null": "empty",
}
_OTHERS = {
    "enum": "is not one of the choices",
    "const": "is not the answer that is needed here",
    "uniqueItems": "has the same item twice",
    "additionalProperties": "is not asked for",
}
MAX_EXAMPLE = 100


class Misfit(Struct, frozen=True):
    """A fault in a form's answers. `path` leads to the field, and `message` goes on from the field's name."""

    path: Place
    message: str


def misfits(error: Any) -> Iterator[Misfit]:
    """Of one error of the jsonschema library."""
    path = tuple(step if isinstance(step, int) else str.__str__(step) for step in error.absolute_path)
    keyword, setting = error.validator, error.validator_value
    if keyword in ("required", "dependentRequired"):
        given = error.instance
        names = setting if keyword == "required" else [n for k in setting if k in given for n in setting[k]]
        yield from (Misfit((*path, name), "must be filled in") for name in names if name not in given)
    elif meant := _meant(error):
        for inner in meant:
            yield from misfits(inner)
    else:
        yield Misfit(path, _message(keyword, setting, error.schema))


def _meant(error: Any) -> list[Any]:
    """The errors of the one alternative that the value is evidently meant for, if there is one."""
    alternatives: dict[int, list[Any]] = {}
    for inner in error.context:
        alternatives.setdefault(inner.relative_schema_path[0], []).append(inner)
    near = [errors for errors in alternatives.values() if not any(map(_rules_out, errors))]
    return near[0] if len(near) == 1 else []


def _rules_out(error: Any) -> bool:
    """Another type, or another value of a field that tells the alternatives apart."""
    depth = len(error.relative_path)
    return bool((error.validator == "type" and depth == 0) or (error.validator == "const" and depth <= 1))


def _message(keyword: str, setting: Any, schema: Any) -> str:
    if keyword in _BOUNDS:
        return _BOUNDS[keyword].format(setting)
    if keyword in _SIZES:
        bound, unit = _SIZES[keyword]
        return f"must have {bound} {setting} {unit}{'s' * (setting != 1)}"
    if keyword == "type":
        names = [setting] if isinstance(setting, str) else setting
        return f"must be {' or '.join(_TYPES[name] for name in names)}"
    if keyword in ("pattern", "format"):
        examples = [*schema.get("examples", ()), *([FORMATS[setting][1]] if keyword == "format" else ())]
        example = f", such as {str(examples[0])[:MAX_EXAMPLE]}" if examples else ""
        return f"is not in the expected form{example}"
    return _OTHERS.get(keyword, "is not accepted as it stands")
