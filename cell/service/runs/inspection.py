"""Looking into a run, at its graph, its payloads and whether it verifies, or into a published workflow."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from cellmesh.cell.client.errors import Overloaded
from cellmesh.cell.client.inspection import (
    GetGraph,
    GetPayloads,
    GraphEdge,
    GraphNode,
    Payload,
    RunGraph,
    Verification,
    Verify,
)
from cellmesh.cell.client.requests import Export
from cellmesh.cell.client.views import Definition
from cellmesh.cell.client.workflows import GetWorkflowGraph, ListVersions
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs import exports
from cellmesh.coordinator.core.migration.move import target
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.plans import Plan
from cellmesh.coordinator.runs import posting
from cellmesh.coordinator.runs.loading import Damaged
from cellmesh.dsl.load import DocumentError
from cellmesh.dsl.model import Graph, Node
from cellmesh.journal import entries, private_details
from cellmesh.journal.certificates import Trust
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.pieces import Journal, recut
from cellmesh.journal.records import Kind, Record, path_text

MAX_PAYLOADS = 100
MAX_PAYLOAD_BYTES = 64 * 1024
MAX_VERIFICATIONS = 4
"""That one process has under way. Each has an export open."""

_verifier = ThreadPoolExecutor(1, "verify")
_places = threading.BoundedSemaphore(MAX_VERIFICATIONS)


@handles
async def graph(call: Call, request: GetGraph) -> RunGraph:
    return _graph((await plan_of(call, request.run)).workflow.whole())


@handles
async def workflow_graph(call: Call, request: GetWorkflowGraph) -> RunGraph:
    return _graph((await call.definitions.at_version(request.name, request.version)).whole())


@handles
async def versions(call: Call, request: ListVersions) -> list[Definition]:
    return await call.definitions.versions(request.name)


@handles
async def payloads(call: Call, request: GetPayloads) -> list[Payload]:
    call.may_serve(await call.summary(request.run))
    found: deque[Payload] = deque(maxlen=MAX_PAYLOADS)
    async for piece in recut(call.storage.pieces(request.run)):
        found += await asyncio.to_thread(_payloads, piece, request.node)
    return list(found)


@handles
async def verify(call: Call, request: Verify) -> Verification:
    if not _places.acquire(blocking=False):
        raise Overloaded(f"this cell is verifying {MAX_VERIFICATIONS} runs: try again shortly")
    loop, abandoned = asyncio.get_running_loop(), threading.Event()

    async def following() -> bytes | None:
        return None if abandoned.is_set() else await anext(chunks, None)

    try:
        chunks = await exports.export(call, Export(run=request.run))
        pulled = iter(lambda: asyncio.run_coroutine_threadsafe(following(), loop).result(), None)
        return await asyncio.wrap_future(_verifier.submit(_verification, pulled, call.storage.trust))
    finally:
        abandoned.set()
        _places.release()


async def plan_of(call: Call, run: str) -> Plan:
    """Its last. A run that is redacted or damaged has one too, from the entries that pin its documents."""
    storage, summary = call.storage, await call.summary(run)
    call.may_serve(summary)
    if not summary.status.final:
        with suppress(Damaged, Malformed):
            return (await posting.load_state(storage, run)).plan
    plan, pinned, left = None, dict[bytes, bytes](), summary.migrations
    try:
        async for piece in storage.pieces(run):
            for body in (entries.decode(data) for data, _ in piece.entries):
                if body.kind in (Kind.START, Kind.MIGRATE):
                    pinned |= {each: piece.objects[each] for each in body.objects if each in piece.objects}
                    record = Record(body.kind, body.time, detail=body.detail, objects=tuple(pinned.values()))
                    plan = (
                        storage.plans.of(Origin.of(record), record) if plan is None else target(record, plan)
                    )
                    if (left := left - 1) < 0:
                        return plan
    except (DocumentError, msgspec.ValidationError) as error:
        raise Damaged(str(error)) from None
    raise Damaged("its journal lacks the entry that pins its document")


def pointer(node: Node) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in node.address)


def _graph(graph: Graph) -> RunGraph:
    nodes = []
    for node in graph.nodes.values():
        bodies = (_graph(each) for each in msgspec.structs.astuple(node.settings) if isinstance(each, Graph))
        nodes.append(GraphNode(node.id, node.type, pointer(node), node.description, next(bodies, None)))
    edges = [
        GraphEdge(edge.source, edge.target, edge.case, None if edge.when is None else edge.when.source)
        for outgoing in graph.outgoing.values()
        for edge in outgoing
    ]
    return RunGraph(nodes, edges)


def _payloads(piece: Journal, node: str) -> list[Payload]:
    of_node = [each for each in piece.bodies() if each[0].payload_hash and path_text(each[0].path) == node]
    return [_payload(body, salted) for body, salted in of_node[-MAX_PAYLOADS:]]


def _payload(body: entries.Body, salted: bytes | None) -> Payload:
    if salted is None:
        return Payload(body.seq, body.kind, None)
    text = msgspec.json.format(private_details.split(body.kind, body.detail, salted)[1])
    shown = text[:MAX_PAYLOAD_BYTES].decode(errors="ignore")
    return Payload(body.seq, body.kind, shown, len(text) > MAX_PAYLOAD_BYTES)


def _verification(bundle: Iterator[bytes], trust: Trust) -> Verification:
    from cellmesh.coordinator.audit import replay

    report = replay.verify(bundle, trust)
    problem = None
    if (fault := report.problem) is not None:
        where = "" if fault.seq is None else f"entry {fault.seq} of {fault.run} "
        problem = f"{where}breaks the rule `{fault.rule}`: {fault.message}"
    return Verification(
        verdict=report.verdict.value,
        problem=problem,
        anchored=report.anchored,
        runs=len(report.runs),
        entries=sum(run.entries for run in report.runs),
        signers=sorted({name for run in report.runs for name in run.coordinators}),
        provers=sorted({name for run in report.runs for name in run.provers}),
        unchecked=len(report.unchecked),
        on_word=list(dict.fromkeys(reliance.text for reliance in report.on_word)),
    )
