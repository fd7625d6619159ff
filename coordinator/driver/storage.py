"""One mesh's store and blob store, and the journals in them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from cellmesh.coordinator.core.origin import Ending
from cellmesh.coordinator.driver import keys
from cellmesh.coordinator.plans import Plans
from cellmesh.dsl.values import decode
from cellmesh.journal import entries
from cellmesh.journal.certificates import Trust
from cellmesh.journal.encoding import SALT_SIZE
from cellmesh.journal.records import Signed
from cellmesh.journal.segments import unpack
from cellmesh.journal.store.contract import Blobs, Store, Unavailable, scan

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 1.0

log = logging.getLogger("cellmesh")
T = TypeVar("T")


async def patiently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call that is safe to repeat, until the store answers or the task is cancelled."""
    pause = FIRST_PAUSE
    while True:
        try:
            return await call()
        except Unavailable as error:
            if pause == FIRST_PAUSE:
                log.info("waiting for the store: %s", error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)


@dataclass(frozen=True, slots=True)
class Piece:
    """Some entries in order, with the objects that they are the first to name. Nothing is checked yet."""

    entries: list[Signed]
    objects: dict[bytes, bytes]


class Storage:
    def __init__(self, store: Store, blobs: Blobs, trust: Trust) -> None:
        self.store, self.blobs, self.trust = store, blobs, trust
        self.plans = Plans(trust.levels)

    async def pieces(self, run: str) -> AsyncIterator[Piece]:
        """The journal from its start. Raises `Malformed`."""
        async for item in scan(self.store, keys.journal(run)):
            yield await self.piece(run, item.value)

    async def piece(self, run: str, data: bytes) -> Piece:
        """An object that is missing from the blob store is left out, for a reader to miss by name."""
        segment = unpack(data)
        objects = dict(segment.objects)
        for address in segment.spilled:
            if (spilled := await self.blobs.get(keys.blob(run, address))) is not None:
                objects[address] = spilled
        return Piece(segment.entries, objects)

    async def ending(self, run: str) -> Ending:
        """The output or error of a sealed run."""
        page = await self.store.range(keys.journal(run), limit=1, reverse=True)
        last = await self.piece(run, page.items[0].value)
        salted = last.objects.get(entries.decode(last.entries[-1][0]).output_hash or b"")
        if salted is None:
            return Ending(error="the run's output is not in the blob store")
        return msgspec.convert(decode(salted[SALT_SIZE:]), Ending)
