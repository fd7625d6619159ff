"""The attempts that run on this cell: each once, within its slots, and each ending in one report."""

import asyncio
import math
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath
from types import CoroutineType

from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.state import STOPPED
from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import clock, keys
from cellmesh.dsl.faults import place_text
from cellmesh.dsl.model import ERROR
from cellmesh.dsl.values import Json, NotJson, decode, plain
from cellmesh.executors.effects.secrets import find, mask
from cellmesh.executors.effects.skills import Skills, awaited
from cellmesh.executors.machine import CANCELLED, REFUSED, EffectKind, Fault, Result, failure
from cellmesh.executors.ports import Context, Denied, Provider, Rejected, Transient, Uncertain
from cellmesh.journal.records import Record, path_text
from cellmesh.placement.access import Access, permits

GRACE_SECONDS = 2.0
"""How long an attempt that was asked to stop may take to say how far it got."""
MAX_ERROR = 4_000

INTERRUPTED = Result(None, CANCELLED, Fault.UNCERTAIN, "cancelled while it ran, so it may have taken effect")


class Attempt:
    __slots__ = ("_begun", "_cancelled", "_task", "_worker", "holder", "job", "listener", "report")

    def __init__(self, worker: "Worker", job: Job) -> None:
        self._worker, self.job = worker, job
        self.report: Record | None = None
        self.listener: Callable[[Record], None] | None = None
        """Told of the report, if that is still to come. A later coordinator replaces an earlier one."""
        self.holder: int | None = None
        """The lease of the peer that asked for it last. None for this cell's own coordinator."""
        self._cancelled = threading.Event()
        self._begun = False
        self._task: asyncio.Task[None] | None = None

    def begin(self) -> None:
        job, worker = self.job, self._worker
        if not worker.holds():  # It queued while the cell was frozen, and may be running elsewhere by now.
            return
        self._begun = True
        provider = worker.providers[job.effect.kind]
        if job.effect.kind is EffectKind.SKILL and not permits(
            worker.access, job.effect.offer, job.tenant, job.workflow
        ):
            self._task = asyncio.create_task(self._run(partial(_deny, job.effect.name)))
        elif isinstance(provider, Skills) and provider.is_sync(job.effect.name):
            provider.call(job.effect.name, decode(job.arguments), self._context, self._returned)
        else:
            self._task = asyncio.create_task(
                self._run(partial(provider.perform, job.effect, decode(job.arguments)))
            )

    def stop(self) -> None:
        """A thread cannot be interrupted. It sees the event, and may yet say how far it got."""
        if self.report is None and not self._cancelled.is_set():
            self._cancelled.set()
            if not self._begun:
                self._end(STOPPED)
                return
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._abandon)
            if self._task is not None:
                self._task.cancel()
                self._task.add_done_callback(lambda _: self._end(STOPPED))  # If it never got to run.

    def release(self) -> None:
        self.listener = None
        self._worker.forget(self.job.intent)
        self._abandon()

    def detach(self) -> None:
        if self.holder is None:  # The next coordinator may have come already.
            self.listener = None

    def _abandon(self) -> None:
        if self.report is None:
            self._cancelled.set()
            self._end(INTERRUPTED)
            if self._task is not None:
                self._task.cancel()

    def _context(self) -> Context:
        job, worker = self.job, self._worker
        return Context(
            run=job.run,
            node=job.path[-1][0],
            attempt=job.attempt,
            cell=worker.cell,
            effect_key=f"{job.run}-{keys.tag(job.path)}",
            tenant=job.tenant,
            workflow=job.workflow,
            clearance=job.need.clearance,
            secrets=worker.secrets,
            cancelled=self._cancelled,
        )

    async def _run(self, work: Callable[[Context], Awaitable[object]]) -> None:
        if self._worker.holds():
            try:
                value = await work(self._context())
            except BaseException as error:  # Also SystemExit: a skill ends its step, never its cell.
                self._returned(None, error)
            else:
                self._returned(value, None)

    def _returned(self, value: object, error: BaseException | None) -> None:
        job, secrets = self.job, self._worker.secrets
        if error is not None and self._worker.interrupted:
            return
        if error is not None:
            interrupted = isinstance(error, asyncio.CancelledError) and self._cancelled.is_set()
            self._end(INTERRUPTED if interrupted else _failed(error, secrets))
            return
        if isinstance(value, CoroutineType) and self.report is None:  # An async skill behind a plain wrapper.
            self._task = asyncio.create_task(self._run(partial(awaited, value)))
            return
        try:
            self._end(_kept(job, plain(value), secrets))
        except NotJson as fault:
            self._end(_unusable(mask(f"{_named(job)} returned what cannot be kept: {fault}", secrets)))

    def _end(self, result: Result) -> None:
        if self.report is None:
            job = self.job
            self.report = closing(result, clock.now(), job.path, job.attempt, self._worker.cell)
            self._worker.ended(self)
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
        access: Access | None = None,
    ) -> None:
        """`access` guards the skills. Every other provider applies its own rules."""
        self.holds, self.access = holds, access or {}
        self.cell, self.slots, self.providers, self.secrets = cell, slots, providers, secrets
        self.attempts: dict[bytes, Attempt] = {}
        """By intent, until their reports are journalled."""
        self.freed: Callable[[], None] = lambda: None
        self.interrupted = False
        """A signal may be what makes skills fail now, so they are left in flight for the next cell."""
        self._running: set[Attempt] = set()
        self._queued: dict[Attempt, float] = {}
        """Several coordinators can pick the same free slot. With each attempt, when it expires."""
        self._watches: dict[int, set[bytes]] = {}

    @property
    def busy(self) -> int:
        return len(self._running) + len(self._queued)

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
        self._queued.clear()
        for attempt in list(self.attempts.values()):
            attempt.release()

    def _fill(self) -> None:
        while self._queued and len(self._running) < self.slots:
            attempt = next(iter(self._queued))
            if time.monotonic() < self._queued.pop(attempt):
                self._running.add(attempt)
                attempt.begin()


async def _deny(skill: str, context: Context) -> None:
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


def _failed(error: BaseException, secrets: Mapping[str, str]) -> Result:
    if isinstance(error, Transient | Rejected | Uncertain | Denied):
        text = str(error) or type(error).__name__
    else:
        place = traceback.extract_tb(error.__traceback__)[-1]
        said = traceback.format_exception_only(error)[-1].strip()
        text = (
            said
            if place.name in ("perform", "_invoke")
            else f"{said} ({PurePath(place.filename).name}, line {place.lineno})"
        )
    text = mask(text, secrets)[:MAX_ERROR].encode(errors="replace").decode()
    if isinstance(error, Denied):
        return failure(text, REFUSED)
    if isinstance(error, Rejected):
        return failure(text)
    if isinstance(error, Uncertain):
        return Result(None, ERROR, Fault.UNCERTAIN, text)
    seconds = error.retry_after if isinstance(error, Transient) else 0
    return Result(
        None, ERROR, Fault.TRANSIENT, text, retry_after=int(min(seconds, 1e9) * 1000) if seconds > 0 else 0
    )
