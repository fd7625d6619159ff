"""The segments of a journal that is not archived: the first and the latest in the store, the rest in packs.

A pack is a blob of old segments, and names the pack before it. `trimmed/RUN` names the newest, and changes
in the commit that deletes its segments. So the entries of any gap that a reader finds are in the packs.
"""

from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import data_keys, keys
from cellmesh.coordinator.runs.blobs import MeshBlobs
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.encryption import DataKey, Keyring
from cellmesh.journal.segments import Segment, unpack
from cellmesh.journal.store.contract import Created, Delete, Item, Modified, Put, Store, scan

TRIM_ENTRIES = 512
"""A journal is trimmed while the store has this many of its entries from before its snapshot."""
PACK_SEGMENTS = 90
"""Their keys are deleted in one commit."""
GROWTH = 8
"""etcd reads all of a range to give its end, so pages of one size would cost the journal's length squared."""


class Trimmed(Struct, frozen=True):
    """The segments after the first and before the entry `end` are in this pack and the ones before it."""

    end: int = 0
    pack: bytes = b""

    @staticmethod
    def of(item: Item | None) -> "Trimmed":
        try:
            return Trimmed() if item is None else msgspec.json.decode(item.value, type=Trimmed)
        except ValueError as error:
            raise Malformed(f"the record of a trimmed journal is damaged: {error}") from None


class _Pack(Struct, frozen=True):
    earlier: Trimmed
    segments: dict[int, bytes]
    """By the number of their first entry, in order."""


class Opener:
    """Decrypts for one reading of a journal. The key is read after a segment, since the first brings it."""

    def __init__(self, store: Store, keyring: Keyring, run: str) -> None:
        self._store, self._keyring, self._run = store, keyring, run
        self._key: DataKey | None = None

    async def key(self) -> DataKey:
        if self._key is None:
            self._key = await data_keys.read(self._store, self._keyring, self._run)
        return self._key

    async def segment(self, seq: int, data: bytes) -> Segment:
        return unpack((await self.key()).decrypt(keys.segment(self._run, seq), data))


class Segments:
    """Its readers raise `Malformed` for entries that are nowhere, as when the run is archived meanwhile."""

    def __init__(self, store: Store, blobs: MeshBlobs, keyring: Keyring) -> None:
        self._store, self._blobs, self._keyring = store, blobs, keyring

    def opener(self, run: str) -> Opener:
        return Opener(self._store, self._keyring, run)

    async def forward(self, run: str, first: int = 0, opener: Opener | None = None) -> AsyncIterator[Segment]:
        """From the entry `first`, which must begin a commit."""
        opener = opener or self.opener(run)
        after = keys.segment(run, first - 1) if first else None
        async for item in scan(self._store, keys.journal(run), after=after):
            if _seq(item) > first:
                # Read twice, so that only one pack is in memory at a time.
                for trimmed in reversed([trimmed async for trimmed, _ in self._packs(run, first)]):
                    packed = (await self._pack(run, trimmed)).segments
                    while first in packed:
                        yield (segment := await opener.segment(first, packed[first]))
                        first += len(segment.entries)
            if _seq(item) > first:
                raise Malformed(f"entry {first} of the run {run} is not in the store")
            if _seq(item) == first:
                yield (segment := await opener.segment(first, item.value))
                first += len(segment.entries)

    async def backward(
        self, run: str, end: int | None = None, opener: Opener | None = None
    ) -> AsyncIterator[Segment]:
        """Those that begin before the entry `end`, the newest first."""
        limit, more, opener = 1, True, opener or self.opener(run)
        while more:
            after = None if end is None else keys.segment(run, end)
            page = await self._store.range(keys.journal(run), after=after, limit=limit, reverse=True)
            for item in page.items:
                segment = await opener.segment(_seq(item), item.value)
                if end is not None and _seq(item) + len(segment.entries) < end:
                    async for _, pack in self._packs(run, _seq(item) + len(segment.entries)):
                        for seq in reversed(pack.segments):
                            if seq < end:
                                yield await opener.segment(seq, pack.segments[seq])
                yield segment
                end = _seq(item)
            limit, more = GROWTH * len(page.items), page.more

    async def trim(self, run: str, kept: int) -> bool:
        """Move the oldest segments into a pack, if one is due. The segment with the entry `kept` stays."""
        store, key = self._store, keys.trimmed(run)
        earlier = Trimmed.of(record := await store.get(key))
        if kept - earlier.end < TRIM_ENTRIES or not await self._blobs.shared():
            return False
        page = await store.range(keys.journal(run), after=keys.segment(run, 0), limit=PACK_SEGMENTS + 1)
        if len(items := [item for item in page.items if _seq(item) <= kept]) < 2:
            return False
        *old, following = items
        data = msgspec.msgpack.encode(_Pack(earlier, {_seq(item): item.value for item in old}))
        await self._blobs.deposit(keys.blob(run, address := digest(data)), data)
        trimmed = Put(key, msgspec.json.encode(Trimmed(_seq(following), address)))
        as_read = Modified(key, record.modified if record else 0), Created(old[0].key, old[0].created)
        return await store.commit([trimmed, *(Delete(item.key) for item in old)], as_read) is not None

    async def _packs(self, run: str, first: int) -> AsyncIterator[tuple[Trimmed, _Pack]]:
        """The newest first, back to the one that has the entry `first`."""
        trimmed = Trimmed.of(await self._store.get(keys.trimmed(run)))
        while trimmed.end > first:
            yield trimmed, (pack := await self._pack(run, trimmed))
            trimmed = pack.earlier

    async def _pack(self, run: str, trimmed: Trimmed) -> _Pack:
        name = keys.blob(run, trimmed.pack)
        if (data := await self._blobs.get(name)) is None:
            raise Malformed(str(self._blobs.lacks(name)))
        if digest(data) != trimmed.pack:
            raise Malformed(f"the blob {name} has been changed or damaged: restore it from a backup")
        return msgspec.msgpack.decode(data, type=_Pack)


def _seq(item: Item) -> int:
    return int(item.key.rpartition("/")[2])
