"""A worker process: it loads the user's skills, and makes the calls that its cell asks for.

Reading from the cell is a task like any call. So the thread that has read a call runs it, and another
takes over the reading only if that call is slow. Async skills share a loop on the main thread.
"""

from __future__ import annotations

import contextvars
import faulthandler
import os
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, cast

import msgspec

from cellmesh.cell.worker import capture, child_output, effort, leftovers, offspring, threads
from cellmesh.cell.worker.calls import Call, Unbegun, loading
from cellmesh.cell.worker.protocol import (
    READ_BYTES,
    Alive,
    Begin,
    Close,
    Ended,
    Frames,
    Kill,
    Load,
    Message,
    Noted,
    Opening,
    Ready,
    Secrets,
    Stop,
    ToWorker,
    Unaware,
    Unloadable,
    framed,
)
from cellmesh.dsl.values import NotJson, decode, encode
from cellmesh.executors.functions.descriptions import SkillError
from cellmesh.executors.functions.failures import Failure, FailureKind
from cellmesh.executors.functions.pinning import Loader
from cellmesh.executors.ports import Context, Note

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from cellmesh.executors.functions.hosting import Skill

MAX_LEAKED_THREADS = 2048
"""A worker with more threads than this, beside those that run its calls, is replaced."""


def serve(channel: int) -> None:
    os.set_inheritable(channel, False)
    faulthandler.enable()
    offspring.track()
    capture.track()
    leftovers.track()  # Both wrap `Thread.start`, and this one looks at its caller.
    frames: Frames[ToWorker] = Frames(msgspec.msgpack.Decoder(ToWorker))
    while data := os.read(channel, READ_BYTES):
        for message in frames.feed(data):
            if isinstance(message, Load):
                if not message.alone:  # A dedicated worker's own output is its attempt's.
                    child_output.track()
                _Server(channel, frames, message).run()
                return


class _Call(Call):
    def __init__(self, server: _Server, begin: Begin) -> None:
        super().__init__(server.variables, begin.facts.traceparent)
        self._server, self._id, self._facts = server, begin.id, begin.facts
        self._before = server.reading
        self.offspring = offspring.Offspring(begin.id)
        self.variables.run(offspring.current.set, self.offspring)
        self._earlier_threads = _foreign_threads() if server.alone else None

    def context(self) -> Context:
        return self._facts.context(self._server.secrets, self.cancelled, self.note)

    def loop(self) -> AbstractEventLoop:
        return self._server.loop()

    def ended(self, outcome: object) -> None:
        server, started = self._server, self.offspring
        if server.forked:  # The skill forked, and this is the child, which has returned too.
            os._exit(int(isinstance(outcome, Failure)))
        encoded = _encoded(outcome)
        bad = self.stopped or isinstance(encoded, Failure)
        # What it started may have been meant for later steps too, so they get a fresh worker.
        retire = (bad or server.alone) and started.kill()
        if threading.active_count() > MAX_LEAKED_THREADS:
            retire = retire or len(_foreign_threads()) > MAX_LEAKED_THREADS
        lingers = self.lingers(encoded)
        if bad and self._earlier_threads is not None:
            lingers = lingers or self.stopped or bool(_foreign_threads() - self._earlier_threads)
        if not lingers:
            self._leave(Ended(self._id, encoded, retire, seconds=self._effort()))
            return
        child_output.drain(self.context)
        server.send(Ended(self._id, encoded, retire, lingers))
        if not server.alone:
            self.leftovers.then(lambda: self._leave(Ended(self._id, encoded, started.kill())))

    def _effort(self) -> float:
        server = self._server
        if server.alone or self.offspring.pids:  # It has held a process, however idle.
            return self.seconds
        return effort.effort(self.seconds, self._before, server.begun, len(server.calls))

    def _leave(self, message: Ended) -> None:
        if self.offspring.pids:
            child_output.drain(self.context)
        self.offspring.forget()
        del self._server.calls[self._id]
        self._server.send(message)

    def noted(self, note: Note) -> None:
        self._server.send(Noted(self._id, note), now=True)


def _encoded(outcome: object) -> bytes | Failure | None:
    try:
        return (
            None
            if outcome is Unbegun.UNBEGUN
            else outcome
            if isinstance(outcome, Failure)
            else encode(outcome)
        )
    except NotJson as fault:
        return Failure(FailureKind.UNUSABLE, str(fault))


def _foreign_threads() -> set[threading.Thread]:
    return {each for each in threading.enumerate() if each.name != threads.NAME}


