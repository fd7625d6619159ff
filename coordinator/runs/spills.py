"""The large objects of a live run, each stored as its difference from a similar one.

Similar objects are a family. The first is a blob. The next ones stay in their segments as differences from
it, until those add up, and one becomes the family's next version: a blob that holds its difference from an
earlier version. Version n is based on n with its lowest set bit cleared, so reading one takes log n blobs.

Nothing here is erased alone. A redaction writes an archive from whole objects, and deletes all of this.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.blobs import MeshBlobs
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.compression import compress, decompress
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import DataKey
from cellmesh.journal.frames import LENGTH_SIZE
from cellmesh.journal.records import Signed
from cellmesh.journal.segments import BLOB_ID_SIZE, Segment, Spill, pack

SMALL_BYTES = 4 * 1024
"""An object up to this size stays as it is."""
REPEATED_BYTES = 256 * 1024
"""How much a family of objects that fit a segment may add up to before it is worth a blob."""
DIFFERENCE_BYTES = 64 * 1024
"""How much the differences from one version may add up to."""
SEGMENT_DIFFERENCE_BYTES = 256 * 1024
FAMILIES = 6
PROBES, PROBE_BYTES = 16, 48
RECALLED_SEGMENTS = 24
CACHE_BYTES = 32 * 1024 * 1024
IDLE_SECONDS = 120
"""Most versions that go unused for so long are of runs that have ended."""
THREAD_BYTES = 256 * 1024

T = TypeVar("T")


async def computed(size: int, work: Callable[[], T]) -> T:
    """Work on this many bytes. If they are many it is done in a thread, so that other runs go on."""
    return work() if size < THREAD_BYTES else await asyncio.to_thread(work)


async def stepped(size: int, steps: Iterator[T]) -> AsyncIterator[T]:
    """The same for work that is done in steps."""
    while (result := await computed(size, lambda: next(steps, None))) is not None:
        yield result


class Version(NamedTuple):
    blob: bytes
    number: int
    base: bytes
    data: bytes


class Cache:
    """The versions that were used last, by the names of their blobs. A new one pushes out the idle."""

    def __init__(self) -> None:
        self._versions: OrderedDict[str, tuple[Version, float]] = OrderedDict()
        """Each with the time at which it counts as idle."""
        self._size = 0

    def get(self, name: str) -> Version | None:
        if (found := self._versions.pop(name, None)) is None:
            return None
        self._versions[name] = found[0], time.monotonic() + IDLE_SECONDS
        return found[0]

    def put(self, name: str, version: Version) -> None:
        versions, now = self._versions, time.monotonic()
        if name not in versions and len(version.data) <= CACHE_BYTES:
            versions[name] = version, now + IDLE_SECONDS
            self._size += len(version.data)
        while versions and (self._size > CACHE_BYTES or next(iter(versions.values()))[1] < now):
            self._size -= len(versions.popitem(last=False)[1][0].data)


class Spills:
    """Those of one run. Reading raises `Malformed` for a blob that is missing or damaged."""

    def __init__(self, blobs: MeshBlobs, run: str, key: DataKey, cache: Cache) -> None:
        self._blobs, self._run, self._key, self._cache = blobs, run, key, cache

    async def read(self, spill: Spill) -> bytes:
        if not spill.difference:  # Most such are never a base, and would only fill the cache.
            return (await self._load(spill.blob)).data
        base = (await self.version(spill.blob)).data
        return await computed(spill.size, lambda: decompress(spill.difference, base))

    async def version(self, blob: bytes) -> Version:
        if (version := self._cache.get(name := keys.blob(self._run, blob))) is None:
            self._cache.put(name, version := await self._load(blob))
        return version

    async def _load(self, blob: bytes) -> Version:
        if (content := await self._blobs.get(name := keys.blob(self._run, blob))) is None:
            raise Malformed(str(self._blobs.lacks(name)))
        content, end = self._key.decrypt(name, content), LENGTH_SIZE + BLOB_ID_SIZE
        number, base, frame = int.from_bytes(content[:LENGTH_SIZE]), content[LENGTH_SIZE:end], content[end:]
        del content
        earlier = (await self.version(base)).data if number else b""
        data = await computed(len(frame) + len(earlier), lambda: decompress(frame, earlier))
        return Version(blob, number, base, data)

    async def write(self, address: bytes, data: bytes, latest: Version | None) -> bytes:
        """The version that follows `latest`. Gives its blob, once that is durable."""
        number, base = 0 if latest is None else latest.number + 1, latest
        while base is not None and base.number > number & (number - 1):
            base = await self.version(base.base)
        base_blob, earlier = (bytes(BLOB_ID_SIZE), b"") if base is None else (base.blob, base.data)
        header = number.to_bytes(LENGTH_SIZE) + base_blob
        # Two coordinators may store one object on different bases, and must not write over each other.
        name = keys.blob(self._run, blob := self._key.tag(header + address)[:BLOB_ID_SIZE])
        content = await computed(len(data), lambda: self._key.encrypt(name, header + compress(data, earlier)))
        await self._blobs.put(name, content)
        self._cache.put(name, Version(blob, number, base_blob, data))
        return blob


@dataclass(slots=True, eq=False)
class _Family:
    """Known by samples of its latest version, so that none of its bytes need stay in memory."""

    probes: list[bytes]
    size: int
    blob: bytes | None
    added: int = 0
    """The bytes that it has put in segments since that version."""

    @staticmethod
    def of(data: bytes, blob: bytes | None, added: int = 0) -> "_Family":
        starts = ((2 * n + 1) * len(data) // (2 * PROBES) for n in range(PROBES))
        return _Family([data[start : start + PROBE_BYTES] for start in starts], len(data), blob, added)

    def shared(self, data: bytes) -> int:
        """About how many of its bytes the data has too."""
        if not len(data) // 4 <= self.size <= 8 * len(data):
            return 0
        if self.probes[PROBES // 3] not in data and self.probes[2 * PROBES // 3] not in data:
            return 0
        at = hits = 0
        for probe in self.probes:
            if (found := data.find(probe, at)) >= 0:
                at, hits = found, hits + 1
        return self.size * hits // PROBES


class Packer:
    """Makes one coordinator's segments of a run. `earlier` gives those that it has already, newest first."""

    def __init__(self, spills: Spills, earlier: Callable[[], AsyncIterator[Segment]] | None = None) -> None:
        self._spills, self._earlier = spills, earlier
        self._families: list[_Family] = []
        """The one that was used last comes first."""

    async def pack(self, entries: list[Signed], objects: Mapping[bytes, bytes]) -> bytes:
        """Its blobs are durable by the time that it returns. Safe to repeat."""
        segment, room = Segment(entries, {}), SEGMENT_DIFFERENCE_BYTES
        for address, data in objects.items():
            if len(data) > SMALL_BYTES and (spill := await self._spill(address, data, room)):
                segment.spilled[address] = spill
                room -= len(spill.difference)
            else:
                segment.objects[address] = data
        return pack(entries, segment.objects, segment.spilled)

    async def _spill(self, address: bytes, data: bytes, room: int) -> Spill | None:
        if len(data) > SPILL_SIZE:
            await self._recall()
        shared, family = await computed(len(data), lambda: self._nearest(data))
        superseded = family if family and shared == family.size else None
        blob = None
        if family is not None and family.blob is not None:
            with suppress(Malformed):  # A version that is lost or damaged is no reason to lose this object.
                latest = await self._spills.version(family.blob)
                difference = await computed(len(data), lambda: compress(data, latest.data))
                if len(difference) <= min(SPILL_SIZE, room, DIFFERENCE_BYTES - family.added):
                    family.added += len(difference)
                    self._use(family, family)
                    return Spill(len(data), latest.blob, difference)
                blob = await self._spills.write(address, data, latest)
        added = len(data) + (family.added if family else 0)
        if blob is None and len(data) <= SPILL_SIZE and added <= REPEATED_BYTES:
            self._use(_Family.of(data, None, added), family)
            return None
        blob = blob or await self._spills.write(address, data, None)
        self._use(_Family.of(data, blob), superseded)
        return Spill(len(data), blob)

    def _nearest(self, data: bytes) -> tuple[int, _Family | None]:
        best, nearest = len(data) // 4, None
        for family in self._families:
            if min(family.size, len(data)) > best and (shared := family.shared(data)) > best:
                best, nearest = shared, family
        return best, nearest

    def _use(self, family: _Family, replaced: _Family | None) -> None:
        """Objects that came only once make room first, so that a burst of them spares one that is shared."""
        others = [each for each in self._families if each is not replaced]
        if len(others) == FAMILIES:
            lone = [each for each in others if each.added in (0, each.size)]
            others.remove((lone if len(lone) >= FAMILIES // 2 else others)[-1])
        self._families = [family, *others]

    async def _recall(self) -> None:
        """A run that was woken or taken over goes on with the families that it used last."""
        if self._earlier is None:
            return
        added: dict[bytes, int] = {}
        with suppress(Malformed):
            segments = self._earlier()
            for _ in range(RECALLED_SEGMENTS):
                if (segment := await anext(segments, None)) is None:
                    break
                for spill in segment.spilled.values():
                    added[spill.blob] = added.get(spill.blob, 0) + len(spill.difference)
            for blob in reversed([*added][: FAMILIES // 2]):
                self._use(_Family.of((await self._spills.version(blob)).data, blob, added[blob]), None)
        self._earlier = None
