"""Working through a long scan a batch at a time, so that commits in flight together share a sync."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def batches(things: AsyncIterator[T], size: int) -> AsyncIterator[list[T]]:
    """The last may be empty."""
    batch: list[T] = []
    async for thing in things:
        batch.append(thing)
        if len(batch) == size:
            yield batch
            batch = []
    yield batch


async def each(work: Callable[[T], Awaitable[R]], batch: list[T]) -> list[R]:
    """All at once. A failure is raised only when all have ended."""
    tasks = [asyncio.ensure_future(work(thing)) for thing in batch]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
