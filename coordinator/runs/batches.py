"""Working through a long scan a batch at a time, so that commits in flight together share a sync."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from cellmesh.journal.store.contract import (
    Condition,
    Item,
    Page,
    Store,
    StoreError,
    Unavailable,
    Write,
)

COMMIT_OPERATIONS = 48
"""Of a commit that changes share. The wider one is, the fewer others fit in its transaction of etcd."""
COMMITS_AT_ONCE = 32
"""Enough to outpace a cell's own runs, whose commits wait in the same queue."""
SPARE_OPERATIONS = 2
"""For a store that adds conditions or reads of its own."""
PREFIXES_PER_READ = 128 - SPARE_OPERATIONS
READS_AT_ONCE = 4
TURN_SECONDS, LONGEST_TURN_SECONDS = 0.00025, 0.025

T = TypeVar("T")
R = TypeVar("R")

_turns: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()
_pace = ContextVar("pace", default=(0.0, 1.0))
"""The least seconds between turns, and the length of a turn against the time between them."""


class Change(NamedTuple):
    """What one commit would be given."""

    writes: Sequence[Write]
    conditions: Sequence[Condition] = ()


async def batches(things: AsyncIterator[T], size: int) -> AsyncIterator[list[T]]:
    """The last may be empty."""
    batch: list[T] = []
    async for thing in things:
        batch.append(thing)
        if len(batch) == size:
            yield batch
            batch = []
    yield batch


def chunks(things: Sequence[T], size: int) -> list[Sequence[T]]:
    return [things[first : first + size] for first in range(0, len(things), size)]


async def paced(things: Iterable[T]) -> AsyncIterator[T]:
    """For work that holds the loop. All such work takes short turns, one at a time, between other tasks.

    On a busy loop a turn is as long as those tasks took, or the work would fall behind them.
    """
    queue = _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock())
    until = time.monotonic() + TURN_SECONDS
    for thing in things:
        yield thing
        if time.monotonic() > until:
            rest, ratio = _pace.get()
            async with queue:  # Else each would take the turns of the others for a busy loop.
                paused = time.monotonic()
                await asyncio.sleep(rest)
            now = time.monotonic()
            until = now + min(max(ratio * (now - paused), TURN_SECONDS), LONGEST_TURN_SECONDS)


@contextmanager
def gently() -> Iterator[None]:
    """For work with no backlog. What is `paced` in it takes a quarter of the loop, even an idle one."""
    token = _pace.set((0.003, 1 / 3))
    try:
        yield
    finally:
        _pace.reset(token)


async def each(work: Callable[[T], Awaitable[R]], batch: Sequence[T]) -> list[R]:
    """All at once. A failure is raised only when all have ended."""
    tasks = [asyncio.ensure_future(work(thing)) for thing in batch]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


async def limited(work: Callable[[T], Awaitable[R]], things: Iterable[T], at_once: int) -> list[R]:
    """As `each`, but only so many at a time."""
    pending, results = list(enumerate(things))[::-1], dict[int, R]()

    async def work_through(_: object) -> None:
        while pending:
            number, thing = pending.pop()
            results[number] = await work(thing)

    await each(work_through, [None] * min(at_once, len(pending)))
    return [results[number] for number in range(len(results))]


async def isolating(
    work: Callable[[Sequence[T]], Awaitable[object]],
    batch: Sequence[T],
    give_up: Callable[[T, Exception], None],
) -> None:
    """For work that is safe to repeat. A damaged record stops only itself; a store that is away stops all."""
    try:
        if batch:
            await work(batch)
    except Unavailable:
        raise
    except (StoreError, ValueError) as error:
        if len(batch) == 1:
            give_up(batch[0], error)
            return
        for half in chunks(batch, (len(batch) + 1) // 2):
            await isolating(work, half, give_up)


async def range_each(store: Store, prefixes: Sequence[str], limit: int = 1) -> list[Page]:
    """What `ranges` gives, with several round trips at once, and so in no order of time."""
    reads = chunks(prefixes, PREFIXES_PER_READ)
    parts = await limited(lambda some: store.ranges(some, limit=limit), reads, READS_AT_ONCE)
    return [page for pages in parts for page in pages]


async def get_each(store: Store, keys: Sequence[str]) -> list[Item | None]:
    """What `get` gives for each, in few round trips."""
    pages = zip(keys, await range_each(store, keys), strict=True)
    return [page.items[0] if page.items and page.items[0].key == key else None for key, page in pages]


async def commit_each(store: Store, changes: Sequence[Change], *common: Condition) -> list[int | None]:
    """What a commit of each would give, with the `common` conditions. Small changes share a commit.

    No change may touch a key that another writes.
    """
    groups: list[list[Change]] = []
    room = 0
    for change in changes:
        if (size := len(change.writes) + len(change.conditions)) > room or not groups:
            groups.append([])
            room = COMMIT_OPERATIONS - len(common)
        groups[-1].append(change)
        room -= size

    async def commit(group: list[Change]) -> list[int | None]:
        writes = [write for change in group for write in change.writes]
        conditions = [condition for change in group for condition in change.conditions]
        if (revision := await store.commit(writes, [*conditions, *common])) or len(group) == 1:
            return [revision] * len(group)
        return await each(lambda one: store.commit(one.writes, [*one.conditions, *common]), group)

    return [revision for group in await limited(commit, groups, COMMITS_AT_ONCE) for revision in group]
