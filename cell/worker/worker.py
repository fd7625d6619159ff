"""The attempts that run on this cell: each once, within its slots, and each ending in one report."""

import asyncio
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial

from msgspec.structs import replace

from cellmesh.cell.recording.recorder import Recorder, Recording
from cellmesh.cell.worker.calls import Unbegun
from cellmesh.cell.worker.executions import Execution
from cellmesh.cell.worker.in_process import InProcess
from cellmesh.cell.worker.protocol import Facts
from cellmesh.cell.worker.skills import Skills
from cellmesh.cell.worker.transfer import Transfer
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.state import STOPPED
from cellmesh.coordinator.driver.lockstep import Lockstep
from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import clock, keys
from cellmesh.dsl.code import Code, satisfies
from cellmesh.dsl.faults import place_text
from cellmesh.dsl.model import ERROR, TIMEOUT
from cellmesh.dsl.values import Json, NotJson
from cellmesh.executors.effects.secrets import find, mask
from cellmesh.executors.functions.failures import Failure, FailureKind
from cellmesh.executors.machine import CANCELLED, REFUSED, Effect, EffectKind, Fault, Result
from cellmesh.executors.ports import Context, Denied, Heartbeat, Note, Output, Provider
from cellmesh.journal.records import Record, path_text
from cellmesh.placement.access import Access, permits

GRACE_SECONDS = 2.0
"""How long an attempt that was asked to stop may take to end by itself."""
STUCK_SECONDS = 30.0
"""How long after that a retry or a compensation waits for one that cannot be killed."""
LAST_LOOK_SECONDS = 0.05
"""If the cell itself was held up, a heartbeat may be waiting to be read when its time is over."""
MAX_ERROR = 4_000
WARN_SECONDS = 600.0

INTERRUPTED = Result(None, CANCELLED, Fault.UNCERTAIN, "cancelled while it ran, so it may have taken effect")
_SKILL, _UNBEGUN = EffectKind.SKILL, Unbegun.UNBEGUN

log = logging.getLogger("cellmesh")


