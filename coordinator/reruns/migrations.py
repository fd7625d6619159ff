"""What a rerun must know of a run that was migrated, since it follows the last document from the start."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from cellmesh.coordinator.core.fingerprints import Fingerprints
from cellmesh.coordinator.core.migration.documents import Document, indexed
from cellmesh.coordinator.core.requests import Action
from cellmesh.coordinator.core.substitutes import ANY_DATA, Kept
from cellmesh.coordinator.core.tally import PASSED_OVER
from cellmesh.dsl.model import Graph, Node, Workflow
from cellmesh.journal.records import Kind, Path, Record


class Migrations:
    """Paths here go through children. A scope is the path of a pass, an item or a run."""

    def __init__(self) -> None:
        self._any = False
        self._scopes: dict[Path, tuple[Workflow, Path]] = {}
        """The document at its last entry, and its path in its own run."""
        self._endings: dict[Path, dict[str, str | None]] = defaultdict(dict)
        """By scope and node: `PASSED_OVER`, a bad outcome, or None for any other ending."""

    def note(self, prefix: Path, record: Record, workflow: Workflow) -> None:
        kind, path, outcome = record.kind, record.path, record.outcome
        self._any |= kind is Kind.MIGRATE
        settled = kind is Kind.OPERATOR and outcome in (Action.SUPPLY, Action.SKIP)
        if settled or kind in (Kind.COMPLETED, Kind.FAILED, Kind.FAULTED, Kind.SKIPPED):
            scope, named = (
                (*prefix, *path[:-1]),
                kind in (Kind.FAILED, Kind.FAULTED) or outcome == PASSED_OVER,
            )
            self._scopes[scope] = workflow, path[:-1]
            self._endings[scope][path[-1][0]] = outcome if named else None

    def as_defined_in(self, last: Workflow, kept: Kept, prints: Fingerprints) -> Kept:
        """A result stands although a migration has changed its node since."""
        found = (_find(last, kept.path) or _find(last, kept.path[:-1])) if self._any else None
        if found is None or (definition := prints.definition(found[0].workflow, found[1])) == kept.definition:
            return kept
        return replace(kept, definition=definition, data=ANY_DATA)

    def passed_over(self, last: Workflow, given: Iterable[Kept], undone: Collection[Path]) -> Iterator[Kept]:
        """The steps of the last document that came too late for their pass, unless that is done anew."""
        anew = {path[:depth] for path in undone for depth in range(len(path))}
        yield from (kept for kept in given if kept.path[:-1] not in anew)
        for scope, (workflow, own) in self._scopes.items() if self._any else ():
            endings, then, now = self._endings[scope], _graph(workflow, own), _graph(last, scope)
            if then is None or now is None or scope in anew:
                continue
            names = [name for name, ending in endings.items() if ending == PASSED_OVER]
            if all(_went_on(then, name, endings) for name in then.nodes):
                names += [name for name in now.nodes if name not in then.nodes and name not in endings]
            yield from (Kept((*scope, (name, None)), "") for name in names)


def _went_on(graph: Graph, name: str, endings: dict[str, str | None]) -> bool:
    handled = (None, PASSED_OVER, *(edge.case for edge in graph.outgoing[name]))
    return name in endings and endings[name] in handled


def _find(workflow: Workflow, path: Path) -> tuple[Document, Node] | None:
    document, first, node = indexed(workflow), 0, None
    for depth in range(1, len(path) + 1):
        if node is not None and (children := document.workflow.included(node)):
            document, first = indexed(children[0]), depth - 1
        if (node := document.at(path[first:depth])) is None:
            return None
    return None if node is None else (document, node)


def _graph(workflow: Workflow, scope: Path) -> Graph | None:
    if not scope:
        return workflow.graph
    if (found := _find(workflow, scope)) is None:
        return None
    children = found[0].workflow.included(found[1])
    return children[0].graph if children else getattr(found[1].settings, "body", None)
