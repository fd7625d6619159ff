"""What a tree refers to outside itself, found without evaluating it."""

from dataclasses import dataclass, field

from cellmesh.dsl.expr import tree as t
from cellmesh.dsl.expr.errors import dash_hint
from cellmesh.dsl.expr.functions import is_known
from cellmesh.dsl.expr.kinds import TYPE_NAMES


@dataclass(frozen=True, slots=True)
class Read:
    """A free name, with the constant key selected straight from it."""

    name: str
    key: str | None
    """None for a computed key, or for the whole value."""
    offset: int
    hint: str = field(default="", compare=False, repr=False)
    """Advice to add if the name or the key turns out not to exist."""


@dataclass(frozen=True, slots=True)
class UnknownFunction:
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