class Attempt:
    """A `Caller`. It keeps its slot until nothing of it runs, and as a rule reports only then."""

    __slots__ = (
        "_beat",
        "_code",
        "_execution",
        "_last_heartbeat",
        "_overdue",
        "_recording",
        "_stopping",
        "_timers",
        "_traced",
        "_worker",
        "holder",
        "job",
        "listener",
        "report",
        "seconds",
    )

    def __init__(self, worker: "Worker", job: Job) -> None:
        self._worker, self.job = worker, job
        self.report: Record | None = None
        self.seconds = math.inf
        self.listener: Callable[[Record], None] | None = None
        """Told of the report, if that is still to come. A later coordinator replaces an earlier one."""
        self.holder: int | None = None
        """The lease of the peer that asked for it last. None for this cell's own coordinator."""
        self._execution: Execution | None = None
        self._code: Code | None = None
        self._stopping = self._traced = False
        self._overdue: Result | None = None
        """Its result, whatever it does, once its time is over."""
        self._beat = 0.0
        self._recording: Recording | None = None
        self._last_heartbeat = b"null"
        self._timers: dict[Callable[[], None], asyncio.TimerHandle] = {}

    def begin(self, prepared: bool = False) -> None:
        job, worker = self.job, self._worker
        if not worker.holds():  # It queued while the cell was frozen, and may be running elsewhere by now.
            return
        name, skills, is_skill = job.effect.name, worker.skills, job.effect.kind is _SKILL
        if is_skill and not worker.permits(job.effect, job.tenant, job.workflow):
            self._execution = worker.in_process.perform(self, partial(_deny, name))
        elif not prepared and worker.recorder.must_prepare(job):
            self._execution = Transfer(worker.recorder.spawn(self._recorded().prepare()), self._prepared)
        elif is_skill and (own := skills.own.get(name)) is not None:
            if error := self.runs(own.description.code):
                self.unstarted(error)
            else:
                self._execution = worker.in_process.call(self, own)
        elif is_skill and skills.pool is not None:
            self._execution = skills.pool.call(self, skills.descriptions[name])
        else:
            self._execution = worker.in_process.perform(self, self._provide)

    async def _provide(self, arguments: Json, context: Context) -> object:
        job = self.job
        if (budget := job.supervision.budget) is not None:
            context = dataclasses.replace(context, budget=budget)
        return await self._worker.providers[job.effect.kind].perform(job.effect, arguments, context)

    def stop(self) -> None:
        if self.report is not None or self._stopping:
            return
        self._stopping = True
        self._disarm()
        if self._execution is None:
            self._end(STOPPED)
        else:
            self._arm(GRACE_SECONDS, self._kill)
            self._execution.stop()

    def release(self) -> None:
        """Nobody wants its report, so it has no reason to run on."""
        self.listener = None
        self._worker.forget(self.job.intent)
        if self.report is None:
            self._overdue = self._overdue or INTERRUPTED
            self.stop()

    def detach(self) -> None:
        if self.holder is None:  # The next coordinator may have come already.
            self.listener = None

    def facts(self) -> Facts:
        job = self.job
        key = job.inherited_key or keys.effect_key(job.run, job.path)
        node, cell = job.path[-1][0], self._worker.cell
        own = job.need.clearance, self._last_heartbeat, self._worker.recorder.scratch(job), job.constant
        return Facts(job.run, node, job.attempt, cell, key, job.tenant, job.workflow, *own, job.traceparent)

    def may_begin(self) -> bool:
        return self._worker.holds()

    def runs(self, code: Code) -> str | None:
        code, required = self._worker.skills.released(code), self.job.need.code
        if required and not satisfies(code, required):
            return (
                f"{_named(self.job)} needs the code {' or '.join(required)}, and the cell "
                f"{self._worker.cell} has now loaded {code}: put its files back, or restart it"
            )
        self._code = code
        return None

    def began(self) -> None:
        """Its time counts from here, so the start of a worker process takes none of it."""
        given = self.job.supervision
        if given.timeout is not None:
            self._arm(given.timeout / 1000, self._time_out)
        if given.heartbeat is not None:
            self._beat = time.monotonic()
            self._check_heartbeat()

    def noted(self, note: Note) -> None:
        if self.report is None:
            if isinstance(note, Heartbeat):
                self._beat = time.monotonic()
            self._recorded().note(note)

    def unaware(self) -> None:
        if self._overdue is not None:  # After a cancel it keeps its grace, since a result would still count.
            self._kill()

    def lingers(self, outcome: object) -> None:
        self._trace(outcome)
        if not self._stopping:
            self._overdue = self._result(outcome)
            self._stopping = True
            self._disarm()
            self._arm(GRACE_SECONDS, self._kill)

    def returned(self, outcome: object) -> None:
        if type(outcome) is Failure:
            self._trace(outcome)
        if outcome is _UNBEGUN and not self._stopping:
            self.crashed(None)
        else:
            self._end(self._overdue or self._result(outcome))

    def crashed(self, error: str | None) -> None:
        if self._stopping:
            self._end(self._overdue or INTERRUPTED)
        elif error is None:
            self._end(Result(None, ERROR, Fault.LOST, f"the cell {self._worker.cell} lost its lease"))
        else:
            self._end(Result(None, ERROR, Fault.CRASHED, error[:MAX_ERROR]))

    def unstarted(self, error: str) -> None:
        self._worker.warn_unstarted(self.job.effect.name, error[:MAX_ERROR])
        self._end(Result(None, ERROR, Fault.UNSTARTED, error[:MAX_ERROR]))

    def _trace(self, outcome: object) -> None:
        is_skill = self.job.effect.kind is EffectKind.SKILL
        if isinstance(outcome, Failure) and outcome.traceback and is_skill and not self._traced:
            self._traced = True
            self.noted(Output("traceback", outcome.traceback))

    def _recorded(self) -> Recording:
        self._recording = self._recording or Recording(self._worker.recorder, self.job)
        return self._recording

    def _prepared(self, outcome: object) -> None:
        if self._stopping or not self.may_begin():
            self.returned(Unbegun.UNBEGUN)
        elif isinstance(outcome, bytes):
            self._last_heartbeat = outcome
            self.begin(prepared=True)
        else:
            self._end(outcome if isinstance(outcome, Result) else self._result(outcome))

    def _stored(self, outcome: Result | Failure) -> None:
        """The skill has acted, so a result whose files were not stored is no reason to call it again."""
        if isinstance(outcome, Failure):
            error = mask(outcome.message, self._worker.secrets)
            outcome = INTERRUPTED if self._stopping else _unusable(error)
        self._stopping = True  # Nothing is left to stop.
        self._recorded().finish(outcome.fault is None).add_done_callback(lambda _: self._free(outcome))

    def _arm(self, seconds: float, call: Callable[[], None]) -> None:
        self._timers[call] = asyncio.get_running_loop().call_later(seconds, call)

    def _disarm(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _time_out(self) -> None:
        self._expire(f"no result within its timeout of {(self.job.supervision.timeout or 0) / 1000:g} s")

    def _check_heartbeat(self, last_look: bool = False) -> None:
        seconds = (self.job.supervision.heartbeat or 0) / 1000
        if (left := self._beat + seconds - time.monotonic()) > 0:
            self._arm(left, self._check_heartbeat)
        elif last_look:
            self._expire(f"no heartbeat for {seconds:g} s")
        else:
            self._arm(LAST_LOOK_SECONDS, self._last_look)

    def _last_look(self) -> None:
        self._check_heartbeat(last_look=True)

    def _expire(self, error: str) -> None:
        self._overdue = Result(None, TIMEOUT, Fault.UNCERTAIN, error)
        self.stop()

    def _kill(self) -> None:
        self._disarm()
        if self._execution is None or self._execution.kill():
            self._overdue = self._overdue or INTERRUPTED  # An error that the kill causes is not its own.
            return
        given = self.job.supervision
        if given.followed or (given.retried and self._overdue is not None):
            self._arm(STUCK_SECONDS, self._give_up)
        else:
            self._report(self._overdue or INTERRUPTED)

    def _give_up(self) -> None:
        result = self._overdue or INTERRUPTED
        error = (
            f"{result.error}, and {STUCK_SECONDS:g} s later it was still running in the process of the cell "
            f"{self._worker.cell}, where it cannot be killed: see that it has ended before you go on"
        )
        self._report(replace(result, fault=Fault.STUCK, error=error))

    def _result(self, outcome: object) -> Result:
        if outcome is _UNBEGUN:
            return STOPPED
        if type(outcome) is not Failure:
            return _kept(self.job, outcome, self._worker.secrets)
        if outcome.kind is FailureKind.CANCELLED and self._stopping:
            return INTERRUPTED
        return _failed(self.job, outcome, self._worker.secrets)

    def _end(self, result: Result) -> None:
        """Nothing of it runs any more."""
        if self._recording is None:
            self._free(result)
            return
        self._disarm()
        if result.fault is None and self.report is None and self._recording.has_folder:
            self.seconds = math.inf  # Its files may be most of its work.
            storing = self._worker.recorder.spawn(self._recording.store_files(result))
            self._execution = Transfer(storing, self._stored)
        else:
            self._stored(result)

    def _free(self, result: Result) -> None:
        if self._timers:
            self._disarm()
        self._execution = None
        self._worker.ended(self)
        self._report(result)

    def _report(self, result: Result) -> None:
        if self.report is None:
            job, code = self.job, None if result is STOPPED else self._code
            usage = None if self._recording is None else self._recording.spent
            try:
                self.report = closing(
                    result, clock.now(), job.path, job.attempt, self._worker.cell, code=code, usage=usage
                )
            except NotJson as fault:
                self._report(self._result(Failure(FailureKind.UNUSABLE, str(fault))))
                return
            if self.listener is not None:
                self.listener(self.report)


class Worker:
    def __init__(
        self,
        cell: str,
        slots: int,
        providers: Mapping[EffectKind, Provider],
        secrets: Mapping[str, str],
        holds: Callable[[], bool],
        recorder: Recorder,
        access: Access | None = None,
        skills: Skills | None = None,
        lockstep: Lockstep | None = None,
    ) -> None:
        """`access` guards the skills. Every other provider applies its own rules."""
        self.holds, self.recorder = holds, recorder
        self.permits: Callable[[Effect, str, str], bool] = lru_cache(4096)(
            lambda effect, tenant, workflow: permits(access or {}, effect.offer, tenant, workflow)
        )
        self.cell, self.slots, self.providers, self.secrets = cell, slots, providers, secrets
        self.skills, self.in_process = skills or Skills(), InProcess(secrets, lockstep or Lockstep())
        self.attempts: dict[bytes, Attempt] = {}
        """By intent, until their reports are journalled."""
        self.abandoned = False
        """It has forgotten which attempts it began, so it must be given no more under this lease."""
        self.freed: Callable[[], None] = lambda: None
        self._running: set[Attempt] = set()
        self._queued: dict[Attempt, float] = {}
        """Several coordinators can pick the same free slot. With each attempt, when it expires."""
        self._watches: dict[int, set[bytes]] = {}
        self._warned: dict[str, tuple[str, float]] = {}
        """By skill, the last cause that was logged, and when."""

    @property
    def busy(self) -> int:
        return len(self._running) + len(self._queued)

    def warn_unstarted(self, skill: str, cause: str) -> None:
        """The cause is the user's text, so it is shown only where what skills print is."""
        last, at = self._warned.get(skill, (None, 0))
        if cause != last or time.monotonic() - at >= WARN_SECONDS:
            self._warned[skill] = cause, time.monotonic()
            shown = cause if self.recorder.echoes else "see the errors of its unstarted steps"
            log.warning("the skill %r cannot start here until its code is mended: %s", skill, shown)

    def start(
        self,
        job: Job,
        report: Callable[[Record], None],
        stopping: bool,
        holder: int | None = None,
        expires: float = math.inf,
    ) -> Attempt:
        """A job that the cell already has is joined, never run again.

        After `expires`, on the monotonic clock, it does not begin: its coordinator has timed it out.
        """
        attempt = self.attempts.get(job.intent)
        if attempt is None:
            attempt = self.attempts[job.intent] = Attempt(self, job)
            self._queued[attempt] = expires
        elif job.fence < attempt.job.fence:
            return attempt
        elif attempt.report is not None:
            report(attempt.report)
        attempt.job, attempt.listener, attempt.holder = job, report, holder
        if stopping:
            attempt.stop()
        self._fill()
        return attempt

    def ended(self, attempt: Attempt) -> None:
        self._running.discard(attempt)
        if self._queued:
            self._queued.pop(attempt, None)
            self._fill()
        self.freed()

    def forget(self, intent: bytes) -> None:
        self.attempts.pop(intent, None)
        for watch in self._watches.values():
            watch.add(intent)

    @contextmanager
    def watching_releases(self) -> Iterator[set[bytes]]:
        """Gathers the intents that are released meanwhile, which `start` would take for new ones."""
        watch: set[bytes] = set()
        self._watches[id(watch)] = watch
        try:
            yield watch
        finally:
            del self._watches[id(watch)]

    def abandon_all(self) -> None:
        self.abandoned = True
        self._queued.clear()
        for attempt in list(self.attempts.values()):
            attempt.release()

    async def close(self) -> None:
        """After `abandon_all`, and before the lease is given up, which lets others repeat the attempts."""
        self.in_process.close()
        if self.skills.pool is not None:
            await self.skills.pool.vacate(GRACE_SECONDS if self.holds() else 0)
        await self.recorder.close()

    def _fill(self) -> None:
        while self._queued and len(self._running) < self.slots:
            attempt = next(iter(self._queued))
            if time.monotonic() < self._queued.pop(attempt):
                self._running.add(attempt)
                attempt.begin()


async def _deny(skill: str, _: Json, context: Context) -> None:
    raise Denied(
        f"the skill {skill!r} is not allowed for tenant {context.tenant!r} in workflow {context.workflow!r}: "
        "add a rule to `skill_policy.allow` in the cell's config"
    )


def _kept(job: Job, output: Json, secrets: Mapping[str, str]) -> Result:
    """A result is journalled exactly as it was returned, or not at all."""
    if not secrets or (found := find(output, secrets)) is None:
        return Result(output)
    name, place = found
    where = place_text(tuple(mask(key, secrets) if isinstance(key, str) else key for key in place))
    text = (
        f"{_named(job)} returned the secret {name!r}{f' in {where}' if place else ''}, so its result was not "
        "kept: leave the secret out of the result, or out of `secrets` if it is none"
    )
    return _unusable(text)


def _unusable(error: str) -> Result:
    return Result(None, ERROR, Fault.UNUSABLE, error[:MAX_ERROR])


def _named(job: Job) -> str:
    return f"the {job.effect.kind} {job.effect.name!r} at {path_text(job.path)}"


def _failed(job: Job, failed: Failure, secrets: Mapping[str, str]) -> Result:
    text = mask(failed.message, secrets)[:MAX_ERROR]
    types = tuple(mask(name, secrets) for name in failed.types)
    match failed.kind:
        case FailureKind.DENIED:
            return Result(None, REFUSED, Fault.REJECTED, text, types=types)
        case FailureKind.REJECTED:
            return Result(None, ERROR, Fault.REJECTED, text, types=types)
        case FailureKind.UNCERTAIN:
            return Result(None, ERROR, Fault.UNCERTAIN, text, types=types)
        case FailureKind.MISPLACED:
            return Result(None, ERROR, Fault.UNSTARTED, text)
        case FailureKind.UNUSABLE:
            return _unusable(f"{_named(job)} returned what cannot be kept: {text}")
        case FailureKind.TRANSIENT | FailureKind.CANCELLED:
            return Result(None, ERROR, Fault.TRANSIENT, text, retry_after=failed.retry_after, types=types)
