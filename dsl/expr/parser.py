"""Tokens to a tree, by recursive descent."""

import math
from collections.abc import Iterator
from typing import Literal, cast

from cellmesh.dsl.expr import tree as t
from cellmesh.dsl.expr.errors import ExpressionError, explained, quoted
from cellmesh.dsl.expr.functions import is_known
from cellmesh.dsl.expr.kinds import INT_MAX, INT_MIN, UINT_MAX
from cellmesh.dsl.expr.lexer import Token, tokenize, unquote
from cellmesh.dsl.expr.limits import MAX_NESTING, too_nested

_LEVELS = ("||", "&&", "== != < <= > >= in", "+ -", "* / %")
_PRECEDENCE = {operator: level for level, group in enumerate(_LEVELS, 1) for operator in group.split()}
_CONSTANTS = {"true": True, "false": False, "null": None}
_RESERVED = frozenset(
    "as break const continue else for function if import in let loop namespace package return var void while".split()  # noqa: E501, SIM905
)
_NAMESPACES = frozenset({"base64", "cel", "lists", "math", "optional", "strings"})
_ADVICE = {"and": "; write && for 'and'", "or": "; write || for 'or'", "{": "; there are no message types"}


def parse(source: str, start: int = 0, embedded: bool = False) -> tuple[t.Tree, int]:
    """The expression at `start` and the offset after it. If `embedded`, it ends with `}}`."""
    try:
        tokens = tokenize(source, start, embedded)
        parser = _Parser(tokens)
        tree = parser.expression()
        _, text, offset = parser.expect("end", "an operator or the end")
        if len(tokens) > MAX_NESTING:
            t.check_nesting(tree)
    except (ExpressionError, RecursionError, MemoryError) as error:
        raise explained(error, source) from None
    return tree, offset + len(text)


class _Parser:
    __slots__ = ("depth", "place", "tokens")

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.place = 0
        self.depth = 0

    def accept(self, kind: str) -> bool:
        if self.tokens[self.place][0] != kind:
            return False
        self.place += 1
        return True

    def expect(self, kind: str, wanted: str = "") -> Token:
        token = self.tokens[self.place]
        if token[0] != kind:
            raise _unexpected(token, wanted or repr(kind))
        self.place += 1
        return token

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise too_nested(self.tokens[self.place][2])

    def expression(self) -> t.Tree:
        self.descend()
        tree = self.binary(0)
        kind, _, offset = self.tokens[self.place]
        if kind == "?":
            self.place += 1
            then = self.binary(0)
            self.expect(":")
            tree = t.Choice(offset, tree, then, self.expression())
        self.depth -= 1
        return tree

    def binary(self, above: int) -> t.Tree:
        tree = self.unary()
        while (level := _PRECEDENCE.get(self.tokens[self.place][1], 0)) > above:
            self.descend()
            rest = []
            while _PRECEDENCE.get((token := self.tokens[self.place])[1]) == level:
                self.place += 1
                rest.append(t.Operand(token[2], cast(t.Operator, token[1]), self.binary(level)))
            self.depth -= 1
            if level > _PRECEDENCE["&&"]:
                tree = t.Operation(rest[0].offset, tree, tuple(rest))
            else:
                terms = (tree, *(operand.value for operand in rest))
                tree = t.Logic(rest[0].offset, "||" if level == _PRECEDENCE["||"] else "&&", terms)
        return tree

    def unary(self) -> t.Tree:
        kind, _, offset = self.tokens[self.place]
        if kind != "!" and kind != "-":
            return self.member(self.primary())
        self.place += 1
        following, text, _ = self.tokens[self.place]
        if kind == "-" and following in ("int", "double") and text[-1] not in "uU":
            # The sign belongs to the literal: the least int has no positive twin.
            self.place += 1
            return self.member(_number(following, text, offset, -1))
        self.descend()
        tree = t.Unary(offset, cast(Literal["!", "-"], kind), self.unary())
        self.depth -= 1
        return tree

    def member(self, base: t.Tree) -> t.Tree:
        steps: list[t.Step] = []
        while (token := self.tokens[self.place])[0] in (".", "["):
            self.place += 1
            optional = self.accept("?")
            if token[0] == "[":
                steps.append(t.Step(token[2], self.expression(), optional))
                self.expect("]")
                continue
            kind, text, offset = field = self.tokens[self.place]
            if kind != "name" and kind != "field":
                raise _unexpected(field, "the name of a field")
            self.place += 1
            if kind == "name" and not optional and self.accept("("):
                base, steps = _method(offset, _path(base, steps), text, self.arguments()), []
            else:
                steps.append(t.Step(offset, text.strip("`"), optional))
        return _path(base, steps)

    def primary(self) -> t.Tree:
        kind, text, offset = token = self.tokens[self.place]
        self.place += 1
        if kind == "name":
            return self.name(text, offset, False)
        if kind == "text":
            value = unquote(text, offset)
            return t.Bytes(offset, value) if isinstance(value, bytes) else t.Constant(offset, value)
        if kind in ("int", "double"):
            return _number(kind, text, offset, 1)
        if kind == "(":
            tree = self.expression()
            self.expect(")")
            return tree
        if kind == "[":
            return self.list_literal(offset)
        if kind == "{":
            return self.map_literal(offset)
        if kind == ".":
            return self.name(self.expect("name", "a name")[1], offset, True)
        raise _unexpected(token, "a value")

    def name(self, text: str, offset: int, rooted: bool) -> t.Tree:
        if text in _CONSTANTS:
            return t.Constant(offset, _CONSTANTS[text])
        if text in _RESERVED:
            raise ExpressionError(f"{text!r} is a reserved word, and cannot be a name", offset)
        if not self.accept("("):
            return t.Name(offset, text, rooted)
        arguments = self.arguments()
        if text != "has":
            return t.Call(offset, text, arguments)
        match arguments:
            case [t.Path(presence=False) as path]:
                return t.Path(offset, path.base, path.steps, True)
        raise ExpressionError("has() takes one selection, such as has(nodes.a)", offset)

    def separated(self, closer: str) -> Iterator[None]:
        """Yields before each element. A comma may follow the last."""
        while not self.accept(closer):
            yield
            if not self.accept(","):
                self.expect(closer, f"',' or {closer!r}")
                return

    def arguments(self) -> tuple[t.Tree, ...]:
        return tuple([self.expression() for _ in self.separated(")")])

    def list_literal(self, offset: int) -> t.Tree:
        items = []
        for _ in self.separated("]"):
            optional = self.accept("?")
            items.append(t.Item(self.expression(), optional))
        return t.List(offset, tuple(items))

    def map_literal(self, offset: int) -> t.Tree:
        entries = []
        for _ in self.separated("}"):
            optional = self.accept("?")
            key = self.expression()
            self.expect(":")
            entries.append((key, t.Item(self.expression(), optional)))
        return t.Map(offset, tuple(entries))


