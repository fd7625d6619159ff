"""A JSON value whose strings may hold `${{ expressions }}`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from msgspec import Struct

from cellmesh.dsl.expr.errors import ExpressionError, explained
from cellmesh.dsl.expr.expression import OPEN, Embedded
from cellmesh.dsl.expr.limits import Scope
from cellmesh.dsl.expr.parser import parse
from cellmesh.dsl.expr.references import Read, References, UnknownFunction
from cellmesh.dsl.expr.results import as_text, finish
from cellmesh.dsl.expr.tree import Tree
from cellmesh.dsl.formats import FORMAT, Format
from cellmesh.dsl.values import Json, NotJson, plain


class _Text(Struct, frozen=True):
    pieces: list[str | Embedded]


class _Container(Struct, frozen=True):
    value: Any
    parts: list[tuple[Any, "_Part"]]
    """The keys or indexes of `value` that have an expression somewhere under them."""


_Part: TypeAlias = Embedded | _Text | _Container


class Template:
    """Offsets, in errors and in reads, count from the start of the string that holds the expression."""

    __slots__ = ("_expressions", "_root", "_selects", "constant", "format", "source")

    def __init__(self, value: Json, format: Format = FORMAT) -> None:
        self.format = format
        self._expressions: list[Embedded] = []
        self._selects = True
        try:
            self.source: Json = plain(value)
            self._root = self._scan(self.source)
        except NotJson as error:
            raise ExpressionError(str(error)[:300]) from None
        except (RecursionError, MemoryError) as error:
            raise explained(error, "") from None
        self.constant = self._root is None
        # Two selections could repeat one large value, so only a single one goes unmeasured.
        self._selects = self._selects and len(self._expressions) == 1 and self._expressions[0].selects

    @property
    def reads(self) -> tuple[Read, ...]:
        return tuple(
            [read for each in self._expressions for read in References(each.tree, each.source).reads]
        )

    @property
    def trees(self) -> list[Tree]:
        return [each.tree for each in self._expressions]

    @property
    def unknown_functions(self) -> tuple[UnknownFunction, ...]:
        return tuple(
            call
            for each in self._expressions
            if "(" in each.source
            for call in References(each.tree, each.source).unknown_functions
        )

    def render(self, names: Mapping[str, Any]) -> Json:
        """`names` is as for `Expression.evaluate`. All the expressions share one cost limit."""
        if self._root is None:
            return self.source
        try:
            value = self._fill(self._root, Scope(names))
            return value if self._selects else finish(value, self.format)
        except (RecursionError, MemoryError) as error:
            raise explained(error, "") from None

    def __repr__(self) -> str:
        return f"Template({self.source!r})"

    def _fill(self, part: _Part, scope: Scope) -> Any:
        if isinstance(part, Embedded):
            return part.result(scope) if self._selects else part.run(scope)
        if isinstance(part, _Text):
            return "".join(
                [
                    piece if isinstance(piece, str) else as_text(scope, piece.run(scope), self.format)
                    for piece in part.pieces
                ]
            )
        filled = part.value.copy()
        for place, child in part.parts:
            filled[place] = self._fill(child, scope)
        return filled

    def _scan(self, value: Json) -> _Part | None:
        if isinstance(value, str):
            return self._split(value) if OPEN in value else None
        if not isinstance(value, dict | list):
            return None
        children = value.items() if isinstance(value, dict) else enumerate(value)
        parts = [(place, part) for place, child in children if (part := self._scan(child)) is not None]
        return _Container(value, parts) if parts else None

    def _split(self, text: str) -> _Part:
        pieces: list[str | Embedded] = []
        end = 0
        while (start := text.find(OPEN, end)) >= 0:
            pieces.append(text[end:start])
            tree, end = parse(text, start + len(OPEN), embedded=True)
            self._expressions.append(Embedded(tree, text, self.format))
            pieces.append(self._expressions[-1])
        if len(pieces) == 2 and not f"{pieces[0]}{text[end:]}".strip():
            return self._expressions[-1]
        self._selects = False
        return _Text([*pieces, text[end:]])
