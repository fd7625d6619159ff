"""Making a store that was restored from a backup safe for cells, and releasing the runs that this holds."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client.errors import Conflict
from cellmesh.cell.worker.members import MEMBERS, NAMES, Member, name_key
from cellmesh.coordinator.core.ids import RUN_ID, time_of
from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.coordinator.runs import clock, envelopes, holds, keys, marks, summaries, unrecovered
from cellmesh.coordinator.runs.blobs import APART, FOREIGN
from cellmesh.coordinator.runs.cold import history
from cellmesh.coordinator.runs.cold.kinds import TOMBSTONE
from cellmesh.coordinator.runs.marks import Restore
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.admin import Act
from cellmesh.journal.store.contract import (
    Created,
    Delete,
    Modified,
    Put,
    Store,
    StoreError,
    Unavailable,
    scan,
)

if TYPE_CHECKING:
    from cellmesh.coordinator.lifecycle.archive_recovery import Seal

RESTORED = marks.RESTORED
BACKUP_TIME = "backup-time"
"""Kept until a recovery has ended, since the runs that it takes back are newer than the backup."""
POLL_SECONDS = 0.1
COMMITS_AT_ONCE = 200

log = logging.getLogger("cellmesh")


class Recovery(Struct, frozen=True):
    held: list[str]
    recovered: list[str]
    """Runs that ended after the backup, and came back from the archive."""
    admin_records: list[str]
    """The ids of those that were made after the backup, and came back with what they did."""
    detached: dict[str, str]
    """Recovered children, each with a held parent that will start it anew."""
    refused: dict[str, str]
    """Bundles and records that could not be used, each with the cause."""
    dropped_messages: list[str]
    """The blobs of large messages that some run took after the backup, which deleted them."""
    left: list[str]
    """Archived runs that come back with the first cell that is cleared for them."""

    def remarks(self) -> list[str]:
        return [
            *(
                f"{run} has ended, but {top} will start it anew if released, under the same effect keys"
                for run, top in self.detached.items()
            ),
            *(f"dropped the message {name}, which a run has taken" for name in self.dropped_messages),
            *[f"archived runs that wait for a cell of a higher level: {len(self.left)}"] * bool(self.left),
            *(f"cannot use {name}: {cause}" for name, cause in self.refused.items()),
        ]


async def recover(
    storage: Storage, waiting: Callable[[list[str]], None], seals: Iterable["Seal"] = ()
) -> Recovery:
    """Safe to repeat until a cell starts. `waiting` is told of the leases that the backup still has."""
    if await storage.blobs.is_foreign():
        raise StoreError(FOREIGN)
    await outwait_cells(storage.store, waiting)
    await storage.marks.declare()
    return await _recover(storage, *await marks.read_restore(storage.store), seals)


async def before_joining(storage: Storage, cell: str) -> None:
    """Recover if the store was restored and nobody has. Any number of cells may do this at once."""
    await storage.marks.inspect()
    while True:
        restore, unchanged = await marks.read_restore(storage.store)
        if restore.recovered:
            if restore.generation:
                await _recover_the_rest(storage, restore.generation)
            storage.marks.open(cell, restore.generation)
            return
        storage.marks.noticed, storage.marks.is_sound = True, False
        done = await _recover(storage, restore, unchanged)
        for line in done.remarks():
            log.warning("%s", line)
        log.warning(
            "the store was restored from a backup. Admin records taken back: %d. Runs taken back from the "
            "archive: %d. Runs held: %d. Check what each in `cellmesh runs --status held` did since, then "
            "use `cellmesh release`",
            len(done.admin_records),
            len(done.recovered),
            len(done.held),
        )


async def _recover_the_rest(storage: Storage, generation: int) -> None:
    """What the process which recovered the store was not cleared for, or could not reach."""
    dealt_with = await marks.admin_generation(storage.store, storage.keyring.held[-1])
    has_runs = await unrecovered.lowest_level(storage.store, storage.keyring) is not None
    if (dealt_with >= generation and not has_runs) or await storage.blobs.is_foreign():
        return
    from cellmesh.cell.runtime.admin_recovery import AdminRecovery
    from cellmesh.coordinator.lifecycle.archive_recovery import ArchiveRecovery

    await (admin := AdminRecovery(storage)).load()
    runs = await ArchiveRecovery(storage).run(admin.seals, admin.take_vouched, search=False)
    await _rewrap(storage)
    await admin.finish(generation)
    refused = runs.refused | admin.refused
    for line in Recovery([], [], [], runs.detached, refused, [], sorted(runs.left)).remarks():
        log.warning("%s", line)
    if runs.recovered:
        log.warning("runs taken back from the archive after the restore: %d", len(runs.recovered))


async def _rewrap(storage: Storage) -> None:
    """The backup may be from before a rotation, and a revoked key's holder has the keys that it replaced."""
    if storage.keyring.levels.generation:
        from cellmesh.coordinator.lifecycle.rewrapping import rewrap

        await rewrap(storage)


