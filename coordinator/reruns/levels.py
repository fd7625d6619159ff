"""What a rerun takes over from an ended run keeps its clearance level, whatever document it follows."""

from collections.abc import Iterator
from functools import lru_cache

from cellmesh.coordinator.core.migration.documents import indexed
from cellmesh.coordinator.core.substitutes import ReuseTable
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import Node
from cellmesh.journal.records import Path, path_text
from cellmesh.placement.ladder import Requirements, looser
from cellmesh.placement.needs import Needs


def lowered(old: Plan, new: Plan, table: ReuseTable) -> Iterator[str]:
    """Each thing that the new plan would give to a lower cell, with what to do about it."""
    before, after, levels = old.needs, new.needs, new.levels
    if how := looser(after.coordinator, before.coordinator, levels):
        yield f"the run needs {how}, so keep that, or start a new run"
    if how := looser(after.input, before.input, levels):
        yield f"its input needs {how}, so keep that in `metadata.placement`, or start a new run"
    for name in sorted({name for write in table.variables for name in write.values}):
        if how := looser(after.variable(name), before.variable(name), levels):
            yield f"the variable {quoted(name)} needs {how}, so keep that, or start a new run"
    for kept in table.results:
        need = kept.level and step_at(after, kept.path)
        if need and (how := looser(need, Requirements(clearance=kept.level), levels)):
            name = quoted(path_text(kept.path))
            yield f"the result of {name} needs {how}, so keep that, or rerun from that step"


def step_at(needs: Needs, path: Path) -> Requirements | None:
    """The path may go through children, and end in a turn or a call of an agent."""
    first, node = 0, None
    for depth in range(len(path)):
        if node is not None and (child := _of_child(needs, node)):
            needs, first, node = child, depth, None
        if (inner := indexed(needs.workflow).at(path[first : depth + 1])) is None:
            is_effect = node is not None and not getattr(node.settings, "body", None)
            return needs.step(node, None) if node and is_effect else None
        node = inner
    return None if node is None else needs.step(node, None)


@lru_cache(128)
def _of_child(needs: Needs, node: Node) -> Needs | None:
    return next(iter(needs.of_children(node)), None)
