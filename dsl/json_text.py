"""JSON by the standard parser. The text is walked a second time only to place a fault."""

import json
import re
from collections.abc import Iterator, Set
from itertools import islice

from cellmesh.dsl.faults import MAX_FAULTS, DocumentError, Fault, Place, Spots, quoted
from cellmesh.dsl.values import LOSES_DIGITS, MAX_DEPTH, Json, checked_double, plain

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}\[\]]|[^\s,:{}\[\]"]+')


class NotJsonText(DocumentError):
    """The text does not have the syntax of JSON."""


def parse(text: str, origin: str) -> tuple[Json, list[Fault]]:
    """Plain data, and the faults that did not stop it from being read."""
    repeats = False

    def as_map(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
        nonlocal repeats
        result = dict(pairs)
        repeats |= len(result) < len(pairs)
        return result

    try:
        data = plain(json.loads(text, object_pairs_hook=as_map, parse_float=checked_double))
    except json.JSONDecodeError as error:
        hint = "JSON has double quotes, no comments and no comma before } or ]"
        message = f"not valid JSON: {error.msg.removesuffix(' at')}"
        raise NotJsonText([Fault(origin, error.lineno, error.colno, message, hint)]) from None
    except (ValueError, RecursionError) as error:
        raise DocumentError([_bad_value(text, origin) or Fault(origin, 0, 0, str(error))]) from None
    return data, list(islice(_repeats(text, origin), MAX_FAULTS)) if repeats else []


def locate(text: str, wanted: Set[Place]) -> Spots:
    offsets = {place: (key, token.start()) for place, key, token in _values(text) if place in wanted}
    return {place: (_spot(text, key), _spot(text, value)) for place, (key, value) in offsets.items()}


def _values(text: str) -> Iterator[tuple[Place, int, re.Match[str]]]:
    """The place, the key's offset and the first token of each value."""
    path: list[str | int] = []
    key = -1
    for token in _TOKEN.finditer(text):
        word = token[0]
        if word in ("}", "]"):
            path.pop()
            continue
        if path and isinstance(path[-1], int):
            path[-1] += 1
        elif path and key < 0:
            path[-1], key = json.loads(word), token.start()
            continue
        yield tuple(path), token.start() if key < 0 else key, token
        key = -1
        if word in ("{", "["):
            path.append("" if word == "{" else -1)


def _repeats(text: str, origin: str) -> Iterator[Fault]:
    seen: list[dict[str | int, int]] = []
    for place, key, _ in _values(text):
        seen[len(place) :] = [{}]
        if place and isinstance(name := place[-1], str) and (first := seen[-2].setdefault(name, key)) != key:
            hint = f"it is also on line {_spot(text, first)[0]}"
            yield Fault(origin, *_spot(text, key), f"the key {quoted(name)} is repeated", hint)


def _bad_value(text: str, origin: str) -> Fault | None:
    for place, _, token in _values(text):
        if token[0] in ("{", "["):
            if len(place) >= MAX_DEPTH:
                return Fault(origin, *_spot(text, token.start()), f"nested more than {MAX_DEPTH} deep")
            continue
        try:
            plain(json.loads(token[0], parse_float=checked_double))
        except ValueError as error:
            if str(error).endswith(LOSES_DIGITS):
                return Fault(origin, *_spot(text, token.start()), str(error))
            message = f"{quoted(token[0])} is not a value that JSON can carry"
            return Fault(origin, *_spot(text, token.start()), message, "use a finite number or valid text")
    return None


def _spot(text: str, offset: int) -> tuple[int, int]:
    return text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
