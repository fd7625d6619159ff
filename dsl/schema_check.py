"""The jsonschema library, held to RE2, local references and a budget. Imported on first use."""

import re
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from difflib import get_close_matches
from fractions import Fraction
from functools import cache, lru_cache
from itertools import islice
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from cellmesh.dsl.faults import MAX_QUOTED, Place, place_text, quoted, suggestion
from cellmesh.dsl.formats import Format
from cellmesh.dsl.misfits import Misfit, misfits
from cellmesh.dsl.string_formats import FORMATS, is_possible
from cellmesh.dsl.values import Json, plain

MAX_VALUES = 50_000
MAX_NESTING = 32
MAX_EXPANSION = 2_000
"""Subschemas that apply to one value once references are followed."""
MAX_FAULTS = 20
MAX_MESSAGE = 300
BASE_STEPS = 100_000
STEPS_PER_VALUE = 100
_CHARACTERS_PER_STEP = 64

_ONE = {"additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"}
_ONE |= {"items", "unevaluatedItems", "contains", "not", "if", "then", "else"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_IN_PLACE = {"not", "if", "then", "else", "allOf", "anyOf", "oneOf", "dependentSchemas"}
_OF_SHAPE = {"type", "required", "dependentRequired", "additionalProperties", "minItems", "maxItems"}
"""They judge a map or a list without looking at its values."""
_ACTING = {*Draft202012Validator.VALIDATORS, "then", "else", "minContains", "maxContains", "default"}
_KNOWN = _ACTING | _ONE | _MAPS | {"$anchor", "$comment", "$dynamicAnchor", "$vocabulary"}
_KNOWN |= {"title", "description", "examples", "example", "deprecated", "readOnly", "writeOnly"}
_KNOWN |= {"contentEncoding", "contentMediaType", "discriminator", "nullable", "xml", "externalDocs"}
"""With those that OpenAPI adds."""
_SHORT = {"min": "minimum", "max": "maximum", "regex": "pattern"}
_TYPES = ("string", "number", "integer", "boolean", "object", "array")
_LIKENESS = 0.8
_UNSUPPORTED = {
    "$dynamicRef": "use $ref",
    "$recursiveRef": "use $ref",
    "$id": "only the top of a schema may have one; use $anchor",
    "dependencies": "use dependentRequired or dependentSchemas",
}


class Checker:
    def __init__(self, source: Json, format: Format, string_formats: bool) -> None:
        if self.size_of(source) > MAX_VALUES:
            raise ValueError(f"the schema is past the limit of {MAX_VALUES:,} values")
        self.root = plain(source)
        if isinstance(self.root, dict):
            self.root.pop("$id", None)
        parts = dict(_walk(self.root, (), 0))
        error = next(_META.iter_errors(_brief(self.root)), None)
        if error is not None:
            # Where the specification has alternatives, the first is the usual way to write it.
            raise ValueError(f"not a JSON Schema: {_message(error.context[0] if error.context else error)}")
        maps = [part for part in parts.values() if isinstance(part, dict)]
        _check_patterns(maps)
        named = {_pointer(place): part for place, part in parts.items()}
        named |= {f"#{part['$anchor']}": part for part in maps if "$anchor" in part}
        self.targets = {part["$ref"]: _target(part["$ref"], named) for part in maps if "$ref" in part}
        sizes: dict[int, int] = {}
        for part in maps:
            self._expansion(part, sizes, 0)
        self._validator = _validator(format, string_formats)(self.root, registry=Registry())

    @staticmethod
    def size_of(value: Json) -> int:
        size, pending = 0, [value]
        while pending:
            item = pending.pop()
            size += 1
            if isinstance(item, str):
                size += len(item) // _CHARACTERS_PER_STEP
            elif isinstance(item, dict):
                pending.extend(item.values())
            elif isinstance(item, list):
                pending.extend(item)
        return size

    def faults(self, value: Json, unknown: Collection[Place] = ()) -> list[str]:
        if (errors := self._errors(value, unknown)) is None:
            return ["the value costs too much to check against this schema: simplify one of them"]
        return [_message(best_match([error])) for error in errors]

    def misfits(self, value: Json) -> tuple[Misfit, ...]:
        found = dict.fromkeys(each for error in self._errors(value, ()) or () for each in misfits(error))
        return tuple(found)[:MAX_FAULTS]

    def slips(self) -> Iterator[tuple[Place, str]]:
        for place, part in _walk(self.root, (), 0):
            for key in part if isinstance(part, dict) else ():
                if key not in _KNOWN and not key.startswith("x-") and (hint := _meant(key, part)):
                    yield (*place, key), hint

    def _errors(self, value: Json, unknown: Collection[Place]) -> list[ValidationError] | None:
        """None if the value costs too much to check."""
        token = _budget.set(_Budget(BASE_STEPS + STEPS_PER_VALUE * self.size_of(value)))
        try:
            errors = self._validator.iter_errors(_brief(value))
            certain = (error for error in errors if not unknown or _is_certain(error, unknown))
            return list(islice(certain, MAX_FAULTS))
        except (_Spent, RecursionError, OverflowError):
            return None
        finally:
            _budget.reset(token)

    def _expansion(self, part: Json, sizes: dict[int, int], depth: int) -> int:
        if not isinstance(part, dict):
            return 1
        if id(part) not in sizes:
            if depth > MAX_NESTING:
                raise ValueError(f"$ref leads back to itself, or through more than {MAX_NESTING} schemas")
            inner = [child for place, child in _subschemas(part) if place[0] in _IN_PLACE]
            if "$ref" in part:
                inner.append(self.targets[part["$ref"]])
            sizes[id(part)] = 1 + sum(self._expansion(child, sizes, depth + 1) for child in inner)
            if sizes[id(part)] > MAX_EXPANSION:
                raise ValueError(f"more than {MAX_EXPANSION:,} subschemas apply to one value")
        return sizes[id(part)]


def _meant(key: str, schema: dict[str, Json]) -> str:
    """Empty for a keyword that may be an annotation, which the draft allows."""
    acting = {name.lower(): name for name in sorted(_ACTING)}
    close = get_close_matches(key[:MAX_QUOTED].lower(), acting, n=1, cutoff=_LIKENESS)
    if name := acting[close[0]] if close else _SHORT.get(key):
        return f"did you mean {name!r}? An annotation of your own may begin with x-"
    value = schema[key]
    describes = value in _TYPES or (isinstance(value, dict) and not _ACTING.isdisjoint(value))
    if describes and schema.get("type", "object") == "object":
        return "a field goes under 'properties'. An annotation of your own may begin with x-"
    return ""


def _is_certain(error: ValidationError, unknown: Collection[Place]) -> bool:
    place = tuple(error.absolute_path)
    if place in unknown or not {"then", "else"}.isdisjoint(error.absolute_schema_path):
        return False
    return error.validator in _OF_SHAPE or not any(each[: len(place)] == place for each in unknown)


def _subschemas(schema: dict[str, Json]) -> Iterator[tuple[Place, Json]]:
    for key, value in schema.items():
        if key in _ONE:
            yield (key,), value
        elif key in _LISTS and isinstance(value, list):
            yield from (((key, index), child) for index, child in enumerate(value))
        elif key in _MAPS and isinstance(value, dict):
            yield from (((key, name), child) for name, child in value.items())


def _walk(schema: Json, place: Place, depth: int) -> Iterator[tuple[Place, Json]]:
    yield place, schema
    if not isinstance(schema, dict):
        return
    if depth > MAX_NESTING:
        raise ValueError(f"the schema is nested more than {MAX_NESTING} deep")
    # With `$schema` the library would switch to a stock validator, and so to Python's own patterns.
    schema.pop("$schema", None)
    for key, advice in _UNSUPPORTED.items():
        if key in schema:
            raise ValueError(f"{place_text((*place, key))} is not supported: {advice}")
    # The library compares every pair in this list, however long it is.
    if isinstance(schema.get("type"), list) and len(schema["type"]) > 7:
        raise ValueError(f"{place_text((*place, 'type'))} lists more types than JSON has")
    for step, child in _subschemas(schema):
        yield from _walk(child, place + step, depth + 1)


def _pointer(place: Place) -> str:
    return "#" + "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in place)


def _target(reference: str, named: dict[str, Json]) -> Json:
    if unquote(reference) not in named or not reference.startswith("#"):
        raise ValueError(f"$ref {quoted(reference)} is not a part of this schema, such as '#/$defs/NAME'")
    return named[unquote(reference)]


def _check_patterns(parts: list[Json]) -> None:
    for part in parts:
        for pattern in [
            *part.get("patternProperties", ()),
            *([part["pattern"]] if "pattern" in part else ()),
        ]:
            _compiled(pattern)
    # The library works out `unevaluatedProperties` with Python's patterns, which can take for ever.
    if all(any(key in part for part in parts) for key in ("unevaluatedProperties", "patternProperties")):
        raise ValueError("unevaluatedProperties cannot go with patternProperties: use additionalProperties")


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 1 << 21
    # Schemas spell a code point as ECMAScript does.
    spelled = re.sub(r"\\u([0-9a-fA-F]{4})|\\.", lambda m: rf"\x{{{m[1]}}}" if m[1] else m[0], pattern)
    try:
        return re2.compile(spelled, options)
    except re2.error:
        raise ValueError(
            f"the pattern {quoted(pattern)} is not valid RE2, which has no lookaround or backreferences"
        ) from None


class _Spent(Exception):
    pass


@dataclass
class _Budget:
    steps: int


_budget: ContextVar[_Budget] = ContextVar("budget")


def _spend(steps: int) -> None:
    budget = _budget.get()
    budget.steps -= steps
    if budget.steps < 0:
        raise _Spent


# The library puts the repr of a value in every message, even in those it discards. These keep that short.
class _Map(dict[str, Any]):
    def __repr__(self) -> str:
        return "the map"


class _List(list[Any]):
    def __repr__(self) -> str:
        return "the list"


class _Text(str):
    def __repr__(self) -> str:
        return f"text of {len(self):,} characters"


def _brief(value: Json) -> Json:
    if isinstance(value, dict):
        return _Map({_brief(key): _brief(item) for key, item in value.items()})
    if isinstance(value, list):
        return _List(map(_brief, value))
    return _Text(value) if isinstance(value, str) and len(value) > 60 else value


def _message(error: Any) -> str:
    place = tuple(error.absolute_path)
    text = f"{place_text(place)}: {error.message}" if place else str(error.message)
    return text if len(text) <= MAX_MESSAGE else text[:MAX_MESSAGE] + "..."


def _matches(pattern: str, text: str) -> bool:
    _spend(1 + len(text) // _CHARACTERS_PER_STEP)
    return _compiled(pattern).search(str.__str__(text)) is not None


def _pattern(validator: Any, pattern: str, value: Json, schema: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {quoted(pattern)}")


def _pattern_properties(
    validator: Any, patterns: Json, value: Json, schema: Json
) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        for pattern, child in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], child, path=key)


def _additional(validator: Any, child: Json, value: Json, schema: Json) -> Iterator[ValidationError]:
    named = schema.get("properties", {})
    for count, key in enumerate(value if isinstance(value, dict) else ()):
        if key in named or any(_matches(pattern, key) for pattern in schema.get("patternProperties", ())):
            continue
        if child is not False:
            yield from validator.descend(value[key], child, path=key)
            continue
        hint = suggestion(key, named) if count < MAX_FAULTS else ""
        _spend(len(named) if count < MAX_FAULTS else 1)
        yield ValidationError(f"unknown field{f' ({hint})' if hint else ''}", path=[key])


def _frozen(value: Json) -> object:
    _spend(1)
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return (bool, value) if isinstance(value, bool) else value


def _unique(validator: Any, wanted: bool, value: Json, schema: Json) -> Iterator[ValidationError]:
    if wanted and isinstance(value, list) and len(set(map(_frozen, value))) < len(value):
        yield ValidationError("the list has repeated items")


def _multiple_of(validator: Any, unit: float, value: Json, schema: Json) -> Iterator[ValidationError]:
    """As the numbers are written in decimal: the double nearest to 19.99 is no multiple of any hundredth."""
    if type(value) in (int, float) and Fraction(repr(value)) % Fraction(repr(unit)):
        yield ValidationError(f"{value!r} is not a multiple of {unit!r}")


def _format(validator: Any, name: str, value: Json, schema: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and name in FORMATS:
        pattern, example = FORMATS[name]
        if not (_matches(f"^(?:{pattern})$", value) and is_possible(name, value)):
            yield ValidationError(f"{value!r} is not in the format {name!r}, as in {example}")


def _metered(name: str, keyword: Callable[..., Any]) -> Callable[..., Any]:
    scans = name in _ONE - _IN_PLACE or name == "patternProperties"

    def metered(validator: Any, setting: Json, value: Json, schema: Json) -> Any:
        steps = 1 + (len(setting) // 8 if isinstance(setting, list | dict) else 0)
        _spend(steps + (len(value) if scans and isinstance(value, list | dict) else 0))
        if name.startswith("unevaluated") and isinstance(value, list | dict):
            _spend(len(value) ** 2 // 1024)
        return keyword(validator, setting, value, schema)

    return metered


_KEYWORDS: dict[str, Callable[..., Any]] = {
    **Draft202012Validator.VALIDATORS,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional,
    "uniqueItems": _unique,
}


@cache
def _validator(format: Format, string_formats: bool) -> Any:
    keywords = _KEYWORDS | ({"multipleOf": _multiple_of} if format > 1 else {})
    keywords |= {"format": _format} if string_formats else {}
    return validators.extend(  # type: ignore[no-untyped-call]
        Draft202012Validator, {name: _metered(name, keyword) for name, keyword in keywords.items()}
    )


_META = Draft202012Validator(Draft202012Validator.META_SCHEMA, registry=Registry())
