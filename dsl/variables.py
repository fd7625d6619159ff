"""The variables that a control (an approval, a gate or a contract) bases its decision on."""

from collections.abc import Iterator
from typing import TypeAlias

from msgspec import Struct, field

from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.model import Graph, Node, Workflow, formulas

ALL = None
"""In place of a key: the name is read whole, or by a computed key."""

_Reading: TypeAlias = tuple[Node, Expression | Template]


class Basis(Struct):
    """Of one control."""

    read_by: dict[Node, set[str | None]] = field(default_factory=dict)
    """The variables that it reads, and those read by the nodes that feed it or choose whether it runs."""
    copies: set[str] = field(default_factory=set)
    """Variables that it or its child sets, or that the document sets from something which it has read."""


class Variables:
    """Follows values back through other nodes: an approval that shows a quote has read what went into it."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self.graphs = {node: graph for graph in workflow.graphs.values() for node in graph.nodes.values()}
        self._writes = [(node, name, value) for node in self.graphs for name, value in node.set.items()]

    def controls(self) -> Iterator[Node]:
        """A subgraph counts if its child has one."""
        for node in self.graphs:
            below = (member for child in self._workflow.included(node) for member in child.family().values())
            inner = (each for member in below for each in member.by_address.values())
            if node.settings.checks() or any(each.settings.checks() for each in inner):
                yield node

    def basis(self, control: Node) -> Basis:
        basis, reads = Basis(), set[tuple[str, str | None]]()
        contracts = (
            self._workflow.contracts[each.name] for each in control.settings.includes() if each.contract
        )
        own = formulas((control.settings.checks(), control.input, *contracts))
        pending = [*((control, formula) for formula in own), *self._conditions(control)]
        seen: set[Node] = set()
        while pending:
            node, formula = pending.pop()
            sources: list[Node] = []
            for read in formula.reads:
                if read.name == "vars":
                    basis.read_by.setdefault(node, set()).add(read.key)
                    if ("vars", read.key) not in reads:
                        pending += (
                            (at, value) for at, name, value in self._writes if read.key in (ALL, name)
                        )
                reads.add((read.name, read.key))
                sources += self._sources(node, read.name, read.key)
            while sources:
                if (source := sources.pop()) not in seen:
                    seen.add(source)
                    pending += self._inputs(source, sources)
        basis.copies = {*getattr(control.settings, "live_variables", ()), *self._copies(control, seen, reads)}
        return basis

    def _copies(self, control: Node, sources: set[Node], reads: set[tuple[str, str | None]]) -> Iterator[str]:
        names = {name for name, _ in reads}
        for node, variable, value in self._writes:
            for read in value.reads:
                overlaps = read.key is ALL or {(read.name, read.key), (read.name, ALL)} & reads
                shared = read.name in ("input", "vars") and read.name in names and overlaps
                if shared or not {control, *sources}.isdisjoint(self._sources(node, read.name, read.key)):
                    yield variable
        yield from control.set

    def _conditions(self, control: Node) -> Iterator[_Reading]:
        """Those upstream of it, in its graph or one around it, that can lead the run past it."""
        for level in (control, *self._around(control)):
            if (graph := self.graphs.get(level)) is None:
                continue
            upstream, frontier = {level.id: level}, [level.id]
            while frontier:
                for edge in graph.incoming[frontier.pop()]:
                    if edge.source not in upstream:
                        upstream[edge.source] = graph.nodes[edge.source]
                        frontier.append(edge.source)
            for name, node in upstream.items():
                edges = graph.outgoing[name]
                if node is not level and any(edge.target not in upstream for edge in edges):
                    own = node.settings if node.settings.outcomes().needs_case else None
                    yield from ((node, each) for each in formulas((own, *(edge.when for edge in edges))))

    def _sources(self, reader: Node, name: str, key: str | None) -> Iterator[Node]:
        """The nodes whose values a read of this name gives."""
        if name == "output":
            yield reader
        elif name in ("item", "state"):
            yield from self._around(reader)
        for level in (reader, *self._around(reader)) if name == "nodes" else ():
            graph = self._workflow.graph if level is self._workflow.final else self.graphs.get(level)
            nodes = {} if graph is None else graph.nodes
            if key is None:
                yield from (nodes[each] for each in reader.reads if each in nodes)
            elif key in nodes:
                yield nodes[key]
                return

    def _inputs(self, node: Node, sources: list[Node]) -> Iterator[_Reading]:
        """What the node's output is made from. Nodes whose outputs it takes whole are added to `sources`."""
        if node.settings.merge() is not None:
            graph = self.graphs[node]
            sources += (graph.nodes[edge.source] for edge in graph.incoming[node.id])
        for part in (node.input, *node.settings.sources()):
            if not isinstance(part, Graph):
                yield from ((node, formula) for formula in formulas(part))
            elif part.output is None:
                sources += (inner for name, inner in part.nodes.items() if not part.outgoing[name])
            else:
                yield next(iter(part.nodes.values())), part.output

    def _around(self, node: Node) -> Iterator[Node]:
        while holder := self._workflow.holder(node):
            yield (node := holder)


def may_check(node: Node) -> bool:
    """Whether the node is a control, or starts a child that may have one."""
    return bool(node.settings.checks() or node.settings.includes())
