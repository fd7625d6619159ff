"""Starting runs at a steady rate over HTTPS, as a caller would: with a key, and at any cell that answers."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from bench.chaos.evidence import Observed, Order
from cellmesh.cell.client.client import Client
from cellmesh.cell.client.errors import Conflict, Overloaded
from cellmesh.dsl.values import Json
from cellmesh.journal.store.contract import Unavailable

OUTPUTS: dict[str, Callable[[int], Json]] = {
    "relay": lambda n: n + 111,
    "fan_out": lambda n: [n + 1, n + 2, n + 3, n + 4],
    "nap": lambda n: n + 22,
    "letter": lambda n: n + 3,
    "parent": lambda n: n + 1111,
    "cargo": lambda n: n + 3,
    "sign_off": lambda n: n + 5,
}
"""By workflow, what the input `n` must give."""
REPEAT_EVERY = 8
"""One start in so many is sent again after it was acknowledged, to another cell."""
ANSWER_SECONDS = 3
"""By then a run that waits for a message or a vote is parked."""
PATIENCE_SECONDS = 90
"""Less than a start key's window by any cell's clock, after which a repeat rightly starts another run."""
CALL_SECONDS = 5
CALLS_AT_ONCE = 12
MAX_UNACKNOWLEDGED = 24
MAX_UNDER_WAY = 150
"""Without these bounds, the retries after an outage would keep a small machine from ever catching up."""
CLERK = "clerk"

T = TypeVar("T")


async def set_up(client: Client) -> None:
    for name in OUTPUTS:
        await client.publish(Path(__file__).with_name("workflows") / f"{name}.yaml")
    await client.save_person(CLERK)


class Load:
    def __init__(self, cells: Sequence[Client], observed: Observed) -> None:
        self._cells, self._observed = cells, observed
        self._calls, self._unacknowledged = asyncio.Semaphore(CALLS_AT_ONCE), 0

    async def offer(self, rate: float, until: asyncio.Event) -> None:
        """A start is left out while the mesh is far behind."""
        zero, numbers = time.monotonic(), itertools.count()
        async with asyncio.TaskGroup() as group:
            for tick in itertools.count():
                await asyncio.sleep(zero + tick / rate - time.monotonic())
                if until.is_set():
                    return
                under_way = sum(order.status is None for order in self._observed.orders)
                if self._unacknowledged < MAX_UNACKNOWLEDGED and under_way < MAX_UNDER_WAY:
                    group.create_task(self._order(next(numbers)))

    async def _order(self, n: int) -> None:
        workflow, key = list(OUTPUTS)[n % len(OUTPUTS)], f"order-{n}"

        async def start(first: int) -> str:
            return (await self._anywhere(first, lambda cell: cell.start(workflow, {"n": n}, key=key))).id

        try:
            run = await start(n)
            self._observed.orders.append(order := Order(key, run, OUTPUTS[workflow](n)))
            if n % REPEAT_EVERY == 0 and (again := await start(n + 1)) != run:
                self._observed.orders.append(Order(key, again, OUTPUTS[workflow](n)))
            if workflow == "letter":
                await asyncio.sleep(ANSWER_SECONDS)
                await self._anywhere(n + 1, lambda cell: cell.send(f"reader-{n}", {"n": n}, id=key))
            elif workflow == "sign_off":
                await self._approve(order, n)
        except Exception as error:
            self._observed.mishaps.append(f"{key} was refused: {type(error).__name__}: {error}")

    async def _approve(self, order: Order, n: int) -> None:
        """A conflict says that the vote is early, or that an earlier try has counted."""
        while order.status is None:
            await asyncio.sleep(ANSWER_SECONDS)
            with suppress(Conflict):
                await self._anywhere(n + 1, lambda cell: cell.approve(order.run, CLERK, answers={"n": n}))
                return

    async def _anywhere(self, turn: int, call: Callable[[Client], Awaitable[T]]) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        self._unacknowledged += 1
        try:
            while True:
                try:
                    async with self._calls, asyncio.timeout(CALL_SECONDS):
                        return await call(self._cells[turn % len(self._cells)])
                except (Unavailable, Overloaded, TimeoutError):
                    if time.monotonic() > deadline:
                        raise
                turn += 1
                await asyncio.sleep(0.5)
        finally:
            self._unacknowledged -= 1
