"""Python functions as skills: marking them, and calling them."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar, overload

from cellmesh.dsl.values import Json
from cellmesh.executors.effects.threads import Threads
from cellmesh.executors.machine import Effect
from cellmesh.executors.ports import Context

MARK = "__cellmesh_skill__"

F = TypeVar("F", bound=Callable[..., Any])
_Ending = tuple[object, BaseException | None]
_context: contextvars.ContextVar[Context] = contextvars.ContextVar("cellmesh.context")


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
        return _context.get()
    except LookupError:
        raise RuntimeError("cellmesh.context() works only inside a skill that a cell is running") from None


class _Call:
    """Unlike a future, it can be waited for again after a wait was cancelled."""

    _ending: _Ending | None = None
    _waiter: asyncio.Future[_Ending] | None = None

    def end(self, value: object, error: BaseException | None) -> None:
        self._ending = value, error
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(self._ending)

    def ending(self) -> asyncio.Future[_Ending]:
        self._waiter = asyncio.get_running_loop().create_future()
        if self._ending is not None:
            self._waiter.set_result(self._ending)
        return self._waiter


class Skills:
    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._functions = {
            name: (call, inspect.iscoroutinefunction(call)) for name, call in functions.items()
        }
        self._threads = Threads()

    def offers(self) -> Collection[str]:
        return self._functions.keys()

    async def perform(self, effect: Effect, arguments: Json, context: Context) -> object:
        function, is_async = self._functions[effect.name]
        _context.set(context)
        if is_async:
            return await function(**arguments)
        call = _Call()
        self._threads.submit(
            partial(contextvars.copy_context().run, partial(function, **arguments)), call.end
        )
        try:
            value, error = await call.ending()
        except asyncio.CancelledError:
            # A thread cannot be interrupted. It has been told to stop, and may yet say how far it got.
            value, error = await call.ending()
        if error is not None:
            raise (
                RuntimeError("the skill raised StopIteration") if isinstance(error, StopIteration) else error
            )
        return await value if inspect.isawaitable(value) else value

    async def close(self) -> None:
        self._threads.close()
