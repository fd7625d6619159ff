"""What entries' bodies and the document still show once a redacted payload has stopped replay."""

from collections import defaultdict

from cellmesh.coordinator.audit.findings import Rule
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.origin import Origin, Status
from cellmesh.coordinator.core.requests import Action
from cellmesh.coordinator.core.tally import PASSED_OVER
from cellmesh.dsl.model import DEFAULT, ERROR, FINALLY, TIMEOUT, Edge, Node, Workflow
from cellmesh.dsl.values import decode
from cellmesh.executors.agent_calls import CallApproval, CallGate
from cellmesh.executors.details import ApprovalWait, Scheme, VoteDetail
from cellmesh.executors.gate import Gate
from cellmesh.executors.human_approval import APPROVED, ROLE, HumanApproval, initiators
from cellmesh.executors.machine import EffectKind, Executor
from cellmesh.journal.reader import Entry, Invalid
from cellmesh.journal.records import Kind, Path, path_text

_EFFECTS = frozenset(EffectKind)
_ANY_GOOD = (True, None)
"""How a step ends when an operator supplies its output or skips it, or a migration passes it over."""
_GONE_ON = ((Kind.OPERATOR, Action.SUPPLY), (Kind.OPERATOR, Action.SKIP), (Kind.SKIPPED, PASSED_OVER))