class _Server:
    def __init__(self, channel: int, frames: Frames[ToWorker], given: Load) -> None:
        self._channel, self._frames = channel, frames
        self._loader = Loader([os.fsdecode(each) for each in given.sources], given.program)
        self.secrets, self.alone = given.secrets, given.alone
        self.calls: dict[int, _Call] = {}
        self.begun = 0
        self.reading = effort.reading(0, 0)
        """From before the latest calls were read."""
        self.forked = False
        self.variables = contextvars.Context()
        self._threads = threads.Threads()
        self._unsent: deque[bytes] = deque()
        self._sending = threading.RLock()
        self._will_read = False
        """A task that reads is queued. It sends first, so that short calls share a write."""
        self._loop: AbstractEventLoop | None = None
        self._making_loop = threading.Lock()
        self._for_main: SimpleQueue[AbstractEventLoop | None] = SimpleQueue()
        self._closing: Future[None] = Future()
        self._done = False
        os.register_at_fork(after_in_child=self._in_child)

    def run(self) -> None:
        loading.set()
        try:
            self._skills = self._loader.load()
            if self._skills.lifespans:
                self._living = self.loop().create_task(self._live())
            else:
                self._ready()
        except SkillError as error:
            self._refuse(error)
            return
        if (loop := self._for_main.get()) is not None:
            import asyncio

            asyncio.set_event_loop(loop)
            while not self._done:
                with suppress(SystemExit, KeyboardInterrupt):  # From a task that a skill left behind.
                    loop.run_forever()

    def loop(self) -> AbstractEventLoop:
        """Made on demand: importing asyncio would add half to a worker's start."""
        with self._making_loop:
            if self._loop is None:
                import asyncio

                self._loop = asyncio.new_event_loop()
                leftovers.track_tasks(self._loop)
                self._for_main.put(self._loop)
            return self._loop

    def send(self, message: Message, now: bool = False) -> None:
        if not self.forked:
            self._unsent.append(framed(message))
            if now or not self._will_read:
                self._flush()

    def _flush(self) -> None:
        with self._sending, suppress(OSError):  # The cell has gone, and the supervisor is about to end us.
            data = memoryview(b"".join([self._unsent.popleft() for _ in range(len(self._unsent))]))
            while data:
                data = data[os.write(self._channel, data) :]

    def _in_child(self) -> None:
        if not self.forked:
            self.forked = True
            os.close(self._channel)

    def _refuse(self, error: SkillError) -> None:
        self.send(Unloadable(str(error).encode(errors="replace").decode()))

    def _ready(self) -> None:
        loading.clear()
        self.variables = contextvars.copy_context()  # With what the user's modules set, as for `decimal`.
        self.send(Ready(self._skills.descriptions(), self._loader.read()))
        self._threads.tasks.append(self._read)
        self._threads.wake()

    async def _live(self) -> None:
        import asyncio

        try:
            async with self._skills.opened(self.secrets, lambda name: self.send(Opening(name))):
                self._ready()
                await asyncio.wrap_future(self._closing)
        except SkillError as error:
            self._refuse(error)
        finally:
            self._finish()

    def _finish(self) -> None:
        self._done = True
        self._for_main.put(None)
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _read(self) -> None:
        self._will_read = False
        if self._unsent:
            self._flush()
        try:
            data = os.read(self._channel, READ_BYTES)
        except OSError:
            data = b""
        if not data:
            os._exit(1)
        self._will_read = True
        self.reading = effort.reading(self.begun, len(self.calls))
        for message in self._frames.feed(data):
            self._obey(message)
        self._threads.tasks.append(self._read)

    def _obey(self, message: ToWorker) -> None:
        match message:
            case Begin():
                self._begin(message)
            case Stop(id) if (call := self.calls.get(id)) is not None and not call.stop():
                self.send(Unaware(id))
            case Secrets(values):
                self.secrets.update(values)
            case Kill(id):
                self._kill(id)
            case Close() if self._skills.lifespans:
                self._closing.set_result(None)
            case Close():
                self._finish()

    def _kill(self, id: int) -> None:
        if (call := self.calls.get(id)) is not None:
            call.offspring.barred = True
            self._threads.tasks.append(call.offspring.kill)
        if self._loop is None:
            self.send(Alive())
        else:
            self._loop.call_soon_threadsafe(self.send, Alive())

    def _begin(self, begin: Begin) -> None:
        call = self.calls[begin.id] = _Call(self, begin)
        self.begun += 1
        skill = cast("Skill", self._skills.get(begin.skill))  # The cell asks only for those in `Ready`.
        if skill.description.is_async:
            work = partial(skill.call_async, decode(begin.arguments), call.context)
            self.loop().call_soon_threadsafe(call.spawn, work)
        else:
            self._threads.tasks.append(partial(call.run, skill, begin.arguments))
