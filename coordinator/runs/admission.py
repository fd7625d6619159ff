"""Letting runs out of their lines. Any cell may, and a condition on the slots settles a race."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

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

LINES_AT_ONCE = 64
ADMITTED_IN_A_ROW = 50
"""Then the other lines have their turn."""
MAX_COUNTED = 1000

log = logging.getLogger("cellmesh")


@dataclass(frozen=True, slots=True)
class Standing:
    """Of a run that waits in a line."""

    line: admission_queues.Line
    holders: list[str]
    ahead: int | None
    """None past `MAX_COUNTED`."""


async def keep_admitting(store: Store) -> None:
    async with aclosing(store.watch(admission_queues.STIRRED)) as watch:
        async for changes in watch:
            stirs = [item for item in changes.items.values() if item is not None]
            for first in range(0, len(stirs), LINES_AT_ONCE):
                await asyncio.gather(*(_answer(store, stir) for stir in stirs[first : first + LINES_AT_ONCE]))


async def _answer(store: Store, stir: Item) -> None:
    """The stir goes last, so that a cell which dies here leaves it for another."""
    name = stir.key.removeprefix(admission_queues.STIRRED)
    try:
        then: Write = Put(stir.key, b"")
        for _ in range(ADMITTED_IN_A_ROW):
            if not await retrying(partial(admit_next, store, name)):
                then = Delete(stir.key)
                break
        await retrying(lambda: store.commit([then], [Modified(stir.key, stir.modified)]))
    except StoreError as error:
        log.error("the line %s is stuck: %s", name, error)


async def admit_next(store: Store, name: str) -> bool:
    """False if the line is empty or full. True if it has moved, by this call or by another."""
    if not (heads := (await store.range(admission_queues.waiting(name), limit=1)).items):
        return False
    place, run = heads[0].key, admission_queues.run_of(heads[0].key)
    found = await summaries.read(store, run)
    if found is None or found[0].place != place:
        await store.commit([Delete(place)], [Modified(keys.summary(run), found[1] if found else 0)])
        return True
    summary, revision = found
    position = _position(summary, place)
    limit = summary.lines[position].limit
    held = await store.range(admission_queues.slots(name), limit=limit)
    if len(held.items) >= limit:
        return False
    if later := summary.lines[position + 1 :]:
        writes = summaries.writes(summary, replace(summary, place=admission_queues.place(later[0], run)))
    else:
        writes = await _letting_go(store, summary)
    await store.commit(
        [*writes, Put(admission_queues.slots(name) + run, b"")],
        [Modified(keys.summary(run), revision), Untouched(admission_queues.slots(name), held.revision)],
    )
    return True


async def release_if_cancelled(storage: Storage, run: str) -> None:
    """A cancelled run needs no slot: its coordinator reads the cancel before it places any step."""
    mail_items, _ = await mail.read(storage, run)
    if any(mail_item.record is not None and mail_item.record.kind is Kind.CANCEL for mail_item in mail_items):
        store = storage.store
        while (found := await summaries.read(store, run)) and found[0].place is not None:
            await store.commit(await _letting_go(store, found[0]), [Modified(keys.summary(run), found[1])])


async def standing(store: Store, summary: Summary, place: str) -> Standing:
    line = summary.lines[_position(summary, place)]
    holders = await store.range(admission_queues.slots(line.name), limit=MAX_CONCURRENCY)
    front = await store.range(admission_queues.waiting(line.name), limit=MAX_COUNTED + 1)
    ahead = sum(item.key < place for item in front.items)
    return Standing(
        line,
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
    return [line.name for line in summary.lines].index(admission_queues.name_of(place))


async def _letting_go(store: Store, summary: Summary) -> list[Write]:
    """From here on it is like any run that waits for a cell."""
    run = summary.id
    free = replace(summary, place=None, status=summary.status if summary.hold else Status.RUNNING)
    writes = [*summaries.writes(summary, free), Put(keys.live(run), b"")]
    for item in (await store.range(admission_queues.shelf(run))).items:
        name = item.key.removeprefix(admission_queues.shelf(run))
        writes += [Delete(item.key), Put(keys.mailbox(run) + name, item.value)]
    return writes
