"""Reading many sealed runs together, for the volumes that short runs share."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from cellmesh.coordinator.lifecycle.tidying import leaving_the_store
from cellmesh.coordinator.runs import data_keys, keys, summaries
from cellmesh.coordinator.runs.batches import chunks, limited, paced, range_each
from cellmesh.coordinator.runs.blobs import BLOBS_AT_ONCE
from cellmesh.coordinator.runs.spills import THREAD_BYTES, Cache, Spills
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.coordinator.runs.volumes import Member
from cellmesh.journal import entries
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import DataKey
from cellmesh.journal.pieces import Journal
from cellmesh.journal.records import Kind
from cellmesh.journal.segments import Spill, unpack
from cellmesh.journal.store.contract import Item, Modified, Page, StoreError, Unavailable

SHORT_SEGMENTS = 64
SHORT_BYTES = THREAD_BYTES
"""A short run has no more than these, and so needs no thread."""
RUNS_PER_READ = 84
"""Their segments are in memory together."""


class _Run(NamedTuple):
    summary: Summary
    queued: Item
    key: DataKey
    journal: Journal
    spilled: dict[bytes, Spill]


class ShortRuns:
    def __init__(self, storage: Storage, fits: Callable[[Summary], bool]) -> None:
        self._storage, self._fits = storage, fits
        self.others: list[Item] = []
        """The `sealed/` keys of the runs that are long, or that something is wrong with."""

    async def members(self, waiting: Sequence[Item]) -> AsyncIterator[Member]:
        # Most meshes have none, and a run that is sealed gets none later.
        has_family_keys = bool((await self._storage.store.range(keys.family_key(""), limit=1)).items)
        kinds = keys.summary, keys.data_key, keys.journal
        for some in chunks(waiting, RUNS_PER_READ):
            prefixes = [kind(keys.sealed_run(queued.key)) for queued in some for kind in kinds]
            pages = await range_each(self._storage.store, prefixes, SHORT_SEGMENTS)
            incomplete = []
            async for queued, its in paced(zip(some, chunks(pages, len(kinds)), strict=True)):
                if (run := self._opened(queued, *its)) is None:
                    self.others.append(queued)
                elif run.spilled:
                    incomplete.append(run)
                else:
                    yield self._member(run, has_family_keys)
            async for run in paced(filter(None, await limited(self._completed, incomplete, BLOBS_AT_ONCE))):
                yield self._member(run, has_family_keys)

    def _opened(self, queued: Item, stored: Page, data_key: Page, segments: Page) -> _Run | None:
        if not (stored.items and data_key.items and segments.items) or segments.more:
            return None
        try:
            summary = summaries.decode(stored.items[0].value)
            if not summary.status.final or not self._fits(summary):
                return None
            key = data_keys.opened(self._storage.keyring, summary, data_key.items[0])[0]
            journal, spilled, size = Journal(summary.id, [], {}), dict[bytes, Spill](), 0
            for item in segments.items:
                segment = unpack(key.decrypt(item.key, item.value))
                size += segment.size
                if size > SHORT_BYTES or item.key != keys.segment(summary.id, len(journal.entries)):
                    return None
                journal.entries.extend(segment.entries)
                journal.objects.update(segment.objects)
                spilled |= segment.spilled
            is_sealed = entries.decode(journal.entries[-1][0]).kind is Kind.SEAL
        except (StoreError, Malformed):
            return None
        return _Run(summary, queued, key, journal, spilled) if is_sealed else None

    async def _completed(self, run: _Run) -> _Run | None:
        spills = Spills(self._storage.blobs, run.summary.id, run.key, Cache())
        try:
            for address, spill in run.spilled.items():
                run.journal.objects[address] = await spills.read(spill)
        except Unavailable:
            raise
        except (StoreError, Malformed):
            self.others.append(run.queued)
            return None
        return run

    def _member(self, run: _Run, has_family_keys: bool) -> Member:
        id = run.summary.id
        data, record = self._storage.archives.for_volume(run.journal, run.summary.level)
        as_read = Modified(run.queued.key, run.queued.modified)  # Whoever makes the record writes this too.
        family = data_keys.family_key_removal(run.summary) if has_family_keys else []
        leaving = [*leaving_the_store(id), *family]
        return Member(keys.archived(id), data, lambda to: [record(to), *leaving], [as_read])
