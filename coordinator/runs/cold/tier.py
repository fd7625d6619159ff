"""The cold records as a whole: a root in the store, which names trees in the blob store.

Most keys sort by their run, so they are added at a few places of one tree. The keys of indexes begin with a
hash, and would each cost a block of a large tree. They enter the smallest of several layers instead, and sink
in batches. They have no value, so it does no harm if two layers have the same one.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.runs.blobs import MeshBlobs
from cellmesh.coordinator.runs.cold import kinds
from cellmesh.coordinator.runs.cold.trees import END, Edit, Entry, Missing, Ref, Trees, Writer
from cellmesh.coordinator.runs.summaries import INDEXES
from cellmesh.journal.store.contract import Item, Modified, Put, Store, StoreError, Write

FOLDER = "cold"
ROOT = "cold/root"
FIRST_LAYER_KEYS = 50_000
GROWTH = 8
"""Each layer holds so many times the keys of the one before."""


class Layer(Struct, frozen=True, array_like=True):
    top: Ref | None = None
    cursor: str = ""
    """The next keys to sink begin here."""


class Root(Struct, frozen=True, forbid_unknown_fields=True):
    folder: str = ""
    secret: bytes = b""
    """It encrypts the copies of roots in the blob store."""
    generation: int = 0
    """It grows whenever the trees are replaced, and is about the time of that."""
    horizon: str = ""
    """No run with a later id has cold records."""
    records: Ref | None = None
    layers: tuple[Layer, ...] = ()

    @property
    def tops(self) -> list[Ref | None]:
        return [self.records, *(layer.top for layer in self.layers)]

    def with_tops(self, tops: Sequence[Ref | None]) -> "Root":
        layers = (replace(layer, top=top) for layer, top in zip(self.layers, tops[1:], strict=True))
        return replace(self, records=tops[0], layers=tuple(layers))

    def reaches(self, prefix: str) -> bool:
        """Whether a cold record may have this movable key or prefix."""
        return bool(self.horizon) and (kinds.run_of(prefix) or "") <= self.horizon


class Version(NamedTuple):
    root: Root
    unchanged: Modified


class ColdTier:
    def __init__(self, hot: Store, blobs: MeshBlobs) -> None:
        self.hot, self.blobs = hot, blobs
        self.known = Version(Root(), Modified(ROOT, 0))
        """As it was last read. Only a commit on its condition proves that it is current."""
        self._item: Item | None = None
        self._trees: Trees | None = None

    async def current(self) -> Version:
        return self.seen(await self.hot.get(ROOT))

    def seen(self, item: Item | None) -> Version:
        if item != self._item:
            try:
                root = Root() if item is None else msgspec.json.decode(item.value, type=Root)
            except ValueError as error:
                raise StoreError(f"{ROOT} is damaged, or from a newer cellmesh: {error}") from None
            self._item, self.known = item, Version(root, Modified(ROOT, item.modified if item else 0))
        return self.known

    async def swap(self, old: Version, new: Root, *more: Write) -> int | None:
        return await self.hot.commit([Put(ROOT, msgspec.json.encode(new)), *more], [old.unchanged])

    def trees(self, root: Root) -> Trees:
        if self._trees is None or self._trees.folder != root.folder:
            self._trees = Trees(self.blobs, root.folder)
        return self._trees

    async def read(self, root: Root, low: str, high: str, limit: int, reverse: bool = False) -> list[Item]:
        """From the key `low` to just before `high`, as of this root or a later one."""
        tops = [] if low.startswith(INDEXES) and high.startswith(INDEXES) else [root.records]
        if low < INDEXES + END and high > INDEXES:
            tops += (layer.top for layer in root.layers)
        entries, trees = list[Entry](), self.trees(root)
        try:
            for top in tops:
                entries += await trees.read(top, low, high, limit, reverse)
        except Missing:
            if (newer := (await self.current()).root).generation <= root.generation:
                raise
            return await self.read(newer, low, high, limit, reverse)
        if len(tops) > 1:
            distinct = {entry.key: entry for entry in entries}.values()
            entries = sorted(distinct, key=attrgetter("key"), reverse=reverse)[:limit]
        return [Item(entry.key, entry.value, entry.created, entry.modified) for entry in entries]


async def edited(writer: Writer, root: Root, edits: Sequence[Edit]) -> Root:
    """They are sorted by key. What they replace or delete is in no tree afterwards."""
    records = await writer.apply(root.records, [edit for edit in edits if not edit[0].startswith(INDEXES)])
    indexed = [edit for edit in edits if edit[0].startswith(INDEXES)]
    deleted, layers = [edit for edit in indexed if edit[1] is None], list(root.layers) or [Layer()]
    for depth, layer in enumerate(layers):
        layers[depth] = replace(layer, top=await writer.apply(layer.top, deleted if depth else indexed))
    for depth, _ in enumerate(layers):
        while (top := layers[depth].top) is not None and top.count > FIRST_LAYER_KEYS * GROWTH**depth:
            if depth + 1 == len(layers):
                layers.append(Layer())
            layers[depth : depth + 2] = await _sunk(writer, *layers[depth : depth + 2])
    return replace(root, records=records, layers=tuple(layers))


async def _sunk(writer: Writer, upper: Layer, lower: Layer) -> tuple[Layer, Layer]:
    """The keys take turns, so those that sink have gathered for longest, and lie close together."""
    entries = await writer.trees.read(upper.top, upper.cursor, END, FIRST_LAYER_KEYS)
    cursor = entries[-1].key if len(entries) == FIRST_LAYER_KEYS else ""
    return (
        Layer(await writer.apply(upper.top, [(entry.key, None) for entry in entries]), cursor),
        replace(lower, top=await writer.apply(lower.top, [(entry.key, entry) for entry in entries])),
    )
