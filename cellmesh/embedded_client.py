"""The client of an embedded cell, which does not wait for ever on a cell that will never come."""

import asyncio
from contextlib import suppress

from msgspec import Struct

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.views import Run, StepState
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.runtime.host import has_had_others
from cellmesh.cell.runtime.interruptible import Interruptible
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.runs import summaries
from cellmesh.journal.store.contract import StoreError
from cellmesh.placement.ladder import choose

ROUND_SECONDS = 0.2
MOST_ROUNDS = 100
"""Between two checks of one run."""


class _Wait(Struct, eq=False):
    """Its run is checked at growing intervals. Most waits end before the first."""

    run: str
    block: Interruptible
    rounds: int = 0
    due: int = 2
    check: asyncio.Task[None] | None = None


class EmbeddedClient(LocalClient):
    def __init__(self, cell: Cell, tenant: str) -> None:
        super().__init__(cell.storage, cell, tenant)
        self._cell = cell
        self._waits: set[_Wait] = set()
        self._next_round: list[asyncio.TimerHandle] = []
        """It has one while there are waits, and is shared with the copies of this client."""

    async def wait(self, run: str, timeout: float | None = None) -> Run:
        """With no `timeout`, raises `Invalid` if the run needs what the mesh's only cell lacks."""
        if timeout is not None:
            return await super().wait(run, timeout)
        with self._cell.unless_failed() as block:
            if not self._waits:
                self._await_round()
            self._waits.add(wait := _Wait(run, block))
            try:
                return await super().wait(run)
            finally:
                self._waits.remove(wait)
                if wait.check is not None:
                    wait.check.cancel()
                if not self._waits:
                    self._next_round.pop().cancel()

    def _await_round(self) -> None:
        self._next_round[:] = [asyncio.get_running_loop().call_later(ROUND_SECONDS, self._make_round)]

    def _make_round(self) -> None:
        self._await_round()
        for wait in self._waits:
            wait.rounds += 1
            if wait.rounds >= wait.due and (wait.check is None or wait.check.done()):
                wait.due = wait.rounds + min(wait.rounds, MOST_ROUNDS)
                if self._may_lack(wait.run):
                    wait.check = asyncio.create_task(self._check(wait))

    async def _check(self, wait: _Wait) -> None:
        try:
            await self._refuse_lack(wait.run)
        except Exception as error:
            wait.block.interrupt(error)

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
