"""One peer as a `WorkerHandle`: the jobs that this cell has there, and the exchanges that carry them.

Every order can be sent again, by either route, since the peer runs an intent once. So a failed exchange
decides nothing about a job: only its receipt does, or the end of the peer's lease.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from cellmesh.cell.peers.direct import Direct, Undelivered
from cellmesh.cell.peers.messages import (
    BATCH_BYTES,
    MAX_ORDERS,
    MAX_RELEASES,
    Order,
    Refused,
    Reply,
    Request,
    seal,
    unseal,
)
from cellmesh.cell.peers.relay import StoreRelay
from cellmesh.cell.sharing.fair_queue import Holdings
from cellmesh.cell.sharing.peer_demand import Demand
from cellmesh.cell.worker.handles import lost
from cellmesh.cell.worker.members import Member
from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import clock
from cellmesh.journal.certificates import Identity, Trust, parse
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.proofs import decode_record
from cellmesh.journal.records import Record
from cellmesh.placement.ladder import Candidate, Requirements

EXCHANGES_AT_ONCE = 4
RETRY_SECONDS = 0.5
PROBE_SECONDS = 1.0
RELEASE_SECONDS = 1.0
"""A release waits this long for a request to ride on."""
ASK_SECONDS = 0.1
"""And so does a change to the runs that wait for the peer, once it knows that some do."""

log = logging.getLogger("cellmesh")


@dataclass(slots=True)
class Caller:
    """This cell's end of every link."""

    identity: Identity
    trust: Trust
    lease: int
    holds: Callable[[], bool]
    direct: Direct
    relay: StoreRelay
    changed: Callable[[int], None]
    """The peer with this lease has another load, has refused a job, or is cut off or reachable again."""
    demand: Callable[["Link"], Demand]


@dataclass(slots=True, eq=False)
class _Call:
    link: "Link"
    job: Job
    report: Callable[[Record], None]
    stopping: bool
    seconds: float = math.inf

    def stop(self) -> None:
        if not self.stopping:
            self.stopping = True
            self.link.send(self)

    def release(self) -> None:
        self.link.release(self)

    def detach(self) -> None:
        self.link.forget(self)


def _same_key(certificate: bytes, other: bytes) -> bool:
    """A peer may answer under a renewed certificate before its member record shows that here."""
    return certificate == other or parse(certificate).public == parse(other).public


