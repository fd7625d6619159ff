"""The record that says whose a store is, and how its keys and values are laid out."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from cellmesh.journal.store.contract import Created, Put, Store, StoreError

MARKER = "mesh"
LAYOUT = 2


class Departure(Struct, frozen=True):
    address: str
    copy: str
    """As in the marker of the store there."""


class Left(StoreError):
    """The mesh has moved to another store."""


def moved_to(address: str) -> Left:
    return Left(
        f"the mesh has moved from this store to {address}: give that address in CELLMESH_STORE or `store`"
    )


class Marker(Struct, frozen=True, omit_defaults=True):
    layout: int
    mesh: str
    id: str | None = None
    """Tells the stores of one mesh apart, for their high-water marks."""
    upgrading: bool = False
    """Whatever was last written before the marker is still in the earlier layout."""
    base: int = 0
    """Is added to the store's revisions, to put them above those of the store that the mesh came from."""
    copy: str | None = None
    """Tells the moves of one store apart."""
    arriving: bool = False
    """That move is not finished."""
    moved: Departure | None = None

    def require_unmoved(self) -> None:
        if self.moved is not None:
            raise moved_to(self.moved.address)

    @property
    def is_current(self) -> bool:
        return self.layout == LAYOUT and not self.upgrading

    def write(self) -> Put:
        return Put(MARKER, msgspec.json.encode(self))


async def find(store: Store) -> tuple[Marker | None, int]:
    """Unchecked, with the revision of its last change."""
    item = await store.get(MARKER)
    return (None, 0) if item is None else (msgspec.json.decode(item.value, type=Marker), item.modified)


async def store_id(store: Store) -> str | None:
    """An earlier release gave it none."""
    marker, _ = await find(store)
    return None if marker is None else marker.id


async def read(store: Store, root_file: Path, mesh: str) -> tuple[Marker, int]:
    """With the revision of its last change. An unused store becomes the mesh's."""
    marker, revision = await find(store)
    while marker is None:
        await store.commit([Marker(LAYOUT, mesh, os.urandom(16).hex()).write()], [Created(MARKER, 0)])
        marker, revision = await find(store)
    if marker.layout > LAYOUT:
        raise StoreError(
            f"the store was written by a newer cellmesh (layout {marker.layout}): upgrade this one"
        )
    if marker.mesh != mesh:
        raise StoreError(
            f"the store belongs to mesh {marker.mesh}, but {root_file} is the root of mesh "
            f"{mesh}: use a home that has that mesh's root.pub, or another store"
        )
    if marker.arriving:
        raise StoreError("a move to this store is not finished: repeat `cellmesh store move` on the old one")
    return marker, revision


async def require_unmoved(store: Store) -> None:
    """For a cell that joins, and may have opened the store before the mesh left it."""
    marker, _ = await find(store)
    if marker is not None:
        marker.require_unmoved()