class Outline:
    """Takes every entry of a run. Where a path could mean several nodes, any that allows it will do."""

    def __init__(self, workflow: Workflow, origin: Origin) -> None:
        self._initiators = initiators(origin.initiator, origin.rerun_by)
        self._mocked = origin.mock
        self._inner: dict[tuple[Node | Workflow, str], list[Node]] = defaultdict(list)
        self._included: dict[Node, list[Workflow]] = {}
        self._incoming: dict[Node, tuple[Edge, ...]] = {}
        self._documents: list[Workflow] = []
        """The latest first."""
        self._settled: set[str] = set()
        self._may_be_ending = False
        self.follow(workflow)
        self._endings: dict[Path, set[tuple[bool, str | None]]] = defaultdict(set)
        """Every way in which a path has ended, as (good, outcome): a body may be tried again."""
        self._failures = 0
        self._arguments: dict[Path, bytes | None] = {}
        self._waits: dict[Path, Entry] = {}
        self._votes: dict[Path, dict[str, str | None]] = {}
        self._unpassed: dict[Path, set[str]] = defaultdict(set)
        """By an agent's call, its gate or approval if that has begun and has not let it through."""

    def follow(self, workflow: Workflow) -> None:
        """The run's document, from its start or a migration on."""
        known = {member for each in self._documents for member in each.family().values()}
        for member in set(workflow.family().values()) - known:
            self._index(member)
        self._workflow, self._documents = workflow, [workflow, *self._documents]
        self._unsettled = dict.fromkeys(name for name in workflow.whole().nodes if name not in self._settled)

    def passed(self) -> set[str]:
        """The top nodes that may hold nothing back any more."""
        return set(self._workflow.graph.nodes) if self._may_be_ending else self._settled

    def nodes(self, path: Path) -> list[Node]:
        """Those that the path may mean. An effect of a machine, such as an agent's turn, means that node."""
        return [
            node
            for workflow in self._documents[: None if _undoes(path) else 1]
            for node in self._in(workflow, path)
        ]

    def _in(self, workflow: Workflow, path: Path) -> list[Node]:
        found: list[Node] = []
        for depth, (name, index) in enumerate(path):
            owners: list[Node | Workflow] = [*found] if depth else [workflow]
            owners += [included for node in found for included in self._included[node]]
            inner = [node for owner in owners for node in self._inner.get((owner, name), ())]
            passing = name in _EFFECTS or (name == TimerKind.REMIND and index is not None)
            found = inner or (found if passing else [])
        return found

    def take(self, entry: Entry) -> None:
        if entry.kind is Kind.SEAL and entry.outcome == Status.COMPLETED and self._unsettled:
            message = f"the run cannot complete before {next(iter(self._unsettled))!r} has ended"
            raise Invalid(entry.seq, Rule.DECISION, message)
        if entry.kind is Kind.SEAL and self._workflow.final is not None and FINALLY in self._unsettled:
            raise Invalid(entry.seq, Rule.DECISION, "the run cannot end before its `finally` has")
        self._may_be_ending |= entry.kind is Kind.CANCEL or (entry.kind is Kind.TIMER and not entry.path)
        if not entry.path:
            return
        nodes = self.nodes(entry.path)
        failed = len(entry.path) == 1 and entry.kind in (Kind.FAILED, Kind.FAULTED)
        self._may_be_ending |= failed or any(node.end for node in nodes)
        if not nodes:
            raise Invalid(entry.seq, Rule.DECISION, f"the document has no step {path_text(entry.path)!r}")
        refusals = []
        for node in nodes:
            try:
                if node.id == entry.path[-1][0]:
                    self._judge(node, entry)
            except Invalid as refusal:
                refusals.append(refusal)
        if len(refusals) == len(nodes):
            raise refusals[0]
        self._follow_call(nodes, entry)
        self._note(entry)

    def _index(self, workflow: Workflow) -> None:
        for node in workflow.by_address.values():
            self._inner[workflow.holder(node) or workflow, node.id].append(node)
            self._included[node] = workflow.included(node)
        for graph in workflow.graphs.values():
            self._incoming.update((node, graph.incoming[name]) for name, node in graph.nodes.items())

    def _judge(self, node: Node, entry: Entry) -> None:
        settings = node.settings
        if entry.kind is Kind.INTENT:
            self._judge_edges(node, entry)
        elif entry.kind is Kind.SKIPPED and entry.outcome == PASSED_OVER and settings.checks():
            raise Invalid(entry.seq, Rule.MIGRATION, f"no migration may pass over a {node.type}")
        elif entry.kind is Kind.OPERATOR and entry.outcome in (Action.SUPPLY, Action.SKIP):
            if isinstance(settings, Executor) and not settings.overridable:
                raise Invalid(entry.seq, Rule.DECISION, f"no operator may {entry.outcome} a {node.type}")
        elif entry.kind is Kind.VOTE:
            self._judge_vote(settings if isinstance(settings, HumanApproval) else None, entry)
        elif entry.kind is Kind.COMPLETED and isinstance(settings, HumanApproval) and not self._mocked:
            votes = list(self._votes.get(entry.path, {}).values())
            wait = self._waits.get(entry.path)
            needed = max(settings.needed, details.read(wait, ApprovalWait).quorum if wait else 0)
            if len(votes) < needed or set(votes) != {APPROVED}:
                raise Invalid(entry.seq, Rule.QUORUM, f"it needs {needed} approvals and no rejection")
        elif entry.kind is Kind.COMPLETED and isinstance(settings, Gate):
            effects = self._arguments.get(entry.path)
            if effects is not None and (result := settings.most_lenient().judge(decode(effects))).fault:
                raise Invalid(entry.seq, Rule.DECISION, f"the gate was passed, but {result.error}")

    def _follow_call(self, nodes: list[Node], entry: Entry) -> None:
        call, name = entry.path[:-1], entry.path[-1][0]
        controls = [node.settings for node in nodes if isinstance(node.settings, CallGate | CallApproval)]
        if len(controls) < len(nodes):
            if entry.kind is Kind.INTENT and (unpassed := self._unpassed.get(call)):
                message = f"{path_text(entry.path)!r} began, but its `{min(unpassed)}` had not passed"
                raise Invalid(entry.seq, Rule.DECISION, message)
        elif entry.kind is Kind.INTENT:
            self._unpassed[call].add(name)
        elif entry.kind is Kind.COMPLETED:
            self._unpassed[call].discard(name)
        elif entry.kind is Kind.SKIPPED and entry.outcome is None:
            if not any(isinstance(each, CallApproval) and each.when for each in controls):
                raise Invalid(entry.seq, Rule.DECISION, f"{path_text(entry.path)!r} has no `when` to skip it")
            self._unpassed[call].discard(name)

    def _judge_edges(self, node: Node, entry: Entry) -> None:
        edges = self._incoming.get(node, ())
        shut = [edge for edge in edges if not self._open(edge, (*entry.path[:-1], (edge.source, None)))]
        merge = node.settings.merge()
        # A merge with a count also runs, in order to fail, when its branches have failed.
        excused = merge is not None and (len(shut) < len(edges) or (merge.count and self._failures))
        if shut and not excused:
            message = f"{path_text(entry.path)!r} began, but the edge from {shut[0].source!r} was not open"
            raise Invalid(entry.seq, Rule.DECISION, message)

    def _open(self, edge: Edge, source: Path) -> bool:
        endings = self._endings.get(source, set())
        if _ANY_GOOD in endings and edge.case not in (ERROR, TIMEOUT):
            return True
        return any(
            edge.case == outcome or (good and edge.case in (None, DEFAULT)) for good, outcome in endings
        )

    def _judge_vote(self, approval: HumanApproval | None, entry: Entry) -> None:
        wait = self._waits.get(entry.path)
        if approval is None or wait is None:
            raise Invalid(entry.seq, Rule.VOTE, "no approval waits for it")
        who, asked, strengths = (
            details.read(entry, VoteDetail),
            details.read(wait, ApprovalWait),
            list(Scheme),
        )
        approvers = asked.approvers
        if all(each.constant for each in approval.approvers):
            approvers = [each.source for each in approval.approvers]
        known, names = bool(approvers) or not wait.redacted, {who.voter, *(ROLE + each for each in who.roles)}
        faults = {
            "is not among the approvers": known and names.isdisjoint(approvers),
            "gave too weak a proof": strengths.index(who.scheme) < strengths.index(approval.weakest),
            "started this run": approval.two_person and who.voter in self._initiators,
            "has already voted": who.voter in self._votes[entry.path],
            "voted on something else": who.shown != asked.shown,
        }
        if fault := next((fault for fault, found in faults.items() if found), None):
            raise Invalid(entry.seq, Rule.VOTE, f"{who.voter} {fault}")

    def _note(self, entry: Entry) -> None:
        path = entry.path
        self._failures += entry.kind in (Kind.FAILED, Kind.FAULTED)
        if len(path) == 1 and entry.kind in (Kind.COMPLETED, Kind.FAILED, Kind.SKIPPED):
            self._unsettled.pop(path[0][0], None)
            self._settled.add(path[0][0])
        if entry.kind is Kind.INTENT:
            self._arguments[path] = entry.record.payload
            self._waits.pop(path, None)
            self._votes.pop(path, None)
        elif entry.kind is Kind.WAITING:
            self._waits[path], self._votes[path] = entry, {}
        elif entry.kind is Kind.VOTE:
            self._votes.setdefault(path, {})[details.read(entry, VoteDetail).voter] = entry.outcome
        elif entry.kind in (Kind.COMPLETED, Kind.FAILED, Kind.FAULTED):
            self._endings[path].add((entry.kind is Kind.COMPLETED, entry.outcome or ""))
            self._arguments.pop(path, None)
            self._waits.pop(path, None)
        elif (entry.kind, entry.outcome) in _GONE_ON:
            self._endings[path].add(_ANY_GOOD)


def _undoes(path: Path) -> bool:
    """Only a compensation may still follow an earlier document."""
    return any(name == "compensate" for name, _ in path[1:])
