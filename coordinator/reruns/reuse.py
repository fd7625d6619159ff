"""Which of an ended run's results and timers a rerun takes over, given the node that it starts from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from cellmesh.coordinator.core.substitutes import Kept, Moment, ReuseTable, around
from cellmesh.coordinator.nesting import Nesting
from cellmesh.coordinator.reruns.renames import refuse_renames
from cellmesh.dsl.faults import quoted, suggestion
from cellmesh.dsl.model import TIMEOUT, Node, Workflow
from cellmesh.executors.climb import Climb
from cellmesh.executors.parallel import Parallel
from cellmesh.journal.records import Path

_INDEX = r"\[([0-9]{1,9})\]"


class NoSuchNode(Exception):
    pass


@dataclass(frozen=True, slots=True)
class History:
    """What an ended run did. Paths go through its children."""

    workflow: Workflow
    table: ReuseTable
    """Everything that it did and did not undo, and every timer that it waited out."""
    begun: set[Path]
    """The steps and passes that began."""
    asked: set[Path]
    """Those that asked for an effect or a message, themselves or by a step inside them."""


def reusable(history: History, node: str | None, workflow: Workflow) -> ReuseTable:
    """Without `node` and what follows it in either document, the old one or `workflow`, which will run."""
    table, cuts = history.table, [] if node is None else _cuts_in_both(history, node, workflow)
    results, standing, passed_over = (
        tuple(kept for kept in part if not any(cut.covers(kept.path) for cut in cuts))
        for part in (table.results, table.standing, table.passed_over)
    )
    following = _Following(history, results)
    delays = tuple(kept for kept in table.delays if following.reused(kept.path))
    timeouts = tuple(kept for kept in table.timeouts if following.reused(kept.path, case=TIMEOUT))
    in_doubt = {place for each in table.unknown() for place in around(each.path)}
    items = tuple(kept for kept in table.items if kept.path in following.holding or kept.path in in_doubt)
    # A step that a changed document lacks would never come, so its variables are set at the start.
    variables = tuple(
        write
        if write.path and write.path[0][0] in workflow.graph.nodes
        else replace(write, path=(), moment=Moment.BEFORE)
        for write in table.variables
        if not write.remote or write.path in following.holding
    )
    # To name a step that failed asks for another attempt at it, so no cut takes its key away.
    reused = ReuseTable(
        table.format, results, standing, delays, timeouts, items, variables, passed_over, table.unfinished
    )
    refuse_renames(history.workflow, workflow, reused, lambda path: any(cut.covers(path) for cut in cuts))
    return reused


@dataclass(frozen=True, slots=True)
class _Level:
    node: Node
    index: int | None
    """None for all of its items or passes."""
    downstream: set[str]


@dataclass(frozen=True, slots=True)
class _Cut:
    """The node that a rerun starts from, with the nodes around it from the top."""

    levels: list[_Level]

    def covers(self, path: Path) -> bool:
        """Whether a step is the node, holds it, is inside it or comes after it."""
        for (name, index), level in zip(path, self.levels, strict=False):
            if name != level.node.id:
                return name in level.downstream
            if index is not None and level.index is not None and index != level.index:
                # Items are independent, but a pass of a climb or a turn of an agent builds on the last.
                return index > level.index and not isinstance(level.node.settings, Parallel)
        return True

    def reached(self, begun: set[Path]) -> bool:
        """Whether the old run had the items or passes that it names."""
        depth = max((at for at, each in enumerate(self.levels, 1) if each.index is not None), default=0)
        return not depth or any(
            all(
                name == level.node.id and level.index in (None, index)
                for (name, index), level in zip(path, self.levels, strict=False)
            )
            for path in begun
            if len(path) == depth
        )


def _cuts_in_both(history: History, name: str, workflow: Workflow) -> list[_Cut]:
    nesting = Nesting(workflow)
    if not (cuts := _cuts(name, nesting)):
        ids, plain = [node.id for node in nesting.everywhere], re.sub(_INDEX, "", name)
        inner = plain.rpartition("/")[2]
        hint = "name it from the top, as in OUTER/INNER" if plain in ids else suggestion(inner, ids)
        raise NoSuchNode(f"{workflow.name} has no node {quoted(name)}" + (f": {hint}" if hint else ""))
    if not any(cut.reached(history.begun) for cut in cuts):
        raise NoSuchNode(
            f"the run never began the item or pass in {quoted(name)}: items count from 0 and passes from 1, "
            "as `cellmesh journal` shows them"
        )
    return cuts + _cuts(name, Nesting(history.workflow))


def _cuts(name: str, nesting: Nesting) -> list[_Cut]:
    """An id may itself end in `[1]`, so the name is first tried as it is."""
    cuts = []
    for chain in nesting.find(name, nesting.top) or nesting.find(re.sub(_INDEX, "", name), nesting.top):
        if match := re.fullmatch("/".join(f"{re.escape(node.id)}(?:{_INDEX})?" for node in chain), name):
            levels = [
                _Level(node, None if index is None else int(index), nesting.downstream(node))
                for node, index in zip(chain, match.groups(), strict=True)
            ]
            cuts.append(_Cut(levels))
    return cuts


class _Following:
    """Finds the first steps after a timer that asked for something, looking past those that only decide."""

    def __init__(self, history: History, results: Iterable[Kept]) -> None:
        self._history, self._nesting = history, Nesting(history.workflow)
        self.holding = {place for kept in results for place in around(kept.path)}
        self._chain = cache(self._find)

    def reused(self, step: Path, case: str | None = None) -> bool:
        """Whether there are such steps and all are reused. With `case`, only past such edges."""
        chain = self._chain(tuple(name for name, _ in step))
        if not chain:
            return False
        first = [step] if case is None else self._after(step, chain[-1], case)
        if not first:
            return False
        found = self._approvers(first)
        for depth in range(len(step) - 1, 0, -1):
            if found:
                break
            (name, index), outer, node = step[depth - 1], step[: depth - 1], chain[depth - 1]
            if isinstance(node.settings, Climb) and index is not None:
                found = {(*outer, (name, index + 1))} & self._history.asked
            found = found or self._approvers(self._after((*outer, (name, None)), node))
        return bool(found) and found <= self.holding

    def _approvers(self, steps: list[Path]) -> set[Path]:
        found, seen = set(), set(steps)
        while steps:
            step = steps.pop()
            if step in self._history.asked:
                found.add(step)
            elif step in self._history.begun and (chain := self._chain(tuple(name for name, _ in step))):
                further = set(self._after(step, chain[-1])) - seen
                seen |= further
                steps += further
        return found

    def _after(self, step: Path, node: Node, case: str | None = None) -> list[Path]:
        edges = self._nesting.outgoing(node)
        return [(*step[:-1], (edge.target, None)) for edge in edges if case in (None, edge.case)]

    def _find(self, ids: tuple[str, ...]) -> tuple[Node, ...]:
        chains = self._nesting.find("/".join(ids), self._nesting.top)
        return next((chain for chain in chains if tuple(node.id for node in chain) == ids), ())
