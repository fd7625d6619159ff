"""Checking a rule before any run is read.

Evaluation alone would let many slips pass: `has(v.votr)` is false, and so is `a.action == 'suply'`.
"""

from dataclasses import dataclass, field
from enum import EnumType, StrEnum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from cellmesh.coordinator.audit.controls import names
from cellmesh.coordinator.audit.controls.names import EffectName, Names, NodeId, OutcomeName, RoleName
from cellmesh.dsl.expr import Expression, Timestamp
from cellmesh.dsl.expr import tree as t
from cellmesh.dsl.expr.errors import dash_hint
from cellmesh.dsl.expr.kinds import TYPE_NAMES
from cellmesh.dsl.faults import choices, quoted

_GIVE_AN_ITEM = (".first", ".last")
_GIVE_THE_SAME = (".distinct", ".reverse", ".slice", ".value", ".orValue", ".or", "dyn", "optional.of")


class About(StrEnum):
    NODE = "node"
    EFFECT = "effect"
    OUTCOME = "outcome"
    ROLE = "role"
    INPUT = "input"
    OUTPUT = "output"
    STEP_INPUT = "steps.input"
    STEP_OUTPUT = "steps.output"
    TOPOLOGY = "steps.topology"
    ANSWERS = "votes.answers"
    VALUE = "actions.value"


EACH = "*"
"""Among the keys of a mention, any item of a list or value of a map."""
_DATA = {
    (names.Step, "input"): About.STEP_INPUT,
    (names.Step, "output"): About.STEP_OUTPUT,
    (names.Step, "topology"): About.TOPOLOGY,
    (names.Vote, "answers"): About.ANSWERS,
    (names.Action, "value"): About.VALUE,
}
_NAMED = {NodeId: About.NODE, EffectName: About.EFFECT, OutcomeName: About.OUTCOME, RoleName: About.ROLE}
_NO_TEXT = {bool: "true or false", int: "a number", Timestamp: "a timestamp"}


@dataclass(frozen=True, order=True)
class Mention:
    """A name in a rule that only the runs can show to be right, such as a node's, or keys into data."""

    about: About
    keys: tuple[str, ...] = ()


@dataclass
class Reads:
    names: set[str] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    """Every constant key, whatever it is selected from."""
    mentions: set[Mention] = field(default_factory=set)
    faults: list[tuple[str, str]] = field(default_factory=list)
    """Each a message and a hint."""


def reads(*rules: Expression | None) -> Reads:
    found = Reads()
    for rule in filter(None, rules):
        found.faults += [(f"unknown function {quoted(each.name)}", "") for each in rule.unknown_functions]
        _Checker(found, rule.source).type_of(rule.trees[0], {})
    return found


_fields = cache(get_type_hints)


def _not_null(kind: Any) -> Any:
    if get_origin(kind) in (Union, UnionType):
        return next(each for each in get_args(kind) if each is not NoneType)
    return kind


def _item(kind: Any) -> Any:
    if isinstance(kind, Mention):
        return Mention(kind.about, (*kind.keys, EACH))
    return get_args(kind)[0] if get_origin(kind) is list else None


def _is_list(kind: Any) -> bool:
    return get_origin(kind) is list


def _list(item: Any) -> Any:
    return list[item]


