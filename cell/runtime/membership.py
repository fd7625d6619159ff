"""Holding a lease and a member record. A thread renews them, so that a busy event loop cannot lose them."""

import asyncio
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import msgspec
from msgspec import Struct

from cellmesh.cell.worker import members
from cellmesh.cell.worker.members import Member
from cellmesh.journal.store.contract import Created, Lease, LeaseEnded, Put, Store, StoreError, Unavailable

RENEWALS_PER_LEASE = 4
RENEWALS_PER_RECORD = 8
"""Every cell wakes for each member record that is written, so one that has not changed is written seldom."""
NOTABLE_LOAD = 1 / 4
"""Of the slots. A smaller change is news only once it has lasted from one renewal to the next."""
RETRY_SECONDS = 0.1

log = logging.getLogger("cellmesh")


class NameTaken(StoreError):
    """A live cell has the name."""


class LeaseCounts(Struct):
    renewed: int = 0
    retried: int = 0
    lost: int = 0


class Membership:
    def __init__(self, lease: Lease, member: Member, joined: int, ttl: float, since: float) -> None:
        self._lease, self._ttl = lease, ttl
        self.member, self.joined = member, joined
        self._published = member
        self.busy: Callable[[], int] = int
        self.counts = LeaseCounts()
        self.lost = asyncio.Event()
        self.announced = asyncio.Event()
        """The member record says that the cell is draining."""
        self._deadline = since + ttl
        self._publish: Callable[[float], None] = lambda _: None
        self._poked = threading.Event()
        self._over = False
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._keep, name="cellmesh-lease", daemon=True)
        self._thread.start()

    @classmethod
    async def join(cls, store: Store, member: Member, ttl: float) -> Self:
        """Serving cells have a name each, and embedded ones may share one. Raises `NameTaken`."""
        names = [] if member.url is None else [members.name_key(member.name)]
        while True:
            if names:
                await _outwait_namesake(store, member.name)
            since = time.monotonic()
            lease = await store.grant(ttl)
            member = msgspec.structs.replace(member, lease=lease.id)
            writes = [Put(name, str(lease.id).encode(), lease.id) for name in names]
            writes.append(Put(members.key(lease.id), msgspec.json.encode(member), lease.id))
            joined = None
            try:
                with suppress(LeaseEnded):
                    joined = await store.commit(writes, [Created(name, 0) for name in names])
            finally:
                if joined is None:
                    with suppress(StoreError):
                        await lease.revoke()
            if joined is not None:
                return cls(lease, member, joined, ttl, since)

    def holds(self) -> bool:
        """The deadline counts from before each renewal was sent, so it never outlasts the store's."""
        if time.monotonic() >= self._deadline:
            self._over = True
            self.lost.set()
        return not self._over

    def publish_deadline(self, publish: Callable[[float], None]) -> None:
        """It gets the lease's end now and after each renewal, and infinity once the cell has left."""
        self._publish = publish
        publish(self._deadline)

    def drain(self) -> None:
        """Tell the other cells to send no more work."""
        self.publish(msgspec.structs.replace(self.member, draining=True))

    def publish(self, member: Member) -> None:
        if member != self.member:
            self.member = member
            self._poked.set()

    async def publish_certificate(self, certificate: bytes) -> None:
        """Returns once the member record has it."""
        self.publish(msgspec.structs.replace(self.member, certificate=certificate))
        while self._published.certificate != certificate:
            await asyncio.sleep(RETRY_SECONDS)

    async def leave(self) -> None:
        self._over = True
        self._poked.set()
        await asyncio.to_thread(self._thread.join)
        self._publish(math.inf)
        with suppress(StoreError):  # It expires by itself.
            await self.revoke()

    async def revoke(self) -> None:
        await self._lease.revoke()

    def _keep(self) -> None:
        lease = self._lease.id
        record, name = members.key(lease), members.name_key(self.member.name)
        revisions = dict.fromkeys((record, name), self.joined)
        busy = self._published.busy
        for number in itertools.count(1):
            self._poked.wait(self._ttl / RENEWALS_PER_LEASE)
            self._poked.clear()
            before, busy = busy, self.busy()
            member = msgspec.structs.replace(self.member, busy=busy)
            news = _is_news(member, self._published, settled=busy == before)
            if not news and member.url is not None and number % RENEWALS_PER_RECORD:
                key, value, member = name, str(lease).encode(), self._published
            else:
                key, value = record, msgspec.json.encode(member)
            if (revision := self._renew(key, value, revisions[key])) is None:
                break
            revisions[key], self._published = revision, member
            if member.draining:
                self._tell(self.announced)
        self._over = True
        self._tell(self.lost)

    def _renew(self, key: str, value: bytes, revision: int) -> int | None:
        while not self._over and (sent := time.monotonic()) < self._deadline:
            try:
                renewed = self._lease.renew(key, value, revision)
            except Unavailable:
                self.counts.retried += 1
                time.sleep(RETRY_SECONDS)
                continue
            except StoreError:
                return None
            if renewed is not None:
                self._deadline = sent + self._ttl
                self._publish(self._deadline)
                self.counts.renewed += 1
            return renewed
        return None

    def _tell(self, event: asyncio.Event) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(event.set)


def _is_news(member: Member, published: Member, settled: bool) -> bool:
    """The load of short steps differs at every look, and is out of date before a peer has heard of it."""
    if not settled and abs(member.busy - published.busy) < NOTABLE_LOAD * member.slots:
        member = msgspec.structs.replace(member, busy=published.busy)
    return member != published


async def _outwait_namesake(store: Store, name: str) -> None:
    """A cell that was killed leaves its name behind until its lease ends. Only a live one renews."""
    seen: dict[int, int] = {}
    while (held := await store.get(members.name_key(name))) is not None:
        lease = int(held.value)
        if (item := await store.get(members.key(lease))) is not None:
            other = msgspec.json.decode(item.value, type=Member)
            if not seen:
                log.info("waiting to see whether the cell %s at %s is still alive", name, other.url)
            renewed = max(held.modified, item.modified)
            if seen.setdefault(lease, renewed) != renewed and not other.draining:
                raise NameTaken(
                    f"a live cell at {other.url} is already named {name!r}: "
                    "stop that one, or give this one another --name"
                )
        await asyncio.sleep(RETRY_SECONDS)
