"""Deleting finished runs, many at a time. The commit that deletes one queues the leaf that says so."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from cellmesh.coordinator.lifecycle import tidying
from cellmesh.coordinator.runs import archives, attempt_logs, data_keys, keys, summaries, volumes
from cellmesh.coordinator.runs.batches import Change, commit_each, get_each, paced
from cellmesh.coordinator.runs.starts import Keyed
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.ledger import LeafKind, removal_leaf
from cellmesh.journal.store.contract import Condition, Delete, Item, Modified, Put, Write

_FOLDERS = keys.archive_folder, keys.blob_folder, attempt_logs.folder


class Removed(NamedTuple):
    run: str
    untidy: int | None
    """The revision of its `sealed/` key, if it needs `tidy_all`."""
    dropped: list[str]
    """Otherwise all that is left of it is in volumes, and `Volumes.purge` needs these keys."""


async def remove(
    storage: Storage, runs: Sequence[tuple[Summary, Item]], now: int, policy: str | None, *holding: Condition
) -> list[Removed]:
    """Those that are still as they were read. If a record of one is damaged, none is deleted."""
    store, ids = storage.store, [summary.id for summary, _ in runs]
    names = [name for run in ids for name in (keys.archived(run), keys.sealed(run))]
    names += filter(None, (summary.start_key for summary, _ in runs))
    stored, found, occupied = await asyncio.gather(
        get_each(store, names),
        tidying.belongings(storage, ids),
        storage.blobs.occupied([folder(run) for run in ids for folder in _FOLDERS]),
    )
    items = dict(zip(names, stored, strict=True))
    changes, drops = list[Change](), list[list[str]]()
    async for (summary, item), its in paced(zip(runs, found, strict=True)):
        run = summary.id
        record, queued = items[keys.archived(run)], items[keys.sealed(run)]
        leaf = removal_leaf(run, now, summary.tenant, summary.workflow, summary.ended, policy)
        writes: list[Write] = [Put(keys.leaf(run, LeafKind.REMOVAL), leaf), Delete(keys.archived(run))]
        writes += summaries.erase(summary)
        conditions = [Modified(item.key, item.modified), *tidying.unchanged(run, record, queued)]
        keyed = items.get(summary.start_key or "")
        if keyed is not None and msgspec.json.decode(keyed.value, type=Keyed).run == run:
            writes.append(Delete(keyed.key))
            conditions.append(Modified(keyed.key, keyed.modified))
        volume, logs = archives.volume_of(record), attempt_logs.volume_in(run, its.logs)
        has_more = queued or its.files.items or its.copies.items or (its.logs.items and not logs)
        if volume is None or has_more or any(folder(run) in occupied for folder in _FOLDERS):
            writes += [*tidying.leaving_the_store(run, record), *data_keys.family_key_removal(summary)]
            drops.append([])
        else:
            writes += volumes.dropping(run, volume)
            if logs is not None:
                change = attempt_logs.removal(run, its.logs)
                writes += change.writes
                conditions += change.conditions
            drops.append([volumes.copies(run) + each for each in (volume, logs) if each])
        changes.append(Change(writes, conditions))
    outcomes = zip(ids, await commit_each(store, changes, *holding), drops, strict=True)
    return [Removed(run, None if dropped else at, dropped) for run, at, dropped in outcomes if at]
