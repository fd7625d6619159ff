"""A cell's worker processes: which attempt goes to which, and when one is started, replaced or killed."""

import asyncio
import itertools
import logging
import math
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO

from msgspec.structs import replace

from cellmesh.cell.recording.log_buffer import Masker
from cellmesh.cell.worker.calls import Unbegun, loading
from cellmesh.cell.worker.executions import Caller, Execution
from cellmesh.cell.worker.process import Launch, WorkerProcess
from cellmesh.cell.worker.protocol import (
    Alive,
    Begin,
    Close,
    Ended,
    Kill,
    Load,
    Noted,
    Opening,
    Ready,
    Secrets,
    Stop,
    ToCell,
    Unaware,
    Unloadable,
)
from cellmesh.cell.worker.stray_output import StrayOutput
from cellmesh.cell.worker.supervisor import DEADLINE
from cellmesh.dsl.values import decode
from cellmesh.executors.functions.descriptions import Description, SkillError
from cellmesh.executors.functions.failures import Failure, FailureKind
from cellmesh.executors.functions.pinning import Program
from cellmesh.executors.ports import Output

MAX_DEDICATED = 64
"""Past this, a step that only has a timeout or a heartbeat shares a worker, and any other waits."""
IDLE_SECONDS = 60.0
"""How long a dedicated worker is kept for another step."""
START_SECONDS = 600.0
SLOW_SECONDS = 10.0
"""After this the log says what a starting worker waits for, and again each time that the wait has doubled."""
CLOSE_SECONDS = 10.0
SILENCE_SECONDS = 30.0
RESTART_SECONDS = 1.0

_KILLED = Failure(FailureKind.CANCELLED, "it was killed")
_MISSING = "the skill {!r} is no longer defined when its module is imported"

log = logging.getLogger("cellmesh")


class _Execution:
    __slots__ = ("caller", "doomed", "group", "id", "outcome", "worker")

    def __init__(self, id: int, caller: Caller, group: "_Group") -> None:
        self.id, self.caller, self.group = id, caller, group
        self.worker: _Worker | None = None
        self.doomed = False
        """It ends with its worker at the latest, and with this outcome."""
        self.outcome: object = _KILLED

    def stop(self) -> None:
        if self.worker is not None:
            self.worker.process.send(Stop(self.id))
        elif self in self.group.waiting:
            self.group.waiting.remove(self)
            self.caller.returned(Unbegun.UNBEGUN)

    def kill(self) -> bool:
        if self.worker is not None and not self.doomed:
            self.doomed = True
            self.worker.doom(self.id)
        return True


