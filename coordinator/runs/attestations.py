"""The attestations of the ledger as they are stored: blobs by hash, an index by size, and the latest."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.encoding import HASH_SIZE, digest
from cellmesh.journal.store.contract import Item, Put, scan

LATEST = "ledger/attestation"
"""Its hash, which each seal takes in."""
INDEX = "ledger/attested/"
"""Each one's hash, by the size of its checkpoint and then by revision."""


async def load(storage: Storage) -> None:
    _remember(storage, await storage.store.get(LATEST))


async def follow(storage: Storage) -> None:
    async with aclosing(storage.store.watch(LATEST)) as watch:
        async for changes in watch:
            _remember(storage, changes.items.get(LATEST))


async def put(storage: Storage, data: bytes, size: int, revision: int) -> list[Put]:
    """Gives the writes that make it the latest."""
    await storage.blobs.put(_name(address := digest(data)), data)
    return [Put(f"{INDEX}{size:020}/{revision:020}", address), Put(LATEST, address)]


async def get(storage: Storage, address: bytes) -> bytes | None:
    """None for one that is lost, which then proves no time."""
    data = await storage.blobs.get(_name(address))
    return data if data is not None and digest(data) == address else None


async def between(storage: Storage, smallest: int, largest: int) -> AsyncIterator[bytes]:
    """The hashes of those on checkpoints of these sizes, oldest first."""
    async for item in scan(storage.store, INDEX, after=f"{INDEX}{smallest:020}"):
        if item.key >= f"{INDEX}{largest + 1:020}":
            return
        yield item.value


def _name(address: bytes) -> str:
    return f"ledger/attestations/{address.hex()[:2]}/{address.hex()}"


def _remember(storage: Storage, item: Item | None) -> None:
    storage.attestation = item.value if item is not None and len(item.value) == HASH_SIZE else None
