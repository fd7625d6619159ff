"""The tasks, threads and executor work that a call has started, which may go on after it has failed."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from traceback import walk_stack
from types import FrameType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from cellmesh.executors.functions.failures import is_library

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Task

LOOK_SECONDS = 0.01
_PLUMBING = ("cellmesh.cell.worker.", "concurrent.futures.")
"""Their threads serve every call."""

current: ContextVar[Leftovers] = ContextVar("cellmesh.leftovers")
_owners: WeakKeyDictionary[threading.Thread, Leftovers] = WeakKeyDictionary()
"""A thread does not inherit the context of what started it."""


class Leftovers:
    def __init__(self, package: str | None = None) -> None:
        """With the skill's `package`, what other installed packages start is left out."""
        self._package = package
        self._pending: set[Task[Any] | Future[Any]] = set()
        self._threads: WeakSet[threading.Thread] | None = None
        self._lock = threading.RLock()
        self.private: set[Any] = set()
        """The call's own task or thread, and what that gathers or submits. No other call can rely on them."""
        self.over = False

    def running(self) -> bool:
        with self._lock:  # So nothing can start a successor and end while we look.
            threads = any(each.is_alive() for each in self._threads or ())
            return threads or any(not each.done() for each in [*self._pending])

    def cancel(self) -> None:
        """What is not private may have been started by a connection pool for every call, so it runs on."""
        for each in self._pending & self.private:
            if isinstance(each, Future):
                each.cancel()
            elif not each.cancelling():
                each.get_loop().call_soon_threadsafe(each.cancel)

    def then(self, function: Callable[[], object]) -> None:
        """Call it, on a thread, once nothing runs."""

        def wait() -> None:
            while self.running():
                time.sleep(LOOK_SECONDS)
            self.close()
            function()

        threading.Thread(target=wait, name="cellmesh-leftovers", daemon=True).start()

    def close(self) -> None:
        self.over = True
        self.private.clear()

    def counts(self, starter: FrameType) -> bool:
        package = _module(starter).partition(".")[0]
        return self._package in (None, package) or not is_library(starter.f_code.co_filename)

    def add(self, work: Task[Any] | Future[Any], private: bool) -> None:
        with self._lock:
            self._pending.add(work)
        if private and _running() in self.private:
            self.private.add(work)
        work.add_done_callback(self._discard)

    def start(self, thread: threading.Thread, start: Callable[[threading.Thread], None]) -> None:
        _owners[thread] = self
        with self._lock:  # A thread that is still starting does not count as alive.
            start(thread)
            if self._threads is None:
                self._threads = WeakSet()
            self._threads.add(thread)

    def _discard(self, work: Any) -> None:
        self._pending.discard(work)
        self.private.discard(work)


def _owner() -> Leftovers | None:
    owner = current.get(None) or (_owners.get(threading.current_thread()) if _owners else None)
    return None if owner is None or owner.over else owner


def _running() -> object:
    """The current task, or else the current thread."""
    with suppress(KeyError, AttributeError, RuntimeError):
        return sys.modules["asyncio"].current_task()
    return threading.current_thread()


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _callers(*through: str) -> list[FrameType]:
    """The frames above the caller's, up to the first that is in none of these modules."""
    frames = []
    for frame, _ in walk_stack(sys._getframe(2)):
        frames.append(frame)
        if _module(frame) == "asyncio.events" or not _module(frame).startswith(through):
            break
    return frames


@cache
def track() -> None:
    """Wrap the start of threads and of executor work. Outside a call the wrappers do nothing."""
    start, create = threading.Thread.start, Future.__init__

    @wraps(start)
    def tracked_start(thread: threading.Thread) -> None:
        if (owner := _owner()) is not None:
            starter = _callers("threading")[-1]
            if owner.counts(starter) and not _module(starter).startswith(_PLUMBING):
                return owner.start(thread, start)
        return start(thread)

    @wraps(create)
    def tracked_future(future: Future[Any]) -> None:
        """Every kind of executor makes one in its `submit`."""
        create(future)
        if (owner := _owner()) is not None:
            frames = _callers("asyncio.", *_PLUMBING)
            if frames[0].f_code.co_name == "submit" and owner.counts(frames[-1]):
                owner.add(future, private=not is_library(frames[-1].f_code.co_filename))

    threading.Thread.start = tracked_start  # type: ignore[assignment,method-assign]
    Future.__init__ = tracked_future  # type: ignore[assignment,method-assign]


def track_tasks(loop: AbstractEventLoop) -> None:
    """The loop's own task factory, if it has one, still makes them."""
    earlier: Any = loop.get_task_factory()
    if getattr(earlier, "__module__", None) == __name__:
        return
    import asyncio

    def create(loop: AbstractEventLoop, work: Any, /, **names: Any) -> Any:
        task = asyncio.Task(work, loop=loop, **names) if earlier is None else earlier(loop, work, **names)
        if (owner := _owner()) is not None:
            frames = _callers("asyncio.")
            if owner.counts(frames[-1]) and not _module(frames[-1]).startswith(_PLUMBING):
                owner.add(task, private=any(each.f_code is asyncio.gather.__code__ for each in frames))
        return task

    loop.set_task_factory(create)
