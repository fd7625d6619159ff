"""Making a store that was restored from a backup safe for cells, and releasing the runs that this holds."""

import asyncio
from collections.abc import Callable, Collection

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.service import schedules
from cellmesh.cell.wire.errors import Conflict
from cellmesh.cell.worker.members import MEMBERS, Member
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.driver import clock, keys, mail, revocations, summaries
from cellmesh.coordinator.driver.blobs import FOREIGN
from cellmesh.coordinator.driver.inboxes import Message
from cellmesh.coordinator.driver.salvage import Salvage
from cellmesh.coordinator.driver.storage import Storage
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.journal.store.contract import Delete, Modified, Store, StoreError, scan

RESTORED = (
    "the store was restored from a backup, so steps that the journal lacks may have happened: "
    "check them, then use `cellmesh release`"
)
POLL_SECONDS = 0.1
COMMITS_AT_ONCE = 200


class Recovery(Struct, frozen=True):
    held: list[str]
    recovered: list[str]
    """Runs that ended after the backup, and came back from the archive."""
    detached: dict[str, str]
    """Recovered children, each with a held parent that will start it anew."""
    refused: dict[str, str]
    """Bundles and records that could not be used, each with the cause."""
    dropped_messages: list[str]
    """Ids of large messages that some run took after the backup, which deleted their bodies."""


async def recover(storage: Storage, waiting: Callable[[list[str]], None]) -> Recovery:
    """Safe to repeat until a cell starts. `waiting` is told of the leases that the backup still has."""
    if await storage.blobs.is_foreign():
        raise StoreError(FOREIGN)
    await outwait_cells(storage.store, waiting)
    # Before the long part, so that an interruption leaves no run free.
    held, unreadable = await _hold(storage.store)
    await schedules.skip_to(storage.store, clock.now() // 1000)
    for signed in storage.trust.revocations:
        await revocations.publish(storage, signed)
    salvaged = await Salvage(storage).run()
    return Recovery(
        sorted(held.difference(salvaged.recovered)),
        salvaged.recovered,
        salvaged.detached,
        unreadable | salvaged.refused,
        await _drop_empty_messages(storage),
    )


async def release(store: Store, runs: Collection[str] | None) -> list[str]:
    """Free these runs and those below them, or with None all, of the hold that `recover` put on them."""
    parents = {}
    async for item in scan(store, summaries.HELD):
        if found := await _held(store, item.key.removeprefix(summaries.HELD)):
            parents[found[0].id] = found[0].parent
    for run in runs or ():
        if run not in parents:
            raise Conflict(f"no run {run} is held after a restore: see `cellmesh runs --status held`")

    def is_chosen(run: str | None) -> bool:
        return runs is None or (run in parents and (run in runs or is_chosen(parents[run])))

    chosen = list(filter(is_chosen, parents))
    for run in chosen:
        while found := await _held(store, run):  # A cell may move it along its line meanwhile.
            summary, revision = found
            writes = summaries.writes(summary, replace(summary, status=summary.status_when_free, hold=None))
            if await store.commit([*writes, mail.call(run)], [Modified(keys.summary(run), revision)]):
                break
    return chosen


async def _held(store: Store, run: str) -> tuple[Summary, int] | None:
    found = await summaries.read(store, run)
    return found if found is not None and found[0].hold == RESTORED else None


async def outwait_cells(store: Store, waiting: Callable[[list[str]], None]) -> None:
    """Owner keys, turns and claims go with the leases in the backup. Only a live cell writes its record."""
    first = None
    while members := {item.key: item async for item in scan(store, MEMBERS)}:
        names = {key: msgspec.json.decode(item.value, type=Member).name for key, item in members.items()}
        if first is None:
            first = members
            waiting(sorted(names.values()))
        for key, item in members.items():
            if item != first.get(key):
                raise Conflict(
                    f"the cell {names[key]!r} is running on this store, and nothing was changed. "
                    "Stop every cell, and repeat this"
                )
        await asyncio.sleep(POLL_SECONDS)


async def _hold(store: Store) -> tuple[set[str], dict[str, str]]:
    held, unreadable, commits = set(), {}, []
    async for item in scan(store, keys.RUNS):
        try:
            summary = summaries.decode(item.value)
        except StoreError as error:
            unreadable[item.key] = str(error)
            continue
        if not summary.status.final:
            held.add(summary.id)
            writes = summaries.writes(summary, replace(summary, status=Status.HELD, hold=RESTORED))
            commits.append(
                store.commit([*writes, Delete(keys.owner(summary.id)), Delete(keys.live(summary.id))])
            )
        if len(commits) == COMMITS_AT_ONCE:
            await asyncio.gather(*commits)
            commits.clear()
    await asyncio.gather(*commits)
    return held, unreadable


async def _drop_empty_messages(storage: Storage) -> list[str]:
    """Every run that looked into such a message's inbox would be held for the missing body."""
    dropped = []
    async for item in scan(storage.store, keys.INBOXES):
        message = msgspec.json.decode(item.value, type=Message)
        if message.blob is not None and await storage.blobs.get(message.blob) is None:
            await storage.store.commit([Delete(item.key)])
            dropped.append(message.id)
    return dropped
