"""What runs in the cell's own process: tools, models, services, and functions that were handed to `open`."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from cellmesh.cell.worker import leftovers
from cellmesh.cell.worker.calls import Call
from cellmesh.cell.worker.executions import Caller, Execution
from cellmesh.cell.worker.threads import Threads
from cellmesh.coordinator.driver.lockstep import Lockstep
from cellmesh.dsl.values import Json, NotJson, decode, plain
from cellmesh.executors.functions.failures import Failure, FailureKind, classify
from cellmesh.executors.functions.hosting import Skill
from cellmesh.executors.ports import Context, Misplaced, Note


class InProcess:
    def __init__(self, secrets: Mapping[str, str], lockstep: Lockstep) -> None:
        self.secrets, self._lockstep = secrets, lockstep
        self.loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self.variables = contextvars.copy_context()
        self._threads = Threads()
        self._posted: deque[tuple[Callable[[Any], None], object]] = deque()
        self._delivering = False

    def call(self, caller: Caller, skill: Skill) -> Execution:
        call = _Call(self, caller, skill.package)
        if not self._threads.tasks:  # Else it was done in this turn of the loop, or a moment ago.
            leftovers.track()
            leftovers.track_tasks(self.loop)
        if skill.description.is_async:
            call.spawn(partial(skill.call_async, decode(caller.job.arguments), call.context))
        else:
            self._threads.tasks.append(partial(call.run, skill, caller.job.arguments))
            if len(self._threads.tasks) == 1:
                self._lockstep.add(self._threads.wake)
        caller.began()
        return call

    def perform(self, caller: Caller, work: Callable[[Json, Context], Awaitable[object]]) -> Execution:
        async def performed() -> object:
            try:
                value = await work(decode(caller.job.arguments), call.context())
            except Misplaced as error:
                return Failure(FailureKind.MISPLACED, str(error))
            except BaseException as error:
                return classify(error)
            try:
                return plain(value)
            except NotJson as fault:
                return Failure(FailureKind.UNUSABLE, str(fault))

        call = _Call(self, caller)
        call.leftovers.close()  # A provider ends its own work, and keeps its connections.
        call.spawn(performed)
        caller.began()
        return call

    def post(self, function: Callable[[Any], None], argument: object) -> None:
        """From any thread: call it on the loop, in order, and outside the context of any skill."""
        self._posted.append((function, argument))
        if threading.get_ident() == self._thread:
            self.variables.copy().run(self._deliver)
        elif not self._delivering:
            self._delivering = True
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(
                    self._lockstep.run, self._deliver, context=self.variables.copy()
                )

    def close(self) -> None:
        self._threads.close()

    def _deliver(self) -> None:
        self._delivering = False
        while self._posted:
            function, argument = self._posted.popleft()
            function(argument)


class _Call(Call):
    def __init__(self, host: InProcess, caller: Caller, package: str | None = None) -> None:
        super().__init__(host.variables, caller.job.traceparent, package)
        self._host, self.caller = host, caller

    def context(self) -> Context:
        return self.caller.facts().context(self._host.secrets, self.cancelled, self.note)

    def noted(self, note: Note) -> None:
        self._host.post(self.caller.noted, note)

    def loop(self) -> asyncio.AbstractEventLoop:
        return self._host.loop

    def may_begin(self) -> bool:
        return not self.stopped and self.caller.may_begin()

    def ended(self, outcome: object) -> None:
        self.caller.seconds = self.seconds
        if self.lingers(outcome):
            self._host.post(self.caller.lingers, outcome)
            self.leftovers.then(partial(self._host.post, self.caller.returned, outcome))
        else:
            self._host.post(self.caller.returned, outcome)

    def stop(self) -> bool:
        if not (aware := super().stop()):
            self.caller.unaware()
        return aware

    def kill(self) -> bool:
        self._cancel()
        return False
