"""What each step of a workflow, its coordinator and its children require of a cell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import structs

from cellmesh.dsl.model import Node, Placement, Workflow
from cellmesh.placement.flow import Scale, trace
from cellmesh.placement.ladder import Requirements, looser

_NOWHERE_IN_PARTICULAR = Placement()


class Needs:
    """Computed once for a workflow, and shared by the runs that inherit the same placement.

    `levels` is the mesh's list, lowest first. `inherited` is the parent's `for_child`. `declassify` has
    effect only if an admin `published` the document.
    """

    def __init__(
        self,
        workflow: Workflow,
        levels: Sequence[str],
        *,
        inherited: Placement | None = None,
        published: bool = False,
    ) -> None:
        self.workflow = workflow
        self._levels = tuple(levels)
        self._published = published
        self._scale = Scale(levels)
        self._flow = trace(workflow, self._scale, published, {})
        self._inherited = inherited or _NOWHERE_IN_PARTICULAR
        self._base = self._tightened(self._inherited, workflow.placement)
        self._steps: dict[tuple[Node, str | None], Requirements] = {}
        whole = self._raised(self._base, self._flow.highest)
        self.coordinator = Requirements(topology=_labels(whole), clearance=whole.clearance)
        """It sees every payload of the run, and what its children return."""
        self.input = self._cleared(self._flow.floor)
        """What a cell needs to be given the run's input."""

    def step(self, node: Node, offer: str | None) -> Requirements:
        need = self._steps.get((node, offer))
        if need is None:
            placement = self._placement(node)
            model = placement.model
            if model is None and offer is not None and offer.startswith("model:"):
                model = offer.removeprefix("model:")
            code = required_code(node, offer)
            need = self._steps[node, offer] = Requirements(
                offer,
                _labels(placement),
                placement.clearance,
                placement.gpu,
                model,
                placement.data,
                code=code,
            )
        return need

    def for_child(self, node: Node) -> Placement:
        """A child is the work of the node that starts it, so it is bound by all that binds the node."""
        return self._placement(node)

    def of_children(self, node: Node) -> list[Needs]:
        inherited = self.for_child(node)
        return [
            Needs(child, self._levels, inherited=inherited, published=self._published)
            for child in self.workflow.included(node)
        ]

    def output(self, node: Node) -> Requirements:
        """What a cell needs to be given the node's output."""
        return self._cleared(self._flow.outputs.get(node, self._flow.floor))

    def variable(self, name: str) -> Requirements:
        return self._cleared(self._flow.variables.get(name, self._flow.floor))

    def gives_more_than(self, other: Needs) -> bool:
        """Whether its output, or a variable, has a higher level than in the other workflow."""
        pairs = [(self.variable(name), other.variable(name)) for name in self._flow.variables]
        pairs.append((self._cleared(self._flow.output), other._cleared(other._flow.output)))
        return any(looser(theirs, ours, self._levels) for ours, theirs in pairs)

    def _cleared(self, rank: int) -> Requirements:
        return Requirements(clearance=self._raised(self._base, rank).clearance)

    def faults(self) -> list[str]:
        """What makes the document, or one that it includes, impossible to run as written."""
        found = []
        if not self._published:
            found += [
                f"{_where(node)}: declassify counts only in a document that an admin has published. "
                "Publish it with `cellmesh publish`, or remove the key"
                for node in self.workflow.by_address.values()
                if node.declassify is not None
            ]
        for workflow in self.workflow.family().values():
            prefix = "" if workflow is self.workflow else f"subgraph {workflow.name!r}, "
            found += [prefix + fault for fault in self._unknown_levels(workflow)]
        return found + list(dict.fromkeys(self._contradictions()))

    def _placement(self, node: Node) -> Placement:
        declared = self._declared(self.workflow, self._base, node.address)
        return self._raised(declared, self._flow.nodes.get(node, self._flow.floor))

    def _declared(self, workflow: Workflow, base: Placement, address: tuple[str, ...]) -> Placement:
        """The address of a container, or of an inline node's owner, is a prefix of the node's own."""
        for length in range(1, len(address) + 1):
            if (node := workflow.by_address.get(address[:length])) is not None:
                base = self._tightened(base, node.placement)
        return base

    def _tightened(self, outer: Placement, inner: Placement) -> Placement:
        if inner == _NOWHERE_IN_PARTICULAR:
            return outer
        topology = dict(outer.topology)
        for label, values in inner.topology.items():
            accepted = set(topology.get(label, values))
            topology[label] = tuple(value for value in values if value in accepted)
        combined = Placement(
            topology,
            outer.clearance,
            outer.gpu or inner.gpu,
            inner.model or outer.model,
            tuple(dict.fromkeys((*outer.data, *inner.data))),
        )
        return self._raised(combined, self._scale.rank(inner.clearance))

    def _raised(self, placement: Placement, rank: int) -> Placement:
        if rank <= self._scale.rank(placement.clearance):
            return placement
        return structs.replace(placement, clearance=self._scale.name(rank))

    def _unknown_levels(self, workflow: Workflow) -> Iterator[str]:
        named = [("metadata.placement", workflow.placement.clearance)]
        if workflow is self.workflow:
            named.append(("the parent run", self._inherited.clearance))
        for node in workflow.by_address.values():
            levels = (node.placement.clearance, node.declassify)
            named += [(_where(node), level) for level in levels if level is not None]
        for where, level in named:
            if level is not None and level not in self._levels:
                yield f"{where}: {level!r} is not a level of this mesh. Use one of: {', '.join(self._levels)}"

    def _contradictions(self) -> Iterator[str]:
        """Each is reported where it arises. A subgraph is checked once for each topology that it inherits."""
        pending = [(self.workflow, self._inherited)]
        seen = set()
        while pending:
            workflow, inherited = pending.pop()
            prefix = "" if workflow is self.workflow else f"subgraph {workflow.name!r}, "
            yield from _clashes(f"{prefix}metadata.placement", inherited, workflow.placement)
            base = self._tightened(inherited, workflow.placement)
            for node in workflow.by_address.values():
                if node.placement.topology:
                    outer = self._declared(workflow, base, node.address[:-1])
                    yield from _clashes(prefix + _where(node), outer, node.placement)
                for child in workflow.included(node):
                    handed = self._declared(workflow, base, node.address)
                    if (key := (child.digest, _labels(handed))) not in seen:
                        seen.add(key)
                        pending.append((child, handed))


def required_code(node: Node, offer: str | None) -> tuple[str, ...]:
    """An agent's model and tools have no code."""
    return node.settings.required_code() if offer is not None and offer.startswith("skill:") else ()


def _clashes(where: str, outer: Placement, inner: Placement) -> Iterator[str]:
    for label, values in inner.topology.items():
        allowed = outer.topology.get(label)
        if not values:
            yield f"{where}: topology {label!r} accepts no value, so no cell could fit. List at least one"
        elif allowed and set(allowed).isdisjoint(values):
            yield (
                f"{where}: topology {label!r} must be {' or '.join(values)} here, but what encloses it "
                f"requires {' or '.join(allowed)}, so no cell could fit. Give them a value in common"
            )


def _labels(placement: Placement) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """Sorted, so that requirements which mean the same are equal."""
    return tuple(sorted((label, tuple(sorted(set(values)))) for label, values in placement.topology.items()))


def _where(node: Node) -> str:
    return ".".join(node.address)
