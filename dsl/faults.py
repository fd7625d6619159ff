"""What is wrong with a document, and where."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias

from cellmesh.dsl.values import Json

if TYPE_CHECKING:
    from cellmesh.dsl.model import Include

MAX_FAULTS = 100
MAX_QUOTED = 80
_MAX_CANDIDATES = 2_000
_MAX_SEARCHES = 20

Place: TypeAlias = tuple[str | int, ...]
"""The keys and indexes that lead to a value from the top of its file."""
Spots: TypeAlias = dict[Place, tuple[tuple[int, int], tuple[int, int]]]
"""The line and column of a place's key, then of its value."""


@dataclass(frozen=True)
class Fault:
    file: str
    line: int
    """From 1, as is `column`. Both are 0 when there is no text to point into."""
    column: int
    message: str
    hint: str = ""

    def __str__(self) -> str:
        where = f"{self.file}:{self.line}:{self.column}" if self.line else self.file
        text = f"{where}: {self.message}" + (f" ({self.hint})" if self.hint else "")
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class DocumentError(Exception):
    """A workflow document or a config file is wrong. Each of its `faults` says where, and why."""

    def __init__(self, faults: Iterable[Fault], unresolved: Iterable[Include] = ()) -> None:
        self.faults = list(faults)
        self.unresolved = list(unresolved)
        """Published things that the resolver did not have. A caller may fetch them and load again."""
        super().__init__(self.faults, self.unresolved)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))


@dataclass(frozen=True)
class Finding:
    """A fault whose line is not known yet. Lines are looked up only once a document has failed."""

    place: Place
    message: str
    hint: str = ""
    at_key: bool = False


class TooManyFaults(Exception):
    pass


class Findings(list[Finding]):
    strict = False
    """Set for a workflow that is being written. One that is pinned has runs, and must always load."""

    def add(self, place: Place, message: str, hint: str = "", *, at_key: bool = False) -> None:
        if len(self) >= MAX_FAULTS:
            raise TooManyFaults
        self.append(Finding(place, message, hint, at_key))

    def wants_hints(self) -> bool:
        """Searching a large graph for a similar id is slow, so only the first faults get that."""
        return len(self) < _MAX_SEARCHES


def quoted(text: str) -> str:
    return repr(text if len(text) <= MAX_QUOTED else text[:MAX_QUOTED] + "...")


def place_text(place: Place) -> str:
    steps = (
        f"[{step}]"
        if isinstance(step, int)
        else f".{step}"
        if step.lstrip("$").isidentifier() and len(step) <= MAX_QUOTED
        else f"[{quoted(step)}]"
        for step in place
    )
    return "".join(steps).removeprefix(".")


def described(value: Json) -> str:
    if isinstance(value, dict):
        return "a map"
    if isinstance(value, list):
        return "a list"
    if isinstance(value, str):
        return f"the text {quoted(value)}"
    if isinstance(value, bool):
        return str(value).lower()
    return "empty" if value is None else f"the number {str(value)[:MAX_QUOTED]}"


def nearest(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    word = word[:MAX_QUOTED].lower()
    # Among very many names, those that begin alike are the ones worth comparing.
    names = list(known)
    if len(names) > _MAX_CANDIDATES:
        names = [name for name in names if name[:2].lower() == word[:2]]
    folded = {name[:MAX_QUOTED].lower(): name for name in islice(names, _MAX_CANDIDATES)}
    close = get_close_matches(word, folded, n=1)
    return folded[close[0]] if close else None


def suggestion(word: str, known: Iterable[str]) -> str:
    name = nearest(word, known)
    return "" if name is None else f"did you mean {quoted(name)}?"


def choices(word: str, known: Collection[str]) -> str:
    """The nearest of a short list of names, or else the list."""
    return suggestion(word, known) or (f"use one of: {', '.join(known)}" if known else "")
