"""The order of one graph's nodes, which is known before any of their settings are read."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from graphlib import CycleError, TopologicalSorter


class Layout:
    """Sets of nodes are integers with a bit for each position in `order`."""

    def __init__(self, ids: Iterable[str], links: Iterable[tuple[str, str]]) -> None:
        self.parents: dict[str, dict[str, None]] = {name: {} for name in ids}
        for source, target in links:
            self.parents[target][source] = None
        try:
            self.order = list(TopologicalSorter(self.parents).static_order())
            self.acyclic = True
        except CycleError:
            self.order = list(self.parents)
            self.acyclic = False
        self.position = {name: position for position, name in enumerate(self.order)}
        self._before_loose = self._after_loose = 0
        self.with_handle: set[str] = set()
        self.stems = {name.partition("-")[0] for name in self.order if "-" in name}
        """What an expression takes for the id when one with a hyphen follows a dot."""

    def is_upstream(self, earlier: str, later: str) -> bool:
        if earlier in self.parents[later] or not self.acyclic:
            return True
        return bool(self._upstream[later] >> self.position[earlier] & 1)

    def note_loose(self, source: str, target: str) -> None:
        """An edge that names an unknown node."""
        if source in self.position and self.acyclic:
            self._before_loose |= self._upstream[source] | 1 << self.position[source]
        if target in self.position:
            self._after_loose |= 1 << self.position[target]

    def may_be_upstream(self, earlier: str, later: str) -> bool:
        """It is upstream, or mending a loose edge could make it so."""
        if self.is_upstream(earlier, later) or self._before_loose >> self.position[earlier] & 1:
            return True
        return bool(self._after_loose & (self._upstream[later] | 1 << self.position[later]))

    def upstream(self, name: str) -> Iterator[str]:
        return self.members(self._upstream[name] if self.acyclic else 0)

    def members(self, bits: int) -> Iterator[str]:
        digits = bin(bits)
        at = digits.rfind("1")
        while at >= 0:
            yield self.order[len(digits) - 1 - at]
            at = digits.rfind("1", 0, at)

    def cycles(self) -> Iterator[list[str]]:
        """One cycle from each tangle."""
        import networkx

        graph: networkx.DiGraph[str] = networkx.DiGraph(
            [(parent, name) for name in self.order for parent in self.parents[name]]
        )
        for tangle in networkx.strongly_connected_components(graph):
            first = min(tangle, key=self.position.__getitem__)
            if last := [parent for parent in self.parents[first] if parent in tangle]:
                yield networkx.shortest_path(graph, first, last[0])

    @cached_property
    def _upstream(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for name in self.order:
            bits = 0
            for parent in self.parents[name]:
                bits |= found[parent] | 1 << self.position[parent]
            found[name] = bits
        return found
