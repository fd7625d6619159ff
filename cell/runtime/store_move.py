"""Moving a mesh to an empty store, with its cells stopped. It can be killed at any point and repeated.

1. The new store's marker says that a copy is arriving, so nothing opens it.
2. Every key is copied, and the two stores are compared.
3. The old store's marker names the new one, on condition that nothing was written there meanwhile.
4. The new store's marker opens it.

So the old store serves until step 3, and never at the same time as the new one. Both have one id, and so the
same high-water marks: a backup of the old one is noticed as any other restore is.
"""

import hashlib
import os
from collections.abc import AsyncIterator, Callable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.runtime.recovery import outwait_cells
from cellmesh.cell.service.identity import credentials
from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.runs import keys, marker, room
from cellmesh.coordinator.runs.background import turn_key
from cellmesh.coordinator.runs.marker import LAYOUT, MARKER, Departure, Marker
from cellmesh.coordinator.runs.owners import MEMBERS
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.admin import Act
from cellmesh.journal.store.contract import (
    MAX_COMMIT_BYTES,
    MAX_COMMIT_OPERATIONS,
    Delete,
    Item,
    Modified,
    Put,
    Store,
    StoreError,
    Untouched,
    Write,
    scan,
)

_AS_IT_WAS = "The mesh keeps its store"


class Moved(Struct, frozen=True):
    keys: int
    """Copied by this call. 0 if an earlier one had finished."""


async def move(storage: Storage, target: Store, address: str, waiting: Callable[[list[str]], None]) -> Moved:
    """`waiting` is told of the leases that stopped cells have left behind."""
    source = storage.store.hot
    (old, _), (new, claimed) = await marker.find(source), await marker.find(target)
    if old is None:
        raise _in_use()
    if old.moved is not None:
        if new is None or new.copy != old.moved.copy:
            raise marker.moved_to(old.moved.address)
        if not new.arriving:
            return Moved(0)
    else:
        is_ours = new is not None and new.arriving and new.id == storage.id
        if not is_ours and (await target.range("", limit=1)).items:
            raise StoreError(f"{address} is not empty. {_AS_IT_WAS}: name a new file or namespace")
        await outwait_cells(source, waiting)
        await storage.marks.require_recovered()
    members = await source.range(MEMBERS, limit=1)
    began, copy = members.revision, new.copy if new and new.copy else os.urandom(16).hex()
    base = max(began - (await target.range(MARKER, limit=1)).revision, 0)
    new = Marker(LAYOUT, old.mesh, storage.id, base=base, copy=copy, arriving=True)
    arrival = _Arrival(target, Modified(MARKER, claimed))
    await arrival.mark(new)
    count = await arrival.fill(source)
    await arrival.keep_credentials(storage, base)
    if old.moved is None:
        left = replace(old, moved=Departure(address, copy)).write()
        if members.items or not await source.commit([left], [Untouched("", began)]):
            raise _in_use()
    await arrival.mark(replace(new, arriving=False), *admin_log.record(storage, Act.MOVE_STORE, address))
    return Moved(count)


class _Arrival:
    """Each commit is conditional on this process's own marker, so a rival's copy never mixes with ours."""

    def __init__(self, target: Store, ours: Modified) -> None:
        self._target, self._ours = target, ours
        self._batch: list[Put | Delete] = []
        self._size = 0

    async def mark(self, new: Marker, *more: Write) -> None:
        self._ours = Modified(MARKER, await self._commit(new.write(), *more))

    async def fill(self, source: Store) -> int:
        """One commit after another, so that keys are created in their order, as the ledger's queue needs."""
        async for item in _contents(self._target):
            await self._add(Delete(item.key))
        await self._flush()
        mail, untidy, count = [], [], 0
        async for item in _contents(source):
            count += 1
            if item.key.startswith(keys.MAIL):
                mail.append(item)
                continue
            await self._add(Put(item.key, item.value))
            if item.key.startswith(keys.SEALED) and keys.needs_tidying(item):
                untidy.append(item)
        await self._flush()
        # Revisions say in which order mail came, and that a `sealed/` key was written again.
        for item in untidy:
            await self._add(Put(item.key, item.value))
        await self._flush()
        for item in sorted(mail, key=lambda item: item.created):
            await self._commit(Put(item.key, item.value))
        if await _fingerprint(source) != await _fingerprint(self._target):
            raise _in_use()
        return count

    async def keep_credentials(self, storage: Storage, base: int) -> None:
        """A session, link or presence key names the revisions that created its person and caller."""

        async def created(key: str) -> int:
            return base + item.created if (item := await self._target.get(key)) else 0

        async for write in credentials.moved(storage, created):
            await self._add(write)
        await self._flush()

    async def _add(self, write: Put | Delete) -> None:
        size = len(write.key.encode()) + (len(write.value) if isinstance(write, Put) else 0)
        if len(self._batch) == MAX_COMMIT_OPERATIONS - 1 or self._size + size > MAX_COMMIT_BYTES // 2:
            await self._flush()
        self._batch.append(write)
        self._size += size

    async def _flush(self) -> None:
        batch, self._batch, self._size = self._batch, [], 0
        if not batch:
            return
        space = await self._target.space() if isinstance(batch[0], Put) else None
        if space is not None and space.share >= room.TIGHT_SHARE:
            raise StoreError(
                f"the new store uses {room.described(space)}, at which it takes no runs. {_AS_IT_WAS}: raise "
                "the quota, or let a cell archive the finished runs first, and repeat this"
            )
        await self._commit(*batch)

    async def _commit(self, *writes: Write) -> int:
        if (revision := await self._target.commit(writes, [self._ours])) is None:
            raise StoreError("another process has begun to use the new store: let it end, and repeat this")
        return revision


async def _contents(store: Store) -> AsyncIterator[Item]:
    """A turn is on a lease, and would be held for ever without it. Cells' leases have ended."""
    async for item in scan(store, ""):
        if item.key != MARKER and not item.key.startswith(turn_key("")):
            yield item


async def _fingerprint(store: Store) -> bytes:
    total = hashlib.sha256()
    async for item in _contents(store):
        total.update(msgspec.msgpack.encode((item.key, item.value)))
    return total.digest()


def _in_use() -> StoreError:
    return StoreError(
        f"a store was written to during the copy. {_AS_IT_WAS}: stop every cell, and every program that "
        "has it open, and repeat this"
    )
