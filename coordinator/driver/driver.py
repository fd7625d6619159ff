"""Driving one run: decide, commit, dispatch, and again, until it is sealed or parked."""

from collections.abc import Awaitable, Callable, Sequence
from typing import assert_never

from msgspec.structs import replace

from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.core.requests import (
    ChildRequest,
    EffectRequest,
    Incident,
    RemoteChildRequest,
    Request,
    Timer,
    WaitRequest,
)
from cellmesh.coordinator.driver.appender import Appender, Fenced
from cellmesh.coordinator.driver.attempts import Attempts
from cellmesh.coordinator.driver.children import Children
from cellmesh.coordinator.driver.context import Agenda, RunContext
from cellmesh.coordinator.driver.lockstep import Lockstep, Stager, Stages
from cellmesh.coordinator.driver.ports import Dispatch
from cellmesh.coordinator.driver.remote_children import RemoteChildren
from cellmesh.coordinator.driver.snapshotter import Snapshotter
from cellmesh.coordinator.driver.subscriptions import Subscriptions
from cellmesh.coordinator.driver.throttle import LOOK_SECONDS, Throttle
from cellmesh.coordinator.runs import attributes, keys, mail, summaries
from cellmesh.coordinator.runs.approvers import Approvers
from cellmesh.coordinator.runs.clock import MovedClock
from cellmesh.coordinator.runs.loading import Loaded
from cellmesh.coordinator.runs.mail import MailItem
from cellmesh.coordinator.runs.notices import Notices
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.starts import NewRun
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.coordinator.runs.summaries import Summary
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

# Python 3.11 is slow to look a member up in its enum.
_SEAL, _MIGRATE, _RUNNING = Kind.SEAL, Kind.MIGRATE, Status.RUNNING


