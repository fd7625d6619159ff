"""Which keys outlast a run's archiving and may therefore move, and whose they are."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.batches import get_each
from cellmesh.coordinator.runs.summaries import INDEXES, Summary
from cellmesh.journal.store.contract import Item, Store, StoreError

ARCHIVED = keys.archived("")
RUN_FILES = "run-file/"
BY_RUN = (
    "data-key/",
    "attributes/",
    "placed/",
    "undelivered/",
    "log/",
    "rerun/",
    "taker/",
    "traced/",
    RUN_FILES,
)
BY_RUN_IN_ORDER = (*BY_RUN, keys.RUNS, ARCHIVED)
"""Each is followed by a run's id. They leave the store in this order, since the last two lead to the rest."""
_FILES, _FILE_HOLDERS = "file/", "file-holder/"
PREFIXES = (*BY_RUN_IN_ORDER, INDEXES, _FILES, _FILE_HOLDERS)
TOMBSTONE = b"\0cellmesh: deleted\0"
"""The value of a key that is deleted, for as long as the blob store may still have it."""

_ID_LENGTH = 26
_ABOVE = frozenset(prefix[:end] for prefix in PREFIXES for end in range(len(prefix)))


def is_movable(prefix: str) -> bool:
    """Whether this key is, or any key under this prefix."""
    return prefix.startswith(PREFIXES) or prefix in _ABOVE


@lru_cache(8192)
def run_of(prefix: str) -> str | None:
    """Of a movable key or prefix. None if it is of no one run."""
    parts = prefix.split("/")
    if prefix.startswith(BY_RUN_IN_ORDER):  # An admin record has its place under an id after every run's.
        return parts[1] if len(parts[1]) >= _ID_LENGTH else None
    if len(parts[-1]) != _ID_LENGTH:
        return None
    return summaries.backwards(parts[-1]) if prefix.startswith(INDEXES) else parts[-1]


def of_file(held: str) -> tuple[str, str]:
    """The two keys of the file that a key under `RUN_FILES` names."""
    _, run, file = held.split("/")
    return f"{_FILE_HOLDERS}{file}/{run}", _FILES + file


def summary_in(item: Item | None) -> Summary | None:
    """None also for a tombstone, and for one that is damaged."""
    if item is not None:
        with suppress(StoreError):
            return summaries.decode(item.value)
    return None


async def unarchived(hot: Store, runs: Iterable[str]) -> set[str]:
    """Those that are live, or sealed and waiting for the archiver. No key of theirs has moved."""
    ids, found = sorted(runs), set[str]()
    if not ids:
        return found
    items = await get_each(hot, [key for run in ids for key in (keys.summary(run), keys.sealed(run))])
    for run, item, queued in zip(ids, items[::2], items[1::2], strict=True):
        waits = queued is not None and not keys.needs_tidying(queued)
        if (summary := summary_in(item)) is not None and (waits or not summary.status.final):
            found.add(run)
    return found
