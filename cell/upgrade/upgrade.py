"""Upgrading a mesh of format 1, with its cells stopped. It can be killed at any point and repeated.

1. The marker says that the upgrade is under way. From then on no old cell starts, and no new one.
2. Each item that is older than the marker is replaced, in one commit, by what it becomes.
3. The blobs in clear are deleted, and the store forgets its earlier values.
4. The marker says that the store is current.
"""

from collections.abc import AsyncIterator, Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client.errors import Conflict
from cellmesh.cell.home import store_copies
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.level_keys import KeyFollower
from cellmesh.cell.runtime.recovery import outwait_cells
from cellmesh.cell.service.identity.credentials import CREDENTIALS
from cellmesh.cell.upgrade.format1 import Format1
from cellmesh.cell.upgrade.grants import Conversion
from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.coordinator.runs import marker
from cellmesh.coordinator.runs.batches import batches, each
from cellmesh.coordinator.runs.blobs import PROBE, MeshBlobs
from cellmesh.coordinator.runs.marker import LAYOUT, MARKER
from cellmesh.coordinator.runs.owners import MEMBERS
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.admin import Act
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.blobs import FolderBlobs
from cellmesh.journal.store.contract import (
    Blobs,
    Delete,
    Item,
    Modified,
    Put,
    Store,
    StoreError,
    Untouched,
    scan,
)

AT_ONCE = 16
"""Each may hold a whole bundle in memory."""
COMPACT_BYTES = 32 * 1024 * 1024
"""A store with a quota must not hold both forms of everything."""


class Upgraded(Struct):
    upgraded: bool = False
    """False if the store was current already."""
    items: int = 0
    lost: list[str] = []
    """What was missing or damaged."""
    history_kept: bool = False
    """The store could not be made to forget its earlier values."""


async def upgrade(
    home: Home,
    store: Store,
    blobs: Blobs,
    waiting: Callable[[list[str]], None],
    *,
    named: bool,
    accept_loss: bool = False,
) -> Upgraded:
    """`waiting` is told of the leases that stopped cells have left behind."""
    trust = home.trust()
    root = Signer.of_root(trust, home.root_key("run `cellmesh upgrade`"))
    if named:
        await store_copies.require_own_blobs(store, blobs)
    async with home.locked():
        await marker.require_unmoved(store)
        while (found := await marker.read(store, home.root_public_file, trust.mesh))[0].layout < LAYOUT:
            await _require_blobs(store, blobs)
            try:
                await outwait_cells(store, waiting)
            except Conflict as error:
                raise StoreError(f"the store needs `cellmesh upgrade`, but {error}") from None
            members = await store.range(MEMBERS, limit=1)
            if not members.items:
                begun = replace(found[0], layout=LAYOUT, upgrading=True).write()
                await store.commit(
                    [begun], [Modified(MARKER, found[1]), Untouched(MEMBERS, members.revision)]
                )
        await revocations.load(store, trust)
        keyring = await KeyFollower(home, trust, store).keyring()
        if found[0].is_current:
            return Upgraded()
        await _require_blobs(store, blobs)
        keyring.require_up_to(trust.levels[-1])
        # Format 1 used the home's folder even for a mesh of several hosts.
        storage = Storage(store, blobs, trust, keyring, named=named or await store.get(PROBE) is not None)
        storage.signer = lambda: root
        done = await _Upgrade(storage, Modified(MARKER, found[1]), accept_loss).run()
        home.renew_grants(trust)
        record = admin_log.record(storage, Act.UPGRADE, "store", {"from": 1})
        await store.commit(
            [replace(found[0], upgrading=False).write(), *record], [Modified(MARKER, found[1])]
        )
        return done


async def _require_blobs(store: Store, blobs: Blobs) -> None:
    if await MeshBlobs(store, blobs).is_foreign() and (probe := await store.get(PROBE)) is not None:
        raise StoreError(
            "the upgrade needs the mesh's blob store, and this is another: name the one that the cells have "
            "in CELLMESH_BLOBS. If they have none, move the `blobs` folder of the home that has "
            f"blobs/{probe.value.decode()} to where every cell can reach it, and name that from now on"
        )


class _Upgrade:
    def __init__(self, storage: Storage, begun: Modified, accept_loss: bool) -> None:
        self._storage, self._store, self._begun = storage, storage.store, begun
        self._accept_loss, self._done = accept_loss, Upgraded(upgraded=True)

    async def run(self) -> Upgraded:
        old, replaced = Format1(self._storage, self._lose), 0
        for prefix, conversion in old.conversions().items():
            async for items in batches(self._unconverted(prefix), AT_ONCE):
                await each(partial(self._convert, conversion), items)
                self._done.items += len(items)
                if (replaced := replaced + sum(len(item.value) for item in items)) > COMPACT_BYTES:
                    replaced = 0
                    if await self._store.space() is not None:
                        await self._store.forget_history()
        await old.unlist_damaged()
        await old.index_reruns()
        async for names in batches(old.blobs(), AT_ONCE):
            if await self._store.commit([], [self._begun]) is None:
                raise StoreError("another process has finished the upgrade meanwhile: repeat this")
            await each(old.clear_away, names)
        if isinstance(folder := self._storage.blobs.direct, FolderBlobs):
            await folder.delete_drafts()
        self._done.history_kept = not await self._store.forget_history()
        return self._done

    async def _unconverted(self, prefix: str) -> AsyncIterator[Item]:
        async for item in scan(self._store, prefix):
            if item.modified < self._begun.revision:
                yield item

    async def _convert(self, conversion: Conversion, item: Item) -> None:
        try:
            writes = await conversion(item)
        except (Malformed, ValueError):
            self._lose(f"{item.key} in the store is damaged, or belongs to a run that is")
            if item.key.startswith(CREDENTIALS):  # Its holder signs in again.
                await self._store.commit([Delete(item.key)])
                return
            highest = self._storage.trust.levels[-1]
            writes = [Put(item.key, self._storage.keyring.encrypt(highest, item.key, item.value))]
        await self._store.commit(writes, [Modified(item.key, item.modified)])

    def _lose(self, what: str) -> None:
        if not self._accept_loss:
            raise StoreError(
                f"the upgrade has stopped, since {what}. Restore that and repeat `cellmesh upgrade`. "
                "If it is gone for good, give --accept-loss"
            )
        self._done.lost.append(what)
