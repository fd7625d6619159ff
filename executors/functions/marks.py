"""What a file of skills uses: `skill`, `lifespan` and `context`."""

from __future__ import annotations

import inspect
import itertools
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast, overload

if TYPE_CHECKING:
    from cellmesh.executors.ports import Context

MARK = "__cellmesh_skill__"
UNNAMED = "__cellmesh_skills__"
"""In a module: the methods and objects that it marked, since it may keep them in no variable."""
EXECUTED = "__cellmesh_code__"
"""In a module that marked a skill: its own code, by which a later change to its file shows."""
SINCE = time.time()

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

current: ContextVar[tuple[Callable[[], Context], Mapping[object, object]]] = ContextVar("cellmesh.context")
"""What makes the attempt's context, which most skills never ask for, and what its host's lifespans gave."""
opened: list[dict[object, object]] = []
"""For each host in this process, what its lifespans gave, by their functions."""
_definitions = itertools.count()


class Mark(NamedTuple):
    name: str
    process: bool = False
    local_types: Mapping[str, type] = {}
    """Classes of the function in which the skill was defined. Its hints may name them."""


@overload
def skill(function: F, /, *, name: str | None = None, process: bool = False) -> F: ...
@overload
def skill(
    function: str | None = None, /, *, name: str | None = None, process: bool = False
) -> Callable[[F], F]: ...
def skill(
    function: F | str | None = None, /, *, name: str | None = None, process: bool = False
) -> F | Callable[[F], F]:
    """Mark a function, a method or a callable object, sync or async, as a skill, and give it back.

    `name` is what documents call it, by default its own. With `process`, each step runs in a process of
    its own. Raises `TypeError` for what cannot be called.
    """
    frame = sys._getframe(1)
    module = frame.f_globals if frame.f_locals is frame.f_globals else None
    local_types = {} if module else {k: v for k, v in frame.f_locals.items() if issubclass(type(v), type)}
    if module is not None and frame.f_code.co_filename == module.get("__file__"):
        module[EXECUTED] = frame.f_code
    if isinstance(function, str):
        name, function = name or function, None

    def mark(target: Any) -> Any:
        inner = target.__func__ if isinstance(target, staticmethod | classmethod) else target
        if not callable(inner) or not isinstance(name, str | None):
            raise TypeError("cellmesh.skill takes something to call, and a name as text")
        marked = _marked(inner, Mark(name or own_name(inner), process, local_types))
        if inner is not target:
            return type(target)(marked)
        if module is not None and not isinstance(target, FunctionType | type):
            module.setdefault(UNNAMED, []).append(marked)
        return marked

    return mark if function is None else cast(F, mark(function))


def context() -> Context:
    """Give the attempt that the calling skill serves. Raises `RuntimeError` outside a skill."""
    try:
        make, _ = current.get()
    except LookupError:
        raise RuntimeError("cellmesh.context() works only inside a skill that a cell is running") from None
    return make()


class Lifespan(Generic[T]):
    """Something that skills share, open for as long as their process serves them."""

    def __init__(self, function: Callable[..., Any], order: int) -> None:
        self.function, self.order = function, order

    def __get__(self, instance: object, owner: type | None = None) -> Lifespan[T]:
        return self if instance is None else Lifespan(MethodType(self.function, instance), self.order)

    @property
    def name(self) -> str:
        """The name of its function."""
        return own_name(self.function)

    @property
    def value(self) -> T:
        """What it yielded. Raises `RuntimeError` unless it is open."""
        own = current.get(None)
        # A thread that a skill starts does not inherit the skill's context.
        for values in [own[1]] if own else reversed(opened):
            if self.function in values:
                return cast(T, values[self.function])
        raise RuntimeError(
            f"the lifespan {self.name!r} is not open: use its value inside a skill, and import its module "
            "at the top of the skill's file or list it among the skills"
        )


def lifespan(
    function: Callable[
        ..., Iterator[T] | AsyncIterator[T] | AbstractContextManager[T] | AbstractAsyncContextManager[T]
    ],
    /,
) -> Lifespan[T]:
    """Mark a generator, sync or async, that opens something, yields once, and closes it.

    It runs up to its `yield` before the first step, and on from there after the last. A function that
    returns a context manager does too. A parameter named `secrets` gets those of the cell. Gives an object
    whose `value` is what was yielded.
    """
    return Lifespan(function, next(_definitions))


def mark_of(value: object) -> Mark | None:
    """It runs no `__getattr__`, since a module may hold lazy proxies."""
    if type(value) is MethodType:
        value = value.__func__
    with suppress(Exception):
        if isinstance(found := object.__getattribute__(value, "__dict__").get(MARK), Mark):
            return found
    return None


def own_name(function: object) -> str:
    name = getattr(function, "__name__", None)
    if isinstance(name, str):
        return name
    return own_name(function.func) if isinstance(function, partial) else type(function).__name__


def is_async(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _marked(function: Callable[..., Any], mark: Mark) -> Callable[..., Any]:
    """A wrapper stands in for what takes no attribute, or is a skill of another name already."""
    earlier = mark_of(function)
    if earlier is None or earlier.name == mark.name:
        with suppress(AttributeError, TypeError, ValueError):
            setattr(function, MARK, mark)
            if mark_of(function) is mark:
                return function

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    wrapper = wraps(function, updated=())(call_async if is_async(function) else call)
    setattr(wrapper, MARK, mark)
    return wrapper
