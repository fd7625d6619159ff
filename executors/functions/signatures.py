"""Which arguments a callable takes, behind its decorators, and calling it with JSON."""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from inspect import Parameter
from types import CodeType, FunctionType, MethodType
from typing import Any, get_args, get_origin

from cellmesh.dsl.values import Json
from cellmesh.executors.functions import hints
from cellmesh.executors.functions.arguments import Converter, converted, converter, unchanged
from cellmesh.executors.functions.descriptions import Parameters
from cellmesh.executors.functions.hints import Hint, Scope

_MAX_LAYERS = 100
_ANY = [Parameter("kwargs", Parameter.VAR_KEYWORD)]
_BAD_CALL = r"\(\) (missing \d+ required|got an unexpected keyword argument|got multiple values)"


class Signature:
    def __init__(self, function: Callable[..., Any], local_types: Mapping[str, type]) -> None:
        self.layers = list(_layers(function))
        """From the callable itself to the function that it calls in the end."""
        self.innermost = innermost = self.layers[-1]
        module = getattr(sys.modules.get(getattr(innermost, "__module__", "")), "__dict__", {})
        variables = {each.__name__: each for each in getattr(innermost, "__type_params__", ())}
        scope = Scope(getattr(innermost, "__globals__", module), {**local_types, **variables})
        inner = _parameters(function, follow_wrapped=True)
        self.names = {each.name for each in inner}
        # A decorator may supply, drop or rename arguments. Then only its own signature can be relied on.
        is_plain = all(_passes_on(each) for each in self.layers if hasattr(each, "__wrapped__"))
        taken = inner if is_plain else _parameters(function, follow_wrapped=False)
        if any(isinstance(each, FunctionType) and type(each) is not FunctionType for each in self.layers):
            taken = _ANY  # A proxy, as wrapt makes, shows only the signature of what it wraps.
        kinds = {each.kind: each for each in taken}
        others, spread = kinds.get(Parameter.VAR_KEYWORD), kinds.get(Parameter.VAR_POSITIONAL)
        named = [each for each in taken if each is not others and each is not spread]
        self._spread = None if spread is None or others is not None else spread.name
        by_place = (Parameter.POSITIONAL_ONLY, *([Parameter.POSITIONAL_OR_KEYWORD] if self._spread else []))
        self._by_place = [each for each in named if each.kind in by_place]
        optional = [each.name for each in named if each.default is not each.empty]
        self.parameters = Parameters(
            tuple(each.name for each in named if each.default is each.empty),
            (*optional, *([self._spread] if self._spread else [])),
            others is not None,
        )
        self.hints: dict[str, Hint] = {}
        """By argument, of those that the function names."""
        self._converters: dict[str, Converter] = {}
        self._others: Converter = unchanged
        for each in inner:
            self._learn(each, scope)
        self._has_hints = bool(self._spread) or any(each.annotation is not each.empty for each in inner)

    def bound(self, arguments: dict[str, Json]) -> tuple[list[Any], dict[str, Any]]:
        """For arguments that `parameters` has no objection to. Raises `Mismatch`."""
        if self._has_hints:
            arguments = converted(arguments, self._converters, self._others)
        if not self._by_place and self._spread is None:
            return [], arguments
        arguments = dict(arguments)
        places = [arguments.pop(each.name, each.default) for each in self._by_place]
        return [*places, *arguments.pop(self._spread or "", ())], arguments

    def is_bad_call(self, error: BaseException) -> bool:
        """Whether Python refused the arguments that a decorator passed on, so that the function never ran."""
        code = getattr(self.innermost, "__code__", None)
        if type(error) is not TypeError or code is None or not error.args:
            return False
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code is not code:
            frames = frames.tb_next
        refusal = re.escape(self.innermost.__qualname__) + _BAD_CALL
        return frames is None and type(error.args[0]) is str and bool(re.match(refusal, error.args[0]))

    def _learn(self, parameter: Parameter, scope: Scope) -> None:
        hint = Any if parameter.annotation is parameter.empty else parameter.annotation
        if parameter.kind is Parameter.VAR_KEYWORD:
            self._others = converter(Hint(hint, scope))
            if "Unpack[" in str(hint):
                self._unpack(Hint(hint, scope).resolved())
        elif parameter.kind is not Parameter.VAR_POSITIONAL:
            self._note(parameter.name, Hint(hint, scope), parameter.default)
        elif parameter.name == self._spread:
            self._note(parameter.name, Hint(list[hint], scope))  # type: ignore[valid-type]

    def _note(self, name: str, hint: Hint, default: object = ...) -> None:
        self.hints[name], self._converters[name] = hint, converter(hint, default)

    def _unpack(self, hint: Hint) -> None:
        """`**options: Unpack[Options]` gives each option the hint of its key."""
        with suppress(Exception):
            [options] = get_args(hint.type)
            scope = hint.scope.applied(cls := get_origin(options) or options, get_args(options))
            for name, each in hints.fields(cls, scope).items():
                self._note(name, each)


def _layers(function: Any) -> Iterator[Any]:
    for _ in range(_MAX_LAYERS):
        yield function
        if isinstance(function, MethodType):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif isinstance(function, partial):
            function = function.func
        elif isinstance(type(function).__call__, FunctionType):
            function = type(function).__call__
        else:
            return


def _parameters(function: Callable[..., Any], follow_wrapped: bool) -> list[Parameter]:
    try:
        return [*inspect.signature(function, follow_wrapped=follow_wrapped, **hints.LAZY).parameters.values()]
    except (ValueError, TypeError):  # Some built-in functions do not say.
        return _ANY


def _passes_on(wrapper: Any) -> bool:
    """Whether a decorator's wrapper is sure to give its arguments, and no others, to what it wraps."""
    if type(wrapper) is MethodType or hasattr(type(wrapper), "cache_info"):
        return True
    if getattr(wrapper, "raw_function", None) is wrapper.__wrapped__:  # pydantic's `validate_call`
        return True
    if type(wrapper) is not FunctionType:
        return False
    with suppress(OSError, SyntaxError, ValueError):
        cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)
        wrapped = vars(wrapper).get("__wrapped__")
        return any(_forwards(wrapper.__code__, name) for name, cell in cells if cell.cell_contents is wrapped)
    return False


@cache
def _forwards(code: CodeType, wrapped: str) -> bool:
    """Whether the code calls `wrapped` only with its own parameters, which it never changes."""
    source = inspect.getsource(code)
    tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    taken = next((node for node in ast.walk(tree) if isinstance(node, ast.arguments)), None)
    if taken is None or taken.kwarg is None or taken.kwonlyargs or taken.defaults:
        return False
    spread = [f"*{taken.vararg.arg}"] if taken.vararg else []
    own = [*(each.arg for each in taken.posonlyargs + taken.args), *spread, f"**{taken.kwarg.arg}"]
    packs, calls = {each.lstrip("*") for each in own if each.startswith("*")}, []
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id=name)) if name == wrapped:
                calls.append([ast.unparse(each) for each in (*node.args, *node.keywords)] == own)
            case ast.Attribute(attr="get" | "items" | "keys" | "values"):
                pass
            case (
                ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id=name))
                | ast.Subscript(value=ast.Name(id=name), ctx=ast.Store() | ast.Del())
            ) if name in packs:
                return False
    return bool(calls) and all(calls)
