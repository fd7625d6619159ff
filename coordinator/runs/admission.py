"""Admitting runs from their queues. Any cell may do it, and a condition on the slots settles a race."""

import asyncio
import logging
from contextlib import aclosing
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.runs import admission_queues, keys, mail, summaries
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.dsl.model import MAX_CONCURRENCY
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import (
    Delete,
    Item,
    Modified,
    Put,
    Store,
    StoreError,
    Untouched,
    Write,
)

QUEUES_AT_ONCE = 64
ADMITTED_IN_A_ROW = 50
"""Then the other queues have their turn."""
MAX_COUNTED = 1000

log = logging.getLogger("cellmesh")


class Standing(Struct, frozen=True):
    """Of a run that waits in a queue."""

    queue: admission_queues.Queue
    holders: list[str]
    ahead: int | None
    """None past `MAX_COUNTED`."""


async def keep_admitting(store: Store) -> None:
    async with aclosing(store.watch(admission_queues.CHANGED)) as watch:
        async for changes in watch:
            marks = [item for item in changes.items.values() if item is not None]
            for first in range(0, len(marks), QUEUES_AT_ONCE):
                await asyncio.gather(
                    *(_admit_from(store, mark) for mark in marks[first : first + QUEUES_AT_ONCE])
                )


async def _admit_from(store: Store, mark: Item) -> None:
    """The mark is deleted last, so that a cell which dies here leaves it for another."""
    name = mark.key.removeprefix(admission_queues.CHANGED)
    try:
        then: Write = Put(mark.key, b"")
        for _ in range(ADMITTED_IN_A_ROW):
            if not await retrying(partial(admit_next, store, name)):
                then = Delete(mark.key)
                break
        await retrying(lambda: store.commit([then], [Modified(mark.key, mark.modified)]))
    except StoreError as error:
        log.error("the queue %s is stuck: %s", name, error)


async def admit_next(store: Store, name: str) -> bool:
    """False if the queue is empty or full. True if it has moved, by this call or by another."""
    if not (heads := (await store.range(admission_queues.waiting(name), limit=1)).items):
        return False
    place, run = heads[0].key, admission_queues.run_of(heads[0].key)
    found = await summaries.read(store, run)
    if found is None or found[0].place != place:
        await store.commit([Delete(place)], [Modified(keys.summary(run), found[1] if found else 0)])
        return True
    summary, revision = found
    position = _position(summary, place)
    limit = summary.queues[position].limit
    held = await store.range(admission_queues.slots(name), limit=limit)
    if len(held.items) >= limit:
        return False
    if later := summary.queues[position + 1 :]:
        writes = summaries.writes(summary, replace(summary, place=admission_queues.place(later[0], run)))
    else:
        writes = await _admitted(store, summary)
    await store.commit(
        [*writes, Put(admission_queues.slots(name) + run, b"")],
        [Modified(keys.summary(run), revision), Untouched(admission_queues.slots(name), held.revision)],
    )
    return True


async def release_if_cancelled(storage: Storage, run: str) -> None:
    """A cancelled run needs no slot: its coordinator reads the cancel before any step begins."""
    mail_items, _ = await mail.read(storage, run)
    if any(mail_item.record is not None and mail_item.record.kind is Kind.CANCEL for mail_item in mail_items):
        store = storage.store
        while (found := await summaries.read(store, run)) and found[0].place is not None:
            await store.commit(await _admitted(store, found[0]), [Modified(keys.summary(run), found[1])])


async def standing(store: Store, summary: Summary, place: str) -> Standing:
    queue = summary.queues[_position(summary, place)]
    holders = await store.range(admission_queues.slots(queue.name), limit=MAX_CONCURRENCY)
    front = await store.range(admission_queues.waiting(queue.name), limit=MAX_COUNTED + 1)
    ahead = sum(item.key < place for item in front.items)
    return Standing(
        queue,
        [admission_queues.run_of(item.key) for item in holders.items],
        ahead if ahead <= MAX_COUNTED else None,
    )


async def is_busy(store: Store, name: str) -> bool:
    """Read in the direction in which runs move, so that none is missed between the two."""
    for prefix in (admission_queues.waiting(name), admission_queues.slots(name)):
        if (await store.range(prefix, limit=1)).items:
            return True
    return False


def _position(summary: Summary, place: str) -> int:
    return [queue.name for queue in summary.queues].index(admission_queues.name_of(place))


async def _admitted(store: Store, summary: Summary) -> list[Write]:
    """From here on it is like any run that waits for a cell."""
    run = summary.id
    free = replace(summary, place=None, status=summary.status if summary.hold else Status.RUNNING)
    writes = [*summaries.writes(summary, free), Put(keys.live(run), b"")]
    for item in (await store.range(admission_queues.queued_start(run))).items:
        name = item.key.removeprefix(admission_queues.queued_start(run))
        writes += [Delete(item.key), Put(keys.mailbox(run) + name, item.value)]
    return writes
