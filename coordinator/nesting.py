"""Finding nodes by names such as `each/ship/book`, which go down through bodies and subgraphs."""

from collections import defaultdict
from collections.abc import Iterable

from cellmesh.coordinator.core.details import TimerKind
from cellmesh.dsl.model import Edge, Graph, Node, Workflow

MAX_FOUND = 10_000


class Nesting:
    def __init__(self, workflow: Workflow) -> None:
        self.top = workflow.whole().nodes.values()
        self.everywhere: list[Node] = []
        self._inside: dict[Node, list[Node]] = defaultdict(list)
        self._graphs: dict[Node, Graph] = {}
        self.documents: dict[Node, Workflow] = {}
        for member in workflow.family().values():
            self.documents.update(dict.fromkeys(member.by_address.values(), member))
            self.everywhere += member.by_address.values()
            self._index(member)

    def find(self, name: str, among: Iterable[Node]) -> list[tuple[Node, ...]]:
        """Each chain of nodes that the name may mean, from one of `among` inwards. An id may hold `/`."""
        found: list[tuple[Node, ...]] = []
        pending: list[tuple[tuple[Node, ...], str, Iterable[Node]]] = [((), name, among)]
        while pending and len(found) < MAX_FOUND:
            chain, rest, nodes = pending.pop()
            for node in nodes:
                if rest == node.id:
                    found.append((*chain, node))
                elif rest.startswith(f"{node.id}/"):
                    further = rest[len(node.id) + 1 :]
                    inner = [
                        each for each in self._inside[node] if not node.remind or each is not node.remind.do
                    ]
                    if node.remind is not None and further == f"{TimerKind.REMIND}/{node.remind.do.id}":
                        found.append((*chain, node, node.remind.do))
                    pending.append(((*chain, node), further, inner))
        return found

    def inside(self, node: Node) -> list[Node]:
        """Those that it holds itself, or that are at the top of its child."""
        return self._inside[node]

    def incoming(self, node: Node) -> tuple[Edge, ...]:
        graph = self._graphs.get(node)
        return () if graph is None else graph.incoming[node.id]

    def outgoing(self, node: Node) -> tuple[Edge, ...]:
        graph = self._graphs.get(node)
        return () if graph is None else graph.outgoing[node.id]

    def downstream(self, node: Node) -> set[str]:
        """The ids that edges lead to from a node, in its own graph."""
        graph = self._graphs.get(node)
        reached: set[str] = set()
        pending = [node.id]
        while graph is not None and pending:
            targets = {edge.target for edge in graph.outgoing[pending.pop()]} - reached
            reached |= targets
            pending += targets
        return reached

    def _index(self, workflow: Workflow) -> None:
        for node in workflow.by_address.values():
            if (holder := workflow.holder(node)) is not None:
                self._inside[holder].append(node)
            for child in workflow.included(node):
                self._inside[node] += child.whole().nodes.values()
        for graph in workflow.graphs.values():
            self._graphs.update(dict.fromkeys(graph.nodes.values(), graph))
