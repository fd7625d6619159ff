"""YAML 1.2 to JSON values, from the parser's events so that no YAML type or tag ever takes effect."""

import math
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any

import yaml
from yaml import events

from cellmesh.dsl.faults import MAX_FAULTS, DocumentError, Fault, Place, Spots, quoted
from cellmesh.dsl.values import MAX_DEPTH, MAX_INT_BITS, Json, NotJson, checked_double

MAX_ALIASED = 1_000_000
"""Values that aliases may add to a file."""

_WORDS: dict[str, Json] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_NUMBER = re.compile(
    r"(?P<padded>[-+]?0[0-9]+)|(?P<int>[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+)"
    r"|(?P<float>[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?)"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)"
)
_COLON = re.compile(r"\s*+:")
_CUT_TEMPLATE = re.compile(r"[ \t]++#[^\s#$]*+\$\{\{")
_STARTS = (events.MappingStartEvent, events.SequenceStartEvent)
_ENDS = (events.MappingEndEvent, events.SequenceEndEvent)
_QUOTE = "put it in quotes if it is text"


def parse(text: str, origin: str) -> tuple[Json, list[Fault]]:
    """The data, and the faults that did not stop it from being read."""
    try:
        return _Reader(yaml.parse(text, yaml.CBaseLoader), text, origin).read()
    except (yaml.YAMLError, UnicodeEncodeError) as error:
        raise DocumentError([_syntax_fault(error, text, origin)]) from None


def locate(text: str, wanted: Set[Place]) -> Spots:
    """The line and column of the key and of the value at each place, in a text that `parse` has read."""
    stream = yaml.parse(text, yaml.CBaseLoader)
    spots: Spots = {}

    def visit(event: Any, place: Place, key: Any) -> None:
        if place in wanted:
            empty = isinstance(event, events.ScalarEvent) and not event.value
            spots[place] = (_spot(key), _spot(key if empty else event))
        if isinstance(event, _STARTS):
            for index, child in enumerate(_until_end(stream)):
                if isinstance(event, events.MappingStartEvent):
                    visit(next(stream), (*place, getattr(child, "value", "")), child)
                else:
                    visit(child, (*place, index), child)

    if top := next((event for event in stream if isinstance(event, events.NodeEvent)), None):
        visit(top, (), top)
    return spots


def _until_end(stream: Iterator[Any]) -> Iterator[Any]:
    for event in stream:
        if type(event) in _ENDS:
            return
        yield event


def _spot(event: Any) -> tuple[int, int]:
    return event.start_mark.line + 1, event.start_mark.column + 1


@dataclass(frozen=True)
class _Anchored:
    value: Json
    size: int


