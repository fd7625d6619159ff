"""Archives that a restored store lacks, and that the process which recovered it was not cleared for.

While cells work, a search of the blob store would take their half-written archives for lost ones. So the
search is made once, before any joins, and what it cannot open is noted for the next level up.
"""

from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs.batches import get_each
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.store.contract import Item, Put, Store, scan

NOTES = "unrecovered/"
"""Followed by the rank of a level, and a run."""


class Note(Struct, frozen=True):
    run: str
    archives: list[str]
    logs: str | None

    def write(self, keyring: Keyring) -> Put:
        """For the level above those that this keyring holds."""
        return Put(_prefix(keyring.rank(keyring.held[-1]) + 1) + self.run, msgspec.json.encode(self))


async def notes(store: Store, keyring: Keyring) -> AsyncIterator[tuple[Note, Item]]:
    """Those for the levels that this keyring holds."""
    for level in keyring.held[1:]:
        async for item in scan(store, _prefix(keyring.rank(level))):
            yield msgspec.json.decode(item.value, type=Note), item


async def lowest_level(store: Store, keyring: Keyring) -> str | None:
    """Of those that this keyring holds, and that have a note."""
    pages = await store.ranges([_prefix(keyring.rank(level)) for level in keyring.held])
    return next((level for level, page in zip(keyring.held, pages, strict=True) if page.items), None)


async def has(store: Store, keyring: Keyring, run: str) -> bool:
    return any(await get_each(store, [_prefix(rank) + run for rank in range(len(keyring.names))]))


def _prefix(rank: int) -> str:
    return f"{NOTES}{rank}/"
