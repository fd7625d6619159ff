"""The syntax tree. Runs of operators and of selections are flat, so that a long sum is not a deep tree."""

from __future__ import annotations

from typing import Literal, TypeAlias

from msgspec import Struct

from cellmesh.dsl.expr.limits import MAX_NESTING, too_nested

Operator: TypeAlias = Literal["+", "-", "*", "/", "%", "==", "!=", "<", "<=", ">", ">=", "in"]

MACROS: dict[str, dict[int, int]] = {
    "all": {2: 1, 3: 2},
    "exists": {2: 1, 3: 2},
    "exists_one": {2: 1, 3: 2},
    "existsOne": {2: 1, 3: 2},
    "map": {2: 1, 3: 1},
    "filter": {2: 1},
    "sortBy": {2: 1},
    "transformList": {3: 2, 4: 2},
    "transformMap": {3: 2, 4: 2},
    "optMap": {2: 1},
    "optFlatMap": {2: 1},
    "cel.bind": {2: 1},
}
"""For each macro: its number of arguments, to how many of them name variables."""


class _Node(Struct, frozen=True):
    offset: int

    def children(self) -> tuple[Tree, ...]:
        return ()


class Constant(_Node, frozen=True):
    value: bool | int | float | str | None


class Unsigned(_Node, frozen=True):
    value: int


class Bytes(_Node, frozen=True):
    value: bytes


class Name(_Node, frozen=True):
    name: str
    rooted: bool = False
    """Written `.name`: no macro's variable hides it."""


class Step(Struct, frozen=True):
    offset: int
    key: str | Tree
    """A field's name, or the expression in brackets."""
    optional: bool = False

    def constant(self) -> str | None:
        key = self.key.value if isinstance(self.key, Constant) else self.key
        return key if isinstance(key, str) else None


class Path(_Node, frozen=True):
    base: Tree
    steps: tuple[Step, ...]
    presence: bool = False
    """Inside `has()`."""

    def children(self) -> tuple[Tree, ...]:
        return (self.base, *(step.key for step in self.steps if not isinstance(step.key, str)))


class Unary(_Node, frozen=True):
    operator: Literal["!", "-"]
    operand: Tree

    def children(self) -> tuple[Tree, ...]:
        return (self.operand,)


class Operand(Struct, frozen=True):
    offset: int
    operator: Operator
    value: Tree


class Operation(_Node, frozen=True):
    """Applied from left to right."""

    first: Tree
    rest: tuple[Operand, ...]

    def children(self) -> tuple[Tree, ...]:
        return (self.first, *(operand.value for operand in self.rest))


class Logic(_Node, frozen=True):
    operator: Literal["&&", "||"]
    terms: tuple[Tree, ...]

    def children(self) -> tuple[Tree, ...]:
        return self.terms


class Choice(_Node, frozen=True):
    condition: Tree
    then: Tree
    otherwise: Tree

    def children(self) -> tuple[Tree, ...]:
        return (self.condition, self.then, self.otherwise)


class Item(Struct, frozen=True):
    value: Tree
    optional: bool = False


class List(_Node, frozen=True):
    items: tuple[Item, ...]

    def children(self) -> tuple[Tree, ...]:
        return tuple(item.value for item in self.items)


class Map(_Node, frozen=True):
    entries: tuple[tuple[Tree, Item], ...]

    def children(self) -> tuple[Tree, ...]:
        return tuple(part for key, item in self.entries for part in (key, item.value))


class Call(_Node, frozen=True):
    function: str
    """A method's name starts with a dot, and its receiver is the first argument."""
    arguments: tuple[Tree, ...]

    def children(self) -> tuple[Tree, ...]:
        return self.arguments


class Macro(_Node, frozen=True):
    name: str
    target: Tree
    variables: tuple[str, ...]
    bodies: tuple[Tree, ...]

    def children(self) -> tuple[Tree, ...]:
        return (self.target, *self.bodies)


Tree: TypeAlias = (
    Constant | Unsigned | Bytes | Name | Path | Unary | Operation | Logic | Choice | List | Map | Call | Macro
)


def check_nesting(tree: Tree) -> None:
    level = [tree]
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in node.children()]
        if not level:
            return
    raise too_nested(level[0].offset)