class _Worker:
    def __init__(self, group: "_Group") -> None:
        self._group = group
        self._stray = StrayOutput(group.masker)
        self._secrets = group.load.secrets
        self.process = WorkerProcess(group.launch, group.load, self)
        self.calls: dict[int, _Execution] = {}
        self.skills: dict[str, Description] | None = None
        """None until it is ready."""
        self.retired = self.has_served = False
        self.gone = asyncio.Event()
        self._error = ""
        self._lifespan: str | None = None
        self._timer: asyncio.TimerHandle
        self._await_start(0)

    def begin(self, execution: _Execution) -> None:
        caller = execution.caller
        if not caller.may_begin():
            caller.returned(Unbegun.UNBEGUN)
            return
        name = caller.job.effect.name
        skill = (self.skills or {}).get(name)
        if error := _MISSING.format(name) if skill is None else caller.runs(skill.code):
            self.retire()  # The next one imports them again.
            self._group.pause()
            caller.unstarted(error)
            return
        self.has_served = True
        execution.worker, self.calls[execution.id] = self, execution
        self.process.send(Begin(execution.id, name, caller.job.arguments, caller.facts()))
        caller.began()

    def update_secrets(self) -> None:
        if self.skills is not None and self._secrets != (secrets := self._group.load.secrets):
            self._secrets = secrets
            self.process.send(Secrets(secrets))

    def doom(self, id: int) -> None:
        """If the worker is blocked, its other steps would never end, so they are not waited for."""
        self.process.send(Kill(id))
        self._kill_after(SILENCE_SECONDS)
        self.retire()

    def retire(self) -> None:
        """It takes no further step, and ends once it has none that is still wanted."""
        if not self.retired:
            self.retired = True
            self._group.withdraw(self)
        if self.skills is None or (self.calls and all(each.doomed for each in self.calls.values())):
            self.process.kill()
        elif not self.calls and not self.process.exiting:
            self.process.exiting = True
            self.process.send(Close())
            self._kill_after(CLOSE_SECONDS)

    def heard(self, message: ToCell) -> None:
        match message:
            case Ended(id) if id in self.calls:
                self._ended(self.calls[id], message)
            case Noted(id, note) if id in self.calls:
                self.calls[id].caller.noted(note)
            case Unaware(id) if id in self.calls:
                self.calls[id].caller.unaware()
            case Alive() if not self.process.exiting:
                self._timer.cancel()
            case Opening(lifespan):
                self._lifespan = lifespan
            case Ready(skills, program) if not self.retired:
                self.process.drain_output()  # What it wrote while loading belongs to no step.
                self.skills = {each.name: each for each in skills}
                if program is not None and not self._group.accepts(program):
                    self.retire()  # It started beside the first, and a file changed between their reads.
                    return
                self.update_secrets()
                self._rest()
                self._group.ready(self)
            case Unloadable(error):
                self._error = error
                self.process.kill()

    def printed(self, output: Output) -> None:
        self._stray.write(output, {id: each.caller for id, each in self.calls.items()})

    def exited(self, how: str | None) -> None:
        self._timer.cancel()
        self._stray.end_lines()
        calls, self.calls = list(self.calls.values()), {}
        unloadable = self.skills is None and not self.retired and how is not None
        error = self._error or f"cannot load the skills: their worker process {how}"
        expected, self.retired = self.process.exiting or all(each.doomed for each in calls), True
        self._group.remove(self, error if unloadable else None)
        if how is not None and not expected:
            log.warning("a worker process %s while it had %d of this cell's steps", how, len(calls))
        beside = f", while it ran {len(calls)} steps" if len(calls) > 1 else ""
        for each in calls:
            if each.doomed:
                each.caller.returned(each.outcome)
            else:
                each.caller.crashed(how and f"its worker process {how}{beside}")
        self.gone.set()

    def _ended(self, execution: _Execution, message: Ended) -> None:
        self.process.drain_output()
        outcome = Unbegun.UNBEGUN if message.outcome is None else message.outcome
        execution.outcome = decode(outcome) if isinstance(outcome, bytes) else outcome
        if message.lingers:
            execution.doomed = execution.doomed or self._group.load.alone
            if execution.doomed or message.retire:
                self.retire()
            execution.caller.lingers(execution.outcome)
            return
        del self.calls[execution.id]
        if self.retired or message.retire:
            self.retire()
        elif self._group.load.alone:
            self._rest()
            self._group.serve()
        execution.caller.seconds = message.seconds
        execution.caller.returned(execution.outcome)

    def _kill_after(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self.process.kill)

    def _rest(self) -> None:
        self._timer.cancel()
        if self._group.load.alone:
            self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire_if_idle)

    def _retire_if_idle(self) -> None:
        if not self.calls:
            self.retire()

    def _await_start(self, waited: float) -> None:
        until = min(max(SLOW_SECONDS, 2 * waited), START_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(until - waited, self._slow, until)

    def _slow(self, waited: float) -> None:
        what, hint = "the skills to be imported", ""
        if self._lifespan is not None:
            what = f"the lifespan {self._lifespan!r} to open"
            hint = ": every worker opens its own, so it must not wait for what another one holds"
        if waited < START_SECONDS:
            log.warning("a new worker has waited %g s of %g for %s%s", waited, START_SECONDS, what, hint)
            self._await_start(waited)
        else:
            self.heard(Unloadable(f"a worker was not loaded within {waited:g} s, waiting for {what}{hint}"))


class _Group:
    """Either the shared workers, of which it keeps `size`, or the dedicated ones, of which it allows that."""

    def __init__(self, launch: Launch, load: Load, size: int, accepts: Callable[[Program], bool]) -> None:
        self.launch, self.load, self._size, self.accepts = launch, load, size, accepts
        self.masker = Masker(load.secrets)
        self.workers: list[_Worker] = []
        self.waiting: deque[_Execution] = deque()
        self.error: str | None = None
        """Why the last worker to start did not become ready."""
        self.changed = asyncio.Event()
        self.closed = False
        self.usable: list[_Worker] = []
        self.starting: list[_Worker] = []
        self._pause: asyncio.TimerHandle | None = None

    @property
    def full(self) -> bool:
        return sum(len(each.calls) for each in self.usable) + len(self.waiting) >= self._size

    def serve(self) -> None:
        """Begin what can begin, and start the workers that are missing."""
        while self.waiting and (worker := self._taker()) is not None:
            worker.begin(self.waiting.popleft())
        missing = self._size - len(self.usable) - len(self.starting)
        if self.load.alone:  # A few at a time, since short steps soon free those that there are.
            missing = min(missing, min(len(self.waiting), os.cpu_count() or 1) - len(self.starting))
        for _ in range(0 if self.closed or self._pause else missing):
            try:
                worker = _Worker(self)
            except OSError as error:
                self._failed(f"cannot start a worker process: {error}")
                return
            self.workers.append(worker)
            self.starting.append(worker)

    def ready(self, worker: _Worker) -> None:
        self.starting.remove(worker)
        self.usable.append(worker)
        self.error = None
        self.changed.set()
        self.serve()

    def withdraw(self, worker: _Worker) -> None:
        for each in (self.usable, self.starting):
            with suppress(ValueError):
                each.remove(worker)
        asyncio.get_running_loop().call_soon(self.serve)

    def remove(self, worker: _Worker, error: str | None) -> None:
        self.workers.remove(worker)
        if error is not None:
            self._failed(self.masker.text(error))
        elif not worker.has_served and not worker.process.exiting:  # The next may well end as soon.
            self.pause()
        self.withdraw(worker)

    def _taker(self) -> _Worker | None:
        if self.load.alone:
            return next((each for each in self.usable if not each.calls), None)
        return min(self.usable, key=lambda each: len(each.calls), default=None)

    def _failed(self, error: str) -> None:
        self.error = error
        self.changed.set()
        self.pause()
        if not self.usable:
            waiting, self.waiting = self.waiting, deque()
            for each in waiting:
                each.caller.unstarted(error)

    def pause(self) -> None:
        """Start no worker for a while."""

        def go_on() -> None:
            self._pause = None
            if self.waiting or self.error is None:  # Skills that do not load are tried when they are needed.
                self.serve()

        self._pause = self._pause or asyncio.get_running_loop().call_later(RESTART_SECONDS, go_on)


class Pool:
    def __init__(
        self, sources: Sequence[str], secrets: Mapping[str, str], environment: Mapping[str, str], shared: int
    ) -> None:
        """Starts the shared workers at once. Raises `SkillError`."""
        if loading.is_set():
            raise SkillError(
                "a cell was opened while a worker loaded its skills, which would start workers without end: "
                'put `cellmesh.open` under `if __name__ == "__main__":`, or move the skills to another file'
            )
        self._lease = _nameless_file()
        self.lease_until(math.inf)
        launch = Launch(environment, os.getcwd(), tuple(map(str, sys.path)), self._lease.fileno())
        names = [os.fsencode(each) for each in sources]
        self._shared = _Group(launch, Load(names, dict(secrets), alone=False), shared, self._accepts)
        self._dedicated = _Group(launch, Load(names, dict(secrets), alone=True), MAX_DEDICATED, self._accepts)
        self._ids = itertools.count(1)
        self._shared.serve()

    def _accepts(self, program: Program) -> bool:
        """What the first worker read is given to every later one."""
        if self._shared.load.program is None:
            for group in (self._shared, self._dedicated):
                group.load = replace(group.load, program=program)
        return program == self._shared.load.program

    async def described(self) -> list[Description]:
        """Wait for the first workers. Raises `SkillError`."""
        group = self._shared
        while group.error is None and (group.starting or not group.usable):
            group.changed.clear()
            await group.changed.wait()
        if group.error is not None:
            raise SkillError(group.error)
        return list((group.usable[0].skills or {}).values())

    def call(self, caller: Caller, skill: Description) -> Execution:
        given = caller.job.supervision
        timed = given.timeout is not None or given.heartbeat is not None or caller.job.deadline is not None
        alone = skill.process or given.alone or (timed and not self._dedicated.full)
        group = self._dedicated if alone else self._shared
        group.waiting.append(execution := _Execution(next(self._ids), caller, group))
        group.serve()
        return execution

    def take_secrets(self, secrets: Mapping[str, str], hidden: Mapping[str, str]) -> None:
        """No worker is replaced for them. `hidden` also has the values that a worker may have kept."""
        for group in (self._shared, self._dedicated):
            group.load = replace(group.load, secrets=dict(secrets))
            group.masker.learn(hidden)
            for worker in group.workers:
                worker.update_secrets()

    def lease_until(self, deadline: float) -> None:
        """From any thread. At this monotonic time every worker is killed, whatever the cell does."""
        with suppress(ValueError):  # The pool has closed.
            os.pwrite(self._lease.fileno(), DEADLINE.pack(deadline), 0)

    async def vacate(self, seconds: float) -> None:
        """Give the attempts that are left, which have been asked to stop, so long, and then kill them."""
        workers = [*self._shared.workers, *self._dedicated.workers]
        await _end([each for each in workers if each.calls], seconds)

    async def close(self) -> None:
        self._shared.closed = self._dedicated.closed = True
        try:
            await _end([*self._shared.workers, *self._dedicated.workers], CLOSE_SECONDS)
        finally:
            self._lease.close()


def _nameless_file() -> BinaryIO:
    """In memory where the system can, since a container may have no folder to write to."""
    if hasattr(os, "memfd_create"):  # A Python that was built for an old glibc, as conda's is, lacks it.
        return open(os.memfd_create("cellmesh-lease"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


async def _end(workers: Sequence[_Worker], seconds: float) -> None:
    for each in workers:
        each.retire()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for each in workers:
                    await each.gone.wait()
    finally:
        for each in workers:
            each.process.kill()
    for each in workers:
        await each.gone.wait()
