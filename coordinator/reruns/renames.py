"""Steps are matched by their paths, so one that a new document has renamed or moved would be done twice."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, cast

from cellmesh.coordinator.core.substitutes import ReuseTable, effect_name
from cellmesh.coordinator.nesting import Nesting
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import Node, Workflow
from cellmesh.executors.machine import EffectKind, Executor
from cellmesh.journal.records import Path, path_text

_Nodes: TypeAlias = Iterable[Node]


class Renamed(Exception):
    pass


def refuse_renames(old: Workflow, new: Workflow, table: ReuseTable, is_cut: Callable[[Path], bool]) -> None:
    """If `new` lacks a step of the table, and has a new node that may stand for it.

    Any effect may stand for one whose outcome is unknown, and only the same call for another.
    """
    before, after = Nesting(old), Nesting(new)
    if not (added := list(_added(before, after))):
        return
    steps = {_unindexed(each.path): "was done" for each in table.results}
    steps |= {_unindexed(each.path): "was tried" for each in table.unfinished}
    unknown = dict.fromkeys((_unindexed(each.path) for each in table.unknown()), "may have taken effect")
    completed = steps.keys() - {_unindexed(each.path) for each in table.unfinished}
    for step, fate in (steps | unknown).items():
        called, now = (_calls(_node_at(nesting, step)) for nesting in (before, after))
        for path, calls, is_new in added:
            replaces = (is_new and step in unknown and not now) or calls & (called - now)
            if replaces and not (step in completed and is_cut(path)):
                raise Renamed(
                    f"the step {quoted(path_text(step))} {fate}, and {new.name} lacks it. Its node "
                    f"{quoted(path_text(path))} could do the same under another effect key: give that node "
                    "the old id and place" + (", or rerun from it to do it anew" if step in completed else "")
                )


def _added(before: Nesting, after: Nesting) -> Iterator[tuple[Path, set[str], bool]]:
    """Each place's new calls, and whether it had none. A document included many times is compared once."""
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
                if calls := _calls(node) - _calls(was):
                    yield path, calls, not _calls(was)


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


def _calls(node: Node | None) -> set[str]:
    if node is None:
        return set()
    executor = cast(Executor, node.settings)
    if (child := executor.remote_child()) is not None:
        return {f"workflow {child.workflow}"}
    return {effect_name(effect) for effect in executor.needs() if effect.kind is not EffectKind.MODEL}


def _unindexed(path: Path) -> Path:
    return tuple((name, None) for name, _ in path)
