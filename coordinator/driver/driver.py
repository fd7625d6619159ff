"""Driving one run: decide, commit, dispatch, and again, until it is sealed or parked."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.core.remote import Abroad
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.core.state import Opening, Timer
from cellmesh.coordinator.core.waits import Incident, Launched, Waiting
from cellmesh.coordinator.core.work import Work
from cellmesh.coordinator.driver import clock, keys, mail, summaries
from cellmesh.coordinator.driver.appends import Appender, Fenced
from cellmesh.coordinator.driver.asking import Asking
from cellmesh.coordinator.driver.attempts import Attempts
from cellmesh.coordinator.driver.children import Children
from cellmesh.coordinator.driver.mail import Letter
from cellmesh.coordinator.driver.notices import Notices
from cellmesh.coordinator.driver.ports import Dispatch, Tenure
from cellmesh.coordinator.driver.remote_children import RemoteChildren
from cellmesh.coordinator.driver.starts import NewRun
from cellmesh.coordinator.driver.storage import Storage, patiently
from cellmesh.coordinator.driver.subscriptions import Subscriptions
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.coordinator.plans import Plan
from cellmesh.executors.machine import Declined
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.proofs import BadProof, check_proof, needs_proof
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Delete, Untouched, Write

IDLE_SECONDS = 1.0
"""A run that has only waited for this long is parked,"""
NEAR_SECONDS = 5.0
"""unless its next deadline is this near."""
CALLS_PER_COMMIT = 256


class Driver:
    """Also the `Desk` of its parts."""

    def __init__(
        self,
        storage: Storage,
        tenure: Tenure,
        dispatch: Dispatch,
        begin: Callable[[NewRun], Awaitable[bool]],
        *,
        summary: Summary,
        plan: Plan,
        run: Run,
        appender: Appender,
    ) -> None:
        self.storage, self.summary, self.plan, self.run, self.appender = storage, summary, plan, run, appender
        self._tenure = tenure
        self._attempts = Attempts(self, dispatch, tenure.identity.name)
        self._children = Children(self, begin)
        self._abroad = RemoteChildren(self, tenure)
        self._notices = Notices(storage, run.state)
        self._subscriptions = Subscriptions(self)
        self._incidents: set[Opening] = set()
        self._asking = Asking()
        self._calls: deque[tuple[int, Callable[[], object]]] = deque()
        """Each with the value of `_written` when it came."""
        self._written = 0
        """The journal's time in the latest commit that was begun."""
        self._when_durable: list[Callable[[], object]] = []
        self._errands: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._nudge: asyncio.Future[bool] | None = None
        self._seal: Record | None = None
        self._has_mail = False
        self._mail_revision = 0
        self._leaving = False
        self.sealed = False
        """The seal is durable."""
        run.state.touched[:] = run.state.openings.values()

    def soon(self, call: Callable[[], object]) -> None:
        self._calls.append((self._written, call))
        self._wake()

    def durably(self, call: Callable[[], object]) -> None:
        self._when_durable.append(call)

    def spawn(self, errand: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(lambda _: self.soon(partial(self._errand_done, task)))

    def now(self) -> int:
        return max(clock.now(), self.run.state.now)

    def apply(self, record: Record, writes: Sequence[Write] = ()) -> bool:
        try:
            self.run.apply(record)
        except Declined:
            return False
        self.collect(writes)
        return True

    def collect(self, writes: Sequence[Write] = ()) -> None:
        """Sign what the core has decided, with writes for the first entry, and see to its openings."""
        state = self.run.state
        for record in state.records:
            if record.kind is Kind.SEAL:
                self._seal = record
            else:
                self.appender.add(record, writes)
                writes = ()
        state.records.clear()
        for opening in state.touched:
            if isinstance(opening, Work):
                self._attempts.notice(opening)
            elif isinstance(opening, Abroad):
                self._abroad.notice(opening)
            elif isinstance(opening, Launched):
                self._children.notice(opening)
            elif isinstance(opening, Waiting):
                self._subscriptions.notice(opening)
                self._asking.notice(opening, state.is_open(opening))
            elif isinstance(opening, Incident):
                (self._incidents.add if state.is_open(opening) else self._incidents.discard)(opening)
        state.touched.clear()

    def ring(self) -> None:
        """The mailbox has changed."""
        self._has_mail = True
        self._wake()

    def leave(self) -> None:
        """Commit what is known, start nothing more, and give the run up."""
        self._leaving = True
        self._wake()

    async def drive(self) -> None:
        """Raises `Fenced` if the run is another's now."""
        try:
            # A run that was taken over may send out its open steps before it appends anything.
            if self.appender.fence and not await patiently(self.storage.marks.intact):
                raise Fenced
            while True:
                await self._decide()
                await self._commit()
                if self._seal is not None:
                    self.sealed = True
                    return
                if self._leaving:
                    await self.appender.commit(
                        [Delete(keys.owner(self.summary.id)), mail.call(self.summary.id)]
                    )
                    return
                if not (self._calls or self._has_mail or await self._sleep()) and await self._park():
                    return
        finally:
            self._attempts.detach()
            for errand in self._errands:
                errand.cancel()

    async def _decide(self) -> None:
        await self._settle()
        if self._has_mail:
            await self._read_mail()
        self._attempts.paused = self._leaving
        for _ in range(CALLS_PER_COMMIT):
            # A result in hand goes before a late timer. What comes after a commit past the deadline does not.
            reached = self._calls[0][0] if self._calls else self.now()
            if (timer := self._next_timer()) is not None and timer.deadline <= reached:
                self.apply(timer.record(self.now()))
            elif self._calls:
                _, call = self._calls.popleft()
                call()
            else:
                break
            await self._settle()

    async def _settle(self) -> None:
        """Bring the core to rest. A long stretch is committed as it goes, which lets other runs in."""
        while self.run.advance():
            self.collect()
            if self.appender.backlog > CALLS_PER_COMMIT:
                self._written = self.run.state.now
                await self.appender.flush()
        self.collect()

    async def _read_mail(self) -> None:
        self._has_mail = False
        letters, self._mail_revision = await patiently(lambda: mail.read(self.storage, self.summary.id))
        for letter in letters:
            while letter.record is not None and (timer := mail.due_before(self.run, letter.record)):
                self.apply(timer)
                await self._settle()
            if not self._deliver(letter):
                self.appender.also([Delete(letter.key)])
            await self._settle()
        if letters:
            self.durably(self._subscriptions.look)

    def _deliver(self, letter: Letter) -> bool:
        record = letter.record
        if record is None or record.kind not in mail.KINDS:
            return False
        if record.proof is not None or needs_proof(record, ""):
            try:
                check_proof(
                    self.storage.trust, self.summary.id, self.appender.chain.intent(record.path), record
                )
            except (BadProof, Untrusted, KeyError):
                return False
        return self.apply(record, [Delete(letter.key)])

    async def _commit(self) -> None:
        appender = self.appender
        self._written = self.run.state.now
        if self._seal is not None:
            await self._close(self._seal)
        else:
            if self.run.state.origin.parent is not None and (news := await self._children.news()):
                appender.also(news)
            revised = self.summary
            if (status := self._status()) is not revised.status:
                revised = replace(revised, status=status)
            revised, notice = await self._notices.on(revised)
            if revised is not self.summary:
                appender.also([*self._revise(revised), *notice])
            if (asks := self._asking.asks()) != self.summary.asks:
                appender.also(self._revise(replace(self.summary, asks=asks)))
        await appender.flush()
        if self._when_durable:
            if not self._tenure.holds():
                raise Fenced
            calls, self._when_durable = self._when_durable, []
            for call in calls:
                call()

    async def _close(self, seal: Record) -> None:
        run = self.summary.id
        ended = replace(self.summary, status=Status(seal.outcome or ""), ended=seal.time, offers=(), asks=())
        ended, notice = await self._notices.on(ended)
        writes = [*self._revise(ended), *notice, Delete(keys.owner(run)), Delete(keys.live(run))]
        link = self.appender.add(seal, writes)
        # The letter names the seal by its hash, so it joins the seal's writes only now.
        writes += await self._children.farewell(seal, link.hash)

    def _revise(self, summary: Summary) -> list[Write]:
        old, self.summary = self.summary, summary
        return summaries.writes(old, summary)

    def _next_timer(self) -> Timer | None:
        timer = self.run.state.timers.first()
        return None if timer is not None and self._subscriptions.holds_back(timer) else timer

    def _status(self) -> Status:
        if self._incidents:
            return Status.HELD
        if self.run.state.paused:
            return Status.PAUSED
        busy = self._calls or any(not ticket.stranded for ticket in self._attempts.tickets.values())
        return Status.RUNNING if busy else Status.WAITING

    def _wake(self, nudged: bool = True) -> None:
        if self._nudge is not None and not self._nudge.done():
            self._nudge.set_result(nudged)

    async def _sleep(self) -> bool:
        """Until there is something to do. False if it is time to park instead."""
        timer = self._next_timer()
        seconds = None if timer is None else (timer.deadline - clock.now()) / 1000
        alarm: asyncio.TimerHandle | None
        if not (self._attempts.tickets or self._errands) and (seconds is None or seconds > NEAR_SECONDS):
            alarm = self._loop.call_later(IDLE_SECONDS, self._wake, False)
        else:
            # The wall clock may jump, so a far deadline is approached in stretches.
            alarm = None if seconds is None else self._loop.call_later(min(seconds, 60), self._wake)
        self._nudge = self._loop.create_future()
        try:
            return await self._nudge or bool(self._calls) or self._has_mail or self._leaving
        finally:
            if alarm is not None:
                alarm.cancel()

    async def _park(self) -> bool:
        run, timer = self.summary.id, self.run.state.timers.first()
        parked = replace(self.summary, due=None if timer is None else timer.deadline)
        writes = [*summaries.writes(self.summary, parked), Delete(keys.owner(run)), Delete(keys.live(run))]
        if await self.appender.commit(writes, Untouched(keys.mailbox(run), self._mail_revision)):
            return True
        await self.appender.check()
        self._has_mail = True
        return False

    def _errand_done(self, errand: asyncio.Task[None]) -> None:
        self._errands.discard(errand)
        errand.result()
