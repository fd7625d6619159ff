"""Two documents side by side. A node's counterpart has the same id, inside the same nodes."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import cast

from cellmesh.coordinator.core.fingerprints import canonical, hashed, written
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import Address, Graph, Node, NodeKeys, Workflow
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.machine import Executor
from cellmesh.journal.records import Path
from cellmesh.placement.parts import parts

_NOT_ASKED = frozenset(NodeKeys.__struct_fields__) - {"input"}


class Document:
    """A workflow, with what a comparison looks up in it. Get one from `indexed`."""

    def __init__(self, workflow: Workflow) -> None:
        self.workflow, self._pinned = workflow, decode(workflow.source)
        self._by_id = {(workflow.holder(node), node.id): node for node in workflow.by_address.values()}
        self._graphs = {node: graph for graph in workflow.graphs.values() for node in graph.nodes.values()}
        self._by_id |= {(workflow.holder(node), node.id): node for node in self._graphs}

    def node(self, address: Address) -> Node | None:
        return self.workflow.by_address.get(address)

    def at(self, path: Path) -> Node | None:
        """The node of a step, or of a pass or item. None for an agent's turn, and for a child's step."""
        node = None
        for name, _ in path:
            if (node := self._by_id.get((node, name))) is None:
                break
        return node

    def graph_of(self, node: Node) -> Graph | None:
        return self._graphs.get(node)

    def title(self, node: Node) -> str:
        ids, outer = [node.id], self.workflow.holder(node)
        while outer is not None:
            ids, outer = [outer.id, *ids], self.workflow.holder(outer)
        return quoted("/".join(ids))

    def written(self, address: Address) -> dict[str, Json]:
        return written(self._pinned["document"], address)

    def request(self, node: Node) -> dict[str, Json]:
        """The keys that say what the node asks for, as against how often, when and where."""
        return {key: value for key, value in self.written(node.address).items() if key not in _NOT_ASKED}

    def contract(self, name: str) -> dict[str, Json]:
        return cast(dict[str, Json], self._pinned["contracts"][name])

    def inside(self, node: Node) -> Iterator[tuple["Document", Node]]:
        """The nodes in its settings and its body, and those of the workflow that it starts."""
        for part, _ in parts(node.settings):
            if isinstance(part, Graph | Node):
                yield from (
                    (self, each) for each in ([part] if isinstance(part, Node) else part.nodes.values())
                )
        for child in self.workflow.included(node):
            yield from ((indexed(child), each) for each in child.graph.nodes.values())

    def everywhere(self, node: Node) -> Iterator[tuple["Document", Node]]:
        """The node, and those inside it at any depth, each once."""
        seen, pending = {node}, [(self, node)]
        while pending:
            yield (found := pending.pop())
            inner = [each for each in found[0].inside(found[1]) if each[1] not in seen]
            seen.update(each for _, each in inner)
            pending += inner

    def has_control(self, node: Node) -> bool:
        return any(each.settings.checks() for _, each in self.everywhere(node))

    def work(self, node: Node) -> set[object]:
        """The effects and remote runs that it may ask for, itself or by a node inside it."""
        executors = [cast(Executor, each.settings) for _, each in self.everywhere(node)]
        remote = (child for each in executors if (child := each.remote_child()))
        effects: set[object] = {effect for each in executors for effect in each.needs()}
        return effects | {(child.remote, child.workflow) for child in remote}


indexed = lru_cache(64)(Document)


def same(one: Json, other: Json) -> bool:
    """Unlike `==`, it does not take `true` for 1."""
    return hashed(canonical(one)) == hashed(canonical(other))


def heirs(old: Document, gone: Node, new: Document) -> list[Node]:
    """For a node with no counterpart, the new nodes that do its work, as if it had been renamed or moved."""
    added = _added(old, new)
    found = {node for work in old.work(gone) for node in added.get(work, ())}
    return sorted(found, key=lambda node: node.address)


@lru_cache(8)
def _added(old: Document, new: Document) -> dict[object, list[Node]]:
    by_work = defaultdict(list)
    for address, node in new.workflow.by_address.items():
        for work in new.work(node) if not old.node(address) and new.graph_of(node) else ():
            by_work[work].append(node)
    return by_work
