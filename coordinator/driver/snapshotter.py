"""Deciding when a run is due a snapshot, storing it, and trimming the journal behind it."""

import asyncio
import logging
import time

from cellmesh.coordinator.driver.context import RunContext
from cellmesh.coordinator.runs import keys, segments
from cellmesh.coordinator.runs.loading import Loaded
from cellmesh.coordinator.runs.snapshots import Snapshot
from cellmesh.journal.certificates import Identity
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.store.contract import Delete, Put, StoreError, Write

EVERY = 64
"""The fewest entries between two snapshots of a run that goes on."""
GRACE_SECONDS = 1.0
"""A new run has none for this long, unless it parks. Most end sooner, and would never use it."""
WHEN_PARKING = 12
"""Fewer entries than this are replayed about as quickly as a snapshot is read."""
PARKING_GAIN = 8
"""A run that parks needs this many times fewer bytes of journal, since every read would replay them."""

log = logging.getLogger("cellmesh")


class Snapshotter:
    """It waits for as many bytes of journal as the last snapshot had, and for more entries if much is under
    way. So all snapshots together cost in proportion to the journal, however large the state is.
    """

    def __init__(self, context: RunContext, identity: Identity, loaded: Loaded) -> None:
        self._context, self._identity, last = context, identity, loaded.snapshot
        self._run, self._storage, self._appender = context.run, context.storage, context.appender
        self.signers = {*loaded.signers, identity.certificate_bytes}
        self._seq, self._slot = (-1, 0) if last is None else (last.head.seq, last.slot)
        self._size, self._appended = 0 if last is None else _size(last), -loaded.tail_bytes
        self._observed = b"" if last is None else last.observed
        self._may_exist = self._appender.chain.seq >= 0
        self._trimmed_for, self._trimming = 0, asyncio.Lock()
        self._grace_ends = 0 if self._may_exist else time.monotonic() + GRACE_SECONDS
        self._reminder: asyncio.TimerHandle | None = None
        self.is_untrimmed = last is not None

    def is_due(self, parking: bool = False) -> bool:
        entries = self._appender.chain.seq - self._seq
        if entries < WHEN_PARKING if parking else entries < EVERY or entries < EVERY + 2 * self._run.size:
            return False
        appended = self._appender.appended
        tail = (appended - self._appended) * (PARKING_GAIN if parking else 1)
        return appended > 0 and tail > self._size and (parking or not self._put_off())

    async def take(self) -> list[Write]:
        """The write that stores one, which must land with the entries so far or after them."""
        run, identity, appender, chain = self._run, self._identity, self._appender, self._appender.chain
        snapshot = Snapshot(
            run=run.id,
            head=chain.head,
            coordinator=identity.name,
            certificate=identity.certificate_bytes,
            latest=chain.latest,
            signers=sorted(self.signers),
            state=run.save(),
            observed=(appender.observer and appender.observer.save()) or self._observed,
            slot=1 - self._slot,
        )
        data = appender.key.encrypt(keys.snapshot(run.id), snapshot.signed(identity))
        self._seq, self._size, self._appended = chain.seq, _size(snapshot), appender.appended
        self.is_untrimmed = True
        chain.repeat_objects()
        if len(data) > SPILL_SIZE:
            try:
                await self._storage.blobs.put(keys.snapshot_blob(run.id, snapshot.slot), data)
            except StoreError as error:
                log.info("run %s goes on without a new snapshot: %s", run.id, error)
                return []
            data = bytes([snapshot.slot]) + digest(data)
        self._slot, self._may_exist = snapshot.slot, True
        return [Put(keys.snapshot(run.id), data)]

    def trim(self) -> None:
        """Move old entries to the blob store in the background, once for each durable snapshot.

        Never those of format 1, which a cell of the previous release may archive without its packs.
        """
        if self._trimming.locked():
            return
        self.is_untrimmed = False
        if (
            self._seq >= segments.TRIM_ENTRIES
            and self._seq > self._trimmed_for
            and self._run.origin.format > 1
        ):
            self._trimmed_for = self._seq
            self._context.agenda.spawn(self._trim())

    async def close(self) -> list[Write]:
        """The writes for the commit of the seal. No pack is written after this, so none outlives the run."""
        await self._trimming.acquire()
        return [Delete(keys.snapshot(self._run.id))] if self._may_exist else []

    def detach(self) -> None:
        if self._reminder is not None:
            self._reminder.cancel()

    def _put_off(self) -> bool:
        """The driver is woken when the grace ends, since by then it may be waiting for a step of hours."""
        if (left := self._grace_ends - time.monotonic()) > 0 and self._reminder is None:
            self._reminder = asyncio.get_running_loop().call_later(
                left, self._context.agenda.soon, self._end_grace
            )
        return left > 0

    def _end_grace(self) -> None:
        self._grace_ends = 0

    async def _trim(self) -> None:
        try:
            while True:
                async with self._trimming:
                    if not await self._storage.segments.trim(self._run.id, self._trimmed_for):
                        return
        except (StoreError, Malformed) as error:
            log.info("run %s keeps its old entries in the store for now: %s", self._run.id, error)


def _size(snapshot: Snapshot) -> int:
    return len(snapshot.state) + len(snapshot.observed) + sum(map(len, snapshot.signers))
