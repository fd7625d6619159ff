"""The client for code that has no event loop."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from copy import copy
from functools import wraps
from inspect import isasyncgenfunction, iscoroutinefunction
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from cellmesh.cell.client.client import Client, Methods
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.methods import Blocking
from cellmesh.cell.client.people import Proof

C = TypeVar("C", bound=Client)
B = TypeVar("B", bound="BlockingClient")


class BlockingClient(Methods, Blocking):
    """What `with` gives: the methods of `Client`, each of which blocks. Threads may share it."""

    def __init__(self, client: Client, loop: asyncio.AbstractEventLoop) -> None:
        self._client, self._loop, self._pid = client, loop, os.getpid()

    def acting_for(self, person: str | Proof | None) -> Self:
        """Get a client whose calls carry a proof of `person`, as `Client.acting_for` does."""
        other = copy(self)
        other._client = self._client.acting_for(person)
        return other

    def _finish(self, work: Coroutine[Any, Any, Any]) -> Any:
        if os.getpid() != self._pid:  # The loop's thread is not in this process, so it would wait for ever.
            work.close()
            raise Invalid("this client was made before the process forked: fork before you open or connect")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After an interrupt, the call must not go on behind the caller's back.


def _blocking(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: BlockingClient, /, *args: Any, **kwargs: Any) -> Any:
        return self._finish(getattr(self._client, name)(*args, **kwargs))

    def stream(self: BlockingClient, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        values = getattr(self._client, name)(*args, **kwargs)  # The loop closes one that is dropped half way.

        async def following() -> Any:
            return await anext(values, None)

        while (value := self._finish(following())) is not None:
            yield value

    return wraps(method)(call if iscoroutinefunction(method) else stream)


def add_blocking(blocking: type[BlockingClient], methods: type) -> None:
    for name, method in vars(methods).items():
        if not name.startswith("_") and (iscoroutinefunction(method) or isasyncgenfunction(method)):
            setattr(blocking, name, _blocking(name, method))


add_blocking(BlockingClient, Methods)


class Session(Generic[C, B]):
    """`async with` gives a `Client`, and `with` a `BlockingClient`."""

    def __init__(self, opening: AbstractAsyncContextManager[C], blocking: type[B]) -> None:
        self._opening, self._blocking = opening, blocking
        self._stack = ExitStack()

    async def __aenter__(self) -> C:
        return await self._opening.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._opening.__aexit__(kind, error, trace)

    def __enter__(self) -> B:
        return self._stack.enter_context(_on_a_thread(self._opening, self._blocking))

    def __exit__(self, *_: object) -> None:
        self._stack.close()


@contextmanager
def _on_a_thread(opening: AbstractAsyncContextManager[Client], blocking: type[B]) -> Iterator[B]:
    opened: Future[B] = Future()
    leave: Future[None] = Future()
    left: Future[None] = Future()

    async def hold() -> None:
        async with opening as client:
            opened.set_result(blocking(client, asyncio.get_running_loop()))
            await asyncio.wrap_future(leave)

    def serve() -> None:
        try:
            asyncio.run(hold())
        except BaseException as error:
            (left if opened.done() else opened).set_exception(error)
        if not left.done():
            left.set_result(None)

    threading.Thread(target=serve, name="cellmesh", daemon=True).start()
    pid = os.getpid()
    try:
        yield opened.result()
    finally:
        if os.getpid() == pid:  # A forked child leaves the mesh to its parent.
            leave.set_result(None)
            left.result()
