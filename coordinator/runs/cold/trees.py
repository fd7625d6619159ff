"""Sorted trees of keys and values in the blob store. A block never changes: a change writes a new path.

Each block is compressed, and encrypted under its name with a key that only the block above it holds, or for
the top one the store. So whoever can read a record here could read it in the store, and a block cannot be
changed or swapped unnoticed. Nobody can read what a killed writer leaves, which may be after an erasure.
"""

import asyncio
import os
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.runs.batches import limited
from cellmesh.coordinator.runs.blobs import MeshBlobs
from cellmesh.journal.compression import compress, decompress
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Cipher
from cellmesh.journal.keys import KEY_SIZE
from cellmesh.journal.store.contract import StoreError

BLOCK_BYTES = 128 * 1024
"""Before compression."""
CHILDREN = 256
CACHED_BLOCKS = 64
BLOCKS_AT_ONCE = 8
END = "\U0010ffff"
"""Sorts after every character of a key."""
SHARDS = "0123456789abcdef"

_KEY, _LOW, _HIGH = attrgetter("key"), attrgetter("low"), attrgetter("high")


class Missing(StoreError):
    """A block is not there, as when it was replaced and deleted after its reader had read the root."""


class Entry(Struct, frozen=True, array_like=True, gc=False):
    key: str
    value: bytes
    created: int
    modified: int
    """The revisions that it had in the store."""
    first: int
    last: int
    """The generations of the roots to which the key was first added, and this value."""


class Ref(Struct, frozen=True, array_like=True, gc=False):
    name: str
    """`SHARD/GENERATION-RANDOM`, with the generation of the root that its writer set out to replace."""
    key: bytes
    low: str
    high: str
    count: int
    """The first and last keys below it, and their number."""
    height: int
    """A block of height 0 holds entries, and any other holds refs."""


Edit: TypeAlias = tuple[str, Entry | None]
"""None deletes the key."""


def generation_of(name: str) -> int:
    return int(name.rpartition("/")[2].partition("-")[0])


class Trees:
    """A tree is given by its top block, or None if it is empty. Reading raises `Missing`."""

    def __init__(self, blobs: MeshBlobs, folder: str) -> None:
        self.blobs, self.folder = blobs, folder
        self._cache: OrderedDict[str, asyncio.Task[list[Any]]] = OrderedDict()

    async def read(
        self, top: Ref | None, low: str, high: str, limit: int, reverse: bool = False
    ) -> list[Entry]:
        """From the key `low` to just before `high`."""
        if top is None or top.high < low or top.low >= high:
            return []
        block = await self.load(top)
        if not top.height:
            start, end = bisect_left(block, low, key=_KEY), bisect_left(block, high, key=_KEY)
            return block[start:end][::-1][:limit] if reverse else block[start : min(end, start + limit)]
        children = block[bisect_left(block, low, key=_HIGH) : bisect_left(block, high, key=_LOW)]
        found: list[Entry] = []
        for child in reversed(children) if reverse else children:
            found += await self.read(child, low, high, limit - len(found), reverse)
            if len(found) == limit:
                break
        return found

    async def refs(self, top: Ref | None, since: int = 0) -> AsyncIterator[Ref]:
        """Of the blocks that were written on that generation or a later one. It loads no entries."""
        if top is not None and generation_of(top.name) >= since:
            yield top
            for child in await self.load(top) if top.height else ():
                async for ref in self.refs(child, since):
                    yield ref

    async def load(self, ref: Ref) -> list[Any]:
        if (task := self._cache.get(ref.name)) is None:
            task = self._cache[ref.name] = asyncio.create_task(self.fetch(ref))
            task.add_done_callback(partial(self._forget_failure, ref.name))
            if len(self._cache) > CACHED_BLOCKS:
                self._cache.popitem(last=False)
        self._cache.move_to_end(ref.name)
        return task.result() if task.done() else await asyncio.shield(task)

    async def fetch(self, ref: Ref) -> list[Any]:
        """Past the cache."""
        if (data := await self.blobs.get(name := f"{self.folder}/{ref.name}")) is None:
            raise self.lacks(name)
        try:
            data = decompress(Cipher(ref.key).decrypt(name, data))
        except Malformed as error:
            raise StoreError(f"old runs cannot be read, since {error}") from None
        return msgspec.msgpack.decode(data, type=list[Ref] if ref.height else list[Entry])

    def lacks(self, name: str) -> Missing:
        return Missing(
            f"old runs cannot be read, since {self.blobs.lacks(name)}. "
            "If the store was restored from a backup, run `cellmesh recover`"
        )

    def _forget_failure(self, name: str, task: "asyncio.Task[list[Any]]") -> None:
        if (task.cancelled() or task.exception()) and self._cache.get(name) is task:
            del self._cache[name]