class _Checker:
    """A type is an annotation from `names`, a `Mention` for a place in users' data, or None if not known."""

    def __init__(self, found: Reads, source: str) -> None:
        self._found, self._source = found, source

    def type_of(self, tree: t.Tree, bound: dict[str, Any]) -> Any:
        if isinstance(tree, t.Name):
            return self._name(tree, bound)
        if isinstance(tree, t.Path):
            return self._path(tree, bound)
        if isinstance(tree, t.Macro):
            return self._macro(tree, bound)
        parts = [self.type_of(child, bound) for child in tree.children()]
        if isinstance(tree, t.Operation):
            return self._operation(tree, parts)
        if isinstance(tree, t.Choice):
            return parts[1] or parts[2]
        if isinstance(tree, t.List) and parts:
            return _list(parts[0])
        if isinstance(tree, t.Call) and parts:
            if tree.function in _GIVE_AN_ITEM or (tree.function == ".flatten" and _is_list(_item(parts[0]))):
                return _item(parts[0])
            return parts[0] if tree.function in _GIVE_THE_SAME else None
        return None

    def _name(self, tree: t.Name, bound: dict[str, Any]) -> Any:
        name, known = tree.name, _fields(Names)
        if name in bound and not tree.rooted:
            return bound[name]
        if name in known:
            self._found.names.add(name)
            return Mention(About(name)) if name in (About.INPUT, About.OUTPUT) else _not_null(known[name])
        if name not in TYPE_NAMES:
            hint = dash_hint(self._source, tree.offset) or choices(name, [*bound, *known])
            self._found.faults.append((f"unknown name {quoted(name)}", hint))
        return None

    def _path(self, tree: t.Path, bound: dict[str, Any]) -> Any:
        kind = self.type_of(tree.base, bound)
        for step in tree.steps:
            if (key := step.constant()) is not None:
                kind = self._select(kind, key)
            elif not isinstance(step.key, str):
                self.type_of(step.key, bound)
                kind = _item(kind)
        return None if tree.presence else kind

    def _select(self, kind: Any, key: str) -> Any:
        self._found.keys.add(key)
        if isinstance(kind, Mention):
            self._found.mentions.add(inner := Mention(kind.about, (*kind.keys, key)))
            return inner
        if _is_list(kind):
            self._found.faults.append((f"a list has no field {quoted(key)}", "use all(), exists() or map()"))
        elif kind is names.Detail and key not in names.DETAIL_KEYS:
            message = f"no admin record has {quoted(key)} in its `detail`"
            self._found.faults.append((message, choices(key, names.DETAIL_KEYS)))
        elif kind is names.Detail and key == "roles":
            return list[RoleName]
        elif is_typeddict(kind):
            if key in (known := _fields(kind)):
                return Mention(_DATA[kind, key]) if (kind, key) in _DATA else _not_null(known[key])
            message = f"there is no field {quoted(key)} in `{kind.__name__.lower()}`"
            self._found.faults.append((message, choices(key, known)))
        return None

    def _macro(self, tree: t.Macro, bound: dict[str, Any]) -> Any:
        target = self.type_of(tree.target, bound)
        binds_whole = tree.name in ("cel.bind", "optMap", "optFlatMap")
        inner = bound | dict.fromkeys(tree.variables)
        inner[tree.variables[-1]] = target if binds_whole else _item(target)
        body = [self.type_of(each, inner) for each in tree.bodies][-1]
        if tree.name in ("filter", "sortBy"):
            return target if _item(target) else None
        if tree.name in ("map", "transformList"):
            return _list(body)
        return body if binds_whole else None

    def _operation(self, tree: t.Operation, parts: list[Any]) -> Any:
        left, operator, right = tree.first, tree.rest[0].operator, tree.rest[0].value
        if operator in ("==", "!="):
            self._compare(parts[0], right)
            self._compare(parts[1], left)
        elif operator == "in" and not _is_list(parts[1]) and (key := _text(left)) is not None:
            self._select(parts[1], key)
        elif operator == "in":
            self._compare(_item(parts[1]), left)
            for each in right.children() if isinstance(right, t.List) else ():
                self._compare(parts[0], each)
        return parts[0] if all(each.operator == "+" for each in tree.rest) and _is_list(parts[0]) else None

    def _compare(self, kind: Any, other: t.Tree) -> None:
        if _item(kind) is RoleName and isinstance(other, t.List):
            for each in other.children():
                self._compare(RoleName, each)
        if (text := _text(other)) is None:
            return
        if kind in _NAMED:
            self._found.mentions.add(Mention(_NAMED[kind], (text,)))
        elif is_typeddict(kind):
            hint = f"compare one of its fields: {', '.join(_fields(kind))}"
            self._found.faults.append((f"a `{kind.__name__.lower()}` never equals {quoted(text)}", hint))
        elif what := "a list" if _is_list(kind) else _NO_TEXT.get(kind):
            self._found.faults.append((f"{what} never equals the text {quoted(text)}", ""))
        elif kind is names.StepType or isinstance(kind, EnumType) or get_origin(kind) is Literal:
            known = list(map(str, names.STEP_TYPES if kind is names.StepType else get_args(kind) or kind))
            if text not in known:
                self._found.faults.append((f"this value is never {quoted(text)}", choices(text, known)))


def _text(tree: t.Tree) -> str | None:
    return tree.value if isinstance(tree, t.Constant) and isinstance(tree.value, str) else None
