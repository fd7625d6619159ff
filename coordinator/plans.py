"""What is worked out once for a workflow and shared by its runs."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import cast

import msgspec

from cellmesh.coordinator.core.origin import Origin
from cellmesh.dsl.load import restore
from cellmesh.dsl.model import Node, Placement, Workflow
from cellmesh.executors.machine import Effect, Executor
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.encoding import digest
from cellmesh.journal.records import Record
from cellmesh.placement.ladder import Requirements
from cellmesh.placement.needs import Needs

KEPT_PLANS = 128


class Plan:
    def __init__(self, workflow: Workflow, origin: Origin, levels: Sequence[str]) -> None:
        self.workflow = workflow
        self.needs = Needs(workflow, levels, inherited=origin.inherited, published=origin.published)
        self._levels = levels
        self.faults = self.needs.faults()
        nodes = (node for member in workflow.family().values() for node in member.by_address.values())
        effects = {effect for node in nodes for effect in cast(Executor, node.settings).needs()}
        self.offers = tuple(sorted({effect.offer for effect in effects}))

    def need(self, node: Node, effect: Effect) -> Requirements:
        if self.workflow.by_address.get(node.address) is node:
            return self.needs.step(node, effect.offer)
        # A compensation left by a child. It may have read anything that this run's coordinator may see.
        child = next(
            each for each in self.workflow.family().values() if each.by_address.get(node.address) is node
        )
        ours = self.needs.coordinator
        inherited = Placement(dict(ours.topology), ours.clearance)
        return Needs(child, self._levels, inherited=inherited).step(node, effect.offer)


class Plans:
    def __init__(self, levels: Sequence[str]) -> None:
        self._levels = levels
        self._kept: OrderedDict[tuple[bytes, bool, bytes], Plan] = OrderedDict()

    def of(self, origin: Origin, source: Workflow | Record) -> Plan:
        """The source is the workflow, or the start that pins it. Raises `DocumentError`."""
        key = (origin.digest, origin.published, msgspec.json.encode(origin.inherited))
        plan = self._kept.pop(key, None)
        if plan is None:
            if isinstance(source, Record):
                source = restore(origin.digest, {digest(data): data for data in source.objects}, NODE_TYPES)
            plan = Plan(source, origin, self._levels)
        self._kept[key] = plan
        if len(self._kept) > KEPT_PLANS:
            self._kept.popitem(last=False)
        return plan
