"""A control (an approval, a gate or a contract) that a run has yet to pass must hold back all that it did."""

from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from graphlib import TopologicalSorter
from typing import TypeAlias

from cellmesh.coordinator.core.fingerprints import hashed
from cellmesh.coordinator.core.migration.documents import Document, heirs, same
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import ERROR, OK, TIMEOUT, Edge, Graph, Node, NodeKeys
from cellmesh.dsl.values import Json
from cellmesh.executors.details import Scheme

_COSMETIC = {*NodeKeys.__struct_fields__, "type", "title", "show", "form", "contract"}
EdgeKey: TypeAlias = tuple[str, str, str | None, str | None]


class _Way(IntEnum):
    """Of a node or an edge, while a control has not passed."""

    HELD = 0
    NOT_TAKEN = 1
    OPEN = 2


def edge_key(edge: Edge) -> EdgeKey:
    return edge.source, edge.target, edge.case, None if edge.when is None else edge.when.source


@lru_cache(16)
def in_order(graph: Graph) -> list[str]:
    """Each node comes after those that lead to it."""
    sources = {name: [edge.source for edge in edges] for name, edges in graph.incoming.items()}
    return list(TopologicalSorter(sources).static_order())


def is_bad(node: Node, case: str | None) -> bool:
    return case in (ERROR, TIMEOUT, *node.settings.outcomes().bad)


@lru_cache(256)
def objections(old: Document, node: Node, new: Document) -> tuple[str, ...]:
    """For a node that the run has not got past. They follow from the two documents alone."""
    if not old.has_control(node):
        return ()
    title, counterpart = old.title(node), new.node(node.address)
    if counterpart is None or counterpart.type != node.type:
        return (f"{title} would be bypassed: the new document must keep it, as a {node.type} of that id",)
    found = []
    if key := _weakened(_terms(old, node), _terms(new, counterpart)):
        found.append(f"{title} would be bypassed: its `{key}` may only stay as it is, or become stricter")
    for document, inner in old.inside(node):
        within = new if document is old else next((each for each, _ in new.inside(counterpart)), None)
        if within is None:
            found += [f"{title} would be bypassed: its workflow has a control"] * document.has_control(inner)
        elif within.workflow.digest != document.workflow.digest:
            suffix = "" if document is old else f", in {quoted(document.workflow.name)}"
            found += (each + suffix for each in objections(document, inner, within))
    before, after = old.graph_of(node), new.graph_of(counterpart)
    if before is not None and after is not None:
        found += (f"{title} would be bypassed: {why}" for why in _ways_around(old, before, new, after, node))
    return tuple(found)


def gains_control(old: Document, node: Node, new: Document, counterpart: Node) -> bool:
    """Whether the new node has a control, or holds one, that the old one lacks."""

    def controls(document: Document, outer: Node) -> set[tuple[str, str]]:
        return {(each.id, each.type) for _, each in document.everywhere(outer) if each.settings.checks()}

    return not controls(new, counterpart) <= controls(old, node)


def _terms(document: Document, node: Node) -> dict[str, Json]:
    """What a control decides by, as it is written."""
    written = document.written(node.address)
    if node.settings.checks() is not node.settings:
        written = written.get("gate") or {}
    elif "contract" in written:
        written = document.contract(written["contract"])
    return {key: value for key, value in written.items() if key not in _COSMETIC}


def _weakened(old: dict[str, Json], new: dict[str, Json]) -> str | None:
    changed = (key for key in (*old, *new) if not same(old.get(key), new.get(key)))
    return next((key for key in changed if old and not _stricter(key, old.get(key), new.get(key))), None)


def _stricter(key: str, old: Json, new: Json) -> bool:
    """None is a key that is not written."""
    numbers = all(type(each) in (int, float) for each in (old, new))
    match key:
        case "approvers":
            return all(each in _listed(old) for each in _listed(new))
        case "calls":
            return set(_listed(old or "*")) <= set(_listed(new or "*")) or "*" in _listed(new or "*")
        case "when":
            return new is None
        case "clauses":
            return {str(each["check"]) for each in old or ()} <= {str(each["check"]) for each in new or ()}
        case "quorum":
            return old in (None, 1) or (numbers and new > old)
        case "floor":
            return old is None or (numbers and abs(new) <= abs(old))
        case "proof":
            return list(Scheme).index(new or Scheme.ASSERTED) >= list(Scheme).index(old or Scheme.ASSERTED)
        case "two_person" | "require" | "schema" | "value":
            return not old
    return False


