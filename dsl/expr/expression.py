"""One parsed expression."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cellmesh.dsl.expr import tree as t
from cellmesh.dsl.expr.errors import ExpressionError, explained
from cellmesh.dsl.expr.interpreter import prepare
from cellmesh.dsl.expr.kinds import as_bool, kind_of
from cellmesh.dsl.expr.limits import Scope
from cellmesh.dsl.expr.macros import Code
from cellmesh.dsl.expr.parser import parse
from cellmesh.dsl.expr.references import Read, References, UnknownFunction
from cellmesh.dsl.expr.results import finish
from cellmesh.dsl.formats import FORMAT, Format
from cellmesh.dsl.values import Json, NotJson, plain

OPEN = "${{"

_JSON_KINDS = frozenset({dict, list, str, int, float, bool, type(None)})


class Embedded:
    """A tree and the text that its offsets point into. Closures are built when it first runs."""

    __slots__ = ("_code", "format", "selects", "source", "tree")

    def __init__(self, tree: t.Tree, source: str, format: Format = FORMAT) -> None:
        self.tree = tree
        self.format = format
        self.source = source
        self.selects = _only_selects(tree)
        self._code: Code | None = None

    def run(self, scope: Scope) -> Any:
        try:
            if self._code is None:
                self._code = prepare(self.tree, format=self.format)
            return self._code(scope)
        except (ExpressionError, RecursionError, MemoryError) as error:
            if self.format == 1 and isinstance(error, ExpressionError) and error.in_format_1:
                error.args = (error.in_format_1,)
            raise explained(error, self.source) from None

    def result(self, scope: Scope) -> Json:
        """What is only selected from the names is JSON already, and is not walked."""
        value = self.run(scope)
        return value if self.selects and type(value) in _JSON_KINDS else finished(value, self.format)


class Expression:
    __slots__ = ("_embedded", "source")

    def __init__(self, source: str, format: Format = FORMAT) -> None:
        self.source = source
        self._embedded = Embedded(_parse_whole(source), source, format)

    @property
    def reads(self) -> tuple[Read, ...]:
        return tuple(References(self._embedded.tree, self.source).reads)

    @property
    def trees(self) -> list[t.Tree]:
        return [self._embedded.tree]

    @property
    def unknown_functions(self) -> tuple[UnknownFunction, ...]:
        return tuple(References(self._embedded.tree, self.source).unknown_functions)

    def evaluate(self, names: Mapping[str, Any]) -> Json:
        """`names` holds plain JSON values and timestamps. It is not checked, and the result may alias it."""
        return self._embedded.result(Scope(names))

    def test(self, names: Mapping[str, Any]) -> bool:
        return as_bool(self._embedded.run(Scope(names)), "a condition")

    def __repr__(self) -> str:
        return f"Expression({self.source!r})"


def evaluate(expr: str, context: Mapping[str, Any] | None = None) -> Json:
    """Give the JSON value of `expr`, whose variables are those in `context`. Raises `ExpressionError`."""
    tree = _parse_whole(expr)
    if context is not None and not isinstance(context, Mapping):
        raise ExpressionError(f"the context is a map of names to values, not {kind_of(context)}")
    try:
        names = plain(dict(context or {}))
        return finish(prepare(tree, {name for name in names if "." in name})(Scope(names)), FORMAT)
    except NotJson as error:
        raise ExpressionError(f"the context cannot be used: {str(error)[:300]}") from None
    except (ExpressionError, RecursionError, MemoryError) as error:
        raise explained(error, expr) from None


def finished(value: Any, format: Format) -> Json:
    try:
        return finish(value, format)
    except (RecursionError, MemoryError) as error:
        raise explained(error, "") from None


def _parse_whole(source: str) -> t.Tree:
    if not isinstance(source, str):
        raise ExpressionError(f"an expression is text, not {kind_of(source)}")
    if not source.lstrip().startswith(OPEN):
        return parse(source)[0]
    tree, end = parse(source, source.index(OPEN) + len(OPEN), embedded=True)
    if source[end:].strip():
        raise ExpressionError(
            "text follows the closing }}; put ${{ }} around the whole, or leave it out", end
        )
    return tree


def _only_selects(tree: t.Tree) -> bool:
    return isinstance(tree.base if isinstance(tree, t.Path) else tree, t.Name)
