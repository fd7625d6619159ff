"""Faults in how a graph flows: cases that cannot come, nodes that can never run, variables in a race."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import combinations
from operator import and_, or_
from typing import NamedTuple

from cellmesh.dsl.faults import Finding, Findings, Place, choices, quoted
from cellmesh.dsl.layout import Layout
from cellmesh.dsl.model import ERROR, OK, TIMEOUT, Edge, Graph, Merge, Outcomes

MAX_SETTER_PAIRS = 2_000_000
"""Unordered pairs of nodes that set one variable, each of which has to be shown to be exclusive."""
_MAX_EXCLUSIVE_ARRIVALS = 256


class _Way(NamedTuple):
    """What is certain about the branches behind a node or an edge. Each branch has a bit."""

    taken: int = 0
    ruled_out: int = 0

    def excludes(self, other: "_Way") -> bool:
        return bool(self.taken & other.ruled_out or self.ruled_out & other.taken)


class Flow:
    """`graph.nodes` lacks the nodes whose settings had faults; nothing is assumed about those."""

    def __init__(
        self, graph: Graph, layout: Layout, places: Mapping[Edge, Place], place: Place, findings: Findings
    ) -> None:
        self.graph = graph
        self.layout = layout
        self.places = places
        self.place = place
        self.findings = findings
        self.merges = {name: merge for name, node in graph.nodes.items() if (merge := node.settings.merge())}
        self.branches: dict[Edge, _Way] = {}
        self.deciders: list[str] = []
        """The source of each branch, by bit."""
        self.bad_branches = 0
        self.ways: dict[str, _Way] = {}

    def check(self, sets: Mapping[str, Mapping[str, Place]]) -> None:
        for name, node in self.graph.nodes.items():
            if edges := self.graph.outgoing[name]:
                outcomes = node.settings.outcomes()
                self._check_edges(name, edges, outcomes)
                self._number_branches(name, edges, outcomes)
        for name, merge in self.merges.items():
            self._check_merge(name, merge)
        if self.layout.acyclic:
            for name in self.layout.order:
                self.ways[name] = self._way_to(name) if self.branches else _Way()
            self._check_sets(sets)

    def racers(self) -> frozenset[str]:
        ends = {name for name, merge in self.merges.items() if merge.count is not None}
        found: set[str] = set()
        for name in reversed(self.layout.order if ends else ()):
            edges = self.graph.outgoing[name]
            if edges and all(edge.target in ends or edge.target in found for edge in edges):
                found.add(name)
        return frozenset(found)

    def skippable_handlers(self) -> Iterator[Finding]:
        """Nodes that a bad outcome leads to, and that also need an edge which may not be taken then."""
        for name, edges in self.graph.incoming.items():
            if self.findings or len(edges) < 2 or name in self.merges:
                continue
            bad = [edge for edge in edges if self._is_bad(edge)]
            if not bad:
                continue
            ways = dict(zip(edges, self._arrivals(name), strict=True))
            for other in edges:
                chosen = other.when is not None or other.case not in (None, OK)
                if other is not bad[0] and (chosen or ways[other].taken & ~ways[bad[0]].taken):
                    message = (
                        f"{quoted(name)} is skipped unless the edge from {quoted(other.source)} is taken "
                        f"too, and then the outcome {bad[0].case!r} of {quoted(bad[0].source)} ends the run"
                    )
                    hint = f"lead these edges to a join with 'strategy: any', and that join to {quoted(name)}"
                    yield Finding((*self.place, "nodes", name), message, hint, at_key=True)
                    break

    def blocked_merges(self) -> Iterator[Finding]:
        """Joins of all edges, of which one comes from a handler and another is blocked whenever it runs."""
        for name, merge in self.merges.items():
            if self.findings or merge.count is not None:
                continue
            taken, ruled_out = 0, dict.fromkeys(self.layout.parents[name], -1)
            for edge, way in zip(self.graph.incoming[name], self._arrivals(name), strict=True):
                taken |= way.taken
                ruled_out[edge.source] &= way.ruled_out
            if clash := self.bad_branches & taken & reduce(or_, ruled_out.values()):
                decider = quoted(self.deciders[clash.bit_length() - 1])
                message = f"{quoted(name)} is skipped after a bad outcome of {decider}, even if it is handled"
                hint = "merge a node and its handler in a join with 'strategy: any'"
                yield Finding((*self.place, "nodes", name), message, hint, at_key=True)

    def _is_bad(self, edge: Edge) -> bool:
        return edge.case in (ERROR, TIMEOUT, *self.graph.nodes[edge.source].settings.outcomes().bad)

    def _check_edges(self, name: str, edges: Sequence[Edge], outcomes: Outcomes) -> None:
        possible = dict.fromkeys((*(outcomes.good or ()), *outcomes.bad, ERROR, TIMEOUT))
        usual = outcomes.good[0] if outcomes.good and len(outcomes.good) == 1 else None
        seen = set()
        for edge in edges:
            place = self.places[edge]
            if self.graph.nodes[name].end is not None:
                message = f"this edge is never taken, because {quoted(name)} ends the run"
                self.findings.add(place, message, "remove the edge, or the node's 'end'")
            elif edge.case is None:
                if outcomes.needs_case:
                    hint = (
                        "add case: VALUE, or case: default"
                        if outcomes.good is None
                        else choices("", possible)
                    )
                    self.findings.add(place, f"an edge from {quoted(name)} needs a 'case'", hint)
            elif outcomes.good is not None and edge.case not in possible:
                message = f"{quoted(name)} never has the outcome {quoted(edge.case)}"
                self.findings.add((*place, "case"), message, choices(edge.case, possible))
            identity = (edge.target, usual if edge.case is None else edge.case)
            if identity in seen:
                message = f"the edge from {quoted(name)} to {quoted(edge.target)} is repeated"
                self.findings.add(place, message, "keep one; && and || combine conditions in its 'when'")
            seen.add(identity)

    def _number_branches(self, name: str, edges: Sequence[Edge], outcomes: Outcomes) -> None:
        cases = dict.fromkeys(edge.case for edge in edges)
        if len(cases) < 2:
            return
        bits = {case: 1 << (len(self.deciders) + index) for index, case in enumerate(cases)}
        self.deciders += [name] * len(bits)
        every = reduce(or_, bits.values())
        bad = reduce(or_, (bits.get(case, 0) for case in (*outcomes.bad, ERROR, TIMEOUT)))
        if outcomes.good is not None:  # The value of a `switch` may be the text 'error'.
            self.bad_branches |= bad
        for edge in edges:
            bit = bits[edge.case]
            # An edge with no case goes with every good outcome.
            others = bad if edge.case is None else every ^ bit
            self.branches[edge] = _Way(bit, others if bit & bad else others & ~bits.get(None, 0))

    def _check_merge(self, name: str, merge: Merge) -> None:
        sources = len(self.layout.parents[name])
        if not sources:
            self._never(name, "it merges edges and has none", "add edges to it")
        elif merge.count is not None and merge.count > sources:
            self._never(
                name, f"it waits for {merge.count} nodes and has edges from {sources}", "lower the count"
            )

    def _arrivals(self, name: str) -> list[_Way]:
        ways = []
        for edge in self.graph.incoming[name]:
            way = self.ways[edge.source]
            if branch := self.branches.get(edge):
                way = _Way(way.taken | branch.taken, way.ruled_out | branch.ruled_out)
            ways.append(way)
        return ways

    def _way_to(self, name: str) -> _Way:
        arrivals = self._arrivals(name)
        if len(arrivals) < 2:
            return arrivals[0] if arrivals else _Way()
        merge = self.merges.get(name)
        needs_all = name in self.graph.nodes and (merge is None or merge.count == len(arrivals))
        way = _Way(*(reduce(or_ if needs_all else and_, bits) for bits in zip(*arrivals, strict=True)))
        if clash := way.taken & way.ruled_out:
            decider = self.deciders[clash.bit_length() - 1]
            hint = (
                "lower the count" if merge else "a node needs all of its edges: merge alternatives in a join"
            )
            self._never(name, f"it needs two outcomes of {quoted(decider)} that exclude each other", hint)
            return _Way()
        return way

    def _never(self, name: str, reason: str, hint: str) -> None:
        message = f"{quoted(name)} can never run: {reason}"
        self.findings.add((*self.place, "nodes", name), message, hint, at_key=True)

    def _check_sets(self, sets: Mapping[str, Mapping[str, Place]]) -> None:
        setters: dict[str, list[str]] = {}
        for name in self.layout.order:
            for variable in sets[name]:
                setters.setdefault(variable, []).append(name)
        shared = {variable: names for variable, names in setters.items() if len(names) > 1}
        finished = self._finished_before() if shared else {}
        pairs = 0
        for variable, names in shared.items():
            earlier, ruled_out_by_all = 0, -1
            for name in names:
                way = self.ways[name]
                unordered = 0 if way.taken & ruled_out_by_all else earlier & ~finished[name]
                pairs += unordered.bit_count()
                if pairs > MAX_SETTER_PAIRS:
                    message = f"too many branches set {quoted(variable)} to show that they never overlap"
                    self.findings.add(sets[name][variable], message, "set it once, after they merge")
                    return
                for other in self.layout.members(unordered):
                    if not way.excludes(self.ways[other]):
                        message = (
                            f"{quoted(other)} and {quoted(name)} may set {quoted(variable)} in either order"
                        )
                        hint = "make one wait for the other, or use two variables"
                        self.findings.add(sets[name][variable], message, hint, at_key=True)
                        break
                earlier |= 1 << self.layout.position[name]
                ruled_out_by_all &= way.ruled_out

    def _finished_before(self) -> dict[str, int]:
        """What is upstream of each node, less the losers of a race, which may still be running."""
        found: dict[str, int] = {}
        for name in self.layout.order:
            behind = [
                found[parent] | 1 << self.layout.position[parent] for parent in self.layout.parents[name]
            ]
            found[name] = reduce(and_ if self._leaves_losers(name) else or_, behind) if behind else 0
        return found

    def _leaves_losers(self, name: str) -> bool:
        merge = self.merges.get(name)
        if merge is None or merge.count is None or merge.cancel_rest:
            return False
        if merge.count >= len(self.layout.parents[name]):
            return False
        arrivals = self._arrivals(name)
        ruled_out_by_all = -1
        for way in arrivals:
            if ruled_out_by_all != -1 and not way.taken & ruled_out_by_all:
                break
            ruled_out_by_all &= way.ruled_out
        else:
            return False
        if len(arrivals) > _MAX_EXCLUSIVE_ARRIVALS:
            return True
        return not all(one.excludes(other) for one, other in combinations(arrivals, 2))
