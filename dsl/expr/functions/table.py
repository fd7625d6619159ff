"""How a module declares its functions."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, TypeAlias, TypeVar

Function: TypeAlias = Callable[..., Any]
"""Takes the scope, then the arguments. Text arguments are paid for already; it pays for any other work."""
Kinds: TypeAlias = type | tuple[type, ...]
_F = TypeVar("_F", bound=Function)


class Table:
    """Functions by name and by the exact types of their arguments. A method's name starts with a dot."""

    def __init__(self) -> None:
        self.rows: list[tuple[str, tuple[type, ...], Function]] = []

    def add(self, name: str, kinds: list[Kinds], function: Function) -> None:
        self.rows += [(name, signature, function) for signature in _signatures(kinds)]

    def define(self, name: str, *kinds: Kinds) -> Callable[[_F], _F]:
        def register(function: _F) -> _F:
            self.add(name, list(kinds), function)
            return function

        return register


def _signatures(kinds: list[Kinds]) -> Iterator[tuple[type, ...]]:
    return product(*(kind if isinstance(kind, tuple) else (kind,) for kind in kinds))
