"""The live cells, and what the ladder makes of them."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

from cellmesh.cell.service import inspection
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.wire import operations as ops
from cellmesh.cell.wire.errors import NotFound
from cellmesh.cell.wire.inspection import Explain, ListCells, LiveCell, Ruling, Standing
from cellmesh.cell.worker import members
from cellmesh.coordinator.driver import keys
from cellmesh.executors.machine import Executor
from cellmesh.journal.store.contract import scan
from cellmesh.placement.explain import reasons
from cellmesh.placement.ladder import Candidate, Requirements, choose


@handles(ops.CELLS)
async def cells(call: Call, request: ListCells) -> list[LiveCell]:
    store = call.storage.store
    live = await members.live(store, call.storage.trust)
    owned = Counter([int(item.value) async for item in scan(store, keys.OWNERS)])
    return [
        LiveCell(
            name=cell.name,
            url=member.url,
            draining=member.draining,
            lease=str(member.lease),
            runs=owned[member.lease],
            busy=cell.busy,
            slots=cell.slots,
            topology=cell.topology,
            clearance=cell.clearance,
            gpu=cell.gpu,
            cost=cell.cost,
            models=sorted(cell.models),
            data=sorted(cell.data),
            offers=sorted(cell.offers),
        )
        for member, cell in sorted(live, key=lambda pair: pair[0].name)
    ]


@handles(ops.EXPLAIN)
async def explain(call: Call, request: Explain) -> list[Ruling]:
    plan, trust = await inspection.plan_of(call, request.run), call.storage.trust
    nodes = plan.workflow.by_address.values()
    if (node := next((each for each in nodes if inspection.pointer(each) == request.address), None)) is None:
        raise NotFound("the run has no node at this address: take one from its graph", "address")
    live = await members.live(call.storage.store, trust)
    serving = {cell.name: cell for member, cell in live if member.url is not None and not member.draining}
    offers = dict.fromkeys(effect.offer for effect in cast(Executor, node.settings).needs())
    needs = [plan.needs.step(node, offer) for offer in offers] or [plan.needs.coordinator]
    return [_ruling(need, serving, trust.levels) for need in needs]


def _ruling(need: Requirements, serving: dict[str, Candidate], levels: Sequence[str]) -> Ruling:
    choice = choose(need, serving.values(), levels)
    standings = [
        Standing(name, choice.excluded.get(name), reasons(need, serving[name], levels))
        for name in (*(cell.name for cell in choice.ranked), *sorted(choice.excluded))
    ]
    return Ruling(need.offer, choice.summary(), choice.decided_by, standings)
