"""Text. Positions count code points."""

from typing import Any

from cellmesh.dsl.expr.errors import ExpressionError
from cellmesh.dsl.expr.functions.table import Table
from cellmesh.dsl.expr.kinds import kind_of
from cellmesh.dsl.expr.limits import Scope

TABLE = Table()

# Unicode's White_Space. Python's own idea of it also takes in four control characters.
_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_QUOTED = str.maketrans(
    {char: f"\\{name}" for char, name in zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True)}
)

for _name in ("size", ".size"):
    TABLE.add(_name, [(str, bytes, list, dict)], lambda _, value: len(value))
TABLE.add(".contains", [str, str], lambda _, text, part: part in text)
TABLE.add(".startsWith", [str, str], lambda _, text, part: text.startswith(part))
TABLE.add(".endsWith", [str, str], lambda _, text, part: text.endswith(part))
TABLE.add(".lowerAscii", [str], lambda _, text: text.encode().lower().decode())
TABLE.add(".upperAscii", [str], lambda _, text: text.encode().upper().decode())
TABLE.add(".trim", [str], lambda _, text: text.strip(_SPACE))
TABLE.add(".reverse", [str], lambda _, text: text[::-1])
TABLE.add(".charAt", [str, int], lambda _, text, index: text[_position(text, index) : index + 1])


def _position(text: str, index: int) -> int:
    if not 0 <= index <= len(text):
        raise ExpressionError(f"the index is out of range for a string of {len(text)} characters")
    return index


@TABLE.define(".indexOf", str, str)
@TABLE.define(".indexOf", str, str, int)
def _index_of(_: Scope, text: str, part: str, start: int = 0) -> int:
    return text.find(part, _position(text, start))


@TABLE.define(".lastIndexOf", str, str)
@TABLE.define(".lastIndexOf", str, str, int)
def _last_index_of(_: Scope, text: str, part: str, start: int | None = None) -> int:
    if start is not None:
        text = text[: _position(text, start) + len(part)]
    # rfind can take quadratic time, and find cannot.
    found = text[::-1].find(part[::-1])
    return found if found < 0 else len(text) - found - len(part)


@TABLE.define(".substring", str, int)
@TABLE.define(".substring", str, int, int)
def _substring(_: Scope, text: str, start: int, end: int | None = None) -> str:
    if _position(text, start) > _position(text, len(text) if end is None else end):
        raise ExpressionError("the substring starts after its end")
    return text[start:end]


@TABLE.define(".replace", str, str, str)
@TABLE.define(".replace", str, str, str, int)
def _replace(scope: Scope, text: str, old: str, new: str, most: int = -1) -> str:
    count = text.count(old) if most < 0 else min(most, text.count(old))
    scope.spend_text(count * (1 + len(new)))
    return text.replace(old, new, count)


@TABLE.define(".split", str, str)
@TABLE.define(".split", str, str, int)
def _split(scope: Scope, text: str, separator: str, most: int = -1) -> list[str]:
    count = text.count(separator) + 1 if separator else len(text)
    count = count if most < 0 else min(most, count)
    scope.spend(2 * count)
    if not count:
        return []
    return text.split(separator, count - 1) if separator else [*text[: count - 1], text[count - 1 :]]


@TABLE.define(".join", list)
@TABLE.define(".join", list, str)
def _join(scope: Scope, items: list[Any], separator: str = "") -> str:
    scope.spend(len(items))
    for item in items:
        if type(item) is not str:
            raise ExpressionError(f"join() needs strings, not {kind_of(item)}; use map(x, string(x)) first")
    scope.spend_text(sum(map(len, items)) + len(separator) * len(items))
    return separator.join(items)


@TABLE.define("strings.quote", str)
def _quote(scope: Scope, text: str) -> str:
    scope.spend(len(text) // 2)
    return f'"{text.translate(_QUOTED)}"'