async def _recover(
    storage: Storage, restore: Restore, unchanged: Modified, seals: Iterable["Seal"] = ()
) -> Recovery:
    """Runs are changed only while the restore is `unchanged`, so a slow cell undoes no operator's release."""
    # Every cell looks for a restore as it starts, and few find one.
    from cellmesh.cell.runtime.admin_recovery import AdminRecovery
    from cellmesh.cell.service.schedules import management as schedules
    from cellmesh.coordinator.lifecycle.archive_recovery import ArchiveRecovery, RecoveredArchives

    store = storage.store
    # Before the long part, so that an interruption leaves no run free.
    held, refused, newest = await _hold(store.hot, unchanged)
    newest = max(newest, time_of((await store.cold.current()).root.horizon))
    await store.commit([Put(BACKUP_TIME, b"%d" % newest)], [unchanged, Created(BACKUP_TIME, 0)])
    await schedules.skip_to(store, clock.now() // 1000)
    for signed in storage.trust.revocations:
        await revocations.publish(storage, signed)
    archives, dropped, admin = RecoveredArchives(), [], AdminRecovery(storage)
    try:
        if await storage.blobs.is_foreign():
            raise StoreError(APART)
        await admin.load(seals)
        await history.caught_up(store.cold)
        archives = await ArchiveRecovery(storage, unchanged).run(admin.seals, admin.take_vouched)
        dropped = await _drop_empty_messages(storage)
        await _rewrap(storage)
    except Unavailable:
        raise
    except StoreError as error:
        refused["the archive"] = f"{error}. Then stop the cells and run `cellmesh recover`"
    if await store.commit((), [unchanged]):  # Else a lower cell was quicker, and runs are still to come back.
        await admin.finish(restore.generation)
    held.difference_update(archives.recovered)
    since = int(kept.value) if (kept := await store.get(BACKUP_TIME)) else newest
    detail = {"held": len(held), "recovered": len(archives.recovered), "since": since}
    record = [*admin_log.record(storage, Act.RECOVER, "store", detail), Delete(BACKUP_TIME)]
    await marks.write_restore(store, replace(restore, recovered=True), unchanged, record=record)
    refused |= archives.refused | admin.refused
    left = sorted(archives.left)
    return Recovery(sorted(held), archives.recovered, admin.taken, archives.detached, refused, dropped, left)


async def release(storage: Storage, runs: Collection[str] | None) -> list[str]:
    """`holds.release` by this process's user. Raises `Conflict`, and frees none, if one is not held."""
    for run in runs or ():
        if not (RUN_ID.fullmatch(run) and await holds.held(storage.store, run)):
            raise Conflict(f"no run {run} is held as a whole: see `cellmesh runs --status held`")
    return await holds.release(
        storage.store, runs, lambda run: admin_log.record(storage, Act.RELEASE_RUN, run.id, tenant=run.tenant)
    )


async def outwait_cells(store: Store, waiting: Callable[[list[str]], None]) -> None:
    """Until the leases in the store have ended. Raises `Conflict` if a cell still renews its own."""
    first = None
    while members := {item.key: item async for item in scan(store, MEMBERS)}:
        names = {key: msgspec.json.decode(item.value, type=Member).name for key, item in members.items()}
        held = {item.key: item async for item in scan(store, NAMES)}
        if first is None:
            first = members | held
            waiting(sorted(names.values()))
        for key, item in members.items():
            name = name_key(names[key])
            if item != first.get(key) or (name in held and held[name] != first.get(name)):
                raise Conflict(
                    f"the cell {names[key]!r} is running on this store, and nothing was changed. "
                    "Stop every cell, and repeat this"
                )
        await asyncio.sleep(POLL_SECONDS)


async def _hold(store: Store, unchanged: Modified) -> tuple[set[str], dict[str, str], int]:
    """With the latest time at which a run in the store started or ended."""
    held, unreadable, newest = set(), {}, 0

    async def hold(found: tuple[Summary, int]) -> None:
        if await holds.hold(store, found, unchanged):
            held.add(found[0].id)

    batch = []
    async for item in scan(store, keys.RUNS):
        if item.value == TOMBSTONE:
            continue
        try:
            batch.append((run := summaries.decode(item.value), item.modified))
            newest = max(newest, run.ended or run.started)
        except StoreError as error:
            unreadable[item.key] = str(error)
        if len(batch) == COMMITS_AT_ONCE:
            await asyncio.gather(*map(hold, batch))
            batch.clear()
    await asyncio.gather(*map(hold, batch))
    return held, unreadable, newest


async def _drop_empty_messages(storage: Storage) -> list[str]:
    """Every run that looked into such a message's inbox would be held for the missing body."""
    dropped = []
    async for item in scan(storage.store, keys.INBOXES):
        if (blob := envelopes.blob_of(item.key, item.value)) and await storage.blobs.get(blob) is None:
            await storage.store.commit([Delete(item.key)])
            dropped.append(blob)
    return dropped
