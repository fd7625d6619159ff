"""One pass through a graph: which nodes run, which are skipped, and how the pass ends."""

from typing import Any, cast

from msgspec.structs import replace

from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.core.state import ROOT, STOPPED, Frame, Route, State
from cellmesh.coordinator.core.step import Step
from cellmesh.coordinator.core.tally import BLOCKED, DEAD, Call, Closed, Exit, GraphProgress, How, Tally
from cellmesh.dsl.expr import ExpressionError, Template
from cellmesh.dsl.model import DEFAULT, ERROR, OK, TIMEOUT, Edge, Graph, Node
from cellmesh.dsl.values import Json, encode
from cellmesh.executors.machine import (
    CANCELLED,
    Arrivals,
    Captured,
    Executor,
    Fault,
    Names,
    Result,
    bad_expression,
    described,
)
from cellmesh.journal.records import Kind, Path, path_text


class Flow(GraphProgress):
    outer: Captured
    memory: int
    left: int
    """Nodes that have not ended or been skipped."""
    outputs: dict[str, Json] = {}
    errors: dict[str, Json] = {}
    exits: dict[str, Exit] = {}
    """In the order in which they were left."""
    tallies: dict[str, Tally] = {}
    running: dict[str, int] = {}
    handlers: dict[str, tuple[Result, int]] = {}
    """By node, a bad outcome and how many of the nodes that it led to may still run."""
    handled: dict[str, list[str]] = {}
    """By node, those whose bad outcomes led to it."""
    led_to: dict[str, list[str]] = {}
    """By merge that has ended, the nodes that it led to, which handle what it was to handle."""
    absorbed: list[str] = []
    tokens: int = 0
    failure: Result | None = None
    over: bool = False

    @staticmethod
    def start(state: State, graph: Graph, parent: int, path: Path, outer: Names, memory: int) -> "Flow":
        flow = Flow(
            state.next_id(), parent, path, graph.address, {}, [], Captured(outer), memory, len(graph.nodes)
        )
        for name, edges in graph.incoming.items():
            if not edges:
                flow.called[name] = False
                state.later(flow._start, graph.nodes[name], None)
        return state.add(flow)

    def stop(self, state: State) -> None:
        self._abort(state, STOPPED)

    def lay(self, state: State, exits: dict[str, Exit]) -> None:
        """Go on in a new graph, in which these nodes have been left. Those that run have counterparts."""
        graph = self._graph(state)
        own = {name: exit for name, exit in exits.items() if name in graph.nodes}
        self.exits, self.tallies, self.left = exits, {}, len(graph.nodes) - len(own)
        self.called = dict.fromkeys(self.running, False)
        self.called |= {name: exit.how not in (How.RAN, How.STOPPED) for name, exit in own.items()}
        self.led_to = {
            name: [edge.target for edge, closed in exit.edges(graph.outgoing[name]) if closed is None]
            for name, exit in own.items()
            if name in self.led_to
        }
        for name in [name for name, skipped in self.called.items() if not skipped]:
            if (merge := graph.nodes[name].settings.merge()) and merge.cancel_rest:
                self._cancel_losers(state, graph, name)
        for name, edges in graph.incoming.items():
            if not edges and name not in self.called:
                self.called[name] = False
                state.later(self._start, graph.nodes[name], None)
        for name, exit in own.items():
            for edge, closed in exit.edges(graph.outgoing[name]):
                self._arrive(state, graph, edge, closed)

    def branches(self) -> int:
        return max(len(self.called) - len(self.exits), 1)

    def names(self, state: State, node: Node) -> dict[str, Any]:
        return self._names(state, node.reads, node.handles)

    def resume(self, state: State, child: Frame, result: Result) -> None:
        graph, memory = self._graph(state), state.memories.get(self.memory)
        node = graph.nodes[child.path[-1][0]]
        del self.running[node.id]
        self.tokens += result.tokens
        if self.failure is not None:
            if self.parent == ROOT:  # `finally` sees how the steps that were stopped have ended.
                self._keep(node.id, result)
            self._finish_if_over(state)
        elif result.fault and result.outcome == CANCELLED:
            # Dropping the branch of a gate must not become a way around it.
            closed = DEAD if cast(Executor, node.settings).overridable else BLOCKED
            tried = cast(Step, child).attempt and node.id not in graph.racers
            if dropped := closed if tried else self._drop_handler(state, node.id, closed):
                self._leave(state, node.id, [], dropped, How.STOPPED)
        elif memory is not None and child.path in memory.routes:
            self._retrace(state, node, memory.routes[child.path])
        else:
            self._route(state, node, result)

    def _graph(self, state: State) -> Graph:
        return state.workflow.graphs[self.address]

    def _names(self, state: State, reads: tuple[str, ...], handles: tuple[str, ...] = ()) -> dict[str, Any]:
        """Only what is read is gathered, so a step costs the same in a graph of any size."""
        own, outer = self._graph(state).nodes, self.outer.names
        names = state.current(outer)
        nodes = names["nodes"] = {}
        errors = names["errors"] = {}
        for name in reads:
            outputs, failures = (
                (self.outputs, self.errors) if name in own else (outer["nodes"], outer["errors"])
            )
            if name in outputs:
                nodes[name] = outputs[name]
            if name in failures:
                errors[name] = failures[name]
        if handles:
            names["handles"] = {
                name: state.handle(self._path_of(name)) if name in own else outer["handles"][name]
                for name in handles
            }
        return names

    def _path_of(self, name: str) -> Path:
        return (*self.path, (name, None))

    def _start(self, state: State, node: Node, arrivals: Arrivals | None) -> None:
        if self.failure is None:
            path = self._path_of(node.id)
            step = Step(state.next_id(), self.id, path, node.address, self.memory, arrivals=arrivals)
            self.running[node.id] = step.start(state).id

    def _skip(self, state: State, name: str, closed: Closed, how: How = How.SKIPPED) -> None:
        if self.failure is not None:
            return
        state.emit(Kind.SKIPPED, self._path_of(name), outcome="blocked" if closed.blocked else None)
        self.called[name] = True
        if dropped := self._drop_handler(state, name, closed):
            self._leave(state, name, [], dropped, how)

    def _await_handlers(self, state: State, name: str, result: Result, taken: list[Edge]) -> bool:
        """A bad outcome is handled only if a node that it leads to runs. False if none of them can."""
        if state.origin.format == 1:
            return bool(taken)
        usual = {edge.target for edge in self._graph(state).outgoing[name] if edge.case in (None, OK)}
        if any(edge.target in usual for edge in taken):  # The run goes the same way whatever the outcome.
            return True
        self.handlers[name] = result, 0
        return self._add_handlers(name, [edge.target for edge in taken]) > 0

    def _add_handlers(self, source: str, targets: list[str]) -> int:
        """Gives how many there now are."""
        result, count = self.handlers[source]
        pending, seen = list(targets), set()
        while pending:
            if (target := pending.pop()) in seen or self.called.get(target):
                continue
            seen.add(target)
            if target in self.led_to:
                pending += self.led_to[target]
            else:
                self.handled.setdefault(target, []).append(source)
                count += 1
        self.handlers[source] = result, count
        return count

    def _drop_handler(self, state: State, name: str, closed: Closed) -> Closed | None:
        """The node handles nothing. Gives how its edges close, or None if that ends the pass."""
        for source in self.handled.pop(name, ()):
            result, left = self.handlers[source]
            self.handlers[source] = result, left - 1
            if left > 1:
                continue
            if name not in self._graph(state).racers or not self._absorbs(state, source, result):
                self._unhandled(state, source, result, name)
                return None
            closed = Closed(True, result)
        return closed

    def _depart(self, state: State, node: Node, result: Result, taken: list[Edge]) -> None:
        """A merge with edges handles nothing itself, but passes that on to the nodes that it leads to."""
        closed: Closed | None = BLOCKED if result.fault else DEAD
        if closed is DEAD and node.settings.merge() and self._graph(state).outgoing[node.id]:
            self.led_to[node.id] = targets = [edge.target for edge in taken]
            for source in self.handled.get(node.id, ()):
                self._add_handlers(source, targets)
            closed = self._drop_handler(state, node.id, DEAD)
        if closed is not None:
            self._leave(state, node.id, taken, closed, result)

    def _unhandled(self, state: State, name: str, result: Result, handler: str) -> None:
        if (memory := state.memories.get(self.memory)) is not None:
            # Another attempt of the node around it must try the step again.
            memory.results.pop(self._path_of(name), None)
            memory.routes.pop(self._path_of(name), None)
        missed = "led to no other node" if handler in self.led_to else "was skipped"
        self._abort(state, replace(result, error=f"{result.error} (its handler {handler!r} {missed})"))

    def _absorbs(self, state: State, name: str, result: Result) -> bool:
        if absorbs := name in self._graph(state).racers and result.outcome in (ERROR, TIMEOUT):
            self.absorbed.append(result.node)
            state.tolerated.add(result)
        return absorbs

    def _retrace(self, state: State, node: Node, route: Route) -> None:
        """Evaluated again, a `set` or a `when` would see the variables and the time of a later moment."""
        result, edges = route.result, self._graph(state).outgoing[node.id]
        taken = [edges[place] for place in route.taken]
        self._keep(node.id, result)
        if route.variables:
            state.vars = {**state.vars, **route.variables}
        if result.fault:
            self._await_handlers(state, node.id, result, taken)
        self._depart(state, node, result, taken)

    def _route(self, state: State, node: Node, result: Result, faulted: bool = False) -> None:
        path, edges = self._path_of(node.id), self._graph(state).outgoing[node.id]
        self._keep(node.id, result)
        try:
            taken = self._follow(state, node, edges, result)
        except ExpressionError as error:
            cause = replace(state.typed(bad_expression(error)), node=path_text(path))
            state.emit(Kind.FAULTED, path, outcome=ERROR, payload=encode({"error": cause.error}))
            if faulted:
                self._abort(state, cause)
            else:
                self._route(state, node, cause, faulted=True)
            return
        if result.fault is None and node.end is not None:
            earlier = self._failure_before(state, node.id, outwards=True)
            why = _after(f"{path_text(path)} ended the run as {node.end}", earlier)
            state.end(Status(node.end.value), why, earlier)
            self.stop(state)
        elif result.fault is None or self._await_handlers(state, node.id, result, taken):
            if (memory := state.memories.get(self.memory)) is not None:
                written, chosen = {name: state.vars[name] for name in _sets(node, result)}, set(taken)
                memory.results.setdefault(path, result)
                memory.routes[path] = Route(
                    result, [at for at, edge in enumerate(edges) if edge in chosen], written
                )
            self._depart(state, node, result, taken)
        elif self._absorbs(state, node.id, result):
            self._leave(state, node.id, [], Closed(True, result), result)
        else:
            handles = node.end is not None or node.id in self.handled
            earlier = self._failure_before(state, node.id) if handles else None
            self._abort(state, replace(result, error=_after(result.error, earlier)))

    def _failure_before(self, state: State, name: str, outwards: bool = False) -> Result | None:
        """The latest bad outcome that led the run to this node, in this graph or else in one around it."""
        if state.origin.format == 1:
            return None
        graph, causes, seen, frontier = self._graph(state), set(), {name}, [name]
        while frontier:
            for edge in graph.incoming[frontier.pop()]:
                if isinstance(told := self.errors.get(edge.source), dict) and told["outcome"] == edge.case:
                    causes.add(edge.source)
                if edge.source not in seen and not self.called.get(edge.source, True):
                    seen.add(edge.source)
                    frontier.append(edge.source)
        if (cause := next((each for each in reversed(self.failed) if each in causes), None)) is not None:
            told = self.errors[cause]
            types = (told.get("type", told["outcome"]),)
            return Result(None, told["outcome"], Fault.REJECTED, told["message"], told["node"], types=types)
        frame: Frame = self
        while outwards and (outer := state.frames.get(frame.parent)) is not None:
            if isinstance(outer, Flow):
                return outer._failure_before(state, frame.path[-1][0], outwards)
            frame = outer
        return None

    def _keep(self, name: str, result: Result) -> None:
        if result.skipped or (result.fault and result.output is None):
            self.outputs.pop(name, None)
        else:
            self.outputs[name] = result.output
        if result.fault:
            self.failed.append(name)
            self.errors[name] = described(result)
        elif result.tolerated is not None:
            self.errors[name] = result.tolerated

    def _follow(self, state: State, node: Node, edges: tuple[Edge, ...], result: Result) -> list[Edge]:
        """Write the node's variables and say which of its edges are taken."""
        fit = fitting(node, edges, result)
        sets = _sets(node, result)
        if not (sets or [edge for edge in fit if edge.when is not None]):
            return fit
        names = self.names(state, node)
        names["output"] = result.output
        if sets:
            names["vars"] = {**state.vars, **{name: value.render(names) for name, value in sets.items()}}
        taken = [edge for edge in fit if edge.when is None or edge.when.test(names)]
        state.vars = names["vars"]
        return taken

    def _leave(self, state: State, name: str, taken: list[Edge], closed: Closed, end: Result | How) -> None:
        self.left -= 1
        graph = self._graph(state)
        untaken: tuple[int, ...] = ()
        if len(taken) < len(edges := graph.outgoing[name]):
            chosen = set(taken)
            untaken = tuple(at for at, edge in enumerate(edges) if edge not in chosen)
        if isinstance(end, Result):
            exit = Exit(How.RAN, end.outcome, end.fault is not None, untaken, closed)
        else:
            exit = Exit(end, OK, False, untaken, closed)
        self.exits[name] = exit
        for edge, way in exit.edges(edges):
            self._arrive(state, graph, edge, way)
        self._finish_if_over(state)

    def _arrive(self, state: State, graph: Graph, edge: Edge, closed: Closed | None) -> None:
        name = edge.target
        if name in self.called:
            return
        node, edges = graph.nodes[name], graph.incoming[name]
        if (merge := node.settings.merge()) is None and closed is None and len(edges) == 1:
            self.called[name] = False
            state.later(self._start, node, None)
            return
        tally = self.tallies.pop(name, None) or Tally(len(edges))
        call = tally.count(edge.source, closed, merge)
        if call is Call.WAIT:
            self.tallies[name] = tally
            return
        self.called[name] = False
        if call is Call.SKIP:
            state.later(self._skip, name, tally.closed)
        elif merge is None:
            state.later(self._start, node, None)
        else:
            outputs = {
                each.source: self.outputs.get(each.source) for each in edges if each.source in tally.taken
            }
            state.later(self._start, node, Arrivals(outputs, tally.closed.absorbed if tally.closed else None))
            if merge.cancel_rest:
                state.later(self._cancel_losers, graph, name)

    def _cancel_losers(self, state: State, graph: Graph, merge: str) -> None:
        """Stop the nodes whose every path leads to a merge that needs them no more."""
        useless: dict[str, int] = {}
        frontier = [merge]
        while frontier:
            for edge in graph.incoming[frontier.pop()]:
                name = edge.source
                useless[name] = useless.get(name, 0) + 1
                if useless[name] < len(graph.outgoing[name]):
                    continue
                if name not in self.called:
                    self.called[name] = False
                    state.later(self._skip, name, DEAD, How.LOST)
                    frontier.append(name)
                elif name in self.running:
                    state.stop(self.running[name])
                    frontier.append(name)

    def _abort(self, state: State, cause: Result) -> None:
        if self.failure is None:
            self.failure = cause
            state.tolerated.withdraw(self.absorbed)
            for step in self.running.values():
                state.later(State.stop, step)
            self._finish_if_over(state)

    def _finish_if_over(self, state: State) -> None:
        if not self.over and not (self.running if self.failure else self.left):
            self.over = True
            state.finish(self, replace(self.failure or self._output(state), tokens=self.tokens))

    def _output(self, state: State) -> Result:
        graph = self._graph(state)
        if graph.output is None:
            failed = set(self.failed)
            ends = (name for name, edges in graph.outgoing.items() if not edges and name not in failed)
            return Result({name: self.outputs[name] for name in ends if name in self.outputs})
        try:
            return Result(graph.output.render(self._names(state, graph.reads)))
        except ExpressionError as error:
            return replace(bad_expression(f"the output failed: {error}"), node=path_text(self.path))


def _after(error: str, earlier: Result | None) -> str:
    return error if earlier is None else f"{error}, after {earlier.node}: {earlier.error}"


def fitting(node: Node, edges: tuple[Edge, ...], result: Result) -> list[Edge]:
    """The edges that go with an outcome, whatever their `when`."""
    if result.fault:
        return [edge for edge in edges if edge.case == result.outcome]
    if len(always := [edge for edge in edges if edge.case is None]) == len(edges):
        return always
    named = result.skipped or any(edge.case == result.outcome for edge in edges)
    case = result.outcome if named or node.settings.outcomes().good is not None else DEFAULT
    return [edge for edge in edges if edge.case is None or edge.case == case]


def _sets(node: Node, result: Result) -> dict[str, Template]:
    return node.set if result.fault is None and not result.skipped else {}
