"""Reading type hints one at a time, so that a hint which cannot be understood spoils no other."""

import ast
import inspect
import sys
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any, ForwardRef, NamedTuple, TypeVar, get_args, get_origin

LAZY: dict[str, Any] = {"annotation_format": 3} if sys.version_info >= (3, 14) else {}
"""Asks `inspect.signature` for a forward reference where a name is not defined."""

_MAX_STEPS = 50
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")


class _Absorbing(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, _: object) -> Any:
        return cls


class Unknown(metaclass=_Absorbing):
    """Stands for a name that is not defined, so that `list[Missing]` is still a list."""


class Scope(NamedTuple):
    """Where a hint was written."""

    module: dict[str, Any]
    local_types: Mapping[str, Any] = {}
    variables: Mapping[object, "Hint"] = {}
    """What each type variable stands for."""

    def within(self, owner: Any) -> "Scope":
        """That of the hints inside a class or an alias."""
        module = getattr(sys.modules.get(owner.__module__), "__dict__", self.module)
        inner = {name: each for name, each in getattr(owner, "__dict__", {}).items() if type(each) is type}
        inner |= {each.__name__: each for each in getattr(owner, "__type_params__", ())}
        outer = self.local_types if module is self.module else {}
        return Scope(module, {**outer, owner.__name__: owner, **inner})

    def applied(self, generic: Any, arguments: tuple[Any, ...]) -> "Scope":
        """That inside `generic[arguments]`, where the arguments were written in this scope."""
        variables = getattr(generic, "__parameters__", ())
        bound = {variable: Hint(each, self) for variable, each in zip(variables, arguments, strict=False)}
        return self.within(generic)._replace(variables=bound)


class Hint(NamedTuple):
    type: Any
    scope: Scope

    def resolved(self) -> "Hint":
        """Without what only names another type: text, aliases, `NewType`, type variables and qualifiers."""
        hint = self
        for _ in range(_MAX_STEPS):
            if (inner := hint._inner()) is None:
                return hint
            hint = inner
        return Hint(Any, self.scope)

    def _inner(self) -> "Hint | None":
        hint, scope = self
        origin = get_origin(hint) or hint
        if isinstance(hint, ForwardRef):
            module = getattr(sys.modules.get(hint.__forward_module__ or ""), "__dict__", scope.module)
            return Hint(hint.__forward_arg__, scope._replace(module=module))
        if isinstance(hint, str):
            return Hint(_evaluated(hint, scope), scope)
        if isinstance(hint, TypeVar):
            limits = hint.__constraints__ or (hint.__bound__ or Any,)
            return scope.variables.get(hint) or Hint(typing.Union[limits], scope)  # noqa: UP007
        if type(origin).__name__ == "TypeAliasType":
            return Hint(origin.__value__, scope.applied(origin, get_args(hint)))
        if type(hint).__name__ == "NewType":
            return Hint(hint.__supertype__, scope)
        if type(hint).__name__ == "InitVar":
            return Hint(hint.type, scope)
        if origin is not hint and getattr(origin, "_name", None) in _QUALIFIERS:
            return Hint(get_args(hint)[0], scope)
        return None


def fields(cls: type, scope: Scope) -> dict[str, Hint]:
    """The hints of a class's attributes, each in the scope of the class that declares it."""
    found: dict[str, Hint] = {}
    generic = {get_origin(base): get_args(base) for base in vars(cls).get("__orig_bases__", ())}
    for base in reversed(cls.__bases__):
        if base is not object:
            found |= fields(base, scope.applied(base, generic.get(base, ())))
    with suppress(Exception):
        if sys.version_info >= (3, 14):
            import annotationlib

            own = annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
        else:
            own = inspect.get_annotations(cls)
        found |= {name: Hint(each, scope) for name, each in own.items()}
    return found


def _evaluated(text: str, scope: Scope) -> Any:
    names = dict(scope.local_types)
    while True:
        try:
            return eval(text, scope.module, names)  # noqa: S307 - the user's own annotation
        except NameError as error:
            if error.name is None or error.name in names:
                return Any
            names[error.name] = _imported(error.name, scope.module)
        except Exception:
            return Any


def _imported(name: str, module: dict[str, Any]) -> Any:
    """A name that the module imports only under `if TYPE_CHECKING`, where linters move `Decimal` too."""
    found = {key: module.get(key) for key in ("__name__", "__package__")}
    with suppress(Exception):
        for statement in _deferred_imports(sys.modules[module["__name__"]]):
            [alias] = statement.names
            if (alias.asname or alias.name.partition(".")[0]) == name:
                exec(ast.unparse(statement), found)  # noqa: S102 - the user's own import
    return found.get(name, Unknown)


@cache
def _deferred_imports(module: ModuleType) -> list[ast.Import | ast.ImportFrom]:
    def each_name(block: ast.If) -> Iterator[ast.Import | ast.ImportFrom]:
        for node in block.body:
            if isinstance(node, ast.Import):
                yield from (ast.Import([alias]) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)

    blocks = (node for node in ast.parse(inspect.getsource(module)).body if isinstance(node, ast.If))
    return [each for b in blocks if ast.unparse(b.test).endswith("TYPE_CHECKING") for each in each_name(b)]
