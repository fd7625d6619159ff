"""The values that a document is going to read from a run, and that will not be there."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from cellmesh.coordinator.core.flow import Flow
from cellmesh.coordinator.core.iterations import Iterations
from cellmesh.coordinator.core.migration.controls import in_order
from cellmesh.coordinator.core.root import Root
from cellmesh.coordinator.core.state import ROOT, Frame, State
from cellmesh.coordinator.core.step import Step
from cellmesh.coordinator.core.turn import MachineBase
from cellmesh.dsl.expr import Expression, Template
from cellmesh.dsl.expr.references import Keys, Selections
from cellmesh.dsl.model import Address, Graph, Node
from cellmesh.executors.climb import Climb, ClimbState
from cellmesh.placement.parts import parts

UNKNOWN = object()
"""In place of a value that is still to come."""

Scope: TypeAlias = Mapping[str, Any]
"""By name, what is known of it. A name that it lacks may hold anything."""
Missing: TypeAlias = dict[tuple[Address, Keys], None]
"""Each read, with the address of its node, or of the graph whose output has it."""


class Reads:
    """A walk through all that may still run. `skipped` are, by flow, the nodes that it is about to skip."""

    def __init__(self, state: State, skipped: Mapping[int, Collection[str]]) -> None:
        self._state, self._skipped = state, skipped
        self._variables: dict[str, Any] = dict(state.vars)
        self._selections: dict[Expression | Template, Selections] = {}
        self._guards: dict[Graph, set[Keys]] = {}
        self._under: dict[int, list[Frame]] = defaultdict(list)
        self.missing: Missing = {}
        for frame in state.frames.values():
            self._under[frame.parent].append(frame)

    def of_run(self) -> Missing:
        scope = {"input": self._state.input, "vars": self._variables, "nodes": {}, "errors": {}}
        workflow, seen = self._state.workflow, self._state.frame(ROOT, Root).seen
        at_the_end: Scope = {**(seen.names if seen else scope), "vars": self._variables}
        for flow in self._under[ROOT]:
            if isinstance(flow, Flow):
                at_the_end = self._graph(workflow.graph, flow, scope, set())
        if workflow.final is not None:
            self._node(workflow.final, None, at_the_end, set())
        return self.missing

    def of_node(self, node: Node, names: Scope) -> Missing:
        self.missing = {}
        self._node(node, None, names, set())
        return self.missing

    def _graph(self, graph: Graph, flow: Flow | None, outer: Scope, guards: set[Keys]) -> Scope:
        """Gives what is known at its end."""
        over = set() if flow is None else {*flow.exits, *self._skipped.get(flow.id, ())}
        scope, guards = dict(outer), guards | self._guards_of(graph)
        for key, known in ("nodes", flow and flow.outputs), ("errors", flow and flow.errors):
            around = {name: value for name, value in outer[key].items() if name not in graph.nodes}
            scope[key] = around | {name: UNKNOWN for name in graph.nodes if name not in over} | (known or {})
        if flow is not None and flow.failure is not None:
            return scope
        for name in (name for name in in_order(graph) if name not in over):
            running = self._state.frames.get(flow.running.get(name, 0)) if flow else None
            self._node(node := graph.nodes[name], running, scope, guards)
            self._check(node.address, [edge.when for edge in graph.outgoing[name]], scope, guards)
        self._check(graph.address, graph.output, scope, guards)
        return scope

    def _guards_of(self, graph: Graph) -> set[Keys]:
        """What its edges and conditionals test for may be absent in the branches that do not read it."""
        if graph not in self._guards:
            whens = [edge.when for edges in graph.outgoing.values() for edge in edges]
            choices = [node.settings for node in graph.nodes.values() if node.settings.outcomes().needs_case]
            formulas = (
                part for part, _ in parts((whens, choices)) if isinstance(part, Expression | Template)
            )
            self._guards[graph] = {keys for each in formulas for keys in self._selected(each).tested}
        return self._guards[graph]

    def _node(self, node: Node, step: Frame | None, scope: Scope, guards: set[Keys]) -> None:
        self._check(node.address, (node.input, node.delay, node.timeout, node.remind), scope, guards)
        machines = (each for each in self._under[step.id] if isinstance(each, MachineBase)) if step else ()
        machine = next(iter(machines), None)
        for part, sees in parts(node.settings):
            inner = {name: value for name, value in scope.items() if name not in sees}
            if isinstance(part, Graph):
                self._body(node, part, machine, inner, guards)
            else:
                later = _next_state(node, machine) if "state" in sees else {}
                self._check(node.address, part, {**inner, **later}, guards)
        self._variables.update(dict.fromkeys(getattr(node.settings, "live_variables", ()), UNKNOWN))
        self._check(node.address, (node.set, node.compensate), scope, guards)
        self._variables.update(dict.fromkeys(node.set, UNKNOWN))

    def _body(
        self, node: Node, body: Graph, machine: MachineBase | None, scope: Scope, guards: set[Keys]
    ) -> None:
        """The passes and items under way, and then those to come."""
        under = self._state.frames.get(getattr(machine, "child", 0))
        if isinstance(under, Iterations):
            for flow in self._under[under.id]:
                if isinstance(flow, Flow):
                    given = {
                        key: value for key, value in flow.outer.names.items() if key in ("state", "item")
                    }
                    self._graph(body, flow, {**scope, **given}, guards)
        if machine is not None and isinstance(machine.data, ClimbState):
            if machine.data.sleeping:
                self._graph(body, None, {**scope, "state": machine.data.latest}, guards)
            self._graph(body, None, {**scope, **_next_state(node, machine)}, guards)
        elif machine is not None and isinstance(under, Iterations):
            for item in self._state.frame(machine.parent, Step).arguments[len(under.results) :]:
                self._graph(body, None, {**scope, "item": item}, guards)
        else:
            self._graph(body, None, scope, guards)

    def _check(self, address: Address, settings: object, scope: Scope, guards: set[Keys]) -> None:
        for part, _ in parts(settings):
            if isinstance(part, Node):
                self._node(part, None, scope, guards)
            elif not isinstance(part, Graph):
                found = self._selected(part)
                for absent in filter(None, (_absent(scope, keys) for keys in found.needed)):
                    if absent not in found.tested and absent not in guards:
                        self.missing[address, absent] = None

    def _selected(self, formula: Expression | Template) -> Selections:
        if formula not in self._selections:
            self._selections[formula] = Selections(formula.trees)
        return self._selections[formula]


def _absent(scope: Scope, keys: Keys) -> Keys | None:
    """The keys up to the first that is not there."""
    value = scope.get(keys[0], UNKNOWN)
    for depth, key in enumerate(keys[1:], 2):
        if value is UNKNOWN:
            break
        if not isinstance(value, dict) or key not in value:
            return keys[:depth]
        value = value[key]
    return None


def _next_state(node: Node, machine: MachineBase | None) -> Scope:
    """A loop's state can gain only the keys that the output of its body spells out."""
    data = machine and machine.data
    if not (isinstance(node.settings, Climb) and isinstance(data, ClimbState) and node.settings.body.output):
        return {}
    written = node.settings.body.output.source
    if isinstance(written, dict):
        return {"state": dict.fromkeys(written, UNKNOWN)}
    if isinstance(data.latest, dict):
        return {"state": dict.fromkeys((*data.latest, *re.findall(r"\w+", str(written))), UNKNOWN)}
    return {}
