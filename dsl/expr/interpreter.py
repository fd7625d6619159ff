"""A tree to nested closures, each of which takes the scope and returns a value."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from cellmesh.dsl.expr import tree as t
from cellmesh.dsl.expr.access import insert, present, select
from cellmesh.dsl.expr.errors import ExpressionError, quoted
from cellmesh.dsl.expr.functions import resolve
from cellmesh.dsl.expr.integers import as_integer, binding, is_integer, reads_data
from cellmesh.dsl.expr.kinds import NOTHING, TYPE_NAMES, UInt, as_bool, as_maybe
from cellmesh.dsl.expr.limits import CALL_STEPS, CHARS_PER_STEP, Scope
from cellmesh.dsl.expr.macros import RUN, Code, Loop, decide, sort_by
from cellmesh.dsl.expr.numerals import check_distinct, check_order, guarded, means_text
from cellmesh.dsl.expr.operators import BINARY, ON_DATA, UNARY, WHOLE_DIVISION, Binary
from cellmesh.dsl.formats import FORMAT, Format


def prepare(tree: t.Tree, dotted: Collection[str] = (), format: Format = FORMAT) -> Code:
    """`dotted` are names such as `a.b`, which win over selecting `b` from `a`."""
    return _Builder(dotted, format).build(tree)


class _Builder:
    """Outside a macro each node runs at most once, so only the passes of macros pay for their nodes."""

    def __init__(self, dotted: Collection[str], format: Format) -> None:
        self.dotted = dotted
        self.format = format
        self.integers: dict[str, bool] = {}
        self.variables: list[str] = []
        self.steps = 0

    def build(self, tree: t.Tree) -> Code:
        self.steps += 1
        return _BUILDERS[type(tree)](self, tree)

    def constant(self, tree: t.Constant | t.Unsigned | t.Bytes) -> Code:
        value = UInt(tree.value) if isinstance(tree, t.Unsigned) else tree.value
        return lambda _: value

    def slot(self, tree: t.Name) -> int | None:
        if tree.rooted or tree.name not in self.variables:
            return None
        return len(self.variables) - 1 - self.variables[::-1].index(tree.name)

    def name(self, tree: t.Name) -> Code:
        name, slot = tree.name, self.slot(tree)
        if slot is not None:
            return lambda scope: scope.bound[slot]
        self.steps += len(name) // CHARS_PER_STEP

        def run(scope: Scope) -> Any:
            try:
                return scope.names[name]
            except KeyError:
                if name in TYPE_NAMES:
                    return TYPE_NAMES[name]
                raise ExpressionError(
                    f"unknown name {quoted(name)}; text needs quotes", tree.offset
                ) from None

        return run

    def qualified(self, base: t.Name, steps: tuple[t.Step, ...]) -> tuple[t.Name, tuple[t.Step, ...]]:
        """Takes the longest dotted name that the path starts with."""
        name, taken, spelled = base.name, 0, base.name
        for count, step in enumerate(steps, 1):
            if not isinstance(step.key, str) or step.optional:
                break
            spelled += f".{step.key}"
            if spelled in self.dotted:
                name, taken = spelled, count
        return t.Name(base.offset, name, True), steps[taken:]

    def path(self, tree: t.Path) -> Code:
        base, steps, owner = tree.base, tree.steps[:-1] if tree.presence else tree.steps, None
        if isinstance(base, t.Name) and self.slot(base) is None:
            if self.dotted:
                base, steps = self.qualified(base, steps)
            owner = base.name[:60]
        start = self.build(base)
        plan = [
            (None if step.optional else step.constant(), self.key(step), step, None if place else owner)
            for place, step in enumerate(steps)
        ]

        def run(scope: Scope) -> Any:
            value = start(scope)
            for field, key, step, holder in plan:
                if type(value) is dict and field in value:
                    value = value[field]
                    continue
                try:
                    value = select(value, key(scope), step.optional, holder)
                except ExpressionError as error:
                    raise error.at(step.offset) from None
            return value

        if not tree.presence:
            return run
        last = self.key(tree.steps[-1])
        return _placed(lambda scope: present(run(scope), last(scope)), tree.steps[-1].offset)

    def key(self, step: t.Step) -> Code:
        if isinstance(step.key, str) or step.constant() is not None:
            field = step.constant() or ""
            self.steps += 1 + 2 * step.optional + len(field) // CHARS_PER_STEP
            return lambda _: field
        self.steps += CALL_STEPS
        compute = self.build(step.key)

        def run(scope: Scope) -> Any:
            key = compute(scope)
            if type(key) is str:
                scope.spend_text(len(key))
            return key

        return run

    def unary(self, tree: t.Unary) -> Code:
        apply, operand = UNARY[tree.operator], self.build(tree.operand)
        return _placed(lambda scope: apply(operand(scope)), tree.offset)

    def operation(self, tree: t.Operation) -> Code:
        first = self.build(tree.first)
        rest = [
            (apply, self.build(item.value), item.offset)
            for apply, item in zip(self.operators(tree), tree.rest, strict=True)
        ]
        self.steps += len(rest)

        def run(scope: Scope) -> Any:
            value = first(scope)
            for apply, operand, offset in rest:
                try:
                    value = apply(scope, value, operand(scope))
                except ExpressionError as error:
                    raise error.at(offset) from None
            return value

        return run

    def operators(self, tree: t.Operation) -> Iterator[Binary]:
        """In format 1, `/` and `%` go by how the data spelt its numbers, and text is only ever text."""
        if self.format == 1:
            yield from (BINARY[item.operator] for item in tree.rest)
            return
        divides = any(item.operator in ON_DATA for item in tree.rest)
        integers = divides and is_integer(tree.first, self.integers)
        data, text = reads_data(tree.first), means_text(tree.first)
        for item in tree.rest:
            integers = integers and is_integer(item.value, self.integers)
            data = data or reads_data(item.value)
            text = text or means_text(item.value)
            if integers and item.operator == "/":
                yield WHOLE_DIVISION
            elif item.operator in ON_DATA and data:
                yield ON_DATA[item.operator]
            elif data:
                yield guarded(item.operator, BINARY[item.operator], text)
            else:
                yield BINARY[item.operator]

    def logic(self, tree: t.Logic) -> Code:
        terms = [self.build(term) for term in tree.terms]
        decisive, user = tree.operator == "||", repr(tree.operator)
        return _placed(lambda scope: decide(scope, terms, decisive, user), tree.offset)

    def choice(self, tree: t.Choice) -> Code:
        condition, then, otherwise = map(self.build, tree.children())
        return _placed(
            lambda scope: then(scope) if as_bool(condition(scope), "'?'") else otherwise(scope), tree.offset
        )

    def list_literal(self, tree: t.List) -> Code:
        items = [(self.build(item.value), item.optional) for item in tree.items]
        self.steps += 2

        def run(scope: Scope) -> list[Any]:
            values = []
            for item, optional in items:
                value = item(scope)
                if not optional:
                    values.append(value)
                elif as_maybe(value, "[?item]") is not NOTHING:
                    values.append(value.value)
            return values

        return _placed(run, tree.offset)

    def map_literal(self, tree: t.Map) -> Code:
        entries = [(self.build(key), self.build(item.value), item.optional) for key, item in tree.entries]
        self.steps += 2 + len(entries)

        def run(scope: Scope) -> dict[Any, Any]:
            values: dict[Any, Any] = {}
            for key, item, optional in entries:
                name, value = key(scope), item(scope)
                if not optional:
                    insert(scope, values, name, value)
                elif as_maybe(value, "{?key: value}") is not NOTHING:
                    insert(scope, values, name, value.value)
            return values

        return _placed(run, tree.offset)

    def call(self, tree: t.Call) -> Code:
        arguments = [self.build(argument) for argument in tree.arguments]
        self.steps += CALL_STEPS
        lenient = self.format > 1 and reads_data(tree)
        if lenient and tree.function == "type" and isinstance(tree.arguments[0], t.Name | t.Path):
            read = arguments[0]
            arguments[0] = lambda scope: as_integer(read(scope))
        run = resolve(tree.function, arguments, lenient)
        if lenient and tree.function == ".sort":
            run = _checked(run, check_order)
        elif lenient and tree.function == ".distinct" and not means_text(tree.arguments[0]):
            run = _checked(run, check_distinct)
        return _placed(run, tree.offset)

    def macro(self, tree: t.Macro) -> Code:
        target, slot, outer = self.build(tree.target), len(self.variables), self.steps
        self.variables += tree.variables
        around, self.integers = self.integers, binding(tree, self.integers)
        self.steps = 2
        *conditions, body = [self.build(body) for body in tree.bodies]
        condition = conditions[0] if conditions else None
        loop = Loop(f"{tree.name}()", slot, len(tree.variables) == 2, condition, body, self.steps)
        del self.variables[slot:]
        self.integers = around
        self.steps = outer + 2 * CALL_STEPS
        run = RUN[tree.name]
        if tree.name == "sortBy" and self.format > 1 and not means_text(tree.bodies[-1]):
            run = partial(sort_by, check=check_order)
        return _placed(lambda scope: run(loop, scope, target(scope)), tree.offset)


def _checked(code: Code, check: Callable[[Any], None]) -> Code:
    def run(scope: Scope) -> Any:
        check(result := code(scope))
        return result

    return run


def _placed(code: Code, offset: int) -> Code:
    def run(scope: Scope) -> Any:
        try:
            return code(scope)
        except ExpressionError as error:
            raise error.at(offset) from None

    return run


_BUILDERS: dict[type, Callable[[_Builder, Any], Code]] = {
    t.Constant: _Builder.constant,
    t.Unsigned: _Builder.constant,
    t.Bytes: _Builder.constant,
    t.Name: _Builder.name,
    t.Path: _Builder.path,
    t.Unary: _Builder.unary,
    t.Operation: _Builder.operation,
    t.Logic: _Builder.logic,
    t.Choice: _Builder.choice,
    t.List: _Builder.list_literal,
    t.Map: _Builder.map_literal,
    t.Call: _Builder.call,
    t.Macro: _Builder.macro,
}
