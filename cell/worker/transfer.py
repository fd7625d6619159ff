"""What a cell does for an attempt before its call and after it: moving its files."""

import asyncio
from collections.abc import Callable
from typing import Any

from cellmesh.executors.functions.failures import classify


class Transfer:
    """An `Execution`. `then` gets what the task gave or a `Failure`, once the task has ended."""

    def __init__(self, task: asyncio.Task[Any], then: Callable[[Any], None]) -> None:
        self._then = then
        self._task = task
        self._task.add_done_callback(self._done)

    def stop(self) -> None:
        self._task.cancel()

    def kill(self) -> bool:
        return True

    def _done(self, task: asyncio.Task[object]) -> None:
        try:
            outcome = task.result()
        except BaseException as error:
            outcome = classify(error)
        self._then(outcome)
