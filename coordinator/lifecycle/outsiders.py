"""The cells that have not seen the mesh's blob store. An embedded cell moves nothing out of their reach.

Unlike a stranger, an outsider stops no serving cell, since it may be one command with a wrong setting.
"""

from contextlib import suppress

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import clock, keys
from cellmesh.coordinator.runs.background import repeatedly
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, scan

OUTSIDERS = "outsider/"
REPORT_SECONDS = 60.0
RENEW_MILLISECONDS = 60 * 60 * 1000
WINDOW_MILLISECONDS = 8 * 24 * RENEW_MILLISECONDS
"""How long a cell counts after it was last heard of. It may be a weekly job."""


class BlobPlace(Struct, frozen=True):
    """Where a cell has its blob store, in hashes."""

    address: str | None
    """None if it names none."""
    host: str | None
    """None if the address means the same to all cells."""


class _Note(Struct, frozen=True):
    cell: str
    time: int
    place: BlobPlace


async def keep_reporting(storage: Storage, session: CellSession, place: BlobPlace) -> None:
    """The job of every cell."""
    await repeatedly("checking the blob store", REPORT_SECONDS, lambda: report(storage, session, place))


async def report(storage: Storage, session: CellSession, place: BlobPlace) -> None:
    """Tell the mesh whether this cell is an outsider. Cells on several hosts may share a key."""
    store, now = storage.store, clock.now()
    item = await store.get(key := OUTSIDERS + keys.tag(session.identity.id.hex(), place.host))
    if await storage.blobs.is_seen():
        if item is not None:
            await store.commit([Delete(key)])
    elif not (
        (note := item and _decoded(item)) and note.place == place and now - note.time < RENEW_MILLISECONDS
    ):
        await store.commit([Put(key, msgspec.json.encode(_Note(session.identity.name, now, place)))])


async def unable_to_read(storage: Storage, place: BlobPlace) -> list[str]:
    """The names of the cells that may not see this blob store.

    While the mesh has none, it becomes the mesh's if all cells name its address. Those on other hosts can
    then find out whether they have the same folder.
    """
    notes = []
    async for item in scan(storage.store, OUTSIDERS):
        if (note := _decoded(item)) is None or note.time < clock.now() - WINDOW_MILLISECONDS:
            await storage.store.commit([Delete(item.key)], [Modified(item.key, item.modified)])
        else:
            notes.append(note)
    if all(note.place.address == place.address for note in notes):
        await storage.blobs.writable()
    return sorted({note.cell for note in notes if note.place != place})


def _decoded(item: Item) -> _Note | None:
    with suppress(ValueError):
        return msgspec.json.decode(item.value, type=_Note)
    return None
