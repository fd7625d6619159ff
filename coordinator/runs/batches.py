"""Working through a long scan a batch at a time, so that commits in flight together share a sync."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from cellmesh.journal.store.contract import (
    MAX_COMMIT_OPERATIONS,
    Condition,
    Item,
    Store,
    StoreError,
    Unavailable,
    Write,
)

COMMITS_AT_ONCE = 4
"""Full ones. The commits of live runs wait behind them."""

SPARE_OPERATIONS = 2
"""For a store that adds conditions of its own."""

T = TypeVar("T")
R = TypeVar("R")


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


async def paced(things: Iterable[T], size: int) -> AsyncIterator[T]:
    """Other tasks run after every so many, so that a batch does not hold the loop."""
    for number, thing in enumerate(things, 1):
        yield thing
        if number % size == 0:
            await asyncio.sleep(0)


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


async def get_each(store: Store, keys: Sequence[str]) -> list[Item | None]:
    """What `get` gives for each, in few round trips."""
    pages = zip(keys, await store.ranges(keys), strict=True)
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
            room = MAX_COMMIT_OPERATIONS - SPARE_OPERATIONS - len(common)
        groups[-1].append(change)
        room -= size

    async def commit(group: list[Change]) -> list[int | None]:
        writes = [write for change in group for write in change.writes]
        conditions = [condition for change in group for condition in change.conditions]
        if (revision := await store.commit(writes, [*conditions, *common])) or len(group) == 1:
            return [revision] * len(group)
        return await each(lambda one: store.commit(one.writes, [*one.conditions, *common]), group)

    return [revision for group in await limited(commit, groups, COMMITS_AT_ONCE) for revision in group]
