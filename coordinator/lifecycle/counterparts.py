"""Which child in a rerun is about the same thing as another. Its position does not say: lists change."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Hashable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from cellmesh.coordinator.lifecycle import copies
from cellmesh.coordinator.runs.rerun_index import Families
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import private_details
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.entries import Body
from cellmesh.journal.records import Kind, Path
from cellmesh.journal.store.contract import StoreError, Unavailable

UNSURE = "the run {} may be about the same thing, but no key or input tells: if it is, redact it"


class _Child(NamedTuple):
    """Each field has an element for every level below the topmost run, down to its own."""

    steps: tuple[Path, ...] = ()
    keys: tuple[str | None, ...] = ()
    inputs: tuple[bytes | None, ...] = ()
    """Digests. None if it is erased."""

    def marks(self) -> list[Hashable]:
        """What it can be known by, the best first."""
        *above, key = self.keys
        given = self.inputs[-1]
        by_input: list[Hashable] = [(*above, given), (*above, self.inputs)] if given else []
        return [key, *((key, mark) for mark in by_input), *by_input] if key else by_input

    def differs(self, other: "_Child") -> bool:
        return len({self.keys[-1], other.keys[-1]} - {None}) > 1


class Match(NamedTuple):
    same: list[str]
    """The run itself first."""
    unsure: list[str]
    """Those that may be the same, and are no other child's counterpart."""


@dataclass(slots=True)
class Counterparts:
    """For the runs of one family. It reads the children of each node once."""

    storage: Storage
    families: Families | None
    """None if reruns are left alone."""
    _started: dict[tuple[str, tuple[str, ...]], dict[str, _Child]] = field(default_factory=dict)
    _places: dict[str, tuple[str, Path]] = field(default_factory=dict)
    """By child, its parent and the step that started it."""

    async def of(self, run: str) -> Match:
        above, steps = await copies.descent(self.storage, run)
        top = [*above, run][0]
        reruns = [each.id for each in await self.families.relatives(top)] if self.families else []
        if not above:
            return Match([run, *reruns], [])
        started = [child async for at, child in copies.children(self.storage, above[-1]) if at == steps[-1]]
        match, nodes = Match(list(dict.fromkeys([run, *started])), []), tuple(map(node_of, steps))
        if not reruns or run not in (own := await self._children(top, nodes)):
            return match
        for rerun in reruns:
            theirs = await self._children(rerun, nodes)
            pairs = _paired(own.values(), theirs.values())
            taken, found = set(pairs.values()), pairs.get(own[run].steps)
            for other, child in theirs.items():
                if child.steps == found:
                    match.same.append(other)
                elif not (found or child.steps in taken or child.differs(own[run])):
                    match.unsure.append(other)
        return match

    async def lineage(self, runs: list[str]) -> list[list[str]]:
        """Level by level from the top down to `runs`: those on the way, then their counterparts.

        One that is unsure counts if it has the same step, so these are only to be searched for copies.
        """
        above, steps = await copies.descent(self.storage, runs[0])
        levels, below = list[list[str]](), runs
        for member, step in reversed(list(zip([*above, runs[0]], [(), *steps], strict=True))):
            same, unsure = await self.of(member)
            near = [each for each in unsure if self._places[each][1] == step]
            levels.insert(0, list(dict.fromkeys([*same, *near, *below])))
            below = [self._places[each][0] for each in levels[0] if each in self._places]
        return levels

    async def with_payloads(self, runs: Collection[str]) -> list[str]:
        pieces = self.storage.pieces_of(runs)
        return sorted({piece.run async for piece in pieces if any(payload for _, payload in piece.bodies())})

    async def _children(self, top: str, nodes: tuple[str, ...]) -> dict[str, _Child]:
        """All that are started by way of these nodes, in any item."""
        if not nodes:
            return {top: _Child()}
        if (top, nodes) not in self._started:
            self._started[top, nodes] = {
                run: _Child((*line.steps, step), (*line.keys, key), (*line.inputs, given))
                for parent, line in (await self._children(top, nodes[:-1])).items()
                async for run, step, key, given in self._read(parent, nodes[-1])
            }
        return self._started[top, nodes]

    async def _read(
        self, parent: str, node: str
    ) -> AsyncIterator[tuple[str, Path, str | None, bytes | None]]:
        """The step and the child both have its key and input, and either may have lost them."""
        try:
            async for piece in self.storage.pieces(parent):
                for body, payload in piece.bodies():
                    detail = body.detail or {}
                    if body.kind is Kind.CHILD and "remote" not in detail and node_of(body.path) == node:
                        self._places[run := detail["run"]] = parent, body.path
                        yield run, body.path, *(_given(body, payload) if payload else await self._start(run))
        except Unavailable:
            raise
        except (StoreError, Malformed):  # Another customer's damaged run must not stop this erasure.
            return

    async def _start(self, run: str) -> tuple[str | None, bytes | None]:
        piece = await self.storage.first_piece(run)
        return _given(*next(iter(piece.bodies()))) if piece else (None, None)


def node_of(step: Path) -> str:
    return "/".join(node for node, _ in step)


def _given(body: Body, payload: bytes | None) -> tuple[str | None, bytes | None]:
    detail, json = private_details.split(body.kind, body.detail, payload or b"")
    return (detail or {}).get("correlation"), sha256(json).digest() if json else None


def _paired(own: Collection[_Child], theirs: Collection[_Child]) -> dict[tuple[Path, ...], tuple[Path, ...]]:
    """By their steps. Two are a pair if they have a mark that no other on either side has."""
    mine, others = _by_mark(own), _by_mark(theirs)
    pairs: dict[tuple[Path, ...], tuple[Path, ...]] = {}
    for child in own:
        for mark in child.marks():
            if len(mine[mark]) == len(others[mark]) == 1:
                (other,) = others[mark].values()
                if not child.differs(other):
                    pairs.setdefault(child.steps, other.steps)
    return pairs


def _by_mark(children: Collection[_Child]) -> defaultdict[Hashable, dict[tuple[Path, ...], _Child]]:
    found = defaultdict[Hashable, dict[tuple[Path, ...], _Child]](dict)
    for child in children:
        for mark in child.marks():
            found[mark][child.steps] = child
    return found
