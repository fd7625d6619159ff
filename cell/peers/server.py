"""Taking jobs from other cells, and keeping each receipt until it is journalled."""

import asyncio
import math
import time
from collections import OrderedDict
from contextlib import suppress
from functools import partial

import msgspec

from cellmesh.cell.peers.finished_attempts import has_moved_on
from cellmesh.cell.peers.messages import (
    BATCH_BYTES,
    FRESH_SECONDS,
    HOLD_SECONDS,
    MAX_ORDERS,
    Envelope,
    Receipt,
    Refused,
    Reply,
    Request,
    check_fresh,
    seal,
    unseal,
)
from cellmesh.cell.sharing.peer_demand import PeerDemand
from cellmesh.cell.worker import members
from cellmesh.cell.worker.dispatcher import Dispatcher
from cellmesh.cell.worker.members import Member
from cellmesh.cell.worker.worker import Worker
from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import clock, keys
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Identity
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.proofs import encode_record, sign_receipt
from cellmesh.journal.records import Record
from cellmesh.journal.store.contract import StoreError
from cellmesh.placement.ladder import Candidate, first_failed

SPARE_ATTEMPTS = 4096
"""Beyond its slots, how many attempts a cell keeps: those that queue, and receipts not yet journalled."""
SWEEP_SECONDS = 10.0
CONFIRM_SECONDS = 2.0


