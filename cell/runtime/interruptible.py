"""A block that another task can cut short with an error, as `asyncio.timeout` does with its own."""

import asyncio
from typing import Self


class Interruptible:
    def __init__(self, under_way: "set[Interruptible]") -> None:
        """It is in that set from its entry until its exit or its interruption."""
        self._under_way = under_way
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        if (task := asyncio.current_task()) is None:
            raise RuntimeError("only a task can be interrupted")
        self._task, self._cancels = task, task.cancelling()
        self._under_way.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._under_way.discard(self)
        if self._error is None:
            return
        # A cancel from outside goes first.
        if self._task.uncancel() <= self._cancels and kind is asyncio.CancelledError:
            raise self._error from None

    def interrupt(self, error: BaseException) -> None:
        """Not from its own task. It does nothing once the block has ended."""
        if self in self._under_way:
            self._under_way.remove(self)
            self._error = error
            self._task.cancel()
