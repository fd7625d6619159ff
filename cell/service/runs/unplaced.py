"""Listing the steps that no live cell can run."""

from collections.abc import Sequence

from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.views import Page, Run, Step, StepState
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs import reading, views
from cellmesh.cell.service.runs.listing import MAX_EXAMINED
from cellmesh.cell.worker import members
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.store.contract import Store, scan
from cellmesh.placement.ladder import Candidate, choose


@handles
async def unplaced(call: Call, request: q.ListUnplaced) -> Page:
    """A coordinator marks its run. A run that no cell has taken has nobody to do that."""
    store = call.storage.store
    cells = [cell for _, cell in await members.live(store, call.storage.trust)]
    wanting = await _runs(store, keys.LIVE) | await _runs(store, keys.MAIL)
    suspects = (wanting - await _runs(store, keys.OWNERS)) | await _runs(store, summaries.UNPLACED)
    ids = sorted((run for run in suspects if request.cursor is None or run < request.cursor), reverse=True)
    found: list[Run] = []
    for at, run in enumerate(ids):
        if at == MAX_EXAMINED or len(found) == request.limit:
            return Page(found, ids[at - 1])
        read = await summaries.read(store, run)
        if read and call.sees(read[0]) and (view := await _view(call, read[0], cells)):
            found.append(view)
    return Page(found, None)


async def _runs(store: Store, prefix: str) -> set[str]:
    return {item.key.split("/")[1] async for item in scan(store, prefix)}


async def _view(call: Call, run: Summary, cells: Sequence[Candidate]) -> Run | None:
    if run.status.final or run.hold:
        return None
    if not (choice := choose(run.need, cells, call.storage.trust.levels)).ranked:
        why = f"no live cell may coordinate the run: {choice.summary()}"
        whole = Step(node="(run)", path=(), attempt=0, state=StepState.UNPLACED, why=why)
        return replace(await views.run_view(call, run), steps=(whole,))
    if not run.unplaced and all(any(cell.has(offer) for cell in cells) for offer in run.offers):
        return None
    view = await reading.whole(call, run)
    steps = tuple(step for step in view.steps if step.state is StepState.UNPLACED)
    return replace(view, steps=steps) if steps or (view.withheld and run.unplaced) else None
