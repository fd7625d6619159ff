"""The record that says whose a store is, and how its keys and values are laid out."""

import os

import msgspec
from msgspec import Struct

from cellmesh.cell.home.folder import Home
from cellmesh.journal.store.contract import Created, Put, Store, StoreError

MARKER = "mesh"
LAYOUT = 2


class Marker(Struct, frozen=True, omit_defaults=True):
    layout: int
    mesh: str
    id: str | None = None
    """Tells the stores of one mesh apart, for their high-water marks."""
    upgrading: bool = False
    """Whatever was last written before the marker is still in the earlier layout."""

    @property
    def is_current(self) -> bool:
        return self.layout == LAYOUT and not self.upgrading

    def write(self) -> Put:
        return Put(MARKER, msgspec.json.encode(self))


async def read(store: Store, home: Home, mesh: str) -> tuple[Marker, int]:
    """With the revision of its last change. An unused store becomes the mesh's."""
    while (item := await store.get(MARKER)) is None:
        await store.commit([Marker(LAYOUT, mesh, os.urandom(16).hex()).write()], [Created(MARKER, 0)])
    marker = msgspec.json.decode(item.value, type=Marker)
    if marker.layout > LAYOUT:
        raise StoreError(
            f"the store was written by a newer cellmesh (layout {marker.layout}): upgrade this one"
        )
    if marker.mesh != mesh:
        raise StoreError(
            f"the store belongs to mesh {marker.mesh}, but {home.root_public_file} is the root of mesh "
            f"{mesh}: use a home that has that mesh's root.pub, or another store"
        )
    return marker, item.modified