class _Visitor:
    """A coordinator that has jobs here, or waits for slots."""

    def __init__(self, member: Member, dispatcher: Dispatcher) -> None:
        self.name, self.certificates = member.name, {member.certificate}
        """Those that its member record has had."""
        self.demand = PeerDemand(dispatcher, self._slot_set_aside)
        self._has_news = False
        """A slot was set aside since the last reply."""
        self.unanswered: set[bytes] = set()
        self._receipts: dict[bytes, Receipt] = {}
        """In the order of their numbers, until the visitor says that it has seen them."""
        self._count = 0
        self._waiter: asyncio.Future[None] | None = None

    def expect(self, job: Job) -> None:
        self.unanswered.add(job.intent)
        self.demand.job_came(job.intent, (job.tenant, job.root or job.run))

    def add(self, intent: bytes, record: bytes, seconds: float) -> None:
        self.forget(intent)
        self._count += 1
        self._receipts[intent] = Receipt(self._count, intent, record, seconds)
        self._wake()

    def forget(self, intent: bytes) -> None:
        self.unanswered.discard(intent)
        self.demand.job_ended(intent)
        self._receipts.pop(intent, None)

    async def collect(self, seen: int, wait: bool) -> tuple[Receipt, ...]:
        """A later request ends the wait of an earlier one, so one connection serves all of its long jobs."""
        self._wake()
        self._receipts = {intent: each for intent, each in self._receipts.items() if each.number > seen}
        if wait and not (self._receipts or self._has_news):
            waiter = self._waiter = asyncio.get_running_loop().create_future()
            with suppress(TimeoutError):
                async with asyncio.timeout(HOLD_SECONDS):
                    await waiter
            if self._waiter is not waiter:
                return ()
        self._has_news = False
        batch, size = [], 0
        for receipt in self._receipts.values():
            batch.append(receipt)
            if (size := size + len(receipt.record)) > BATCH_BYTES or len(batch) == MAX_ORDERS:
                break
        return tuple(batch)

    def _slot_set_aside(self) -> None:
        self._has_news = True
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class PeerServer:
    def __init__(
        self,
        storage: Storage,
        session: CellSession,
        candidate: Candidate,
        worker: Worker,
        dispatcher: Dispatcher,
    ) -> None:
        self._dispatcher = dispatcher
        self._storage, self._session, self._candidate, self._worker = storage, session, candidate, worker
        self._identity, self._earlier = session.identity, session.identity
        self._visitors: dict[int, _Visitor] = {}
        self._released: OrderedDict[bytes, float] = OrderedDict()
        """Intents that must not start again, kept for as long as a copy of their request could be fresh."""
        self._lingering: set[bytes] = set()

    def answer_as(self, identity: Identity) -> None:
        """Peers go on writing to the earlier key until they have seen the new member record."""
        self._identity, self._earlier = identity, self._identity

    async def answer(self, message: bytes) -> bytes:
        """Raises `Refused`, or `StoreError` if the sender cannot be looked up."""
        arrived = time.monotonic()
        try:
            envelope, request = unseal(self._storage.trust, identity := self._identity, message, Request)
        except Refused:
            if self._earlier is self._identity:
                raise
            envelope, request = unseal(self._storage.trust, identity := self._earlier, message, Request)
        visitor = await self._visitor(envelope, request)
        # While the store's answer is on its way, this cell may take the run over and see the job to its end.
        with self._worker.watching_releases() as overtaken:
            owned = await self._owned(request)
        # From here to the last order nothing is awaited, so these checks hold for all of them.
        check_fresh(envelope)
        if self._worker.abandoned or not self._session.holds():
            raise Refused("this cell has lost its lease, or is giving it up")
        for intent in request.releases:
            attempt = self._worker.attempts.get(intent)
            if attempt is None or attempt.holder == request.sender:
                self._release(intent)
        deferred, unfit = [], []
        for order in request.orders:
            job = order.job
            if rung := first_failed(job.need, self._candidate, self._storage.trust.levels):
                unfit.append((job.intent, rung.value))
            elif not self._candidate.has(job.effect.offer):
                unfit.append((job.intent, "offer"))
            elif (job.run, job.fence) not in owned or job.intent in overtaken or not self._has_room(job):
                deferred.append(job.intent)
            elif job.intent not in self._released:
                visitor.expect(job)
                report = partial(self._report, visitor, job.run, job.intent)
                # Both times are the sender's, so it does not matter how far its clock is from ours.
                left = math.inf if job.deadline is None else (job.deadline - envelope.time) / 1000
                self._worker.start(job, report, order.stopping, request.sender, arrived + left)
        visitor.demand.update(request.demand)
        receipts = (
            () if request.seen is None else await visitor.collect(request.seen, not (deferred or unfit))
        )
        taken = self._worker.busy + self._dispatcher.reserved[self._session.lease]
        reply = Reply(
            request=digest(message),
            others=max(taken - len(visitor.unanswered) - len(visitor.demand.set_aside), 0),
            held=visitor.demand.held_by_others(party for party, _ in request.demand.waiting),
            receipts=receipts,
            deferred=tuple(deferred),
            unfit=tuple(unfit),
        )
        return seal(identity, envelope.certificate, reply, clock.now())

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            await self.sweep()

    async def sweep(self) -> None:
        """Drop what no release will come for: a coordinator may die between its commit and its release."""
        store = self._storage.store
        attempts = self._worker.attempts
        suspects, self._lingering = (
            [attempts[each] for each in self._lingering & attempts.keys()],
            set(attempts),
        )
        with suppress(StoreError):
            for lease, visitor in list(self._visitors.items()):
                for intent in visitor.unanswered - attempts.keys():  # This cell took their runs over.
                    visitor.forget(intent)
                if await store.get(members.key(lease)) is None:
                    self._visitors.pop(lease, None)
                    visitor.demand.close()
            for attempt in suspects:
                attended = attempt.holder in self._visitors or attempt.holder is None
                if attended and attempt.listener is not None and attempt.report is None:
                    continue
                with suppress(Malformed):
                    if await has_moved_on(self._storage, attempt.job):
                        self._release(attempt.job.intent)
        self._expire_released()

    async def _visitor(self, envelope: Envelope, request: Request) -> _Visitor:
        if request.receiver != self._session.lease:
            raise Refused("the request is for another cell, or for this one under a lease that has ended")
        visitor = self._visitors.get(request.sender)
        if visitor is None or envelope.certificate not in visitor.certificates:
            if (item := await self._storage.store.get(members.key(request.sender))) is None:
                raise Refused("the sender's lease has ended")
            member = msgspec.json.decode(item.value, type=Member)
            visitor = self._visitors.setdefault(request.sender, _Visitor(member, self._dispatcher))
            visitor.certificates.add(member.certificate)
        if visitor.name != envelope.name or envelope.certificate not in visitor.certificates:
            raise Refused("the sender names the lease of another cell")
        return visitor

    async def _owned(self, request: Request) -> set[tuple[str, int]]:
        """Of the runs that the orders name, those that the sender owns now, each with its fence."""
        runs = list({order.job.run for order in request.orders})
        if not runs:
            return set()
        try:
            async with asyncio.timeout(CONFIRM_SECONDS):
                wanted = [members.key(request.sender), *map(keys.owner, runs)]
                member, *owners = await asyncio.gather(*map(self._storage.store.get, wanted))
        except (StoreError, TimeoutError):
            return set()
        if member is None:  # Its owner keys outlast its lease, and no longer count.
            return set()
        sender = str(request.sender).encode()
        return {(run, o.created) for run, o in zip(runs, owners, strict=True) if o and o.value == sender}

    def _has_room(self, job: Job) -> bool:
        worker = self._worker
        return job.intent in worker.attempts or len(worker.attempts) < worker.slots + SPARE_ATTEMPTS

    def _report(self, visitor: _Visitor, run: str, intent: bytes, report: Record) -> None:
        receipt = encode_record(sign_receipt(self._session.identity, run, intent, report))
        visitor.add(intent, receipt, self._worker.attempts[intent].seconds)

    def _release(self, intent: bytes) -> None:
        if (attempt := self._worker.attempts.get(intent)) is not None:
            attempt.release()
        for visitor in self._visitors.values():
            visitor.forget(intent)
        self._released.setdefault(intent, time.monotonic() + 2 * FRESH_SECONDS)

    def _expire_released(self) -> None:
        now = time.monotonic()
        while self._released and next(iter(self._released.values())) < now:
            self._released.popitem(last=False)
