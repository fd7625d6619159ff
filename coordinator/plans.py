"""What is worked out once for a workflow and shared by its runs."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import cast

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.core.origin import Origin
from cellmesh.dsl.load import restore
from cellmesh.dsl.model import Node, Workflow
from cellmesh.executors.machine import Effect, Executor
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.encoding import digest
from cellmesh.journal.records import Kind, Path, Record
from cellmesh.placement.ladder import Requirements
from cellmesh.placement.needs import Needs, required_code

KEPT_PLANS = 128


class Pin(msgspec.Struct, frozen=True):
    """A document that a run has migrated to."""

    digest: bytes
    published: bool
    sources: tuple[bytes, ...]


class Plan:
    def __init__(self, workflow: Workflow, origin: Origin, levels: Sequence[str]) -> None:
        self.workflow = workflow
        self.needs = Needs(workflow, levels, inherited=origin.inherited, published=origin.published)
        self.levels, self._inherited, self._published = tuple(levels), origin.inherited, origin.published
        self.faults = self.needs.faults()
        nodes = (node for member in workflow.family().values() for node in member.by_address.values())
        effects = {effect for node in nodes for effect in cast(Executor, node.settings).needs()}
        self.offers = tuple(sorted({effect.offer for effect in effects}))
        self._own: dict[tuple[Node, Effect], Requirements] = {}
        self._below: dict[tuple[str, ...], Needs] = {}

    def pin(self) -> Pin:
        sources = tuple(member.source for member in self.workflow.family().values())
        return Pin(self.workflow.digest, self._published, sources)

    def successor(self, pin: Pin) -> "Plan":
        """Of a run that migrates, and follows the latest rules from then on. Raises `DocumentError`."""
        origin = Origin(workflow="", digest=pin.digest, published=pin.published, inherited=self._inherited)
        return plans_for(self.levels).of(origin, Record(Kind.MIGRATE, 0, objects=pin.sources))

    def of_run(self, origin: Origin) -> Origin:
        """The origin of a run, as if it had started with this plan."""
        own = self.workflow
        return replace(
            origin, workflow=own.name, digest=own.digest, format=own.format, published=self._published
        )

    def has(self, node: Node) -> bool:
        return any(each.by_address.get(node.address) is node for each in self.workflow.family().values())

    def need(self, node: Node, effect: Effect, path: Path) -> Requirements:
        if (need := self._own.get((node, effect))) is not None:
            return need
        if self.workflow.by_address.get(node.address) is node:
            return self._own.setdefault((node, effect), self.needs.step(node, effect.offer))
        # A compensation left by a child. Its path ends with the step that it undoes, and itself.
        own = path if path[-1][0] == node.id else path[:-1]  # An agent's turn or call lies one deeper.
        around = tuple(name for name, _ in own[:-2])
        if around not in self._below:
            self._below[around] = self._needs_under(around)
        return self._below[around].step(node, effect.offer)

    def inbox_level(self, node: Node) -> str | None:
        """The highest at which the node takes messages. In format 1 it took any that its run could read."""
        return (self.needs.step(node, None) if self.workflow.format > 1 else self.needs.coordinator).clearance

    def _needs_under(self, around: tuple[str, ...]) -> Needs:
        """Of the child inside these nodes, which may have read anything that this run's coordinator may."""
        workflow, needs, holder = self.workflow, self.needs, None
        for name in around:
            undo = holder and holder.compensate
            namesakes = (node for node in workflow.by_address.values() if node.id == name)
            holder = next((n for n in namesakes if workflow.holder(n) is holder and n is not undo), None)
            if holder is not None and (children := workflow.included(holder)):
                inherited = replace(needs.for_child(holder), clearance=self.needs.coordinator.clearance)
                workflow, holder = children[0], None
                needs = Needs(workflow, self.levels, inherited=inherited)
        return needs


def requirements(workflow: Workflow, needs: Needs) -> Iterator[tuple[Requirements, str]]:
    """What some cell must meet, for the coordinator and then for each effect, and where that arises."""
    yield needs.coordinator, workflow.name
    for member in workflow.family().values():
        for node in member.by_address.values():
            for effect in cast(Executor, node.settings).needs():
                # The coordinator's need covers the clearance of children.
                anywhere = Requirements(effect.offer, code=required_code(node, effect.offer))
                need = needs.step(node, effect.offer) if member is workflow else anywhere
                yield need.asked_by(None, member.name), ".".join(node.address)


class Plans:
    def __init__(self, levels: Sequence[str]) -> None:
        self._levels = levels
        self._kept: OrderedDict[tuple[bytes, int, bool, bytes], Plan] = OrderedDict()

    def of(self, origin: Origin, source: Workflow | Record) -> Plan:
        """The source is the workflow, or the start that pins it. Raises `DocumentError`."""
        key = (origin.digest, origin.format, origin.published, msgspec.json.encode(origin.inherited))
        plan = self._kept.pop(key, None)
        if plan is None:
            if isinstance(source, Record):
                source = _restored(origin, source.objects)
            elif source.format != origin.format:
                source = _restored(origin, [member.source for member in source.family().values()])
            plan = Plan(source, origin, self._levels)
        self._kept[key] = plan
        if len(self._kept) > KEPT_PLANS:
            self._kept.popitem(last=False)
        return plan


plans_for = lru_cache(4)(Plans)
"""By a mesh's levels, for a reader that has no `Storage`. Runs mostly share a few documents."""


def _restored(origin: Origin, sources: Sequence[bytes]) -> Workflow:
    return restore(origin.digest, {digest(data): data for data in sources}, NODE_TYPES, origin.format)
