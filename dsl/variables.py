"""The variables that a control (an approval, a gate or a contract) bases its decision on."""

from collections.abc import Iterator

from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.model import Graph, Node, Workflow, formulas

ALL = None
"""Among the names of variables: `vars` is read whole, or by a computed key."""


class Variables:
    """Follows values back through other nodes: an approval that shows a quote has read what went into it."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self._graphs = {node: graph for graph in workflow.graphs.values() for node in graph.nodes.values()}

    def checked_by(self, control: Node) -> set[str | None]:
        found: set[str | None] = set()
        pending = [(control, formula) for formula in _checks(self._workflow, control)]
        seen: set[Node] = set()
        while pending:
            node, formula = pending.pop()
            sources: list[Node] = []
            for read in formula.reads:
                if read.name == "vars" and read.key not in found:
                    found.add(read.key)
                    pending += self._writes(read.key)
                elif read.name == "nodes":
                    sources += self._named(node, read.key)
                elif read.name == "output":
                    sources.append(node)
                elif read.name in ("item", "state"):
                    sources += self._around(node)
            while sources:
                if (source := sources.pop()) not in seen:
                    seen.add(source)
                    pending += self._inputs(source, sources)
        return found

    def _inputs(self, node: Node, sources: list[Node]) -> Iterator[tuple[Node, Expression | Template]]:
        """What the node's output is made from. Nodes whose outputs it takes whole are added to `sources`."""
        if node.settings.merge() is not None:
            graph = self._graphs[node]
            sources += (graph.nodes[edge.source] for edge in graph.incoming[node.id])
        for part in (node.input, *node.settings.sources()):
            if not isinstance(part, Graph):
                yield from ((node, formula) for formula in formulas(part))
            elif part.output is None:
                sources += (inner for name, inner in part.nodes.items() if not part.outgoing[name])
            else:
                yield next(iter(part.nodes.values())), part.output

    def _writes(self, variable: str | None) -> Iterator[tuple[Node, Template]]:
        for node in self._graphs:
            yield from ((node, value) for name, value in node.set.items() if variable in (ALL, name))

    def _around(self, node: Node) -> Iterator[Node]:
        while holder := self._workflow.holder(node):
            yield (node := holder)

    def _named(self, reader: Node, name: str | None) -> Iterator[Node]:
        for level in (reader, *self._around(reader)):
            nodes = self._graphs[level].nodes if level in self._graphs else {}
            if name is None:
                yield from (nodes[each] for each in reader.reads if each in nodes)
            elif name in nodes:
                yield nodes[name]
                return


def _checks(workflow: Workflow, node: Node) -> Iterator[Expression | Template]:
    yield from formulas(node.settings.checks())
    for include in node.settings.includes():
        if include.contract:
            yield from formulas(workflow.contracts[include.name])
    below = (member for child in workflow.included(node) for member in child.family().values())
    if any(inner.settings.checks() for member in below for inner in member.by_address.values()):
        yield from formulas(node.input)


def may_check(node: Node) -> bool:
    """Whether the node is a control, or starts a child that may have one."""
    return bool(node.settings.checks() or node.settings.includes())