class Writer:
    """Makes the trees of one new root."""

    def __init__(self, trees: Trees, generation: int) -> None:
        self.trees, self.generation, self._written = trees, generation, list[str]()

    async def apply(self, top: Ref | None, edits: Sequence[Edit]) -> Ref | None:
        """They are sorted by key. It writes only the blocks that change."""
        return await self._top(await self._apply(top, edits)) if edits else top

    async def without_lost(self, top: Ref | None) -> Ref | None:
        """Leave out the blocks that are missing."""

        async def kept(ref: Ref) -> list[Ref]:
            try:
                block = await self.trees.fetch(ref)
            except Missing:
                return []
            if not ref.height:
                return [ref]
            children = [each for child in block for each in await kept(child)]
            return [ref] if children == block else await self._branches(children)

        return None if top is None else await self._top(await kept(top))

    async def discard(self) -> None:
        """Only once it is sure that no root will name its blocks."""
        await limited(self.trees.blobs.delete, self._written, BLOCKS_AT_ONCE)

    async def _top(self, refs: list[Ref]) -> Ref | None:
        while len(refs) > 1:
            refs = await self._branches(refs)
        return refs[0] if refs else None

    async def _apply(self, ref: Ref | None, edits: Sequence[Edit]) -> list[Ref]:
        """The blocks of the same height that replace one."""
        if ref is not None and all(new is None and not ref.low <= key <= ref.high for key, new in edits):
            return [ref]
        if ref is None or not ref.height:
            old = [] if ref is None else await self.trees.fetch(ref)
            new = _merged(old, edits)
            return [ref] if ref is not None and new == old else await self._leaves(new)
        children: list[Ref] = await self.trees.load(ref)
        cuts = [0, *(bisect_left(edits, child.low, key=itemgetter(0)) for child in children[1:]), len(edits)]
        shares = zip(children, (edits[start:end] for start, end in pairwise(cuts)), strict=True)
        results = await limited(lambda share: self._apply(*share), shares, BLOCKS_AT_ONCE)
        replaced = [each for result in results for each in result]
        return [ref] if replaced == children else await self._branches(replaced)

    async def _leaves(self, entries: list[Entry]) -> list[Ref]:
        if not entries:
            return []
        sizes = list(accumulate([len(entry.key) + len(entry.value) for entry in entries]))
        count = -(-sizes[-1] // BLOCK_BYTES)
        cuts = {0, len(entries), *(bisect_left(sizes, sizes[-1] * n // count) for n in range(1, count))}

        async def write(part: list[Entry]) -> Ref:
            return Ref(*await self._put(part), part[0].key, part[-1].key, len(part), 0)

        return await limited(write, (entries[a:b] for a, b in pairwise(sorted(cuts))), BLOCKS_AT_ONCE)

    async def _branches(self, refs: list[Ref]) -> list[Ref]:
        count, made = -(-len(refs) // CHILDREN), []
        for number in range(count):
            part = refs[len(refs) * number // count : len(refs) * (number + 1) // count]
            below = sum(ref.count for ref in part)
            made.append(Ref(*await self._put(part), part[0].low, part[-1].high, below, part[0].height + 1))
        return made

    async def _put(self, block: Sequence[Entry | Ref]) -> tuple[str, bytes]:
        """Gives its name and key."""
        random, key, trees = os.urandom(8).hex(), os.urandom(KEY_SIZE), self.trees
        name = f"{random[0]}/{self.generation}-{random[1:]}"
        self._written.append(blob := f"{trees.folder}/{name}")
        await trees.blobs.deposit(blob, Cipher(key).encrypt(blob, compress(msgspec.msgpack.encode(block))))
        return name, key


def _merged(old: list[Entry], edits: Sequence[Edit]) -> list[Entry]:
    entries = {entry.key: entry for entry in old}
    for key, new in edits:
        if new is None:
            entries.pop(key, None)
        elif (was := entries.get(key)) is not None and was.first < new.first:
            entries[key] = replace(new, first=was.first)
        else:
            entries[key] = new
    return sorted(entries.values(), key=_KEY)
