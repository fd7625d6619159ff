"""One definition of each client method, which is a coroutine on `Client` and blocks on `BlockingClient`."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import aclosing
from inspect import Parameter, Signature, signature
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, cast, overload

from cellmesh.cell.client.operations import A, Request, Stream, answer_of

P = ParamSpec("P")
Async = TypeVar("Async", covariant=True)
Sync = TypeVar("Sync", covariant=True)


class Blocking:
    """Marks the client whose methods block."""


class Method(Protocol[P, Async, Sync]):
    """How a type checker sees a method. At run time it is a plain function, which blocking.py wraps."""

    @overload
    def __get__(self, client: None, owner: type, /) -> Callable[Concatenate[Any, P], Any]: ...
    @overload
    def __get__(self, client: Blocking, owner: type, /) -> Callable[P, Sync]: ...
    @overload
    def __get__(self, client: object, owner: type, /) -> Callable[P, Async]: ...


Awaited: TypeAlias = Coroutine[Any, Any, A]


def method(function: Callable[Concatenate[Any, P], Awaited[A]]) -> Method[P, Awaited[A], A]:
    """For a method that does more than make one request."""
    return cast(Method[P, Awaited[A], A], function)


def performs(request: Callable[P, Request[A]]) -> Method[P, Awaited[A], A]:
    """A method that takes the fields of a request and gives its answer."""

    async def perform(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return await self.call(request(*args, **kwargs))

    return cast(Method[P, Awaited[A], A], _described(perform, request))


def streams(request: Callable[P, Request[Stream[A]]]) -> Method[P, Stream[A], Iterator[A]]:
    """A method that takes the fields of a request and yields its values."""

    async def stream(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Stream[Any]:
        async with aclosing(await self.call(request(*args, **kwargs))) as values:
            async for value in values:
                yield value

    return cast(Method[P, Stream[A], Iterator[A]], _described(stream, request))


def _described(function: Any, request: Any) -> object:
    parameters = [Parameter("self", Parameter.POSITIONAL_ONLY), *signature(request).parameters.values()]
    function.__signature__ = Signature(parameters, return_annotation=answer_of(request))
    function.__name__ = function.__qualname__ = request.operation.name
    function.__doc__ = request.__doc__
    return function
