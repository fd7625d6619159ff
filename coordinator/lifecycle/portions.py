"""The background jobs of serving cells, done in smaller portions by a cell that has other priorities."""

import logging
import time

from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.lifecycle import archive, cold_records, outsiders, retention
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.store.contract import StoreError

LEAVES_PER_RUN = 3
COLD_PER_RUN = 5
"""A record is far cheaper to move than a run."""

log = logging.getLogger("cellmesh")


class Portions:
    def __init__(self, storage: Storage, session: CellSession, place: outsiders.BlobPlace) -> None:
        self.session, self._storage, self._place = session, storage, place
        # Deleting comes first, since the caller may run out of time.
        self._jobs = (
            ("retention", retention.ROUND_SECONDS, self._sweep),
            ("the ledger", sequencer.ROUND_SECONDS, self._sequence),
            ("archiving", archive.ROUND_SECONDS, archive.Archiver(storage, session, self._may_move).portion),
            ("moving old runs to the blob store", cold_records.ROUND_SECONDS, self._move),
            ("deleting replaced records of old runs", cold_records.TIDY_SECONDS, self._tidy),
        )
        self._due: dict[str, float] = {}
        self._told: set[str] = set()

    async def do(self, runs: int) -> bool:
        """About so many runs' worth of each job that is due. True if one has more to do."""
        more = False
        for what, seconds, job in self._jobs:
            if time.monotonic() < self._due.get(what, 0):
                continue
            try:
                if await job(runs):
                    more = True
                    continue
            except Exception as error:
                # Any other message may hold a payload.
                cause = str(error) if isinstance(error, StoreError | Untrusted) else type(error).__name__
                self._tell(f"{what} is put off: {cause}")
            self._due[what] = time.monotonic() + seconds
        return more

    async def _sweep(self, runs: int) -> bool:
        return await retention.sweep_due(self._storage, self.session, runs)

    async def _sequence(self, runs: int) -> bool:
        """Queued leaves would fill the store too."""
        storage = self._storage
        if await sequencer.first_waiting(storage) is None or (key := storage.ledger_key()) is None:
            return False
        more = await sequencer.sequence(storage, key, self.session.lease, runs * LEAVES_PER_RUN)
        if await self._may_move():
            await sequencer.move_full_tiles(storage)
        return more

    async def _move(self, runs: int) -> bool:
        if not (await cold_records.is_due(self._storage) and await self._may_move()):
            return False
        return await cold_records.move(self._storage, self.session, runs * COLD_PER_RUN)

    async def _tidy(self, _: int) -> bool:
        await cold_records.tidy(self._storage, self.session)
        return False

    async def _may_move(self) -> bool:
        """Whether every cell of the mesh can read what leaves the store for this cell's blob store."""
        blobs = self._storage.blobs
        if not blobs.named or await blobs.is_foreign():
            return False
        if cells := await outsiders.unable_to_read(self._storage, self._place):
            self._tell(
                f"finished runs stay in the store, since the cell {cells[0]!r} has not seen this blob store: "
                "give every cell the same folder or s3:// address in CELLMESH_BLOBS"
            )
            return False
        await blobs.renew_probe(if_from_elsewhere=True)
        return await blobs.shared()

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            log.warning("%s", message)
