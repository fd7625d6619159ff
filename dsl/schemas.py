"""JSON Schemas that users write: draft 2020-12, with RE2 patterns, local references and a bounded cost."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from cellmesh.dsl.faults import Place
from cellmesh.dsl.formats import FORMAT, Format
from cellmesh.dsl.misfits import Misfit
from cellmesh.dsl.values import Json, plain

if TYPE_CHECKING:
    from cellmesh.dsl.schema_check import Checker

MAX_DEFAULTS = 1_000_000


class Schema:
    """Raises ValueError if `source` is not a schema that can be checked safely.

    Without `string_formats`, the keyword `format` only describes a value, as it does in format 1.
    """

    def __init__(self, source: Json, format: Format = FORMAT, *, string_formats: bool = True) -> None:
        from cellmesh.dsl.schema_check import Checker

        self.source: Json = plain(source)
        self._checker: Checker = Checker(self.source, format, string_formats and format > 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.source == other.source

    def __hash__(self) -> int:
        return hash(Schema)

    def faults(self, value: Json, unknown: Collection[Place] = ()) -> list[str]:
        """What is wrong with `value`, whatever stands in the `unknown` places. Each names its field."""
        return self._checker.faults(value, unknown)

    def misfits(self, value: Json) -> tuple[Misfit, ...]:
        """Its faults as a form shows them."""
        return self._checker.misfits(value)

    def slips(self) -> Iterator[tuple[Place, str]]:
        """Each unknown keyword that was surely meant to check something, and a hint."""
        return self._checker.slips()

    def with_defaults(self, value: Json) -> Json:
        """A copy of `value` with the `default` of every missing property. ValueError if that is too large."""
        filled = plain(value)
        allowance = MAX_DEFAULTS
        pending: list[tuple[Json, Json, frozenset[int]]] = [(self._checker.root, filled, frozenset())]
        while pending:
            schema, target, applied = pending.pop()
            for part in self._always(schema):
                for child, place in _children(part, target):
                    if isinstance(target, list) or place in target:
                        pending.append((child, target[place], applied))
                    # In a recursive schema a default would otherwise be filled into itself for ever.
                    elif id(child) not in applied and (defaults := self._defaults(child)):
                        allowance -= self._checker.size_of(defaults[0])
                        if allowance < 0:
                            raise ValueError(f"the schema's defaults add more than {MAX_DEFAULTS:,} values")
                        target[place] = plain(defaults[0])
                        pending.append((child, target[place], applied | {id(child)}))
        return plain(filled)

    def _defaults(self, schema: Json) -> list[Json]:
        return [part["default"] for part in self._always(schema) if "default" in part]

    def _always(self, schema: Json) -> Iterator[Json]:
        """The parts of `schema` that hold whatever the value is."""
        if isinstance(schema, dict):
            yield schema
            if "$ref" in schema:
                yield from self._always(self._checker.targets[schema["$ref"]])
            for part in schema.get("allOf", ()):
                yield from self._always(part)


def _children(schema: Json, value: Json) -> Iterator[tuple[Json, Json]]:
    if isinstance(value, dict):
        named = schema.get("properties", {})
        yield from ((child, key) for key, child in named.items())
        if "additionalProperties" in schema and "patternProperties" not in schema:
            yield from [(schema["additionalProperties"], key) for key in value if key not in named]
    elif isinstance(value, list):
        first = schema.get("prefixItems", ())
        yield from zip(first, range(len(value)), strict=False)
        if "items" in schema:
            yield from ((schema["items"], index) for index in range(len(first), len(value)))