class _Reader:
    def __init__(self, stream: Iterator[Any], text: str, origin: str) -> None:
        self.stream = stream
        self.text = text
        self.origin = origin
        self.faults: list[Fault] = []
        self.anchors: dict[str, _Anchored] = {}
        self.size = 0
        self.aliased = 0

    def read(self) -> tuple[Json, list[Fault]]:
        documents: list[Json] = []
        for event in self.stream:
            if isinstance(event, events.DocumentStartEvent) and event.version not in (None, (1, 2)):
                raise self.stop(event, "only YAML 1.2 is read", "remove the %YAML line")
            if not isinstance(event, events.NodeEvent):
                continue
            if not documents:
                documents.append(self.value(event, 0))
            elif getattr(event, "value", None) != "":
                raise self.stop(event, "a second YAML document starts here", "keep one in each file")
        return (documents[0] if documents else None), self.faults

    def value(self, event: Any, depth: int) -> Json:
        kind = type(event)
        if kind is events.AliasEvent:
            return self.alias(event)
        self.refuse_tag(event)
        before = self.size
        self.size += 1
        if kind is events.ScalarEvent:
            value = event.value if event.style else self.scalar(event)
        elif depth >= MAX_DEPTH:
            raise self.stop(event, f"nested more than {MAX_DEPTH} deep")
        elif kind is events.MappingStartEvent:
            value = self.mapping(depth + 1, event.flow_style)
        else:
            value = [self.value(child, depth + 1) for child in _until_end(self.stream)]
        if event.anchor:
            self.anchors[event.anchor] = _Anchored(value, self.size - before)
        return value

    def mapping(self, depth: int, in_braces: bool) -> dict[str, Json]:
        result: dict[str, Json] = {}
        lines: dict[str, int] = {}
        for event in _until_end(self.stream):
            key = self.key(event)
            if key in lines:
                self.fault(event, f"the key {quoted(key)} is repeated", f"it is also on line {lines[key]}")
            lines[key] = event.start_mark.line + 1
            value = self.value(next(self.stream), depth)
            if in_braces and value is None and not _COLON.match(self.text, event.end_mark.index):
                hint = "a comma ends a value inside { }, so put text that has one in quotes"
                self.fault(event, f"{quoted(key)} is read as a key with no value", hint)
            if key != "<<" or event.style:
                result[key] = value
                continue
            for merged in value if isinstance(value, list) else [value]:
                if not isinstance(merged, dict):
                    raise self.stop(event, "<< merges only maps", "write <<: *NAME")
                result.update({name: item for name, item in merged.items() if name not in result})
        return result

    def key(self, event: Any) -> str:
        """A key is the text as written, so `007`, `1.10` and `true` stay what they look like."""
        if type(event) is not events.ScalarEvent:
            raise self.stop(event, "a key must be text", 'an expression is written "${{ ... }}", in quotes')
        self.refuse_tag(event)
        text: str = event.value
        if event.anchor:
            self.anchors[event.anchor] = _Anchored(text, 1)
        return text

    def scalar(self, event: Any) -> Json:
        text = event.value
        if _CUT_TEMPLATE.match(self.text, event.end_mark.index):
            hint = "put the whole value in quotes, or a space after the # of a comment"
            self.fault(event, "YAML takes the #${{ after this value as the start of a comment", hint)
        if text in _WORDS:
            return _WORDS[text]
        match = _NUMBER.fullmatch(text)
        if match is None:
            return text
        if match.lastgroup == "padded":
            self.fault(event, f"{quoted(text)} would lose its leading zeros", f"remove them, or {_QUOTE}")
            return text
        if match.lastgroup == "int" and len(text) < MAX_INT_BITS:
            if (number := int(text, 0)).bit_length() <= MAX_INT_BITS:
                return number
        elif match.lastgroup == "float" and math.isfinite(float(text)):
            try:
                return checked_double(text)
            except NotJson as error:
                self.fault(event, str(error), "")
                return float(text)
        self.fault(event, f"{quoted(text)} is not a number that JSON can carry", _QUOTE)
        return text

    def alias(self, event: Any) -> Json:
        anchored = self.anchors.get(event.anchor)
        if anchored is None:
            raise self.stop(
                event, f"no finished anchor {quoted(event.anchor)} comes before this alias", _QUOTE
            )
        self.size += anchored.size
        self.aliased += anchored.size
        if self.aliased > MAX_ALIASED:
            raise self.stop(event, f"aliases expand to more than {MAX_ALIASED:,} values")
        return anchored.value

    def refuse_tag(self, event: Any) -> None:
        if event.tag is not None:
            raise self.stop(event, "YAML tags are not allowed", "put a value that starts with ! in quotes")

    def fault(self, event: Any, message: str, hint: str) -> None:
        if len(self.faults) < MAX_FAULTS:
            self.faults.append(Fault(self.origin, *_spot(event), message, hint))

    def stop(self, event: Any, message: str, hint: str = "") -> DocumentError:
        return DocumentError([*self.faults, Fault(self.origin, *_spot(event), message, hint)])


def _syntax_fault(error: Any, text: str, origin: str) -> Fault:
    if hasattr(error, "character"):
        before = text.partition(chr(error.character))[0]
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        message = f"the control character U+{error.character:04X} is not allowed"
        return Fault(origin, line, column, message, "remove it, and save the file as UTF-8")
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return Fault(origin, 0, 0, f"not valid YAML: {str(error)[:200]}")
    if "nesting depth" in error.problem:  # The parser looks ahead, and can meet its own limit before ours.
        return Fault(origin, mark.line + 1, mark.column + 1, f"nested more than {MAX_DEPTH} deep")
    lines = [*text.splitlines(), "", ""][: mark.line + 1]
    written = lines[-1][: mark.column + 200]
    opening = written.rfind("${{", 0, mark.column + 3)
    if opening >= 0 and not re.search("[\"']", written[:opening].rpartition(": ")[2]):
        inner, closed, _ = written[opening:].partition("}}")
        example = inner + closed if closed else "${{ ... }}"
        quote = "'" if '"' in example else '"'
        message = "YAML takes part of this unquoted ${{ }} as its own syntax"
        hint = f"put the whole value in quotes: {quote}{example}{quote}"
        return Fault(origin, mark.line + 1, opening + 1, message, hint)
    hint = ""
    if "\t" in written[: mark.column + 1]:
        hint = "use spaces, not tabs"
    elif spaced := [number for number, each in enumerate(lines, 1) if "\xa0" in each]:
        hint = f"line {spaced[-1]} has a no-break space, which YAML does not take as a space"
    elif error.context in ("while scanning an anchor", "while scanning an alias"):
        hint = "a name after & or * has only the letters A to Z, digits, - and _; put text in quotes"
    elif error.context_mark is not None and error.context_mark.line != mark.line:
        hint = f"check the indentation, quotes and brackets from line {error.context_mark.line + 1}"
    elif ":" in written:
        hint = "put a value in quotes if it holds ': ', ends in ':' or starts with punctuation"
    problem = error.problem.replace("character that", f"the character {written[mark.column :][:1]!r} that")
    return Fault(origin, mark.line + 1, mark.column + 1, f"not valid YAML: {problem}", hint)
