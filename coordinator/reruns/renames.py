"""Steps are matched by their paths, so one that a new document has renamed or swapped would be done twice."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple, TypeAlias, cast

from cellmesh.coordinator.core.fingerprints import Fingerprints
from cellmesh.coordinator.core.substitutes import ReuseTable, effect_name
from cellmesh.coordinator.nesting import Nesting
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import Node, Workflow
from cellmesh.executors.machine import EffectKind, Executor
from cellmesh.journal.records import Path, path_text

_Nodes: TypeAlias = Iterable[Node]


class Renamed(Exception):
    pass


class _Mark(NamedTuple):
    """What a step is known by: a call, or its definition, or that and the edges that lead to it."""

    name: str
    edges: frozenset[tuple[str, str | None, str | None]] | None = None


def refuse_renames(old: Workflow, new: Workflow, table: ReuseTable, is_cut: Callable[[Path], bool]) -> None:
    """If a step of the table has lost a mark in `new`, and another node has gained it.

    Any effect may stand for one whose outcome is unknown, and only the same call for another.
    """
    before, after = Nesting(old), Nesting(new)
    marks = cache(partial(_marks, Fingerprints()))
    if not (added := list(_added(before, after, marks))):
        return
    steps = {_unindexed(each.path): "was done" for each in table.results}
    steps |= {_unindexed(each.path): "was tried" for each in table.unfinished}
    unknown = dict.fromkeys((_unindexed(each.path) for each in table.unknown()), "may have taken effect")
    completed = steps.keys() - {_unindexed(each.path) for each in table.unfinished}
    for step, fate in (steps | unknown).items():
        lost, now = set[_Mark](), _calls(_node_at(after, step))
        for depth in range(1, len(step) + 1):
            had, has = (marks(nesting, _node_at(nesting, step[:depth])) for nesting in (before, after))
            # What followed a node that is dropped moves up to its place, and is not that node.
            lost |= {mark for mark in had - has if mark.edges is None or has}
        for path, gained, is_new in added:
            replaces = (is_new and step in unknown and not now) or gained & lost
            if replaces and not (step in completed and is_cut(path)):
                raise Renamed(
                    f"the step {quoted(path_text(step))} {fate}, and {new.name} "
                    f"{'changes it or the edges to' if now else 'lacks'} it. Its node "
                    f"{quoted(path_text(path))} could do the same under another effect key: give that node "
                    "the old id and place" + (", or rerun from it to do it anew" if step in completed else "")
                )


def _added(
    before: Nesting, after: Nesting, marks: Callable[[Nesting, Node | None], set[_Mark]]
) -> Iterator[tuple[Path, set[_Mark], bool]]:
    """Each place's new marks, and whether its call is its first. An included document is compared once."""
    pending: list[tuple[Path, _Nodes, _Nodes]] = [((), before.top, after.top)]
    seen = set()
    while pending:
        outer, old, new = pending.pop()
        by_id = {node.id: node for node in old}
        for node in new:
            if (node, was := by_id.get(node.id)) not in seen:
                seen.add((node, was))
                path = (*outer, (node.id, None))
                pending.append((path, before.inside(was) if was else (), after.inside(node)))
                if gained := marks(after, node) - marks(before, was):
                    yield path, gained, bool(_calls(node)) and not _calls(was)


def _node_at(nesting: Nesting, path: Path) -> Node | None:
    """The path may end in a turn or a call of an agent."""
    node = None
    for name, _ in path:
        among = nesting.top if node is None else nesting.inside(node)
        if (inner := next((each for each in among if each.id == name), None)) is None:
            executor = node and cast(Executor, node.settings)
            return node if executor and executor.needs() and not executor.effect() else None
        node = inner
    return node


def _marks(prints: Fingerprints, nesting: Nesting, node: Node | None) -> set[_Mark]:
    """A node that holds steps, such as a subgraph, has those of how it is written."""
    if node is None or not (_calls(node) or nesting.inside(node)):
        return set()
    written = prints.definition(nesting.documents[node], node)
    edges = frozenset((e.source, e.case, e.when.source if e.when else None) for e in nesting.incoming(node))
    return {*map(_Mark, _calls(node)), _Mark(written), _Mark(written, edges)}


def _calls(node: Node | None) -> set[str]:
    if node is None:
        return set()
    executor = cast(Executor, node.settings)
    if (child := executor.remote_child()) is not None:
        return {f"workflow {child.workflow}"}
    return {effect_name(effect) for effect in executor.needs() if effect.kind is not EffectKind.MODEL}


def _unindexed(path: Path) -> Path:
    return tuple((name, None) for name, _ in path)
