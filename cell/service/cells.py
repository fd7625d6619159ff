"""The live cells, and what the ladder makes of them."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

from cellmesh.cell.client.errors import Invalid, NotFound
from cellmesh.cell.client.inspection import CellFit, Explain, ExplainDocument, ListCells, LiveCell, Ruling
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs import inspection
from cellmesh.cell.worker import members
from cellmesh.coordinator.runs import keys
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import Node, Workflow
from cellmesh.executors.machine import Executor
from cellmesh.journal.store.contract import scan
from cellmesh.placement.explain import reasons
from cellmesh.placement.ladder import Candidate, Requirements, choose
from cellmesh.placement.needs import Needs

LISTED_NODES = 20


@handles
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
            code=cell.code,
        )
        for member, cell in sorted(live, key=lambda pair: pair[0].name)
    ]


@handles
async def explain(call: Call, request: Explain) -> list[Ruling]:
    plan = await inspection.plan_of(call, request.run)
    nodes = plan.workflow.by_address.values()
    if (node := next((each for each in nodes if inspection.pointer(each) == request.address), None)) is None:
        raise NotFound("the run has no node at this address: take one from its graph", "address")
    return await _rulings(call, plan.needs, node)


@handles
async def explain_document(call: Call, request: ExplainDocument) -> list[Ruling]:
    workflow = await call.definitions.given(request)
    needs = Needs(workflow, call.storage.trust.levels, published=True)
    return await _rulings(call, needs, _node(workflow, request.node))


async def _rulings(call: Call, needs: Needs, node: Node) -> list[Ruling]:
    trust = call.storage.trust
    live = await members.live(call.storage.store, trust)
    serving = {cell.name: cell for member, cell in live if member.url is not None and not member.draining}
    offers = dict.fromkeys(effect.offer for effect in cast(Executor, node.settings).needs())
    wanted = [needs.step(node, offer).asked_by(call.tenant) for offer in offers] or [needs.coordinator]
    return [_ruling(need, serving, trust.levels) for need in wanted]


def _ruling(need: Requirements, serving: dict[str, Candidate], levels: Sequence[str]) -> Ruling:
    choice = choose(need, serving.values(), levels)
    standings = [
        CellFit(name, choice.excluded.get(name), reasons(need, serving[name], levels))
        for name in (*(cell.name for cell in choice.ranked), *sorted(choice.excluded))
    ]
    return Ruling(need.offer, need, choice.summary(), choice.decided_by, standings)


def _node(workflow: Workflow, name: str) -> Node:
    nodes = {".".join(address): node for address, node in workflow.by_address.items()}
    matches = [name] if name in nodes else [path for path, node in nodes.items() if node.id == name]
    if len(matches) != 1:
        known = ", ".join((matches or [node.id for node in nodes.values()])[:LISTED_NODES])
        raise Invalid(
            f"{workflow.name} has {len(matches) or 'no'} nodes named {quoted(name)}: use one of {known}",
            "node",
        )
    return nodes[matches[0]]