def _listed(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [value]


def _ways_around(old: Document, before: Graph, new: Document, after: Graph, control: Node) -> Iterator[str]:
    if _shape(old, before) == _shape(new, after):
        return
    needed = _choices(old, before, control.id)
    for source in sorted({each[0] for each in _choices(new, after, control.id) - needed}):
        yield f"{quoted(source)} would decide in another way whether the run comes to it"
    # A run that has come to the control has not taken the branches that lead past it.
    upstream = _reach(before.incoming, control.id)
    branches = (edge for name in upstream - {control.id} for edge in before.outgoing[name] if _chosen(edge))
    for untaken in set(), {edge_key(edge) for edge in branches if edge.target not in upstream}:
        was, now = _ways(before, control.id, untaken), _ways(after, control.id, untaken)
        for name in (name for name, way in was.items() if way is _Way.HELD and name != control.id):
            for heir in [after.nodes[name]] if name in now else heirs(old, before.nodes[name], new):
                if now.get(outermost(after, heir), _Way.OPEN) is _Way.OPEN:
                    yield f"{new.title(heir)} could run before it has passed"


def outermost(graph: Graph, node: Node) -> str:
    """The id of the graph's node that is this one or holds it. Empty if none does."""
    depth = len(graph.address)
    return node.address[depth + 1] if node.address[:depth] == graph.address else ""


@lru_cache(16)
def _shape(document: Document, graph: Graph) -> str:
    """Equal for two graphs in which the same nodes lead to each other for the same reasons."""
    edges = [edge_key(edge) for each in graph.outgoing.values() for edge in each]
    rules = [(name, node.settings.merge(), _decision(document, node)) for name, node in graph.nodes.items()]
    return hashed([edges, rules])


def _decision(document: Document, node: Node) -> str:
    return str(sorted(document.request(node).items())) if node.settings.outcomes().needs_case else ""


def _chosen(edge: Edge) -> bool:
    return edge.when is not None or edge.case not in (None, OK)


def _reach(links: dict[str, tuple[Edge, ...]], name: str) -> set[str]:
    """The node and all that is upstream or downstream of it, given a graph's `incoming` or `outgoing`."""
    found, pending = {name}, [name]
    while pending:
        further = {end for edge in links[pending.pop()] for end in (edge.source, edge.target)} - found
        found |= further
        pending += further
    return found


def _choices(document: Document, graph: Graph, control: str) -> set[tuple[str, str | None, str | None, str]]:
    """The decisions that may keep a run from a control, and yet let it go on at a join below."""
    below = _reach(graph.outgoing, control)
    joins = (name for name in below - {control} if graph.nodes[name].settings.merge())
    if all(edge.source in below for name in joins for edge in graph.incoming[name]):
        return set()
    edges = (edge for name in _reach(graph.incoming, control) for edge in graph.incoming[name])
    return {
        (source, case, when, _decision(document, graph.nodes[source]))
        for source, _, case, when in map(edge_key, filter(_chosen, edges))
    }


def _ways(graph: Graph, control: str, untaken: set[EdgeKey]) -> dict[str, _Way]:
    ways: dict[str, _Way] = {}
    for name in in_order(graph):
        arrivals: dict[str, _Way] = {}
        merge = graph.nodes[name].settings.merge()
        for edge in graph.incoming[name]:
            way = _Way.NOT_TAKEN if edge_key(edge) in untaken else ways[edge.source]
            if edge.source == control:
                way = _Way.OPEN if is_bad(graph.nodes[control], edge.case) else _Way.HELD
            arrivals[edge.source] = max(way, arrivals.get(edge.source, way))
        found = list(arrivals.values())
        needed = len(found) if merge is None else merge.count or 1
        races = merge is not None and merge.count is not None
        enough = found.count(_Way.OPEN) >= needed and (races or _Way.HELD not in found)
        ways[name] = _Way.OPEN if enough else min(*found, _Way.NOT_TAKEN)
    return ways
