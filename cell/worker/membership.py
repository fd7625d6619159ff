"""Holding a lease and a member record. A thread renews them, so that a busy event loop cannot lose them."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import msgspec

from cellmesh.cell.worker import members
from cellmesh.cell.worker.members import Member
from cellmesh.journal.store.contract import Lease, Put, Store, StoreError, Unavailable

RENEWALS_PER_LEASE = 4
RETRY_SECONDS = 0.1


class Membership:
    def __init__(self, lease: Lease, member: Member, joined: int, ttl: float, since: float) -> None:
        self._lease, self._ttl = lease, ttl
        self.member, self.joined = member, joined
        self.busy: Callable[[], int] = int
        self.lost = asyncio.Event()
        self._deadline = since + ttl
        self._poked = threading.Event()
        self._over = False
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._keep, name="cellmesh-lease", daemon=True)
        self._thread.start()

    @classmethod
    async def join(cls, store: Store, member: Member, ttl: float) -> Self:
        since = time.monotonic()
        lease = await store.grant(ttl)
        member = msgspec.structs.replace(member, lease=lease.id)
        try:
            joined = await store.commit([Put(members.key(lease.id), msgspec.json.encode(member), lease.id)])
        except StoreError:
            with suppress(StoreError):
                await lease.revoke()
            raise
        return cls(lease, member, joined or 0, ttl, since)

    def holds(self) -> bool:
        """The deadline counts from before each renewal was sent, so it never outlasts the store's."""
        if time.monotonic() >= self._deadline:
            self._over = True
            self.lost.set()
        return not self._over

    def drain(self) -> None:
        """Tell the other cells to send no more work."""
        self.member = msgspec.structs.replace(self.member, draining=True)
        self._poked.set()

    async def leave(self) -> None:
        self._over = True
        self._poked.set()
        await asyncio.to_thread(self._thread.join)
        with suppress(StoreError):  # It expires by itself.
            await self._lease.revoke()

    def _keep(self) -> None:
        revision: int | None = self.joined
        while revision is not None:
            self._poked.wait(self._ttl / RENEWALS_PER_LEASE)
            self._poked.clear()
            revision = self._renew(revision)
        self._over = True
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.lost.set)

    def _renew(self, revision: int) -> int | None:
        value = msgspec.json.encode(msgspec.structs.replace(self.member, busy=self.busy()))
        while not self._over and (sent := time.monotonic()) < self._deadline:
            try:
                renewed = self._lease.renew(members.key(self._lease.id), value, revision)
            except Unavailable:
                time.sleep(RETRY_SECONDS)
                continue
            except StoreError:
                return None
            if renewed is not None:
                self._deadline = sent + self._ttl
            return renewed
        return None
