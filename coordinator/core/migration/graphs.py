"""Laying a pass that is under way on the new graph.

What has begun stays as it is. For every other node the new graph decides afresh, from how the others ended.
"""

from msgspec.structs import replace

from cellmesh.coordinator.core.flow import Flow, fitting
from cellmesh.coordinator.core.migration.controls import (
    EdgeKey,
    edge_key,
    gains_control,
    in_order,
    is_bad,
    outermost,
)
from cellmesh.coordinator.core.migration.documents import Document, heirs
from cellmesh.coordinator.core.migration.report import Report
from cellmesh.coordinator.core.state import State
from cellmesh.coordinator.core.step_base import SKIPPED
from cellmesh.coordinator.core.tally import DEAD, PASSED_OVER, Call, Closed, Exit, How, Tally
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import OK, Edge, Node
from cellmesh.executors.machine import Fault, Result
from cellmesh.journal.records import Kind

_BEGUN = (How.RAN, How.STOPPED)
_UNDECIDED = (How.SKIPPED, How.PASSED_OVER)


class Pass:
    """`state` follows the new document already, and the steps that the flow runs have their counterparts."""

    def __init__(self, state: State, flow: Flow, old: Document, new: Document, report: Report) -> None:
        self._state, self._flow, self._old, self._new, self._report = state, flow, old, new, report
        self._before, self._after = old.workflow.graphs[flow.address], new.workflow.graphs[flow.address]
        self._was = flow.exits
        self._begun = {*flow.running, *(name for name, exit in self._was.items() if exit.how in _BEGUN)}
        self._exits: dict[str, Exit] = {}
        self._edges: dict[Edge, Closed | None] = {}
        self.skipped: set[str] = set()
        """The nodes that the flow is about to skip."""

    def lay(self) -> None:
        flow, nodes = self._flow, self._after.nodes
        flow.outputs = {name: value for name, value in flow.outputs.items() if name in nodes}
        flow.errors = {name: value for name, value in flow.errors.items() if name in nodes}
        flow.failed = [name for name in flow.failed if name in nodes]
        flow.called = {name: skipped for name, skipped in flow.called.items() if name in nodes}
        if flow.failure is not None:  # It only waits for its steps to stop.
            return
        behind = self._behind()
        for name in in_order(self._after):
            self._decide(nodes[name], behind)
            if name in self._exits:
                self._edges.update(self._exits[name].edges(self._after.outgoing[name]))
        for name, exit in self._was.items():
            if name not in nodes and exit.how in _BEGUN:
                self._removed(name, exit)
            if exit.bad and exit.how is How.RAN:
                self._check_handlers(name, exit)
        ended = (name for name in (*self._was, *self._exits) if name in self._exits)
        flow.lay(self._state, {name: self._exits[name] for name in ended if name not in self.skipped})

    def _behind(self) -> set[str]:
        """The nodes that the run was never going to come to, and that lead to one which has begun."""
        found: set[str] = set()
        pending = [name for name in self._after.nodes if name in self._begun]
        while pending:
            for name in (edge.source for edge in self._after.incoming[pending.pop()]):
                exit = self._was.get(name)
                fresh = name not in self._before.nodes if exit is None else exit.how in _UNDECIDED
                if fresh and name not in found:
                    found.add(name)
                    pending.append(name)
        return found

    def _decide(self, node: Node, behind: set[str]) -> None:
        name, was, title = node.id, self._was.get(node.id), self._new.title(node)
        call, tally = self._call(node)
        if name in self._begun:
            self._check_begun(node, call)
        if was is not None and was.how not in _UNDECIDED:
            self._exits[name] = self._ran(node, was) if was.how is How.RAN else self._closing(node, was)
        elif name in self._begun:
            return
        elif call is Call.SKIP:
            closed = was.closed if was is not None and was.closed.absorbed else tally.closed or DEAD
            self._exits[name] = self._closing(node, Exit(how=How.SKIPPED, closed=closed))
            if was is None:
                self.skipped.add(name)
                self._report.note(f"{title} is skipped, since an edge to it was not taken")
        elif call is Call.RUN and name in behind:
            self._pass_over(node, was, behind)
        elif call is Call.RUN:
            self._report.note(f"{title} starts now")

    def _call(self, node: Node) -> tuple[Call, Tally]:
        edges, merge = self._after.incoming[node.id], node.settings.merge()
        tally, call = Tally(len(edges)), Call.WAIT if edges else Call.RUN
        for edge in edges:
            if call is Call.WAIT and edge in self._edges:
                call = tally.count(edge.source, self._edges[edge], merge)
        return call, tally

    def _check_begun(self, node: Node, call: Call) -> None:
        title, earlier = self._new.title(node), self._old.node(node.address)
        if earlier is not None and earlier.type != node.type:
            self._report.refuse(f"{title} has run as a {earlier.type}: give the new {node.type} another id")
        elif node.id not in self._flow.running and self._gains_control(earlier, node):
            self._report.refuse(f"a control in {title} would be bypassed, since the run is past that node")
        if call is Call.WAIT:
            first = next(
                each.source for each in self._after.incoming[node.id] if each.source not in self._exits
            )
            self._report.refuse(
                f"{title} has begun, and would now have to wait for {quoted(first)}: "
                "keep their order, or migrate once that has ended"
            )
        elif call is Call.SKIP:
            self._report.refuse(f"{title} has begun, but the new edges would not have led the run there")

    def _gains_control(self, earlier: Node | None, node: Node) -> bool:
        if earlier is None:
            return self._new.has_control(node)
        return gains_control(self._old, earlier, self._new, node)

    def _closing(self, node: Node, exit: Exit) -> Exit:
        return replace(exit, untaken=tuple(range(len(self._after.outgoing[node.id]))))

    def _ran(self, node: Node, was: Exit) -> Exit:
        """An edge that both documents have keeps its decision."""
        name, edges = node.id, self._after.outgoing[node.id]
        if was.closed.absorbed is not None:
            if name not in self._after.racers:
                self._report.refuse(f"{self._new.title(node)} has failed, and no race would absorb that")
            return self._closing(node, was)
        known = {edge_key(edge): taken for edge, taken in self._decisions(name, was).items()}
        reached = {target for (_, target, *_), taken in known.items() if taken} & self._begun
        by_operator = not was.bad and name not in self._flow.outputs and was.outcome == SKIPPED.outcome
        result = SKIPPED if by_operator else Result(None, was.outcome, Fault.REJECTED if was.bad else None)
        taken = {
            edge
            for edge in fitting(node, edges, result)
            if edge.when is None or edge.target in reached or self._holds(node, edge, known)
        }
        return replace(was, untaken=tuple(at for at, edge in enumerate(edges) if edge not in taken))

    def _decisions(self, name: str, exit: Exit) -> dict[Edge, bool]:
        untaken = set(exit.untaken)
        return {edge: at not in untaken for at, edge in enumerate(self._before.outgoing.get(name, ()))}

    def _holds(self, node: Node, edge: Edge, known: dict[EdgeKey, bool]) -> bool:
        if edge.when is None or edge_key(edge) in known:
            return known.get(edge_key(edge), True)
        names = {**self._flow.names(self._state, node), "output": self._flow.outputs.get(node.id)}
        try:
            return edge.when.test(names)
        except ExpressionError:
            self._report.refuse(
                f"the `when` of the edge from {self._new.title(node)} to {quoted(edge.target)} fails on "
                "this run's data: guard what it reads with has()"
            )
            return False

    def _pass_over(self, node: Node, was: Exit | None, behind: set[str]) -> None:
        title, edges = self._new.title(node), self._after.outgoing[node.id]
        good = {edge for edge in edges if not is_bad(node, edge.case)}
        if self._new.has_control(node):
            self._report.refuse(
                f"{title} would be bypassed, since the run is past it: "
                "put it after the steps that have begun, or migrate between two passes"
            )
        for edge in edges:
            undecided = edge in good and (edge.when is not None or edge.case not in (None, OK))
            if undecided and edge.target not in behind and edge.target not in self._begun:
                self._report.refuse(
                    f"{title} decides whether {quoted(edge.target)} runs, but the run is past it"
                )
        untaken = tuple(at for at, edge in enumerate(edges) if edge not in good)
        self._exits[node.id] = Exit(how=How.PASSED_OVER, untaken=untaken)
        if was is None or was.how is not How.PASSED_OVER:
            self._state.emit(Kind.SKIPPED, (*self._flow.path, (node.id, None)), outcome=PASSED_OVER)
            self._report.note(
                f"{title} is passed over{' in this pass' * bool(self._flow.path)}, since the run is past it"
            )

    def _removed(self, name: str, exit: Exit) -> None:
        """Its exit is kept, so that it stays done if a later document has it again."""
        self._exits[name] = replace(exit, untaken=())
        gone = self._before.nodes.get(name)
        for heir in heirs(self._old, gone, self._new) if gone else ():
            outer = outermost(self._after, heir)
            if outer in self._after.nodes and outer not in self._exits:
                self._report.refuse(repeats(self._new.title(heir), name))

    def _check_handlers(self, name: str, was: Exit) -> None:
        """A failure must not go unhandled because the way to its handler is gone."""
        exit = self._exits[name]
        edges = self._after.outgoing.get(name, ())
        now = {edge.target for at, edge in enumerate(edges) if at not in exit.untaken}
        led = {edge.target for edge, taken in self._decisions(name, was).items() if taken}
        lost = {
            target for target in led - now if target not in self._flow.running and target not in self._was
        }
        awaited = (each for each, sources in self._flow.handled.items() if name in sources)
        lost |= {
            each
            for each in awaited
            if each in self.skipped or not (each in self._was or each in self._after.nodes)
        }
        for target in sorted(lost):
            self._report.refuse(
                f"{quoted(name)} has failed, and its handler {quoted(target)} has yet to run: keep both, "
                "and the edge between them"
            )


def repeats(title: str, done: str) -> str:
    return f"{title} would do again what {quoted(done)} has done: keep the id {quoted(done)}"
