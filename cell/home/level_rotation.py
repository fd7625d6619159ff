"""Replacing the keys of clearance levels while cells run, and destroying the retired ones.

1. The new keys go into `levels.key` and the home's certificates, and to their holders through the store.
2. When every live cell has them, the store names them, and every process encrypts to them.
3. Every stored data key is wrapped anew.
4. `levels.key` says that the rotation is over. Until then, rotating again takes it up where it was.
"""

import asyncio
import time
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.home import handovers
from cellmesh.cell.home.connect import LEDGER
from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.key_files import HomeError
from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.lifecycle.rewrapping import Rewrapped, rewrap
from cellmesh.coordinator.runs import clock, keys, marks
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import revocations
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import Trust
from cellmesh.journal.levels import MAX_KEYS, Grant, Levels
from cellmesh.journal.store.contract import Put, Write

PATIENCE_SECONDS = 5.0
"""For the cells to read their files and the store again."""
SETTLE_SECONDS = 5.0
"""For what was being written under a retired key, also by a process that is no cell, to land."""
POLL_SECONDS = 0.1


class Rotation(Struct, frozen=True):
    files: list[Path]
    """The certificates that other homes need."""
    waiting: list[str] = []
    """The cells that keep the work from being finished."""
    rewrapped: int = 0
    unreadable: list[str] = []
    """Stored items that none of the mesh's keys opens."""
    destroyed: list[str] = []
    """The ids of keys."""


def exposed_to(trust: Trust, levels: Levels) -> list[str]:
    """Those who were revoked after one of these keys was made."""
    made = min(level.made for level in levels.levels)
    revoked = (revocations.parse(signed[0]) for signed in trust.revocations)
    return sorted({each.name for each in revoked if each.time > made and each.name != LEDGER})


def has_replaced(home: Home, storage: Storage, before: int) -> bool:
    """Whether a rotation has finished that replaced every key which was made up to this time."""
    is_new = all(level.made > before for level in storage.keyring.levels.levels)
    return is_new and not home.all_level_keys().following


async def rotate(home: Home, storage: Storage, level: str | None) -> Rotation:
    """Of one level, or with None of all."""
    trust, root_key = storage.trust, home.root_key("rotate the level keys")
    if level is not None and level not in trust.levels:
        raise HomeError(f"the mesh has no level {level!r}: its levels are {', '.join(trust.levels)}")
    ranks = range(len(trust.levels)) if level is None else [trust.levels.index(level)]
    await storage.require_all_runs()  # Else a key whose revocation was lost would get the new ones.
    async with home.locked():
        grant = await _checked_grant(home, storage)
        settled, following = (Levels.checked(trust, each) for each in (grant.levels, grant.newest))
        fresh = [following.levels[rank] for rank in ranks]
        # A cell that was revoked meanwhile may have been given the keys of a rotation that is under way.
        if set(fresh) & set(settled.levels) or exposed_to(trust, replace(following, levels=tuple(fresh))):
            if len(grant.keys) + len(ranks) > MAX_KEYS:
                raise HomeError(
                    f"the mesh would have over {MAX_KEYS:,} level keys, which is the limit: run "
                    "`cellmesh rotate level --destroy-retired` first"
                )
            home.write_level_keys(grant := grant.rotated(trust, root_key, ranks, clock.now()))
            following = Levels.checked(trust, grant.newest)
        files = home.renew_grants(trust)
        await handovers.give(home, storage.store, trust)
        if waiting := await _outwait(storage, following, in_use=False):
            return Rotation(files, waiting)
        writes: list[Write] = [Put(keys.LEVELS, grant.newest)]
        if following != storage.keyring.levels:
            detail = {"purpose": "level", "keys": [following.levels[rank].id.hex() for rank in ranks]}
            writes += admin_log.record(storage, Act.ROTATE_KEY, level or "every level", detail)
        await storage.store.commit(writes)
        storage.keyring.update(following, grant.keys)
        if storage.blobs.named:
            await handovers.copy(storage, grant.newest)
        if waiting := await _outwait(storage, following, in_use=True):
            return Rotation(files, waiting)
        done = await rewrap(storage)
        home.write_level_keys(Grant(grant.newest, grant.keys))
        return Rotation(home.renew_grants(trust), [], done.count, done.unreadable)


async def destroy_retired(home: Home, storage: Storage) -> Rotation:
    """Take the retired keys out of the home, once nothing in the mesh needs them."""
    async with home.locked():
        root_key = home.root_key("destroy the retired level keys")
        grant, trust, levels = await _checked_grant(home, storage), storage.trust, storage.keyring.levels
        if grant.following:
            raise HomeError(
                "a rotation is under way, and nothing was destroyed: repeat `cellmesh rotate level`"
            )
        await storage.marks.inspect()
        if not (await marks.read_restore(storage.store))[0].recovered:
            raise HomeError("the store was restored, and nothing was destroyed: run `cellmesh recover` first")
        own = Levels.checked(trust, grant.levels)
        if waiting := await _outwait(storage, own, in_use=True):
            return Rotation(home.renew_grants(trust), waiting)
        if own != levels:
            raise HomeError(
                "the store's level keys have just changed, and nothing was destroyed: repeat this"
            )
        current, done = {level.id for level in levels.levels}, Rewrapped()
        if retired := [key.id.hex() for key in grant.keys if key.id not in current]:
            # At least two passes, since an item that moves to another key can slip through one.
            count = (await rewrap(storage)).count
            await asyncio.sleep(SETTLE_SECONDS)
            while (done := await rewrap(storage)).count:
                count += done.count
            done.count = count
            await storage.store.commit(
                admin_log.record(storage, Act.DESTROY_KEYS, "levels", {"keys": retired})
            )
            home.write_level_keys(Grant(grant.levels, tuple(key for key in grant.keys if key.id in current)))
        if len(home.root_keys()) > 1:  # What was sent to the others needs a retired level key too.
            home.write_root_keys([root_key])
        return Rotation(home.renew_grants(trust), [], done.count, done.unreadable, retired)


async def _checked_grant(home: Home, storage: Storage) -> Grant:
    """An earlier `levels.key` must not replace the keys that the certificates have."""
    grant, keyring = home.all_level_keys(), storage.keyring
    if (item := await storage.store.get(keys.LEVELS)) is not None:
        keyring.update(Levels.checked(storage.trust, item.value), grant.keys)
    own = Levels.checked(storage.trust, grant.newest)
    if not own.is_later_than(keyring.levels):
        keyring.require_up_to(storage.trust.levels[-1])
    return grant


async def _outwait(storage: Storage, levels: Levels, *, in_use: bool) -> list[str]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        waiting = await handovers.unready(storage.store, storage.trust, levels, in_use=in_use)
        if not waiting or time.monotonic() > deadline:
            return waiting
        await asyncio.sleep(POLL_SECONDS)
