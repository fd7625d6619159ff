"""Deciding when a run is due a snapshot, and storing it."""

import logging

from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.driver.appender import Appender
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.snapshots import Snapshot, signed
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Identity
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.store.contract import Delete, Put, StoreError, Write

EVERY = 64
"""The fewest entries between two snapshots of a run that goes on."""
WHEN_PARKING = 12
"""Fewer entries than this are replayed about as quickly as a snapshot is read."""

log = logging.getLogger("cellmesh")


class Snapshotter:
    """It waits for as many bytes of journal as the last snapshot had, and for more entries if much is under
    way. So all snapshots together cost no more than the journal, however large the state is.
    """

    def __init__(
        self, storage: Storage, identity: Identity, appender: Appender, last: Snapshot | None, tail_bytes: int
    ) -> None:
        self._storage, self._identity, self._appender = storage, identity, appender
        self._seq, self._slot = (-1, 0) if last is None else (last.head.seq, last.slot)
        self._due_bytes = (0 if last is None else len(last.state)) - tail_bytes
        self._may_exist = appender.chain.seq >= 0

    def is_due(self, run: Run, parking: bool = False) -> bool:
        appender, fewest = self._appender, WHEN_PARKING if parking else EVERY + 2 * run.size
        return appender.chain.seq - self._seq >= fewest and appender.appended > max(self._due_bytes, 0)

    async def take(self, run: Run) -> list[Write]:
        """The write that stores one, which must land with the entries so far or after them."""
        chain, state = self._appender.chain, run.save()
        data = signed(self._storage, self._identity, run.id, chain.head, chain.latest, state)
        self._seq, self._due_bytes = chain.seq, self._appender.appended + len(state)
        chain.repeat_objects()
        if len(data) > SPILL_SIZE:
            try:
                await self._storage.blobs.put(keys.snapshot_blob(run.id, 1 - self._slot), data)
            except StoreError as error:
                log.info("run %s goes on without a new snapshot: %s", run.id, error)
                return []
            self._slot = 1 - self._slot
            data = b"%d" % self._slot
        self._may_exist = True
        return [Put(keys.snapshot(run.id), data)]

    def removal(self, run: str) -> list[Write]:
        """For the commit of the seal. One in the blob store goes with the run's other blobs."""
        return [Delete(keys.snapshot(run))] if self._may_exist else []
