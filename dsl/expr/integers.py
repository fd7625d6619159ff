"""Which values are integers by construction, however the data that an expression reads spells its numbers."""

from collections.abc import Mapping
from typing import Any

from cellmesh.dsl.expr import tree as t
from cellmesh.dsl.expr.kinds import INT_MAX

_COUNTERS = frozenset({"index", "iteration"})
_GIVE_INTEGERS = ("int", "uint", "size", ".size", ".indexOf", ".lastIndexOf", "lists.range")
_GIVE_DOUBLES = ("double", "math.sqrt", "math.ceil", "math.floor", "math.round", "math.trunc")


def is_integer(tree: t.Tree, bound: Mapping[str, bool]) -> bool:
    """Whether every number that the value is or holds is one. `bound` says so of the variables of macros."""
    match tree:
        case t.Constant():
            return type(tree.value) is not float
        case t.Name():
            return bound[tree.name] if tree.name in bound and not tree.rooted else tree.name in _COUNTERS
        case t.Path():
            return is_integer(tree.base, bound)
        case t.Choice():
            return is_integer(tree.then, bound) and is_integer(tree.otherwise, bound)
        case t.Call() if tree.function in _GIVE_INTEGERS or tree.function.startswith((".get", "math.bit")):
            return True
        case t.Call() if tree.function in _GIVE_DOUBLES:
            return False
        case t.Macro() if tree.name in ("filter", "sortBy"):
            return is_integer(tree.target, bound)
        case t.Macro():
            return is_integer(tree.bodies[-1], binding(tree, bound))
    return all(is_integer(child, bound) for child in tree.children())


def binding(macro: t.Macro, bound: Mapping[str, bool]) -> dict[str, bool]:
    """`bound`, as the bodies of the macro see it. The first of two variables is an index or a key."""
    *key, item = macro.variables
    return {**bound, **dict.fromkeys(key, True), item: is_integer(macro.target, bound)}


def reads_data(tree: t.Tree) -> bool:
    return isinstance(tree, t.Name) or any(map(reads_data, tree.children()))


def as_integer(value: Any) -> Any:
    """A whole double as the integer that it equals. Any other value is left alone."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) <= INT_MAX else value


def respelt(value: Any) -> Any:
    """A JSON value with each whole number as an integer."""
    if type(value) is list:
        return [respelt(item) for item in value]
    if type(value) is dict:
        return {key: respelt(item) for key, item in value.items()}
    return as_integer(value)
