"""What a tree refers to outside itself, found without evaluating it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TypeAlias

from msgspec import Struct

from cellmesh.dsl.expr import tree as t
from cellmesh.dsl.expr.errors import dash_hint
from cellmesh.dsl.expr.functions import is_known
from cellmesh.dsl.expr.kinds import TYPE_NAMES

Keys: TypeAlias = tuple[str, ...]
"""A free name, and the constant keys that are selected from it in turn."""


@dataclass(frozen=True, slots=True)
class Read:
    """A free name, with the constant key selected straight from it."""

    name: str
    key: str | None
    """None for a computed key, or for the whole value."""
    offset: int
    hint: str = field(default="", compare=False, repr=False)
    """Advice to add if the name or the key turns out not to exist."""


class UnknownFunction(Struct, frozen=True):
    name: str
    offset: int


class References:
    def __init__(self, tree: t.Tree, source: str) -> None:
        self.reads: list[Read] = []
        self.unknown_functions: list[UnknownFunction] = []
        self._source = source
        self._visit(tree, ())

    def _visit(self, tree: t.Tree, bound: tuple[str, ...]) -> None:
        children = tree.children()
        if isinstance(tree, t.Name):
            self._read(tree, None, bound)
        elif isinstance(tree, t.Path) and isinstance(tree.base, t.Name):
            self._read(tree.base, tree.steps[0], bound)
            children = children[1:]
        elif isinstance(tree, t.Macro):
            self._visit(tree.target, bound)
            children, bound = tree.bodies, bound + tree.variables
        elif isinstance(tree, t.Call) and not is_known(tree.function):
            self.unknown_functions.append(UnknownFunction(tree.function.lstrip("."), tree.offset))
        for child in children:
            self._visit(child, bound)

    def _read(self, name: t.Name, step: t.Step | None, bound: tuple[str, ...]) -> None:
        if (name.name in bound and not name.rooted) or (step is None and name.name in TYPE_NAMES):
            return
        hint = dash_hint(self._source, name.offset)
        self.reads.append(Read(name.name, step.constant() if step else None, name.offset, hint))


class Selections(References):
    """The values that some trees fail without, and those whose presence they test."""

    def __init__(self, trees: Iterable[t.Tree]) -> None:
        self.needed: dict[Keys, None] = {}
        self.tested: set[Keys] = set()
        for tree in trees:
            super().__init__(tree, "")

    def _visit(self, tree: t.Tree, bound: tuple[str, ...]) -> None:
        if isinstance(tree, t.Path) and (keys := _keys(tree, bound)):
            sure = len(list(takewhile(lambda step: not step.optional, tree.steps)))
            sure = min(sure, len(tree.steps) - tree.presence)
            self.needed[keys[: sure + 1]] = None
            self.tested.update(keys[:length] for length in range(sure + 2, len(keys) + 1))
        elif isinstance(tree, t.Operation) and tree.rest[0].operator == "in":
            key, keys = tree.first, _keys(tree.rest[0].value, bound)
            if isinstance(key, t.Constant) and keys:
                self.tested.add((*keys, str(key.value)))
        super()._visit(tree, bound)

    def _read(self, name: t.Name, step: t.Step | None, bound: tuple[str, ...]) -> None:
        pass


def _keys(tree: t.Tree, bound: tuple[str, ...]) -> Keys:
    base, steps = (tree.base, tree.steps) if isinstance(tree, t.Path) else (tree, ())
    if not isinstance(base, t.Name) or (base.name in bound and not base.rooted):
        return ()
    constant = takewhile(lambda key: key is not None, (step.constant() for step in steps))
    return (base.name, *map(str, constant))
