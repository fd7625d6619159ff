"""The client of a temporary mesh, which also moves its clock."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from cellmesh.blocking import BlockingClient, add_blocking
from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import Conflict, Invalid
from cellmesh.cell.client.methods import method
from cellmesh.cell.client.operations import A, Request, Stream
from cellmesh.cell.client.views import Event, Run
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.runtime.timekeeper import LAST_TIME, Timekeeper
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.runs import summaries
from cellmesh.dsl.durations import parse_duration

T = TypeVar("T")

MAX_NAMED = 10
"""Waiting steps that an error names."""
_ANSWERS = (q.Vote, q.GetBallot, q.Signal, q.Resolve)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def instant(given: datetime | str, field: str) -> int:
    """In milliseconds since 1970. Raises `Invalid`."""
    try:
        moment = datetime.fromisoformat(given) if isinstance(given, str) else given
    except ValueError:
        moment = None
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise Invalid(
            f"{field} must be a time with its zone, such as 2030-01-31T09:00Z, not {given!r}", field
        )
    if not 0 <= (time := (moment - _EPOCH) // _MILLISECOND) <= LAST_TIME:
        raise Invalid(f"{field} must be in the years 1970 to 9998, not {given!r}", field)
    return time


class ClockMethods:
    """What `Mesh` and `BlockingMesh` add to the client."""

    _cell: Cell
    _timekeeper: Timekeeper

    @method
    async def now(self) -> datetime:
        """Get the time on the mesh's clock."""
        return _EPOCH + self._cell.storage.clock.now() * _MILLISECOND

    @method
    async def settle(self) -> None:
        """Wait until every run has ended or waits, and leave the clock where it is."""
        await self._timekeeper.advance(0)

    @method
    async def advance(self, time: timedelta | datetime | str) -> None:
        """Move the clock by a length of `time`, such as "30d", or to a moment, and settle.

        All that falls due on the way happens at its own time. Raises `Invalid`.
        """
        now = self._cell.storage.clock.now()
        if isinstance(time, timedelta):
            to = now + time // _MILLISECOND
        elif isinstance(time, datetime) or (isinstance(time, str) and time[4:5] == "-"):
            to = instant(time, "time")
        else:
            try:
                to = now + parse_duration(time)
            except ValueError as error:
                raise Invalid(f"time: {error}", "time") from None
        if to < now:
            raise Invalid(f"the clock cannot go back: it stands at {_EPOCH + now * _MILLISECOND}", "time")
        await self._timekeeper.advance(to)

    @method
    async def stop_cell(self) -> None:
        """Settle, and begin an outage. Calls are still accepted and the clock moves, but no run goes on."""
        await self._timekeeper.stop_cell()

    @method
    async def start_cell(self) -> None:
        """End an outage: the cell takes its runs from the store again, and settles."""
        await self._timekeeper.start_cell()


class Mesh(ClockMethods, LocalClient):
    """What `async with` gives. The clock moves in `advance`, and jumps while `wait` or `follow` is idle."""

    def __init__(self, cell: Cell, tenant: str, timekeeper: Timekeeper) -> None:
        super().__init__(cell.storage, cell, tenant)
        self._cell, self._timekeeper = cell, timekeeper

    async def call(self, request: Request[A]) -> A:
        """As `Client.call`, but a `request` that answers a step waits for the run to get there."""
        try:
            return await super().call(request)
        except Conflict:
            if type(request) not in _ANSWERS:
                raise
        await self.settle()
        return await super().call(request)

    async def wait(self, run: str, timeout: float | None = None) -> Run:
        """Get a `run` once it has ended. Raises `Invalid` if it is stuck, unless it has a `timeout`."""
        if timeout == 0:
            return await super().wait(run, timeout)
        return await self._skipping(super().wait(run, timeout), run, lambda: False, patient=bool(timeout))

    async def follow(self, run: str, *, after: int = -1, replies: bool = False) -> Stream[Event]:
        """As `Client.follow` for a `run`, `after` a `seq`, with any `replies`.

        The clock jumps once every entry has been read.
        """

        def has_news() -> bool:
            owned = self._cell.owned_run(run)
            return owned is not None and owned.driver is not None and owned.driver.appender.chain.seq > after

        async with aclosing(super().follow(run, after=after, replies=replies)) as events:
            while event := await self._skipping(anext(events, None), run, has_news, patient=False):
                after = after if event.entry is None else event.entry.seq
                yield event

    async def _skipping(self, work: Awaitable[T], run: str, has_news: Callable[[], bool], patient: bool) -> T:
        async def reached() -> bool:
            found = await summaries.read(self._cell.storage.store, run)
            return found is None or found[0].status.final or has_news()

        async def skip() -> None:
            while not await self._timekeeper.skip_until(reached):
                if not patient:
                    raise Invalid(await self._why_stuck(run))
                await asyncio.sleep(0.02)

        working, skipping = asyncio.ensure_future(work), asyncio.create_task(skip())
        both: list[asyncio.Future[Any]] = [working, skipping]
        try:
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                skipping.result()
            return await working
        finally:
            for task in both:
                task.cancel()
            await asyncio.gather(*both, return_exceptions=True)

    async def _why_stuck(self, run: str) -> str:
        if self._timekeeper.stopped:
            return f"the run {run} cannot go on while the cell is stopped: call `start_cell`"
        found = await self.get(run)
        waits = [found.error] if found.error else await self._waits(found, "")
        return (
            f"the run {run} is {found.status}, and no jump of the clock would end it: "
            f"{'; '.join(waits[:MAX_NAMED])}. Answer it first, or call `settle` and `get` in place of `wait`"
        )

    async def _waits(self, run: Run, prefix: str) -> list[str]:
        found: list[str] = []
        for step in run.steps[:MAX_NAMED]:
            inner = step.child and await summaries.read(self._cell.storage.store, step.child)
            name = prefix + step.node
            found += (
                await self._waits(await self.get(inner[0].id), f"{name}/")
                if inner
                else [f"{name}: {step.why}"]
            )
        return found


class BlockingMesh(ClockMethods, BlockingClient):
    """What `with` gives: the methods of `Mesh`, each of which blocks."""


add_blocking(BlockingMesh, ClockMethods)
