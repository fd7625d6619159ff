"""An event loop for async skills alone, so that one which blocks holds up no run and no peer."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps
from typing import Any

_Ending = tuple[object, BaseException | None]


class SkillLoop:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def moved(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The same skill, run on this loop. A sync skill has a thread already."""
        if not inspect.iscoroutinefunction(function):
            return function

        @wraps(function)
        async def call(**arguments: Any) -> object:
            return await self._run(lambda: function(**arguments))

        return call

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def _run(self, call: Callable[[], Any]) -> object:
        loop = self._started()
        outcome: Future[_Ending] = Future()
        tasks: list[asyncio.Task[_Ending]] = []

        def begin() -> None:
            tasks.append(task := loop.create_task(_caught(call)))
            task.add_done_callback(
                lambda _: outcome.set_result(
                    (None, asyncio.CancelledError()) if task.cancelled() else task.result()
                )
            )

        outcome.set_running_or_notify_cancel()
        loop.call_soon_threadsafe(begin)  # It runs in a copy of our context, which holds the attempt.
        ended = asyncio.wrap_future(outcome)
        try:
            value, error = await asyncio.shield(ended)
        except asyncio.CancelledError:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            value, error = await ended
        if error is not None:
            raise error
        return value

    def _started(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, name="cellmesh-async-skills", daemon=True).start()
        return self._loop


async def _caught(call: Callable[[], Any]) -> _Ending:
    try:
        return await call(), None
    except BaseException as error:  # SystemExit would stop the loop.
        return None, error
