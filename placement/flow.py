"""Clearance follows data: which level reaches each node, by way of what its expressions read.

Every place where data can sit is a `_Pool`, and every read is a link from one pool to another. A read of
"all nodes upstream" or "any variable" goes through one shared pool, so the links grow with the document
and not with its square. Levels are then pushed along the links until none rises, which settles loops.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.model import ERROR, Graph, Node, Workflow
from cellmesh.placement.parts import parts

UNMARKED = -1
"""The rank of data that has no level."""

_FROM_SETTINGS = frozenset({"item", "index", "iteration"})
"""Names that a container makes from its settings alone. Any other may hold what its passes returned."""


class Scale:
    """Levels as numbers. A level that the mesh does not know ranks above all others, so it fits nowhere."""

    def __init__(self, levels: Sequence[str]) -> None:
        self._names = list(dict.fromkeys(levels))
        self._ranks = {name: rank for rank, name in enumerate(self._names)}

    def rank(self, name: str | None) -> int:
        if name is None:
            return UNMARKED
        if name not in self._ranks:
            self._ranks[name] = len(self._names)
            self._names.append(name)
        return self._ranks[name]

    def name(self, rank: int) -> str | None:
        return None if rank == UNMARKED else self._names[rank]


class Flow(Struct, frozen=True):
    """Ranks within one workflow, each at least that of its `metadata.placement`."""

    floor: int
    highest: int
    """Anywhere in it or in what it includes."""
    output: int
    nodes: Mapping[Node, int]
    """What a node is handed. One that is absent is at `floor`."""
    variables: Mapping[str, int]
    outputs: Mapping[Node, int]
    """Likewise for what a node gives."""


def trace(workflow: Workflow, scale: Scale, published: bool, known: dict[bytes, Flow]) -> Flow:
    """`known` holds the workflows that were traced already: one that is included twice is traced once."""
    if workflow.digest in known:
        return known[workflow.digest]
    children = {name: trace(child, scale, published, known) for name, child in workflow.subgraphs.items()}
    floor = scale.rank(workflow.placement.clearance)
    named = dict.fromkeys(node.placement.clearance for node in workflow.by_address.values())
    highest = max([floor, *map(scale.rank, named), *(child.highest for child in children.values())])
    if highest == floor:
        names = [
            name for node in workflow.by_address.values() for name in (*node.set, *node.settings.writes())
        ]
        names += [name for child in children.values() for name in child.variables]
        flow = Flow(floor, floor, floor, {}, dict.fromkeys(names, floor), {})
    else:
        flow = _Network(scale, published, children).solve(workflow, floor, highest)
    known[workflow.digest] = flow
    return flow


class _Pool:
    __slots__ = ("ceiling", "feeds", "rank")

    def __init__(self, ceiling: int | None = None) -> None:
        self.rank = UNMARKED
        self.ceiling = ceiling
        self.feeds: list[_Pool] = []

    def takes(self, *sources: _Pool) -> None:
        for source in sources:
            source.feeds.append(self)

    def fill(self, rank: int) -> None:
        """Raise this pool and all that it feeds. A pool rises at most once for each level."""
        pending = [(self, rank)]
        while pending:
            pool, rank = pending.pop()
            if pool.ceiling is not None:
                rank = min(rank, pool.ceiling)
            if rank > pool.rank:
                pool.rank = rank
                pending.extend((fed, rank) for fed in pool.feeds)


class _Site:
    """The pools of one node."""

    __slots__ = ("declared", "error", "given", "held", "lost", "output", "upstream")

    def __init__(self, declared: int, ceiling: int | None) -> None:
        self.declared = declared
        self.given = _Pool()  # what its input and settings read, and what a merge receives
        self.held = _Pool()  # that, and what its bodies and children return
        self.output = _Pool(ceiling)
        self.error = _Pool(ceiling)
        self.upstream = _Pool()  # what it would get from `nodes` or `errors` as a whole
        self.lost = _Pool()  # the errors that a merge further down may absorb
        self.held.takes(self.given)
        self.output.takes(self.held)
        self.error.takes(self.held)
        self.lost.takes(self.error)


class _Scope(Struct, frozen=True):
    """What names mean at one place in the document. The inner meaning hides the outer."""

    outer: _Scope | None
    nodes: Mapping[str, _Site]
    names: Mapping[str, _Pool]
    upstream: _Pool

    def outwards(self) -> Iterator[_Scope]:
        scope: _Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.outer


class _Network:
    def __init__(self, scale: Scale, published: bool, children: Mapping[str, Flow]) -> None:
        self._scale = scale
        self._published = published
        self._children = children
        self._sites: dict[Node, _Site] = {}
        self._variables: defaultdict[str, _Pool] = defaultdict(_Pool)
        self._any_variable = _Pool()
        self._sources: list[tuple[_Pool, int]] = []
        self._started: dict[str, _Pool] = {}

    def solve(self, workflow: Workflow, floor: int, highest: int) -> Flow:
        run = _Site(floor, None)
        ended = self._graph(workflow.graph, _Scope(None, {}, {}, run.upstream), run)
        if workflow.final is not None:
            self._inline(workflow.final, _Scope(ended, {}, {"run": run.error}, ended.upstream), run)
        self._any_variable.takes(*self._variables.values())
        for pool, rank in self._sources:
            pool.fill(rank)
        return Flow(
            floor,
            highest,
            max(floor, run.output.rank),
            {node: site.given.rank for node, site in self._sites.items() if site.given.rank > floor},
            {name: max(floor, pool.rank) for name, pool in self._variables.items()},
            {node: site.output.rank for node, site in self._sites.items() if site.output.rank > floor},
        )

    def _site(self, node: Node, owner: _Site) -> _Site:
        declared = max(owner.declared, self._scale.rank(node.placement.clearance))
        declassifies = self._published and node.declassify is not None
        site = self._sites[node] = _Site(
            declared, self._scale.rank(node.declassify) if declassifies else None
        )
        self._sources.append((site.given, declared))
        return site

    def _graph(self, graph: Graph, outer: _Scope, owner: _Site) -> _Scope:
        """Gives what names mean once all of its nodes have ended."""
        sites = {name: self._site(node, owner) for name, node in graph.nodes.items()}
        everything = _Pool()
        everything.takes(outer.upstream)
        for name, node in graph.nodes.items():
            site = sites[name]
            self._arrivals(graph, node, sites)
            site.upstream.takes(outer.upstream)
            scope = _Scope(outer, sites, {}, site.upstream)
            self._node(node, scope)
            for edge in graph.outgoing[name]:
                # The text of a failed expression may quote what it read.
                self._read(edge.when, scope, site.error)
            everything.takes(site.output, site.error)
            owner.error.takes(site.error)
            if graph.output is None and not graph.outgoing[name]:
                owner.held.takes(site.output)
        ended = _Scope(outer, sites, {}, everything)
        self._read(graph.output, ended, owner.held)
        return ended

    @staticmethod
    def _arrivals(graph: Graph, node: Node, sites: Mapping[str, _Site]) -> None:
        site = sites[node.id]
        merges = node.settings.merge() is not None
        for edge in graph.incoming[node.id]:
            source = sites[edge.source]
            site.upstream.takes(source.upstream, source.output, source.error)
            if merges:
                site.given.takes(source.error if edge.case == ERROR else source.output)
            if edge.source in graph.racers:
                (site.error if merges else site.lost).takes(source.lost)

    def _node(self, node: Node, scope: _Scope) -> None:
        site = self._sites[node]
        self._read(node.input, scope, site.given)
        # The cell that runs a step is told its timeout, and nothing of its delay.
        for time, pool in ((node.timeout, site.given), (node.delay, site.error)):
            self._read(time if isinstance(time, Template) else None, scope, pool)
        self._settings(node, scope)
        self._includes(node)
        if node.remind is not None:
            self._inline(node.remind.do, scope, site)
        if node.set or node.compensate is not None:
            done = _Pool()
            done.takes(scope.upstream, site.output)
            after = _Scope(scope, {}, {"output": site.output}, done)
            for name, template in node.set.items():
                self._variables[name].takes(site.output)
                self._read(template, after, self._variables[name])
                self._read(template, after, site.error)
            if node.compensate is not None:
                self._inline(node.compensate, after, site)

    def _settings(self, node: Node, scope: _Scope) -> None:
        site = self._sites[node]
        for part, sees in parts(node.settings):
            names = {name: site.given if name in _FROM_SETTINGS else site.held for name in sees}
            inner = _Scope(scope, {}, names, scope.upstream) if names else scope
            if isinstance(part, Graph):
                self._graph(part, inner, site)
            elif isinstance(part, Node):
                # Its owner builds its arguments, so it may get these without reading them.
                inline = self._inline(part, inner, site)
                inline.given.takes(site.given, *names.values())
                site.held.takes(inline.output)
                site.error.takes(inline.error)
                if node.settings.passes_results_on:
                    site.given.takes(inline.output, inline.error)
            else:
                # The node's own names add nothing to what it holds already.
                self._read(part, inner, site.given, skip=sees)

    def _inline(self, node: Node, scope: _Scope, owner: _Site) -> _Site:
        site = self._site(node, owner)
        self._node(node, scope)
        return site

    def _includes(self, node: Node) -> None:
        site = self._sites[node]
        for variable in node.settings.writes():
            self._variables[variable].takes(site.given)
        for include in node.settings.includes():
            if include.contract or include.name not in self._children:
                continue
            child = self._children[include.name]
            self._sources += [(site.held, child.output), (site.error, child.highest)]
            self._copied_up(include.name).takes(site.given)

    def _copied_up(self, name: str) -> _Pool:
        """What was handed to this child, which any variable that it sets may carry back to the parent."""
        if name not in self._started:
            handed = self._started[name] = _Pool()
            for variable, rank in self._children[name].variables.items():
                self._variables[variable].takes(handed)
                self._sources.append((self._variables[variable], rank))
        return self._started[name]

    def _read(
        self, text: Expression | Template | None, scope: _Scope, into: _Pool, skip: tuple[str, ...] = ()
    ) -> None:
        for read in () if text is None else text.reads:
            if read.name not in skip and (pool := self._resolve(read.name, read.key, scope)) is not None:
                into.takes(pool)

    def _resolve(self, name: str, key: str | None, scope: _Scope) -> _Pool | None:
        """None for a name such as `input` or `now`, whose level is the document's."""
        if name == "vars":
            return self._any_variable if key is None else self._variables[key]
        if name == "run" and key in ("id", "status"):
            return None
        if name not in ("nodes", "errors"):
            return next((s.names[name] for s in scope.outwards() if name in s.names), None)
        site = next((s.nodes[key] for s in scope.outwards() if key is not None and key in s.nodes), None)
        if site is None:
            return scope.upstream
        return site.output if name == "nodes" else site.error
