"""The client of an embedded cell, which does not wait for ever on a cell that will never come."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from cellmesh.cell.client.client import WAIT_SECONDS
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.views import Run, StepState
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.runtime.host import has_had_others
from cellmesh.cell.runtime.interruptible import Interruptible
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.runs import summaries
from cellmesh.coordinator.runs.backoff import backoff
from cellmesh.journal.store.contract import StoreError
from cellmesh.placement.ladder import choose

FIRST_LOOK_SECONDS = 0.25


class _Lookout:
    """Makes a check at growing intervals, and interrupts a block with its error. Most waits never need it."""

    def __init__(
        self, is_needed: Callable[[], bool], check: Callable[[], Awaitable[None]], block: Interruptible
    ) -> None:
        self._is_needed, self._check, self._block = is_needed, check, block
        self._pauses = backoff(FIRST_LOOK_SECONDS, WAIT_SECONDS)
        self.next: asyncio.Handle | asyncio.Task[None]
        self._pause()

    def _pause(self) -> None:
        self.next = asyncio.get_running_loop().call_later(next(self._pauses), self._wake)

    def _wake(self) -> None:
        if self._is_needed():
            self.next = asyncio.create_task(self._look())
        else:
            self._pause()

    async def _look(self) -> None:
        try:
            await self._check()
        except Exception as error:
            self._block.interrupt(error)
        else:
            self._pause()


class EmbeddedClient(LocalClient):
    def __init__(self, cell: Cell, tenant: str) -> None:
        super().__init__(cell.storage, cell, tenant)
        self._cell = cell

    async def wait(self, run: str, timeout: float | None = None) -> Run:
        """With no `timeout`, raises `Invalid` if the run needs what the mesh's only cell lacks."""
        if timeout is not None:
            return await super().wait(run, timeout)
        with self._cell.unless_failed() as block:
            lookout = _Lookout(partial(self._may_lack, run), partial(self._refuse_lack, run), block)
            try:
                return await super().wait(run)
            finally:
                lookout.next.cancel()

    def _may_lack(self, run: str) -> bool:
        """Reading the steps replays the journal, which a busy run should be spared."""
        session = self._cell.session
        return session is not None and (
            self._cell.owned_run(run) is None or bool(session.dispatcher.waiting()[1])
        )

    async def _refuse_lack(self, run: str) -> None:
        cell = self._cell
        with suppress(StoreError):  # The wait itself outlasts an outage.
            if not await has_had_others(cell.storage, cell.identity.name) and (lack := await self._lack(run)):
                raise Invalid(
                    f"{lack}. The run {run} is kept, and goes on when cellmesh.open is given what it "
                    "needs in skills=, config= or topology="
                )

    async def _lack(self, run: str) -> str | None:
        storage = self._cell.storage
        stored = await summaries.read(storage.store, run)
        if stored is None or stored[0].status.final:
            return None
        choice = choose(stored[0].need, [self._cell.member.candidate(storage.trust)], storage.trust.levels)
        if not choice.ranked:
            return f"the workflow {stored[0].workflow!r} has no coordinator: {choice.summary()}"
        for step in (await self.get(run)).steps:
            if step.state is StepState.UNPLACED:
                return f"{step.node}: {step.why}"
            if step.child is not None and (lack := await self._lack(step.child)):
                return lack
        return None