def _unexpected(token: Token, wanted: str) -> ExpressionError:
    kind, text, offset = token
    found = "the expression ends" if kind == "end" else f"found {quoted(text)}"
    return ExpressionError(f"expected {wanted}, but {found}{_ADVICE.get(text, '')}", offset)


def _number(kind: str, text: str, offset: int, sign: int) -> t.Tree:
    if kind == "double":
        if math.isfinite(float(text)):
            return t.Constant(offset, sign * float(text))
    else:
        unsigned = text[-1] in "uU"
        base = 16 if text[:2].lower() == "0x" else 10
        # 21 digits are out of range in either base, so the rest need not be converted.
        value = sign * int(text.rstrip("uU").lstrip("0xX")[:21] or "0", base)
        if unsigned and value <= UINT_MAX:
            return t.Unsigned(offset, value)
        if INT_MIN <= value <= INT_MAX:
            return t.Constant(offset, value)
    raise ExpressionError(f"the number {quoted(text)} is out of range for 64 bits", offset)


def _path(base: t.Tree, steps: list[t.Step]) -> t.Tree:
    if not steps:
        return base
    if isinstance(base, t.Name) and base.name == "google":
        match steps:
            case [t.Step(key="protobuf"), t.Step(key="Timestamp" | "Duration" as name)]:
                return t.Name(base.offset, f"google.protobuf.{name}")
    return t.Path(base.offset, base, tuple(steps))


def _method(offset: int, target: t.Tree, name: str, arguments: tuple[t.Tree, ...]) -> t.Tree:
    if name in t.MACROS:
        return _macro(offset, target, name, arguments)
    if not isinstance(target, t.Name) or target.name not in _NAMESPACES:
        return t.Call(offset, f".{name}", (target, *arguments))
    if (target.name, name, len(arguments)) == ("cel", "bind", 3):
        return _macro(offset, arguments[1], "cel.bind", arguments[::2])
    # A variable may share its name with a namespace: `lists.size()`.
    if not is_known(f"{target.name}.{name}") and is_known(f".{name}"):
        return t.Call(offset, f".{name}", (target, *arguments))
    return t.Call(target.offset, f"{target.name}.{name}", arguments)


def _macro(offset: int, target: t.Tree, name: str, arguments: tuple[t.Tree, ...]) -> t.Tree:
    count = t.MACROS[name].get(len(arguments))
    if count is None:
        counts = " or ".join(map(str, t.MACROS[name]))
        raise ExpressionError(f"{name}() takes {counts} arguments, starting with a variable's name", offset)
    variables = tuple(item.name for item in arguments[:count] if isinstance(item, t.Name) and not item.rooted)
    if len(set(variables)) != count:
        wanted = "the name of a variable, such as x" if count == 1 else "two different names, such as k, v"
        raise ExpressionError(f"{name}() starts with {wanted}", arguments[0].offset)
    return t.Macro(offset, name, target, variables, arguments[count:])
