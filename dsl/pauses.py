"""Whether every pass through a graph comes to a node that waits, as far as the document shows."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from cellmesh.dsl.model import Edge, Graph, Node


def always_pauses(graph: Graph) -> bool:
    """Failures are left aside. A graph with faults of its own counts, so that it gets no second one."""
    after = {name: [edge.target for edge in edges] for name, edges in graph.outgoing.items()}
    try:
        order = list(TopologicalSorter(after).static_order())
    except CycleError:
        return True
    pausing: set[str] = set()
    for name in order:
        node = graph.nodes.get(name)
        if node is None or _pauses(node) or _leads_to(pausing, node, graph.outgoing[name]):
            pausing.add(name)
    return any(not graph.incoming[name] for name in pausing)


def _pauses(node: Node) -> bool:
    return bool(node.delay) or node.end is not None or node.settings.pauses()


def _leads_to(pausing: set[str], node: Node, edges: tuple[Edge, ...]) -> bool:
    """For each good outcome. Several edges with a `when` are taken to cover all cases."""
    by_case: defaultdict[str | None, list[Edge]] = defaultdict(list)
    for edge in edges:
        by_case[edge.case].append(edge)

    def surely(fitting: list[Edge]) -> bool:
        leading = [edge for edge in fitting if edge.target in pausing]
        return any(edge.when is None for edge in leading) or 1 < len(leading) == len(fitting)

    outcomes: tuple[str | None, ...] = node.settings.outcomes().good or (*by_case,)
    usual = by_case[None]
    return bool(edges) and all(surely(usual + by_case[outcome]) for outcome in outcomes)