class Driver:
    def __init__(
        self,
        storage: Storage,
        session: CellSession,
        dispatch: Dispatch,
        lockstep: Lockstep,
        begin: Callable[[NewRun], Awaitable[bool]],
        *,
        summary: Summary,
        loaded: Loaded,
        appender: Appender,
    ) -> None:
        self.storage, self.summary, self.run, self.appender = storage, summary, loaded.run, appender
        self._session, self._agenda = session, Agenda(lockstep)
        self._stager = Stager(lockstep)
        self._context = context = RunContext(storage, self.run, summary, appender, self._agenda, self._apply)
        self._throttle = Throttle(context)
        self._attempts = Attempts(context, dispatch, session.identity.name, self._throttle)
        self._children = Children(context, begin)
        self._remote_children = RemoteChildren(context, session.remotes)
        self._subscriptions = Subscriptions(context)
        self._notices = Notices(storage, self.run)
        self._snapshots = Snapshotter(context, session.identity, loaded)
        self._attributes = attributes.Updates(storage, self.run)
        self._approvers = Approvers()
        parent = self.run.origin.parent
        self._is_followed = (
            summary.notify_status or summary.notify_variables or (parent and parent.live_variables)
        )
        """Its caller or parent is told of changes, in the commits that make them."""
        self._incidents: set[int] = set()
        self._running_remotely: set[int] = set()
        self._seal: Record | None = None
        self._has_mail = False
        self._mail_revision = 0
        self._leaving, self._moved_clock = False, storage.has_moved_clock
        self._riding: Sequence[Write] = ()
        """Writes for the entry of the record that was applied last."""
        self.sealed = False
        """The seal is durable."""

    def begin(self, writes: Sequence[Write]) -> None:
        """Journal the start of a new run, with the writes that make it."""
        self._riding = writes
        self._collect()

    def notify_mail(self) -> None:
        """The mailbox has changed."""
        self._has_mail = True
        self._agenda.wake()

    def leave(self) -> None:
        """Commit what is known, start nothing more, and give the run up."""
        self._leaving = True
        self._agenda.wake()

    async def drive(self) -> None:
        """Raises `Fenced` if the run is another's now."""
        try:
            # A run that was taken over may send out its open steps before it appends anything.
            if self.appender.fence and not await retrying(self.storage.marks.intact):
                raise Fenced
            await self._settle()
            for record in self.run.zone_changes():
                self._apply(record)
                await self._settle()
            while True:
                if self._has_mail:
                    await self._read_mail()
                await self._heed_room()
                await self._stager.run(self._routine())
                await self._settle()
                await self._continue()
                await self._commit()
                if self._seal is not None:
                    self.sealed = True
                    return
                if self._leaving:
                    leaving: list[Write] = [Delete(keys.owner(self.run.id)), mail.call(self.run.id)]
                    await self.appender.commit([*leaving, *await self._parting_snapshot()])
                    return
                if not (self._has_work() or self._has_mail or await self._sleep()) and await self._park():
                    return
        finally:
            self._attempts.detach()
            self._throttle.release()
            self._snapshots.detach()
            for task in self._agenda.tasks:
                task.cancel()
            self._agenda.place.resume = None
            del self._context.apply  # It closes a cycle, which would keep the run until a full collection.

    def _routine(self) -> Stages:
        """Decide. Then commit, dispatch, wait and decide again, as long as nothing else has to be done.

        It may end at any point, since `drive` takes the run on from wherever it stands.
        """
        run, agenda, appender, calls = self.run, self._agenda, self.appender, self._agenda.calls
        while True:
            self._attempts.paused = self._leaving
            for _ in range(CALLS_PER_COMMIT):
                if (timer := run.first_timer()) is not None and self._fires(timer):
                    self._apply(timer.record(self._context.now()))
                elif calls:
                    _, call, arguments = calls.popleft()
                    call(*arguments)
                else:
                    break
                more = True
                while more:
                    yield None
                    more = run.advance()
                    yield None
                    self._collect()
                    if more and appender.backlog > CALLS_PER_COMMIT:
                        return
            if not self._has_only_entries() or (sent := appender.send_plain()) is None:
                return
            agenda.written = run.now
            yield sent
            if not appender.has_landed():
                return
            self._dispatch()
            if not (calls or self._has_mail or self._leaving):
                if not self._attempts.open or run.first_timer() or self._moved_clock:
                    return
                yield agenda.place
            # A run that is leaving first takes the results that are in hand.
            if not self._leaving and (self._has_mail or not self._throttle.need_not_look()):
                return

    def _has_only_entries(self) -> bool:
        """Whether `_commit` would add nothing to them, and nothing but `_dispatch` would follow."""
        run, summary, snapshots = self.run, self.summary, self._snapshots
        if self._leaving or self._is_mirrored():
            return False
        if self._throttle.closed or summary.throttled:  # Nothing wakes a held run, so `_sleep` must poll.
            return False
        if self._seal or run.yielded() or snapshots.is_untrimmed or snapshots.is_due():
            return False
        return self._standing() is summary

    def _is_mirrored(self) -> bool:
        """Whether its commits bring more up to date than its summary: attributes, a caller or a parent."""
        return bool(self._is_followed or self.run.workflow.attributes or self.summary.attributes is not None)

    def _apply(self, record: Record, writes: Sequence[Write] = ()) -> bool:
        """`_settle` must follow."""
        try:
            self.run.apply(record)
        except Declined:
            return False
        if record.kind is _MIGRATE:
            writes = [*writes, *self._revise(summaries.migrated(self.summary, self.run.plan))]
            self._leaving |= not self._session.fits(self.summary)
        if record.proof is not None:
            self._snapshots.signers.update(record.objects)
        self._riding = writes
        return True

    def _collect(self) -> None:
        """Journal what the core has decided, and see to its requests."""
        batch = self.run.take()
        records = batch.records
        if records and records[-1].kind is _SEAL:
            self._seal = records.pop()
        while self._riding and records:
            if (record := records.pop(0)).kind is Kind.ZONE:  # That comes ahead of the entry they are for.
                self.appender.add(record)
            else:
                self.appender.add(record, self._riding)
                self._riding = ()
        if records:
            self.appender.extend(records)
        for id, request in batch.requests:
            if request is None:
                if not self._attempts.forget(id) or self._throttle.closed:
                    self._forget(id)
            elif type(request) is EffectRequest and not self._throttle.closed:
                self._attempts.see_to(request)
            else:
                self._see_to(request)

    def _see_to(self, request: Request) -> None:
        if self._throttle.puts_off(request):
            return
        match request:
            case EffectRequest():
                self._attempts.see_to(request)
            case WaitRequest():
                self._subscriptions.see_to(request)
                self._approvers.add(request)
            case ChildRequest():
                self._children.see_to(request)
            case RemoteChildRequest():
                self._remote_children.see_to(request)
                (self._running_remotely.discard if request.held else self._running_remotely.add)(request.id)
            case Incident():
                self._incidents.add(request.id)
            case _:
                assert_never(request)

    def _forget(self, request: int) -> None:
        self._throttle.forget(request)
        self._subscriptions.forget(request)
        self._approvers.forget(request)
        self._incidents.discard(request)
        self._running_remotely.discard(request)

    def _fires(self, timer: Timer) -> bool:
        """A result in hand goes before a late timer. What comes after a commit past the deadline does not."""
        calls = self._agenda.calls
        return (
            not self._subscriptions.holds_back(timer)
            and timer.deadline <= (calls[0][0] if calls else self._context.now())
            and not self._throttle.holds_back(timer)
        )

    async def _continue(self) -> None:
        """Let the loops and fan-outs that have yielded go on."""
        if self._may_continue():
            await self._heed_room()  # The stretch that has just ended may have taken it.
            if self._may_continue() and not self._leaving:
                self._throttle.reserve()
                self._apply(self.run.continuation(self._context.now()))
                await self._settle()

    async def _heed_room(self) -> None:
        for request in await self._throttle.look():
            self._see_to(request)
        if self._throttle.closed:  # Their slots are for the runs that can make room.
            for request in self._attempts.unplaced():
                self._attempts.forget(request.id)
                self._see_to(request)

    def _may_continue(self) -> bool:
        """Children that are not made yet would not show in the store's size."""
        return bool(self.run.yielded()) and not (self._throttle.closed or self._children.sending)

    def _has_work(self) -> bool:
        return bool(self._agenda.calls) or self._may_continue()

    async def _settle(self) -> None:
        """Bring the core to rest. A long stretch is committed as it goes, which lets other runs in."""
        more = True
        while more:
            if self.appender.backlog > CALLS_PER_COMMIT:
                self._agenda.written = self.run.now
                await self.appender.flush()
            more = self.run.advance()
            self._collect()

    async def _read_mail(self) -> None:
        self._has_mail = False
        mail_items, self._mail_revision = await retrying(lambda: mail.read(self.storage, self.run.id))
        for mail_item in mail_items:
            if self._leaving and not self._session.fits(self.summary):
                break
            while mail_item.record is not None and (timer := mail.due_before(self.run, mail_item.record)):
                self._apply(timer)
                await self._settle()
            if not self._deliver(mail_item):
                self.appender.also([Delete(mail_item.key)])
            await self._settle()
        if mail_items:
            self._agenda.durably(self._subscriptions.look)

    def _deliver(self, mail_item: MailItem) -> bool:
        record = mail_item.record
        if record is None or record.kind not in mail.KINDS:
            return False
        if record.proof is not None or needs_proof(record, ""):
            try:
                check_proof(self.storage.trust, self.run.id, self.appender.chain.intent(record.path), record)
            except (BadProof, Untrusted, KeyError):
                return False
        return self._apply(record, [Delete(mail_item.key)])

    async def _commit(self) -> None:
        appender, agenda, run = self.appender, self._agenda, self.run
        agenda.written = run.now
        is_mirrored = self._is_mirrored()
        if is_mirrored and (update := await self._attributes.on(self.summary)) is not None:
            appender.also([*self._revise(update[0]), update[1]])
        if self._seal is not None:
            await self._close(self._seal)
        else:
            if is_mirrored and (news := await self._children.news()):
                appender.also(news)
            revised = self._standing()
            notice: Sequence[Write] = ()
            if is_mirrored:
                revised, notice = await self._notices.on(revised)
            if revised is not self.summary:
                appender.also([*self._revise(revised), *notice])
            if self._snapshots.is_due() and (snapshot := await self._snapshots.take()):
                appender.also(snapshot)
        await appender.flush()
        if self._snapshots.is_untrimmed:
            self._snapshots.trim()
        self._dispatch()

    def _dispatch(self) -> None:
        """All that is decided is durable."""
        if calls := self._agenda.when_durable:
            if not self._session.holds():
                raise Fenced
            self._agenda.when_durable = []
            for call, arguments in calls:
                call(*arguments)

    def _standing(self) -> Summary:
        """The summary as it should now be. The very same object if nothing has changed."""
        summary, run, attempts = self.summary, self.run, self._attempts
        throttled, unplaced, ending = self._throttle.holding, bool(attempts.stranded), run.verdict
        if self._incidents or throttled:
            status = Status.HELD
        elif run.paused:
            status = Status.PAUSED
        elif attempts.are_under_way() or self._has_work():
            status = _RUNNING
        else:
            status = Status.WAITING
        asks = self._approvers.asks(self.storage.keyring) if self._approvers.open else ()
        if (
            status is summary.status
            and throttled is summary.throttled
            and unplaced is summary.unplaced
            and ending is summary.ending
            and asks == summary.asks
        ):
            return summary
        return replace(
            summary, status=status, throttled=throttled, unplaced=unplaced, ending=ending, asks=asks
        )

    async def _close(self, seal: Record) -> None:
        run = self.run.id
        ended = replace(self.summary, status=Status(seal.outcome or ""), ended=seal.time, offers=(), asks=())
        ended = replace(ended, throttled=False, unplaced=False, ending=None)
        ended, notice = await self._notices.on(ended)
        writes = [*self._revise(ended), *notice, Delete(keys.owner(run)), Delete(keys.live(run))]
        writes += await self._snapshots.close()
        self.appender.add(seal, writes)
        if ended.parent is not None:
            self.appender.attach(await self._children.ending_mail(seal, self.appender.chain.hash))

    def _revise(self, summary: Summary) -> list[Write]:
        old, self.summary = self.summary, summary
        return summaries.writes(old, summary)

    def _next_timer(self) -> Timer | None:
        timer = self.run.first_timer()
        return None if timer is not None and self._subscriptions.holds_back(timer) else timer

    async def _sleep(self) -> bool:
        """Until there is something to do. False if it is time to park instead."""
        agenda, timer = self._agenda, self._next_timer()
        if self._throttle.holding:
            await agenda.sleep(LOOK_SECONDS)
            return True
        if isinstance(clock := self.storage.clock, MovedClock):  # It wakes the run, which so never parks.
            first, busy = (
                self.run.first_timer(),
                agenda.tasks or self._running_remotely or self._attempts.are_under_way(),
            )
            with clock.sleeping(agenda.wake, None if first is None else first.deadline, idle=not busy):
                return await agenda.sleep(None)
        seconds = None if timer is None else (timer.deadline - clock.now()) / 1000
        if not (self._attempts.open or agenda.tasks) and (seconds is None or seconds > NEAR_SECONDS):
            return await agenda.sleep(IDLE_SECONDS) or bool(agenda.calls) or self._has_mail or self._leaving
        # The wall clock may jump, so a far deadline is approached in stretches.
        await agenda.sleep(None if seconds is None else min(seconds, 60))
        return True

    async def _parting_snapshot(self) -> list[Write]:
        return await self._snapshots.take() if self._snapshots.is_due(parking=True) else []

    async def _park(self) -> bool:
        run, timer = self.run.id, self.run.first_timer()
        parked = replace(self.summary, due=None if timer is None else timer.deadline)
        writes = [*summaries.writes(self.summary, parked), Delete(keys.owner(run)), Delete(keys.live(run))]
        snapshot = await self._parting_snapshot()
        if await self.appender.commit(
            [*writes, *snapshot], Untouched(keys.mailbox(run), self._mail_revision)
        ):
            return True
        await self.appender.check()
        if snapshot:
            self.appender.also(snapshot)
        self._has_mail = True
        return False
