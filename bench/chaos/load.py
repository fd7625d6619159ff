"""Starting runs at a steady rate over HTTP, as a caller would: with a key, and at any cell that answers."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from bench.chaos.evidence import Evidence, Order
from cellmesh.cell.client.client import Client
from cellmesh.cell.client.errors import ClientError, Overloaded
from cellmesh.dsl.values import Json
from cellmesh.journal.store.contract import StoreError, Unavailable

OUTPUTS: dict[str, Callable[[int], Json]] = {
    "relay": lambda n: n + 111,
    "fan_out": lambda n: [n + 1, n + 2, n + 3, n + 4],
    "nap": lambda n: n + 22,
    "letter": lambda n: n + 3,
    "parent": lambda n: n + 1111,
}
"""By workflow, what the input `n` must give."""
REPEAT_EVERY = 7
"""One start in so many is sent again after it was acknowledged, to another cell."""
LETTER_SECONDS = 3
"""By then its reader is parked."""
PATIENCE_SECONDS = 90
"""Less than the window of a start key, after which a repeat would rightly start another run."""

T = TypeVar("T")


async def publish(client: Client) -> None:
    for name in OUTPUTS:
        await client.publish(Path(__file__).with_name("workflows") / f"{name}.yaml")


class Load:
    def __init__(self, cells: Sequence[Client], evidence: Evidence) -> None:
        self._cells, self._evidence = cells, evidence

    async def offer(self, rate: float, until: asyncio.Event) -> None:
        """It does not slow down when the mesh does."""
        zero = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for n in itertools.count():
                await asyncio.sleep(zero + n / rate - time.monotonic())
                if until.is_set():
                    return
                group.create_task(self._order(n))

    async def _order(self, n: int) -> None:
        workflow, key = list(OUTPUTS)[n % len(OUTPUTS)], f"order-{n}"

        async def start(first: int) -> str:
            return (await self._anywhere(first, lambda cell: cell.start(workflow, {"n": n}, key=key))).id

        try:
            run = await start(n)
            self._evidence.orders.append(Order(key, run, OUTPUTS[workflow](n)))
            if n % REPEAT_EVERY == 0 and (again := await start(n + 1)) != run:
                self._evidence.orders.append(Order(key, again, OUTPUTS[workflow](n)))
            if workflow == "letter":
                await asyncio.sleep(LETTER_SECONDS)
                await self._anywhere(n + 1, lambda cell: cell.send(f"reader-{n}", {"n": n}, id=key))
        except (ClientError, StoreError) as error:
            self._evidence.mishaps.append(f"{key} was refused: {type(error).__name__}: {error}")

    async def _anywhere(self, turn: int, call: Callable[[Client], Awaitable[T]]) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return await call(self._cells[turn % len(self._cells)])
            except (Unavailable, Overloaded):
                if time.monotonic() > deadline:
                    raise
            turn += 1
            await asyncio.sleep(0.2)
