"""A stream that several tasks feed."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Put: TypeAlias = Callable[[Sequence[T]], Awaitable[None]]
"""Waits while the reader is behind."""


async def produced(work: Callable[[Put[T]], Awaitable[None]]) -> AsyncGenerator[T, None]:
    """What `work` puts, and then its first error. It runs in a task, so it may use a task group."""
    queue: asyncio.Queue[Sequence[T] | None] = asyncio.Queue(4)
    failures: list[BaseException] = []

    async def produce() -> None:
        try:
            await work(queue.put)
        except* Exception as errors:
            failures.append(errors)
        await queue.put(None)

    producer = asyncio.create_task(produce())
    try:
        while (values := await queue.get()) is not None:
            for value in values:
                yield value
    finally:
        producer.cancel()
        await asyncio.wait([producer])
    for error in failures:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error
