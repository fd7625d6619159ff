"""The bound on an inbox and on a queue.

Counting either takes a scan, so one newcomer in many does it, and leaves a mark that turns the others away.
"""

import zlib

from cellmesh.coordinator.runs import clock
from cellmesh.journal.store.contract import Delete, Put, Store, scan

MAX_WAITING = 100_000
COUNTED_EVERY = 1000
MARK_SECONDS = 10
"""Then the next newcomer counts again."""
_FULL = "full/"


async def is_full(store: Store, prefix: str, newcomer: str) -> bool:
    mark = await store.get(_FULL + prefix)
    if mark is None and zlib.crc32(newcomer.encode()) % COUNTED_EVERY:
        return False
    if mark is not None and clock.now() < int(mark.value):
        return True
    if await _has(store, prefix, MAX_WAITING):
        await store.commit([Put(_FULL + prefix, b"%d" % (clock.now() + 1000 * MARK_SECONDS))])
        return True
    if mark is not None:
        await store.commit([Delete(mark.key)])
    return False


async def _has(store: Store, prefix: str, count: int) -> bool:
    async for _ in scan(store, prefix):
        if (count := count - 1) == 0:
            return True
    return False
