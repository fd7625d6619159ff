"""Hashes by which a rerun compares a step with the one that it repeats."""

import hashlib
from collections.abc import Mapping
from typing import cast

import msgspec

from cellmesh.dsl.model import Address, Node, NodeKeys, Workflow, formulas
from cellmesh.dsl.values import Json, decode

_PER_RUN = ("run", "now")
"""Names that differ in every run, whatever its data."""
_NOT_ASKED = frozenset(NodeKeys.__struct_fields__) - {"input"} | {"code"}
"""Keys of a node that have no part in what it asks for."""


def hashed(value: Json) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


def canonical(value: Json) -> Json:
    """With `1.0` as `1`."""
    if isinstance(value, dict):
        return {key: canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def written(document: Json, address: Address) -> dict[str, Json]:
    """A node's keys. One that is only a name in a list, as an agent's workflow is, has none."""
    found = document
    for key in address:
        found = {} if isinstance(found, list) else found[key]
    return cast(dict[str, Json], found)


class Fingerprints:
    """Of what a step's arguments are made from. A value that many steps read is hashed once."""

    def __init__(self) -> None:
        self._documents: dict[Workflow, Json] = {}
        self._definitions: dict[Node, str] = {}
        self._values: dict[int, tuple[Json, str]] = {}

    def definition(self, workflow: Workflow, node: Node) -> str:
        """The node as it is written, without keys such as `retry` and `description`."""
        if node not in self._definitions:
            if workflow not in self._documents:
                self._documents[workflow] = decode(workflow.source)["document"]
            keys = written(self._documents[workflow], node.address)
            asked = {key: value for key, value in keys.items() if key not in _NOT_ASKED}
            self._definitions[node] = hashed(canonical(asked))[:16]
        return self._definitions[node]

    def data(self, node: Node, names: Mapping[str, Json]) -> str:
        """The values that its expressions read, but for the run's id and the time."""
        read = {}
        for each in (each for formula in formulas(node) for each in formula.reads):
            if each.name not in _PER_RUN:
                value = names.get(each.name)
                if each.key is not None and isinstance(value, dict):
                    value = value.get(each.key)
                read[f"{each.name}.{each.key}"] = self._value(value)
        return hashed(read)[:16]

    def _value(self, value: Json) -> str:
        if not isinstance(value, dict | list):
            return hashed(canonical(value))
        if id(value) not in self._values:
            self._values[id(value)] = value, hashed(canonical(value))
        return self._values[id(value)][1]
