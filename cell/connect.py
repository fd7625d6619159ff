"""Opening the store and blob store of a home's mesh."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from cellmesh.cell.config import Config
from cellmesh.cell.home import Home
from cellmesh.coordinator.driver.storage import Storage
from cellmesh.journal.store.addresses import StoreOptions, open_blobs, open_store
from cellmesh.journal.store.contract import Created, Put, Store, StoreError

MARKER = "mesh"
LAYOUT = 1
"""The version of the keys and values that cellmesh keeps in a store."""


class _Marker(msgspec.Struct):
    layout: int
    mesh: str


def store_address(home: Home, config: Config) -> str:
    return config.store or os.environ.get("CELLMESH_STORE") or home.store_address


@asynccontextmanager
async def connected(home: Home, config: Config) -> AsyncIterator[Storage]:
    trust = home.trust()
    blobs = open_blobs(config.blobs or os.environ.get("CELLMESH_BLOBS") or home.blobs_address)
    store = await open_store(store_address(home, config), StoreOptions.from_environment())
    try:
        marker = await _marker(store, trust.mesh)
        if marker.layout != LAYOUT:
            raise StoreError(
                f"the store was written by a newer cellmesh (layout {marker.layout}): upgrade this one"
            )
        if marker.mesh != trust.mesh:
            raise StoreError(
                f"the store belongs to mesh {marker.mesh}, but {home.root_public_file} is the root of mesh "
                f"{trust.mesh}: use a home that has that mesh's root.pub, or another store"
            )
        yield Storage(store, blobs, trust)
    finally:
        await store.close()


async def _marker(store: Store, mesh: str) -> _Marker:
    while (item := await store.get(MARKER)) is None:
        await store.commit([Put(MARKER, msgspec.json.encode(_Marker(LAYOUT, mesh)))], [Created(MARKER, 0)])
    return msgspec.json.decode(item.value, type=_Marker)
