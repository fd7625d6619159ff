"""What is left to do once a run's entries have left the store, by archiving, redaction or retention.

A run's `sealed/` key is made with its seal, and goes only when nothing is left to do. It is written
again when the run's entries leave the store. Every step is safe to repeat, so a crash costs only time.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from cellmesh.coordinator.lifecycle import attachments
from cellmesh.coordinator.runs import archives, attempt_logs, files, keys, summaries, volumes
from cellmesh.coordinator.runs.batches import Change, commit_each, get_each, limited, range_each
from cellmesh.coordinator.runs.blobs import BLOBS_AT_ONCE
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.store.contract import (
    Condition,
    Delete,
    DeletePrefix,
    Item,
    Modified,
    Page,
    Put,
    Write,
)


class Belongings(NamedTuple):
    """The first of what the store has of a run beside its journal and its index record."""

    logs: Page
    files: Page
    copies: Page


async def belongings(storage: Storage, runs: Sequence[str]) -> list[Belongings]:
    kinds = attempt_logs.prefix, files.holds_of, volumes.copies
    pages = await range_each(storage.store, [kind(run) for run in runs for kind in kinds])
    return [Belongings(*pages[first : first + len(kinds)]) for first in range(0, len(pages), len(kinds))]


def leaving_the_store(run: str, record: Item | None = None) -> list[Write]:
    """For the commit that makes a run's `archived/` record, or replaces or deletes this one."""
    writes: list[Write] = [DeletePrefix(keys.journal(run)), Delete(keys.trimmed(run))]
    return [*writes, Put(keys.sealed(run), b"tidy"), *volumes.dropping(run, archives.volume_of(record))]


def unchanged(run: str, record: Item | None, queued: Item | None) -> list[Condition]:
    return [
        Modified(keys.archived(run), 0 if record is None else record.modified),
        Modified(keys.sealed(run), 0 if queued is None else queued.modified),
    ]


async def tidy(storage: Storage, run: str) -> None:
    """Delete the blobs that a run no longer needs, if its entries have left the store."""
    queued = await storage.store.get(keys.sealed(run))
    if queued is None or (await storage.store.range(keys.journal(run), limit=1)).items:
        return
    await tidy_all(storage, [(run, queued.modified)], drafts=True)


async def tidy_all(storage: Storage, queued: Sequence[tuple[str, int]], *, drafts: bool = False) -> None:
    """Each run comes with the revision of its `sealed/` key. `drafts` is as for `Archives.prune`."""
    store, runs = storage.store, [run for run, _ in queued]
    indexed = list(map(keys.summary, runs))
    had, items = await asyncio.gather(belongings(storage, runs), get_each(store, indexed))
    found, stored = dict(zip(runs, had, strict=True)), dict(zip(runs, items, strict=True))
    deleted = [run for run in runs if stored[run] is None]
    await storage.archives.volumes.discard([run for run in runs if found[run].copies.items])
    await attempt_logs.remove(storage, [run for run in deleted if found[run].logs.items])
    loose = (stored[run] for run in runs if attempt_logs.is_loose(run, found[run].logs))
    await attempt_logs.pack_all(storage, [summaries.decode(item.value) for item in loose if item])
    holders = [run for run in runs if found[run].files.items]
    await limited(partial(attachments.release_unnamed, storage), holders, BLOBS_AT_ONCE)
    spent = [*map(keys.blob_folder, runs), *map(attempt_logs.folder, deleted)]
    occupied = await storage.blobs.occupied([*spent, *map(keys.archive_folder, runs)])
    alone = [run for run in runs if keys.archive_folder(run) in occupied]
    await limited(partial(storage.archives.prune, drafts=drafts), alone, BLOBS_AT_ONCE)
    await storage.blobs.delete_folder(*(folder for folder in spent if folder in occupied))
    done = [Change([Delete(keys.sealed(run))], [Modified(keys.sealed(run), at)]) for run, at in queued]
    await commit_each(store, done)