class Link:
    def __init__(self, caller: Caller, member: Member, candidate: Candidate) -> None:
        self._caller, self.member, self._candidate = caller, member, candidate
        self._others = member.busy
        self.held = Holdings()
        self._asking = False
        """The last request said that runs wait for the peer, so another must follow it."""
        self._ask_now = False
        self._ask_later: asyncio.TimerHandle | None = None
        self._open: dict[bytes, _Call] = {}
        """By intent, the jobs that have no report yet."""
        self._unsent: dict[bytes, _Call] = {}
        self._releases: list[bytes] = []
        self._releasing = False
        self._seen = 0
        self._exchanges = 0
        self._due = asyncio.Event()
        self._cut_off = asyncio.Event()
        self._refused: set[Requirements] = set()
        self._complaint = ""

    @property
    def reachable(self) -> bool:
        return not self._cut_off.is_set()

    @property
    def given(self) -> int:
        return len(self._open)

    def refuses(self, need: Requirements) -> bool:
        return need in self._refused

    def candidate(self, reserved: int) -> Candidate:
        ours = len(self._open) + reserved
        return replace(self._candidate, busy=self._others + ours, ours=ours)

    def ask(self) -> None:
        if not self._asking:
            self._hurry_demand()
        elif self._ask_later is None:
            self._ask_later = asyncio.get_running_loop().call_later(ASK_SECONDS, self._hurry_demand)

    def update(self, member: Member) -> None:
        self.member = member
        if not self._exchanges:  # Otherwise a reply will tell, and more exactly.
            self._others = max(member.busy - len(self._open), 0)

    def start(self, job: Job, report: Callable[[Record], None], stopping: bool) -> _Call:
        call = self._open[job.intent] = _Call(self, job, report, stopping)
        self.send(call)
        return call

    def send(self, call: _Call) -> None:
        if self._open.get(call.job.intent) is call:
            self._unsent[call.job.intent] = call
            self._due.set()

    def forget(self, call: _Call) -> bool:
        """False if it had its report, or was forgotten before."""
        if self._open.get(call.job.intent) is not call:
            return False
        del self._open[call.job.intent]
        self._unsent.pop(call.job.intent, None)
        return True

    def release(self, call: _Call) -> None:
        self._releases.append(call.job.intent)
        if self.forget(call):  # It may still be running.
            self._hurry_releases()
            self._caller.changed(self.member.lease)
        elif len(self._releases) == 1:
            asyncio.get_running_loop().call_later(RELEASE_SECONDS, self._hurry_releases)

    def lose(self) -> None:
        """The peer's lease has ended."""
        for call in list(self._open.values()):
            self.forget(call)
            call.report(lost(call.job, self.member.name))

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._probe())
            while await self._due.wait():
                self._due.clear()
                while self._exchanges < EXCHANGES_AT_ONCE and self._has_business() and self._caller.holds():
                    self._exchanges += 1
                    group.create_task(self._exchange(self._next_request()))

    def _hurry_releases(self) -> None:
        self._releasing = bool(self._releases)
        self._due.set()

    def _hurry_demand(self) -> None:
        self._ask_now = True
        self._due.set()

    def _has_business(self) -> bool:
        awaited = (self._open or self._asking) and not self._exchanges
        return bool(self._unsent or self._releasing or self._ask_now or awaited)

    def _next_request(self) -> Request:
        orders, size = [], 0
        for call in list(islice(self._unsent.values(), MAX_ORDERS)):
            orders.append(Order(call.job, call.stopping))
            del self._unsent[call.job.intent]
            if (size := size + len(call.job.arguments)) > BATCH_BYTES:
                break
        releases, self._releases = self._releases[:MAX_RELEASES], self._releases[MAX_RELEASES:]
        self._releasing = bool(self._releases)
        demand = self._caller.demand(self)
        self._asking, self._ask_now = bool(demand.waiting), False
        if self._ask_later is not None:
            self._ask_later.cancel()
            self._ask_later = None
        return Request(
            sender=self._caller.lease,
            receiver=self.member.lease,
            orders=tuple(orders),
            releases=tuple(releases),
            seen=self._seen if self._open or self._asking else None,
            demand=replace(demand, placed=demand.placed + len(self._unsent)),
        )

    async def _exchange(self, request: Request) -> None:
        direct = self.reachable
        try:
            reply = await self._ask(request, direct)
        except Undelivered as error:
            self._complain(direct, str(error))
            self._cut_off.set()
            self._caller.changed(self.member.lease)
            if not direct:
                await asyncio.sleep(RETRY_SECONDS)
            self._releases += request.releases
            self._hurry_releases()
            again = tuple(order.job.intent for order in request.orders)
        else:
            self._take(reply)
            if again := reply.deferred:
                await asyncio.sleep(RETRY_SECONDS)
        for intent in again:
            if (call := self._open.get(intent)) is not None:
                self.send(call)
        self._exchanges -= 1
        self._due.set()

    async def _ask(self, request: Request, direct: bool) -> Reply:
        caller, member, identity = self._caller, self.member, self._caller.identity
        sent = seal(identity, member.certificate, request, clock.now())
        answer = await (
            caller.direct.carry(member.url or "", sent) if direct else caller.relay.carry(member.lease, sent)
        )
        try:
            envelope, reply = unseal(caller.trust, identity, answer, Reply)
        except Refused as refusal:
            raise Undelivered(f"its reply was refused: {refusal}") from None
        if not _same_key(envelope.certificate, member.certificate) or reply.request != digest(sent):
            raise Undelivered("the reply came from another cell, or was for another request")
        return reply

    def _take(self, reply: Reply) -> None:
        self._others, self.held.elsewhere = reply.others, dict(reply.held)
        for receipt in reply.receipts:
            self._seen = max(self._seen, receipt.number)
            if (call := self._open.get(receipt.intent)) is not None:
                self.forget(call)
                call.seconds = receipt.seconds
                try:
                    call.report(decode_record(receipt.record))
                except Malformed:
                    call.report(lost(call.job, self.member.name, "sent a report that cannot be read"))
        for intent, rung in reply.unfit:
            if (call := self._open.get(intent)) is not None:
                log.warning("cell %s refused a step of run %s on %r", self.member.name, call.job.run, rung)
                self._refused.add(call.job.need)
                self.forget(call)
                call.report(lost(call.job, self.member.name, "does not fit the step, and did not start it"))
        self._caller.changed(self.member.lease)

    def _complain(self, direct: bool, reason: str) -> None:
        if direct and self.reachable:
            log.warning("cell %s cannot be reached at %r: %s", self.member.name, self.member.url, reason)
        elif not direct and reason != self._complaint:
            self._complaint = reason
            log.warning("cell %s cannot be reached through the store either: %s", self.member.name, reason)

    async def _probe(self) -> None:
        while await self._cut_off.wait():
            await asyncio.sleep(PROBE_SECONDS)
            try:
                await self._ask(Request(sender=self._caller.lease, receiver=self.member.lease), direct=True)
            except Undelivered:
                continue
            log.info("cell %s can be reached again", self.member.name)
            self._cut_off.clear()
            self._caller.changed(self.member.lease)
