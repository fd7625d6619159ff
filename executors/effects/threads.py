"""Threads for sync skills. They are daemons, so a skill that hangs cannot keep its process alive."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from cellmesh.executors.ports import Transient

MAX_THREADS = 2048
"""Slots bound the skills that are wanted. This also bounds those that timed out and never returned."""

_Ending = tuple[object, BaseException | None]


class Threads:
    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], object], asyncio.Future[_Ending]] | None] = SimpleQueue()
        self._started = 0
        self._busy = 0

    def submit(self, call: Callable[[], object]) -> asyncio.Future[_Ending]:
        """The future gives what the call returned and what it raised."""
        if self._busy == self._started:
            if self._started == MAX_THREADS:
                raise Transient(
                    f"all {MAX_THREADS} threads of this cell are in skills that have not returned"
                )
            threading.Thread(target=self._serve, name="cellmesh-skill", daemon=True).start()
            self._started += 1
        self._busy += 1
        ended: asyncio.Future[_Ending] = asyncio.get_running_loop().create_future()
        self._calls.put((call, ended))
        return ended

    def close(self) -> None:
        for _ in range(self._started):
            self._calls.put(None)

    def _serve(self) -> None:
        while (item := self._calls.get()) is not None:
            call, ended = item
            try:
                ending: _Ending = (call(), None)
            except BaseException as error:
                ending = (None, error)
            with suppress(RuntimeError):  # The loop has closed.
                ended.get_loop().call_soon_threadsafe(self._deliver, ended, ending)
            del item, call, ending

    def _deliver(self, ended: asyncio.Future[_Ending], ending: _Ending) -> None:
        self._busy -= 1
        if not ended.done():
            ended.set_result(ending)
