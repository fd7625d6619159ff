"""What goes from a holder: a run that started one of a customer's runs, or took a message from one.

The step that did so is the customer's. So is the rest of its item, if it is in a `parallel` or a climb, with
the children that were started there and have no key of their own. All that goes, in the holder and its
counterparts, and so does whatever repeats a value from it, there and in the runs above.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import partial

from cellmesh.coordinator.lifecycle import copies
from cellmesh.coordinator.runs import data_keys, keys, summaries
from cellmesh.coordinator.runs.rerun_index import Families
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import By, Summary
from cellmesh.journal.encoding import SALT_SIZE
from cellmesh.journal.records import Kind, Path
from cellmesh.journal.redaction import Choice, Selection, TooManyValues, add_values, select


class _Lost(Exception):
    """A payload to trace from has gone already, so nothing tells which others repeat it."""


def _item(step: Path) -> Path:
    """The innermost item or pass around it, or else the step."""
    return step[: max((depth for depth, (_, index) in enumerate(step, 1) if index is not None), default=None)]


def _within(path: Path, items: Container[Path]) -> bool:
    return any(path[:depth] in items for depth in range(1, len(path) + 1))


@dataclass(slots=True)
class Trace:
    """For one holder. It changes nothing."""

    storage: Storage
    families: Families
    by: By
    is_erasable: Callable[[str], Awaitable[bool]]
    theirs: Container[str]
    """The runs that are erased whole."""
    _chosen: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    _needles: set[bytes] = field(default_factory=set)

    async def copies_in(self, holder: str, sources: Mapping[str, Summary]) -> Selection | None:
        """From the customer's runs in `sources`. None if a run that it concerns cannot be changed now."""
        storage, line = self.storage, [holder]
        for run in line:  # First by the summaries, which say whether the journals may be read.
            if (found := await summaries.read(storage.store, run)) and found[0].parent:
                line.append(found[0].parent)
        if not await self._are_erasable(line):
            return None
        levels = await copies.lineage(storage, holder, self.families)
        levels = [[run for run in level if run not in self.theirs] for level in reversed(levels)]
        steps = {
            (path, attempt): sources[other]
            async for path, attempt, other in self._links(holder)
            if other in sources
        }
        items = await self._items(holder, levels[0], {path for path, _ in steps})
        helpers = await self._helpers(items)
        runs = [*(run for level in levels for run in level), *helpers]
        if not await self._are_erasable(runs):
            return None
        try:
            await self._take_items(holder, steps, items)
            async for piece in storage.pieces_of(helpers):
                for body, payload in piece.bodies():
                    if body.payload_hash:
                        self._take(piece.run, body.seq, payload)
        except (_Lost, TooManyValues):
            return await select(partial(storage.pieces_of, runs), Choice(everything=True))
        # A rerun's table has the results of the steps in its children too, which no value leads to.
        async for piece in storage.pieces_of(runs):
            for body, payload in piece.bodies():
                if payload and body.kind is Kind.SUBSTITUTES:
                    self._chosen[piece.run].append(body.seq)
        chosen = Selection(runs, dict(self._chosen), [])
        return await copies.widened(storage, chosen, runs, frozenset(self._needles))

    async def _items(self, holder: str, runs: list[str], steps: set[Path]) -> dict[str, set[Path]]:
        """By run, the customer's. In a rerun the list may differ, and the item be someone else's."""
        items = {run: set(map(_item, steps)) for run in runs}
        for run in items.keys() - {holder}:
            async for path, _, other in self._links(run):
                if path in steps and other not in self.theirs and await self._has_key(other):
                    items[run].discard(_item(path))
        return items

    async def _links(self, run: str) -> AsyncIterator[tuple[Path, int, str]]:
        """Each step and attempt that started another run or took its message, with that run."""
        async for piece in self.storage.pieces(run):
            for body, _ in piece.bodies():
                if body.kind in (Kind.CHILD, Kind.MESSAGE) and (other := (body.detail or {}).get("run")):
                    yield body.path, body.attempt, other

    async def _are_erasable(self, runs: list[str]) -> bool:
        """Each is asked, so that all which are in the way are named."""
        answers = [await self.is_erasable(run) for run in runs]
        return all(answers)

    async def _take_items(
        self, holder: str, steps: Mapping[tuple[Path, int], Summary], items: Mapping[str, set[Path]]
    ) -> None:
        """The steps themselves only in the holder: a counterpart whose step was theirs is a holder too."""
        paths, bare = {path for path, _ in steps}, dict[str, Summary]()
        async for piece in self.storage.pieces_of(items):
            for body, payload in piece.bodies():
                if not body.payload_hash or not _within(body.path, items[piece.run]):
                    continue
                source = steps.get((body.path, body.attempt)) if piece.run == holder else None
                if source and payload is None:
                    bare[source.id] = source
                elif source or body.path not in paths:
                    self._take(piece.run, body.seq, payload)
        for source in bare.values():  # It has the values that its step had.
            kinds = copies.OF_A_CHILD if source.parent == holder else copies.OF_A_SENDER
            async for piece in self.storage.pieces(source.id):
                for body, payload in piece.bodies():
                    if body.payload_hash and body.kind in kinds:
                        self._trace(payload)

    def _take(self, run: str, seq: int, payload: bytes | None) -> None:
        self._trace(payload)
        self._chosen[run].append(seq)

    def _trace(self, payload: bytes | None) -> None:
        if payload is None:
            raise _Lost
        add_values(self._needles, payload[SALT_SIZE:])

    async def _helpers(self, items: Mapping[str, set[Path]]) -> list[str]:
        """The children that were started in these items and are nobody else's, with their own."""
        children = partial(copies.children, self.storage)
        started = [child for run in items async for at, child in children(run) if _within(at, items[run])]
        helpers = []
        for run in started:
            if run not in self.theirs and not await self._has_key(run):
                helpers.append(run)
                started += [child async for _, child in children(run)]
        return helpers

    async def _has_key(self, run: str) -> bool:
        """A label counts as one only if that is what customers are known by."""
        found = await summaries.read(self.storage.store, run)
        if found is None or (item := await self.storage.store.get(keys.data_key(run))) is None:
            return False
        labels = data_keys.opened(self.storage.keyring, found[0], item)[1]
        return bool(labels.correlation or (self.by is By.LABEL and labels.label))
