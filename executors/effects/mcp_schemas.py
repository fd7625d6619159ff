"""The part of an MCP tool's schema that a cell can check. The server checks the whole."""

from contextlib import suppress

from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json

_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_NUMBERS |= {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def checkable(source: Json) -> Schema:
    """Accepts whatever `source` does, in any draft from 4 on, and perhaps more."""
    with suppress(ValueError, RecursionError):
        return Schema(_loosened(source))
    return Schema({})


def _loosened(schema: Json) -> Json:
    """Drops `not` and `if` whole, since to loosen what is inside them could tighten the schema."""
    if not isinstance(schema, dict):
        return schema is not False
    if "$ref" in schema:  # Up to draft 7, what stands beside a reference does not count.
        schema = {key: schema[key] for key in ("$ref", "$defs", "definitions") if key in schema}
    kept = {key: value for key, value in schema.items() if _is_portable(key, value)}
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            kept[key] = {name: _loosened(part) for name, part in schema[key].items()}
    for key, looser in (("oneOf", "anyOf"), ("anyOf", "anyOf"), ("allOf", "allOf")):
        if isinstance(schema.get(key), list):
            kept[looser] = [_loosened(part) for part in schema[key]]
    # Before 2020-12 a tuple's parts were a list under `items`.
    first = schema["items"] if isinstance(schema.get("items"), list) else schema.get("prefixItems")
    if first and isinstance(first, list):
        kept["prefixItems"] = [_loosened(part) for part in first]
    if "items" in schema:
        kept["items"] = _loosened(schema["items"])
    if "additionalProperties" in schema and "patternProperties" not in schema:
        kept["additionalProperties"] = _loosened(schema["additionalProperties"])
    return {"anyOf": [kept, {"type": "null"}]} if schema.get("nullable") is True else kept


def _is_portable(key: str, value: Json) -> bool:
    """Whether a keyword with no schema inside it means the same here as on the server."""
    match key:
        case "type":
            return all(name in _TYPES for name in (value if isinstance(value, list) else [value]))
        case "enum" | "required":
            return isinstance(value, list)
        case "pattern":
            return _is_re2(value)
    return key in ("const", "uniqueItems", "$ref", "$anchor") or (
        key in _NUMBERS and type(value) in (int, float)
    )


def _is_re2(pattern: Json) -> bool:
    """RE2 knows only ASCII spaces, and only ASCII letters and digits where a Python server knows all."""
    with suppress(ValueError):
        Schema({"pattern": pattern})
        return not any(escape in pattern for escape in (r"\s", r"\w", r"\b"))
    return False
