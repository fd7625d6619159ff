"""What a node that may be tried again remembers of the steps inside it, under the new document."""

from msgspec.structs import replace

from cellmesh.coordinator.core.flow import fitting
from cellmesh.coordinator.core.migration.controls import edge_key
from cellmesh.coordinator.core.migration.documents import Document, heirs, same
from cellmesh.coordinator.core.migration.graphs import repeats
from cellmesh.coordinator.core.migration.report import Report
from cellmesh.coordinator.core.state import Memory, Route
from cellmesh.dsl.model import Edge, Node
from cellmesh.journal.records import Path

AGENT_STEPS = ("tools", "skills", "workflows", "gate", "approve", "output_schema")
"""The keys that decide which step of an agent has which path."""


def carry(memory: Memory, old: Document, new: Document, report: Report) -> None:
    """Another attempt takes each finished pass as a whole, or it would run the new nodes for every one."""
    memory.results |= memory.bodies
    memory.bodies = {}
    for kept in memory.results, memory.routes, memory.arguments, memory.acted, memory.children:
        for path in [path for path in kept if _is_finished(memory, path)]:
            del kept[path]
    for path in (path for path in (*memory.results, *memory.acted) if path[-1][1] is None):
        if (node := old.at(path)) is not None:
            _check(node, old, new, report)
    _check_agents(memory, old, new, report)
    for path in [path for path in memory.arguments if path not in memory.acted]:
        if (was := old.at(path)) and (now := new.at(path)) and not same(old.request(was), new.request(now)):
            del memory.arguments[path]
    for path, route in list(memory.routes.items()):
        del memory.routes[path]
        if (now := new.at(path)) and (laid := _laid(route, _edges(old, old.at(path)), now, _edges(new, now))):
            memory.routes[path] = laid


def _is_finished(memory: Memory, path: Path) -> bool:
    passes = (path[:depth] for depth in range(1, len(path)) if path[depth - 1][1] is not None)
    return any(each in memory.results for each in passes)


def _check(node: Node, old: Document, new: Document, report: Report) -> None:
    if (counterpart := new.node(node.address)) is None:
        for heir in heirs(old, node, new):
            report.refuse(repeats(new.title(heir), node.id))
    elif counterpart.type != node.type:
        report.refuse(
            f"{old.title(node)} has run as a {node.type}: give the new {counterpart.type} another id"
        )


def _check_agents(memory: Memory, old: Document, new: Document, report: Report) -> None:
    """Another attempt finds its results by path, so a shift would give one call the approval of another."""
    owners = ((*path[:-2], (path[-2][0], None)) for path in (*memory.results, *memory.acted) if path[1:])
    for node in dict.fromkeys(old.at(path) for path in owners if path not in memory.results):
        if node is not None and node.type == "agent" and (counterpart := new.node(node.address)) is not None:
            was, now = old.request(node), new.request(counterpart)
            for key in (key for key in AGENT_STEPS if not same(was.get(key), now.get(key))):
                report.refuse(
                    f"{old.title(node)} is open, so its `{key}` cannot change: migrate once it has ended"
                )


def _edges(document: Document, node: Node | None) -> tuple[Edge, ...]:
    graph = node and document.graph_of(node)
    return graph.outgoing[node.id] if graph and node else ()


def _laid(route: Route, before: tuple[Edge, ...], node: Node, after: tuple[Edge, ...]) -> Route | None:
    """None if there is a new `when`, so that the step is left afresh."""
    known = {edge_key(edge): at in route.taken for at, edge in enumerate(before)}
    edges = fitting(node, after, route.result)
    if any(edge.when is not None and edge_key(edge) not in known for edge in edges):
        return None
    taken = {edge for edge in edges if edge.when is None or known[edge_key(edge)]}
    return replace(route, taken=[at for at, edge in enumerate(after) if edge in taken])
