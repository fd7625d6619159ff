"""The ledger as it is stored: a head, and tiles of up to 256 items.

A tile of height 0 holds leaves. One of height h holds the hashes of subtrees over 256**h leaves. A tile
only grows. It lives in the store until it is full, and then moves to the blob store.
"""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Literal, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import entries, ledger
from cellmesh.journal.anchors import Anchor
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.checkpoints import Checkpoint, origin
from cellmesh.journal.encoding import digest
from cellmesh.journal.frames import FrameReader, FrameWriter
from cellmesh.journal.ledger import Frontier, Position
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import Store, StoreError

TILE_LEVELS = 8
TILE_WIDTH = 1 << TILE_LEVELS
TILE_MAGIC = b"cellmesh tile 1\n"
KEPT_TILES = 64
KEPT_NODES = 8192


class Latest(Struct, frozen=True):
    """The newest checkpoint."""

    size: int
    note: str
    certificate: bytes


class Head(Struct, frozen=True):
    format: Literal[1] = 1
    frontier: Frontier = Frontier()
    latest: Latest | None = None

    def covering(self, size: int, trust: Trust) -> Latest | None:
        """The newest checkpoint, if it has this many leaves and its key is not revoked."""
        if self.latest is not None and self.latest.size >= size:
            with suppress(Untrusted):
                trust.check(self.latest.certificate)
                return self.latest
        return None


async def read_head(store: Store) -> tuple[Head, int]:
    """With the revision of its last change."""
    if (item := await store.get(keys.LEDGER_HEAD)) is None:
        return Head(), 0
    try:
        return msgspec.json.decode(item.value, type=Head), item.modified
    except ValueError as error:
        raise StoreError(f"the ledger's head is damaged, or from a newer cellmesh: {error}") from None


def pack_tile(items: list[bytes]) -> bytes:
    frames = FrameWriter(TILE_MAGIC)
    frames.number(len(items))
    for item in items:
        frames.sized(item)
    return frames.finish()


def unpack_tile(data: bytes) -> list[bytes]:
    frames = FrameReader(data, TILE_MAGIC)
    items = [frames.sized() for _ in range(frames.number())]
    frames.finish()
    return items


async def read_tile(storage: Storage, height: int, index: int, at_least: int) -> list[bytes]:
    name = keys.tile(height, index)
    item = await storage.store.get(name)
    data = await storage.blobs.get(name) if item is None else item.value
    if data is None:
        raise storage.blobs.lacks(name)
    if len(items := unpack_tile(data)) < at_least:
        raise StoreError(f"{name} is cut short: restore it from a backup")
    return items


class Tree:
    """The ledger as of one checkpoint."""

    def __init__(self, storage: Storage, latest: Latest) -> None:
        self.storage, self.latest = storage, latest
        # Whether its key has been revoked since is for a verifier to weigh.
        self._anchor = Anchor.of(storage.trust.for_run_sealed_at(-1), latest.certificate, latest.note, 0, ())
        self.checkpoint = Checkpoint(origin(storage.trust.mesh), self._anchor.size, self._anchor.root)
        self._tiles: OrderedDict[tuple[int, int], list[bytes]] = OrderedDict()
        self._nodes: dict[Position, bytes] = {}

    @classmethod
    async def open(cls, storage: Storage) -> Self | None:
        """None before the first checkpoint, or if the latest one's key is revoked."""
        latest = (await read_head(storage.store))[0].covering(0, storage.trust)
        return None if latest is None else cls(storage, latest)

    async def leaves(self) -> AsyncIterator[list[bytes]]:
        for first in range(0, self.latest.size, TILE_WIDTH):
            count = min(TILE_WIDTH, self.latest.size - first)
            yield (await read_tile(self.storage, 0, first // TILE_WIDTH, count))[:count]

    async def anchor(self, run: str, first: bytes, last: bytes) -> Anchor | None:
        """From the bodies of a run's first and last entries, a proof for its seal, or else for its start."""
        if entries.decode(last).kind is Kind.SEAL:
            return await self._prove(run, ledger.leaf(run, Kind.SEAL, digest(last)))
        return await self._prove(run, ledger.leaf(run, Kind.START, digest(first)))

    async def inclusion(self, index: int, size: int) -> tuple[bytes, ...]:
        """Of a leaf in this checkpoint or an earlier one."""
        nodes = {position: await self._node(position) for position in ledger.proof_positions(index, size)}
        return tuple(ledger.inclusion_proof(nodes.__getitem__, index, size))

    async def consistency(self, old: int) -> list[bytes]:
        size = self.latest.size
        nodes = {position: await self._node(position) for position in ledger.consistency_positions(old, size)}
        return ledger.consistency_proof(nodes.__getitem__, old, size)

    async def _prove(self, run: str, leaf: bytes) -> Anchor | None:
        placed, size = await self.storage.store.get(keys.placed(run)), self.latest.size
        if placed is None or (index := int(placed.value)) >= size:
            return None
        if await self._node((0, index)) != ledger.leaf_hash(leaf):
            return None
        return replace(self._anchor, index=index, proof=await self.inclusion(index, size))

    async def _node(self, position: Position) -> bytes:
        if position not in self._nodes:
            height, level = divmod(position[0], TILE_LEVELS)
            index, first = divmod(position[1] << level, TILE_WIDTH)
            hashes = await self._hashes(height, index)
            if len(self._nodes) >= KEPT_NODES:
                self._nodes.clear()
            self._nodes[position] = ledger.subtree_hash(hashes[first : first + (1 << level)])
        return self._nodes[position]

    async def _hashes(self, height: int, index: int) -> list[bytes]:
        if (hashes := self._tiles.pop((height, index), None)) is None:
            count = min(TILE_WIDTH, (self.latest.size >> height * TILE_LEVELS) - index * TILE_WIDTH)
            items = await read_tile(self.storage, height, index, count)
            hashes = items if height else list(map(ledger.leaf_hash, items))
        self._tiles[height, index] = hashes
        if len(self._tiles) > KEPT_TILES:
            self._tiles.popitem(last=False)
        return hashes
