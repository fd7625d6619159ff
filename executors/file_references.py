"""How a file stands in a payload: a small map with its id, name, size and hash."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from cellmesh.dsl.values import Json, is_one_line

KEY = "$file"
MARK = b'"$file"'
"""JSON without these bytes names no file, which is quick to see."""
MAX_NAME_BYTES = 255
MAX_FILES = 1000
"""In the arguments or the result of one step."""

_ID = re.compile(rb'"\$file":\s*"([0-9a-f]{32})"')


class Reference(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")] = msgspec.field(name=KEY)
    """Random, so only those who may read a payload that names the file can ask for it."""
    name: str
    size: Annotated[int, Meta(ge=0)]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")] | None = None
    """None between a skill's return and its cell's upload."""

    @property
    def place(self) -> str:
        """Where its content lies within the folder of an attempt."""
        return f".files/{self.id}/{self.name}"


def is_file_name(name: str) -> bool:
    return (
        name not in ("", ".", "..")
        and "/" not in name
        and is_one_line(name)
        and len(name.encode()) <= MAX_NAME_BYTES
    )


def reference(value: Json) -> Reference | None:
    """None for any other value, also for a map that only looks similar."""
    if isinstance(value, dict) and KEY in value:
        with suppress(msgspec.ValidationError):
            found = msgspec.convert(value, Reference)
            return found if is_file_name(found.name) else None
    return None


def references(value: Json) -> Iterator[tuple[Reference, dict[str, Any]]]:
    """At any depth, each with the map that it was read from."""
    if (found := reference(value)) is not None:
        yield found, value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from references(item)


def ids_in(payload: bytes) -> set[str]:
    """Without parsing it."""
    return {found.decode() for found in _ID.findall(payload)}
