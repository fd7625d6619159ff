"""Calls that are sure to fail, since a duration, a timestamp or a zone in them is written wrongly."""

from collections.abc import Callable, Iterator

from cellmesh.dsl.expr import tree as t
from cellmesh.dsl.expr import zones
from cellmesh.dsl.expr.errors import ExpressionError
from cellmesh.dsl.expr.time import Duration, Timestamp


def doomed(tree: t.Tree) -> Iterator[str]:
    """The error that each such call would give."""
    last = tree.arguments[-1] if isinstance(tree, t.Call) and tree.arguments else None
    if isinstance(tree, t.Call) and isinstance(last, t.Constant) and isinstance(last.value, str):
        try:
            _reader(tree.function, len(tree.arguments))(last.value)
        except ExpressionError as error:
            yield str(error)
    for child in tree.children():
        yield from doomed(child)


def _reader(function: str, arguments: int) -> Callable[[str], object]:
    """Of a call's last argument."""
    match function, arguments:
        case "duration", 1:
            return Duration.parse
        case "timestamp", 1:
            return Timestamp.parse
        case ("timestamp", 2) | (".addDays" | ".addMonths", 3):
            return _zone
    return _zone if function.startswith(".get") and arguments == 2 else str


def _zone(name: str) -> object:
    """A run that loads a document is not using its zones yet."""
    return zones.time_zone(name, zones.installed)
