"""A JSON Schema of documents, for editors, from the annotations that drive the loader."""

from enum import Enum

from msgspec import Struct

from cellmesh.dsl import durations
from cellmesh.dsl.keys import MAX_ID, NOT_INLINE, VERSION, EdgeKeys, FinallyKeys, Metadata, NodeTypes
from cellmesh.dsl.model import Computable, NodeKeys, OfType, OneOrMany, Settings
from cellmesh.dsl.shapes import Field, Kind, Shape, fields_of
from cellmesh.dsl.values import Json, plain

_FIXED: dict[Kind, Json] = {
    Kind.ANY: {},
    Kind.TEMPLATE: {},
    Kind.NULL: {"type": "null"},
    Kind.BOOL: {"type": "boolean"},
    Kind.INT: {"type": "integer"},
    Kind.FLOAT: {"type": "number"},
    Kind.TEXT: {"type": "string"},
    Kind.DURATION: {"type": "string", "pattern": durations.PATTERN},
    Kind.TIME: {"type": "string", "pattern": f"{durations.PATTERN}|^[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}[Tt]"},
    Kind.EXPRESSION: {"type": ["string", "boolean", "number"]},
    Kind.SCHEMA: {"type": ["object", "boolean"]},
    Kind.GRAPH: {"$ref": "#/$defs/body"},
}
_KEYWORDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "pattern": "pattern",
    "description": "description",
}
_LENGTHS = {Kind.LIST: "Items", Kind.MAP: "Properties"}


def document_schema(types: NodeTypes) -> Json:
    """It checks keys and types. Only the loader checks expressions, and how nodes relate."""
    return plain(_Writer(types).document())


class _Writer:
    def __init__(self, types: NodeTypes) -> None:
        self.types = types.types
        self.definitions: dict[str, Json] = {}
        self.names: dict[type[Struct], str] = {}

    def document(self) -> Json:
        graph = {
            "nodes": {
                "type": "object",
                "minProperties": 1,
                "propertyNames": {"minLength": 1, "maxLength": MAX_ID},
                "additionalProperties": _reference("node"),
            },
            "edges": {"type": ["array", "null"], "items": self.struct(EdgeKeys)},
        }
        self.definitions["body"] = _closed({**graph, "output": {}}, ["nodes"])
        self.definitions["node"] = {
            "type": "object",
            "required": ["type"],
            "properties": {"type": {"enum": list(self.types)}},
            "allOf": [
                {
                    "if": {"required": ["type"], "properties": {"type": {"const": name}}},
                    "then": _reference(f"type-{name}"),
                }
                for name in self.types
            ],
        }
        for name, kind in self.types.items():
            self.definitions[f"type-{name}"] = self.node(name, kind)
        top = {"cellmesh": {"const": VERSION}, "metadata": self.struct(Metadata), **graph, "$schema": {}}
        final = _closed(graph | self.fields(fields_of(FinallyKeys))["properties"], ["nodes"])
        self.definitions["Metadata"]["properties"]["finally"] |= final
        return {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "title": "cellmesh workflow",
            **_closed(top, ["cellmesh", "metadata", "nodes"]),
            "$defs": self.definitions,
        }

    def node(self, name: str, kind: type[Settings]) -> Json:
        allowed = {"input": kind.takes_input, "remind": kind.waits, "heartbeat": kind.heartbeats}
        common = {key: field for key, field in fields_of(NodeKeys).items() if allowed.get(key, True)}
        schema = self.fields(common | fields_of(kind))
        schema["properties"] = {"type": {"const": name}, **schema["properties"]}
        return schema

    def inline(self, marks: tuple[object, ...]) -> Json:
        refused: Json = dict.fromkeys(NOT_INLINE, False)
        for mark in (mark for mark in marks if isinstance(mark, OfType)):
            if mark.named_by:
                return {"type": "string"}
            own = self.node(mark.name, mark.settings) if mark.settings else _reference(f"type-{mark.name}")
            return {**own, "properties": {**own.get("properties", {}), **refused}}
        names = [name for name, kind in self.types.items() if kind.inline]
        return {**_reference("node"), "properties": {"type": {"enum": names}, **refused}}

    def struct(self, struct: type[Struct]) -> Json:
        if struct not in self.names:
            name = struct.__name__
            self.names[struct] = name if name not in self.names.values() else f"{name}-{len(self.names)}"
            self.definitions[self.names[struct]] = self.fields(fields_of(struct))
        return _reference(self.names[struct])

    def fields(self, fields: dict[str, Field]) -> Json:
        properties = {}
        for key, field in fields.items():
            properties[key] = self.shape(field.shape, ())
            default = field.default.value if isinstance(field.default, Enum) else field.default
            if isinstance(default, str | int | float) and field.shape.kind is not Kind.DURATION:
                properties[key]["default"] = default
        return _closed(properties, [key for key, field in fields.items() if field.required])

    def shape(self, shape: Shape, outer: tuple[object, ...]) -> Json:
        schema = self.unbounded(shape, outer + shape.marks)
        unit = next((_LENGTHS[part.kind] for part in _members(shape) if part.kind in _LENGTHS), "Length")
        keywords = _KEYWORDS | {"min_length": f"min{unit}", "max_length": f"max{unit}"}
        for bound in shape.bounds:
            schema |= {
                to: getattr(bound, of) for of, to in keywords.items() if getattr(bound, of) is not None
            }
        if Computable() in shape.marks:
            return {"anyOf": [schema, {"type": "string", "pattern": r"\$\{\{"}]}
        return {"anyOf": [schema, schema["items"]]} if OneOrMany() in shape.marks else schema

    def unbounded(self, shape: Shape, marks: tuple[object, ...]) -> Json:
        match shape.kind:
            case Kind.CHOICE:
                return {"enum": list(shape.target)}
            case Kind.LIST:
                return {"type": "array", "items": self.shape(shape.parts[0], marks)}
            case Kind.MAP:
                keys, items = (self.shape(part, marks) for part in shape.parts)
                return {"type": "object", "propertyNames": keys, "additionalProperties": items}
            case Kind.STRUCT:
                return self.struct(shape.target)
            case Kind.NODE:
                return self.inline(marks)
            case Kind.UNION:
                blank = all(part.kind is not Kind.EXPRESSION for part in shape.parts)
                parts = (part for part in shape.parts if blank or part.kind is not Kind.NULL)
                return {"anyOf": [self.shape(part, marks) for part in parts]}
        return dict(_FIXED[shape.kind])


def _members(shape: Shape) -> tuple[Shape, ...]:
    return shape.parts if shape.kind is Kind.UNION else (shape,)


def _reference(name: str) -> Json:
    return {"$ref": f"#/$defs/{name}"}


def _closed(properties: dict[str, Json], required: list[str]) -> Json:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
