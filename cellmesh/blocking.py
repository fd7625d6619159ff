"""The client for code that has no event loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from functools import update_wrapper
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, TypeVar

from cellmesh.cell.client.client import Client
from cellmesh.cell.client.people import Proof

P = ParamSpec("P")
T = TypeVar("T")


def _finish(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # After an interrupt, the call must not go on behind the caller's back.


def _twin(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["BlockingClient", P], T]:
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        # By name, since a client may have a version of its own.
        work: Coroutine[Any, Any, T] = getattr(self._client, method.__name__)(*args, **kwargs)
        return _finish(work, self._loop)

    update_wrapper(blocking, method)
    return blocking


def _stream_twin(
    method: Callable[Concatenate[Client, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate["BlockingClient", P], Iterator[T]]:
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        # The loop closes a generator that is dropped half way.
        values = method(self._client, *args, **kwargs)

        async def following() -> T | None:
            return await anext(values, None)

        while (value := _finish(following(), self._loop)) is not None:
            yield value

    update_wrapper(blocking, method)
    return blocking


class BlockingClient:
    """`Client`, with every call made on a loop in another thread. Threads may share it."""

    def __init__(self, client: Client, loop: asyncio.AbstractEventLoop) -> None:
        self._client, self._loop = client, loop

    def acting_for(self, person: str | Proof | None) -> "BlockingClient":
        return BlockingClient(self._client.acting_for(person), self._loop)

    follow = _stream_twin(Client.follow)
    journal = _stream_twin(Client.journal)
    call = _twin(Client.call)
    start = _twin(Client.start)
    get = _twin(Client.get)
    wait = _twin(Client.wait)
    runs = _twin(Client.runs)
    incidents = _twin(Client.incidents)
    variables = _twin(Client.variables)
    export = _twin(Client.export)
    graph = _twin(Client.graph)
    payloads = _twin(Client.payloads)
    verify = _twin(Client.verify)
    explain = _twin(Client.explain)
    explain_document = _twin(Client.explain_document)
    cells = _twin(Client.cells)
    definitions = _twin(Client.definitions)
    cancel = _twin(Client.cancel)
    set_variable = _twin(Client.set_variable)
    signal = _twin(Client.signal)
    send = _twin(Client.send)
    approve = _twin(Client.approve)
    reject = _twin(Client.reject)
    view_step = _twin(Client.view_step)
    access_step = _twin(Client.access_step)
    resume_step = _twin(Client.resume_step)
    resolve = _twin(Client.resolve)
    pause = _twin(Client.pause)
    resume = _twin(Client.resume)
    rerun = _twin(Client.rerun)
    publish = _twin(Client.publish)
    publish_contract = _twin(Client.publish_contract)
    callers = _twin(Client.callers)
    add_caller = _twin(Client.add_caller)
    change_caller = _twin(Client.change_caller)
    rotate_secret = _twin(Client.rotate_secret)
    remove_caller = _twin(Client.remove_caller)
    people = _twin(Client.people)
    save_person = _twin(Client.save_person)
    remove_person = _twin(Client.remove_person)
    schedules = _twin(Client.schedules)
    save_schedule = _twin(Client.save_schedule)
    remove_schedule = _twin(Client.remove_schedule)
    remotes = _twin(Client.remotes)
    save_remote = _twin(Client.save_remote)
    remove_remote = _twin(Client.remove_remote)
    sign_in_link = _twin(Client.sign_in_link)
    me = _twin(Client.me)
    approvals = _twin(Client.approvals)
    redeem_presence = _twin(Client.redeem_presence)
    presence_status = _twin(Client.presence_status)


class Session:
    """`async with` gives a `Client`, and `with` its blocking twin."""

    def __init__(self, opening: AbstractAsyncContextManager[Client]) -> None:
        self._opening = opening
        self._stack = ExitStack()

    async def __aenter__(self) -> Client:
        return await self._opening.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._opening.__aexit__(kind, error, trace)

    def __enter__(self) -> BlockingClient:
        return self._stack.enter_context(_on_a_thread(self._opening))

    def __exit__(self, *_: object) -> None:
        self._stack.close()


@contextmanager
def _on_a_thread(opening: AbstractAsyncContextManager[Client]) -> Iterator[BlockingClient]:
    opened: Future[BlockingClient] = Future()
    leave: Future[None] = Future()
    left: Future[None] = Future()

    async def hold() -> None:
        async with opening as client:
            opened.set_result(BlockingClient(client, asyncio.get_running_loop()))
            await asyncio.wrap_future(leave)

    def serve() -> None:
        try:
            asyncio.run(hold())
        except BaseException as error:
            (left if opened.done() else opened).set_exception(error)
        if not left.done():
            left.set_result(None)

    threading.Thread(target=serve, name="cellmesh", daemon=True).start()
    try:
        yield opened.result()
    finally:
        leave.set_result(None)
        left.result()
