"""One event loop for many processes. Time passes only when nothing is ready, so waiting costs nothing."""

import asyncio
from contextvars import Context, ContextVar, copy_context
from heapq import heappop, heappush
from itertools import count

from greenlet import getcurrent, greenlet
from msgspec import Struct

MAX_CALLBACKS = 500_000
"""In one seed. More means that something spins."""
CALLBACK_SECONDS = 1e-5
EPOCH = 1_800_000_000

PROCESS = ContextVar("process", default=None)


class Process:
    """Whatever is scheduled in its context is its own, and stands still when it does."""

    def __init__(self, loop, name, mesh):
        self.loop, self.name, self.mesh = loop, name, mesh
        self.skew = 0.0
        self.dead = False
        self.held = None
        """While it stands still, the callbacks that came due."""
        self.fuse = None
        """A number of callbacks, and what befalls it after them."""
        self._context = Context()
        self._context.run(PROCESS.set, self)

    def spawn(self, coroutine):
        task = self.loop.create_task(coroutine, context=self._context.copy())
        task.add_done_callback(self._report, context=self.loop.outside)
        return task

    def _report(self, task):
        if not task.cancelled() and task.exception() is not None:
            self.loop.call_exception_handler({"message": self.name, "exception": task.exception()})

    def freeze(self):
        if self.held is None:
            self.held = []

    def thaw(self):
        if not self.dead and self.held is not None:
            self.loop._ready.extend(self.held)
            self.held = None

    def kill(self):
        """No `finally` runs, as after SIGKILL."""
        self.freeze()
        self.dead = True


class _Task(asyncio.Task):
    """Hashed by its number instead of its address, so that a set of tasks has one order."""

    __slots__ = ("number",)

    def __hash__(self):
        return self.number


class _Call(Struct):
    """A handle, which costs far less to make and run than asyncio's."""

    callback: object
    arguments: tuple
    context: Context

    def cancel(self):
        self.callback, self.arguments = None, ()


class Loop(asyncio.BaseEventLoop):
    get_debug = bool  # Every future asks.

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.callbacks = 0
        self.tasks = []
        """All of them, or the collector would run the `finally` blocks of the dead."""
        self.outside = Context()
        """Of no process: the store and the network."""
        self._timers = []
        self._order = count()

    def time(self):
        return self.now

    def wall_ns(self):
        process = PROCESS.get()
        return EPOCH * 10**9 + int((self.now + (process.skew if process else 0)) * 1e9)

    def create_task(self, coroutine, *, name=None, context=None, **_):
        task = _Task.__new__(_Task)
        task.number = next(self._order)
        task.__init__(coroutine, loop=self, name=name or "", context=context)
        self.tasks.append(task)
        return task

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(call := _Call(callback, arguments, copy_context() if context is None else context))
        return call

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *arguments, context=None):
        call = _Call(callback, arguments, copy_context() if context is None else context)
        heappush(self._timers, (when, next(self._order), call))
        return call

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def after(self, seconds, callback, *arguments):
        """It happens even if the caller has died by then."""
        heappush(
            self._timers, (self.now + seconds, next(self._order), _Call(callback, arguments, self.outside))
        )

    def run_in_executor(self, executor, function, *arguments):
        thread = Thread(lambda: function(*arguments))
        thread.start()
        return thread.ended

    def _run_once(self):
        ready, timers = self._ready, self._timers
        while not self._stopping:
            if timers and timers[0][0] <= self.now:
                ready.append(heappop(timers)[2])
            if ready:
                call = ready.popleft()
            else:
                self.now, _, call = heappop(timers)
            if call.callback is None:
                continue
            process = call.context.get(PROCESS)
            if process is not None and process.held is not None:
                process.held.append(call)
                continue
            self.now += CALLBACK_SECONDS
            self.callbacks += 1
            try:
                if self.callbacks == MAX_CALLBACKS:
                    self.call_exception_handler({"exception": RuntimeError(f"something spins: {call}")})
                call.context.run(call.callback, *call.arguments)
            except Exception as error:
                self.call_exception_handler({"exception": error})
            if process is not None and process.fuse is not None:
                left, befall = process.fuse
                process.fuse = (left - 1, befall) if left else None
                if not left:
                    befall()


class Thread:
    """`threading.Thread` as a greenlet: it runs until it blocks, and the loop says when it goes on."""

    def __init__(self, target, **_):
        self._target = target
        self.ended = asyncio.get_running_loop().create_future()

    def start(self):
        strand = greenlet(self._run)
        strand.gr_context = copy_context()
        self.ended.get_loop().call_soon(strand.switch)

    def join(self):
        block(self.ended)

    def _run(self):
        try:
            value = self._target()
        except Exception as error:
            if not self.ended.done():
                self.ended.set_exception(error)
        else:
            if not self.ended.done():
                self.ended.set_result(value)


class Event:
    """`threading.Event`, for one waiter."""

    def __init__(self):
        self._set, self._waiter = False, None

    def set(self):
        self._set = True
        self._wake()

    def clear(self):
        self._set = False

    def wait(self, seconds):
        if not self._set:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = loop.call_later(seconds, self._wake)
            block(self._waiter)
            timer.cancel()
        return self._set

    def _wake(self):
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


def block(future):
    """Wait for a future in a `Thread`."""
    strand = getcurrent()
    future.add_done_callback(lambda _: strand.switch(), context=copy_context())
    strand.parent.switch()
    return future.result()


def sleep(seconds):
    Event().wait(seconds)
