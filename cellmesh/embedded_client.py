"""The client of an embedded cell, which does not wait for ever on a cell that will never come."""

import asyncio
from contextlib import suppress

from cellmesh.cell.client.client import WAIT_SECONDS
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.views import Run, StepState
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.runtime.host import has_had_others
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.runs import summaries
from cellmesh.coordinator.runs.backoff import backoff
from cellmesh.journal.store.contract import StoreError
from cellmesh.placement.ladder import choose

FIRST_LOOK_SECONDS = 0.25


class EmbeddedClient(LocalClient):
    def __init__(self, cell: Cell, tenant: str) -> None:
        super().__init__(cell.storage, cell, tenant)
        self._cell = cell

    async def wait(self, run: str, timeout: float | None = None) -> Run:
        """With no `timeout`, raises `Invalid` if the run needs what the mesh's only cell lacks."""
        if timeout is not None:
            return await super().wait(run, timeout)
        waiting, pauses = asyncio.ensure_future(super().wait(run)), backoff(FIRST_LOOK_SECONDS, WAIT_SECONDS)
        try:
            while not (await asyncio.wait([waiting], timeout=next(pauses)))[0]:
                if lack := await self._lack_for_good(run):
                    raise Invalid(
                        f"{lack}. The run {run} is kept, and goes on when cellmesh.open is given what it "
                        "needs in skills=, config= or topology="
                    )
            return waiting.result()
        finally:
            waiting.cancel()

    async def _lack_for_good(self, run: str) -> str | None:
        cell = self._cell
        # Reading the steps replays the journal, which a busy run should be spared.
        if cell.session is None or (
            cell.owned_run(run) is not None and not cell.session.dispatcher.waiting()[1]
        ):
            return None
        with suppress(StoreError):  # The wait itself outlasts an outage.
            if not await has_had_others(cell.storage, cell.identity.name):
                return await self._lack(run)
        return None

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
