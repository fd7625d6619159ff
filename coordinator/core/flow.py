"""One pass through a graph: which nodes run, which are skipped, and how the pass ends."""

from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.core.state import STOPPED, Done, Settled, State
from cellmesh.coordinator.core.step import PASSED_OVER, Step
from cellmesh.coordinator.core.tally import BLOCKED, DEAD, Call, Closed, Tally
from cellmesh.dsl.expr import ExpressionError, Template
from cellmesh.dsl.model import DEFAULT, ERROR, TIMEOUT, Edge, Graph, Node
from cellmesh.dsl.values import Json, encode
from cellmesh.executors.machine import CANCELLED, Arrivals, Executor, Names, Result, described, failure
from cellmesh.journal.records import Kind, Path, path_text


class Flow:
    def __init__(
        self, state: State, graph: Graph, path: Path, outer: Names, settled: Settled | None, done: Done
    ) -> None:
        self._state, self._graph, self._path, self._outer = state, graph, path, outer
        self._settled, self._done = settled, done
        self._outputs: dict[str, Json] = {}
        self._errors: dict[str, Json] = {}
        self._tallies: dict[str, Tally] = {}
        self._running: dict[str, Step] = {}
        self._called: set[str] = set()
        """Nodes that run or are skipped, whatever their other edges may still bring."""
        self._failed: set[str] = set()
        self._skipped: set[str] = set()
        self._handlers: dict[str, tuple[Result, int]] = {}
        """By node, a bad outcome and how many of the nodes that it led to may still run."""
        self._handled: dict[str, list[str]] = {}
        """By node, those whose bad outcomes led to it."""
        self._absorbed: list[Result] = []
        self._left = len(graph.nodes)
        self._tokens = 0
        self._failure: Result | None = None
        self._over = False
        for name, edges in graph.incoming.items():
            if not edges:
                self._called.add(name)
                state.later(self._start, graph.nodes[name], None)

    def stop(self) -> None:
        self._abort(STOPPED)

    def _names(self, reads: tuple[str, ...], handles: tuple[str, ...] = ()) -> dict[str, Any]:
        """Only what is read is gathered, so a step costs the same in a graph of any size."""
        own, outer = self._graph.nodes, self._outer
        names = self._state.current(outer)
        for key, local in (("nodes", self._outputs), ("errors", self._errors)):
            picked = names[key] = {}
            for name in reads:
                source = local if name in own else outer[key]
                if name in source:
                    picked[name] = source[name]
        if handles:
            names["handles"] = {
                name: self._state.handle(self._path_of(name)) if name in own else outer["handles"][name]
                for name in handles
            }
        return names

    def _path_of(self, name: str) -> Path:
        return (*self._path, (name, None))

    def _start(self, node: Node, arrivals: Arrivals | None) -> None:
        if self._failure is None:
            scope = partial(self._names, node.reads, node.handles)
            step = Step(
                self._state, node, self._path_of(node.id), scope, self._settled, partial(self._ended, node)
            )
            step.arrivals = arrivals
            self._running[node.id] = step.start()

    def _skip(self, name: str, closed: Closed) -> None:
        if self._failure is not None:
            return
        self._state.emit(Kind.SKIPPED, self._path_of(name), outcome="blocked" if closed.blocked else None)
        self._skipped.add(name)
        for source in self._handled.pop(name, ()):
            result, left = self._handlers.pop(source)
            if left > 1:
                self._handlers[source] = result, left - 1
            elif self._absorbs(source, result):
                closed = Closed(True, result)
            else:
                self._unhandled(source, result, name)
                return
        self._leave(name, [], closed)

    def _await_handlers(self, name: str, result: Result, taken: list[Edge]) -> bool:
        """A bad outcome is handled only if a node that it leads to runs. False if none of them can."""
        if self._state.origin.format == 1:
            return bool(taken)
        if targets := {edge.target for edge in taken} - self._skipped:
            self._handlers[name] = result, len(targets)
            for target in targets:
                self._handled.setdefault(target, []).append(name)
        return bool(targets)

    def _unhandled(self, name: str, result: Result, handler: str) -> None:
        if self._settled is not None:  # Another attempt of the node around it must try the step again.
            self._settled.results.pop(self._path_of(name), None)
            self._settled.routes.pop(self._path_of(name), None)
        self._abort(replace(result, error=f"{result.error} (its handler {handler!r} was skipped)"))

    def _absorbs(self, name: str, result: Result) -> bool:
        if absorbs := name in self._graph.racers and result.outcome in (ERROR, TIMEOUT):
            self._absorbed.append(result)
            self._state.tolerated.add(result)
        return absorbs

    def _ended(self, node: Node, result: Result) -> None:
        del self._running[node.id]
        self._tokens += result.tokens
        if self._failure is not None:
            self._finish_if_over()
        elif result.fault and result.outcome == CANCELLED:
            # Dropping the branch of a gate must not become a way around it.
            self._leave(node.id, [], DEAD if cast(Executor, node.settings).overridable else BLOCKED)
        elif self._settled is not None and (route := self._settled.routes.get(self._path_of(node.id))):
            self._retrace(node, *route)
        else:
            self._route(node, result)

    def _retrace(self, node: Node, result: Result, taken: list[Edge], written: dict[str, Json]) -> None:
        """Evaluated again, a `set` or a `when` would see the variables and the time of a later moment."""
        self._keep(node.id, result)
        if written:
            self._state.vars = {**self._state.vars, **written}
        if result.fault:
            self._await_handlers(node.id, result, taken)
        self._leave(node.id, taken, BLOCKED if result.fault else DEAD)

    def _route(self, node: Node, result: Result, faulted: bool = False) -> None:
        path = self._path_of(node.id)
        self._keep(node.id, result)
        try:
            taken = self._follow(node, result)
        except ExpressionError as error:
            cause = replace(failure(str(error)), node=path_text(path))
            self._state.emit(Kind.FAULTED, path, outcome=ERROR, payload=encode({"error": cause.error}))
            if faulted:
                self._abort(cause)
            else:
                self._route(node, cause, faulted=True)
            return
        if result.fault is None and node.end is not None:
            self._state.host.end(Status(node.end.value), f"{path_text(path)} ended the run as {node.end}")
            self.stop()
        elif result.fault is None or self._await_handlers(node.id, result, taken):
            if self._settled is not None:
                written = {name: self._state.vars[name] for name in _sets(node, result)}
                self._settled.results.setdefault(path, result)
                self._settled.routes[path] = result, taken, written
            self._leave(node.id, taken, BLOCKED if result.fault else DEAD)
        elif self._absorbs(node.id, result):
            self._leave(node.id, [], Closed(True, result))
        else:
            self._abort(result)

    def _keep(self, name: str, result: Result) -> None:
        if result is PASSED_OVER or (result.fault and result.output is None):
            self._outputs.pop(name, None)
        else:
            self._outputs[name] = result.output
        if result.fault:
            self._failed.add(name)
            self._errors[name] = described(result)
        elif result.tolerated is not None:
            self._errors[name] = result.tolerated

    def _follow(self, node: Node, result: Result) -> list[Edge]:
        """Write the node's variables and say which of its edges are taken."""
        edges = self._graph.outgoing[node.id]
        if result.fault:
            fitting = [edge for edge in edges if edge.case == result.outcome]
        else:
            named = result is PASSED_OVER or any(edge.case == result.outcome for edge in edges)
            case = result.outcome if named or node.settings.outcomes().good is not None else DEFAULT
            fitting = [edge for edge in edges if edge.case is None or edge.case == case]
        sets = _sets(node, result)
        if not sets and all(edge.when is None for edge in fitting):
            return fitting
        names = self._names(node.reads, node.handles)
        names["output"] = result.output
        if sets:
            names["vars"] = {
                **self._state.vars,
                **{name: value.render(names) for name, value in sets.items()},
            }
        taken = [edge for edge in fitting if edge.when is None or edge.when.test(names)]
        self._state.vars = names["vars"]
        return taken

    def _leave(self, name: str, taken: list[Edge], closed: Closed) -> None:
        self._left -= 1
        chosen = set(taken)
        # Two edges from one node to a merge are alternatives: the one not taken must not block the other.
        reached = {edge.target for edge in taken}
        for edge in self._graph.outgoing[name]:
            self._arrive(edge, None if edge in chosen else DEAD if edge.target in reached else closed)
        self._finish_if_over()

    def _arrive(self, edge: Edge, closed: Closed | None) -> None:
        name = edge.target
        if name in self._called:
            return
        node, edges = self._graph.nodes[name], self._graph.incoming[name]
        tally = self._tallies.pop(name, None) or Tally(len(edges), node.settings.merge())
        call = tally.count(edge.source, closed)
        if call is Call.WAIT:
            self._tallies[name] = tally
            return
        self._called.add(name)
        if call is Call.SKIP:
            self._state.later(self._skip, name, tally.closed)
        elif tally.merge is None:
            self._state.later(self._start, node, None)
        else:
            outputs = {
                each.source: self._outputs.get(each.source) for each in edges if each.source in tally.taken
            }
            self._state.later(
                self._start, node, Arrivals(outputs, tally.closed.absorbed if tally.closed else None)
            )
            if tally.merge.cancel_rest:
                self._state.later(self._cancel_losers, name)

    def _cancel_losers(self, merge: str) -> None:
        """Stop the nodes whose every path leads to a merge that needs them no more."""
        graph = self._graph
        useless: dict[str, int] = {}
        frontier = [merge]
        while frontier:
            for edge in graph.incoming[frontier.pop()]:
                name = edge.source
                useless[name] = useless.get(name, 0) + 1
                if useless[name] < len(graph.outgoing[name]):
                    continue
                if name not in self._called:
                    self._called.add(name)
                    self._state.later(self._skip, name, DEAD)
                    frontier.append(name)
                elif name in self._running:
                    self._running[name].stop()
                    frontier.append(name)

    def _abort(self, cause: Result) -> None:
        if self._failure is None:
            self._failure = cause
            self._state.tolerated.withdraw(self._absorbed)
            for step in self._running.values():
                self._state.later(step.stop)
            self._finish_if_over()

    def _finish_if_over(self) -> None:
        if not self._over and not (self._running if self._failure else self._left):
            self._over = True
            self._state.later(self._done, replace(self._failure or self._output(), tokens=self._tokens))

    def _output(self) -> Result:
        graph = self._graph
        if graph.output is None:
            ends = (name for name, edges in graph.outgoing.items() if not edges and name not in self._failed)
            return Result({name: self._outputs[name] for name in ends if name in self._outputs})
        try:
            return Result(graph.output.render(self._names(graph.reads)))
        except ExpressionError as error:
            return replace(failure(f"the output failed: {error}"), node=path_text(self._path))


def _sets(node: Node, result: Result) -> dict[str, Template]:
    return node.set if result.fault is None and result is not PASSED_OVER else {}
