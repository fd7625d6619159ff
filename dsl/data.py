"""YAML or JSON files as plain values or as structs, with faults that point into the text."""

from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TypeVar, cast

from msgspec import Struct

from cellmesh.dsl import json_text
from cellmesh.dsl.convert import Context, convert
from cellmesh.dsl.faults import (
    MAX_FAULTS,
    DocumentError,
    Fault,
    Finding,
    Findings,
    Place,
    Spots,
    TooManyFaults,
    place_text,
)
from cellmesh.dsl.shapes import shape_of
from cellmesh.dsl.values import MAX_BYTES, Json, NotJson, plain

T = TypeVar("T")


class Parsed(Struct, frozen=True):
    origin: str
    data: Json
    faults: Sequence[Fault] = ()
    """Those that did not stop the text from being read, such as a repeated key."""
    locate: Callable[[Set[Place]], Spots] | None = None

    def all_faults(self, findings: Sequence[Finding]) -> list[Fault]:
        """The text's own faults and the findings, in the order of the text."""
        wanted = {found.place[:length] for found in findings for length in range(len(found.place) + 1)}
        spots = self.locate(wanted) if self.locate and wanted else {}
        faults = [*self.faults, *(self._fault(found, spots) for found in findings)]
        faults = sorted(dict.fromkeys(faults), key=lambda fault: (fault.line, fault.column))
        if len(faults) >= MAX_FAULTS:
            faults[MAX_FAULTS:] = [Fault(self.origin, 0, 0, f"stopped after {MAX_FAULTS} faults")]
        return faults

    def _fault(self, found: Finding, spots: Spots) -> Fault:
        # What came through an alias or a merge key has no text of its own, so the nearest parent stands in.
        for length in range(len(found.place), -1, -1):
            if spot := spots.get(found.place[:length]):
                return Fault(self.origin, *spot[0 if found.at_key else 1], found.message, found.hint)
        where = f"{place_text(found.place)}: " if found.place else ""
        return Fault(self.origin, 0, 0, where + found.message, found.hint)


def read_data(path: str | PathLike[str]) -> Json:
    """The plain value in a YAML or JSON file. Raises DocumentError."""
    parsed = parse_file(Path(path))
    if parsed.faults:
        raise DocumentError(parsed.faults)
    return parsed.data


def read_struct(path: str | PathLike[str], kind: type[T]) -> T:
    """A YAML or JSON file as a msgspec Struct. An empty file gives the defaults. Raises DocumentError."""
    parsed = parse_file(Path(path))
    findings = Findings()
    value = None
    with suppress(TooManyFaults):
        value = convert(shape_of(kind), {} if parsed.data is None else parsed.data, (), Context(findings))
    if faults := parsed.all_faults(findings):
        raise DocumentError(faults)
    return cast(T, value)


def parse_file(path: Path) -> Parsed:
    origin = str(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DocumentError([Fault(origin, 0, 0, f"cannot be read: {reason}", "check the path")]) from None
    _check_size(len(content), origin)
    try:
        return parse_text(content.decode("utf-8-sig"), origin)
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        line, column = before.count(b"\n") + 1, len(before) - before.rfind(b"\n")
        raise DocumentError([Fault(origin, line, column, "not UTF-8 text", "save it as UTF-8")]) from None


def parse_text(text: str, origin: str) -> Parsed:
    """Raises `DocumentError`. A file named .json must be JSON, and any other text may be YAML too."""
    _check_size(len(text), origin)
    text = text.removeprefix("\ufeff")
    try:
        return Parsed(origin, *json_text.parse(text, origin), partial(json_text.locate, text))
    except json_text.NotJsonText:
        if origin.lower().endswith(".json"):
            raise

    from cellmesh.dsl import yaml_text

    data, faults = yaml_text.parse(text, origin)
    return Parsed(origin, parse_value(data, origin).data, faults, partial(yaml_text.locate, text))


def parse_value(value: object, origin: str) -> Parsed:
    try:
        return Parsed(origin, plain(value))
    except NotJson as error:
        raise DocumentError([Fault(origin, 0, 0, str(error))]) from None


def _check_size(size: int, origin: str) -> None:
    if size > MAX_BYTES:
        raise DocumentError([Fault(origin, 0, 0, f"larger than the limit of {MAX_BYTES:,} bytes")])
