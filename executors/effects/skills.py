"""Python functions as skills: marking them, and calling them."""

import contextvars
import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar, overload

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.threads import Ended, Threads
from cellmesh.executors.machine import Effect
from cellmesh.executors.ports import Context

MARK = "__cellmesh_skill__"

F = TypeVar("F", bound=Callable[..., Any])
_context: contextvars.ContextVar[Callable[[], Context]] = contextvars.ContextVar("cellmesh.context")
"""Made on demand, since most skills never ask."""


@overload
def skill(function: F, /) -> F: ...
@overload
def skill(function: str | None = None, /, *, name: str | None = None) -> Callable[[F], F]: ...
def skill(function: F | str | None = None, /, *, name: str | None = None) -> F | Callable[[F], F]:
    """Mark a function, sync or async, as a skill. It stays an ordinary function."""

    def mark(marked: F) -> F:
        setattr(marked, MARK, name or (function if isinstance(function, str) else marked.__name__))
        return marked

    return mark(function) if callable(function) else mark


def context() -> Context:
    """The attempt that the calling skill serves."""
    try:
        return _context.get()()
    except LookupError:
        raise RuntimeError("cellmesh.context() works only inside a skill that a cell is running") from None


class Skills:
    """A sync skill goes straight to a thread through `call`, which spares each step a task."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._functions = functions
        self._sync = {
            name for name, function in functions.items() if not inspect.iscoroutinefunction(function)
        }
        self._threads = Threads()

    def offers(self) -> Collection[str]:
        return self._functions.keys()

    def is_sync(self, name: str) -> bool:
        return name in self._sync

    def call(self, name: str, arguments: Json, context: Callable[[], Context], ended: Ended) -> None:
        variables = contextvars.copy_context()
        self._threads.submit(
            partial(variables.run, _invoke, self._functions[name], arguments, context), ended
        )

    async def perform(self, effect: Effect, arguments: Json, context: Context) -> object:
        return await awaited(self._functions[effect.name](**arguments), context)

    async def close(self) -> None:
        self._threads.close()


async def awaited(work: Awaitable[object], context: Context) -> object:
    _context.set(lambda: context)
    return await work


def _invoke(function: Callable[..., Any], arguments: Json, context: Callable[[], Context]) -> object:
    _context.set(context)
    return function(**arguments)
