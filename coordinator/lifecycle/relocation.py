"""Moving a mesh to another blob store. Nothing is deleted, and one commit makes the change."""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from cellmesh.coordinator.lifecycle.outsiders import OUTSIDERS
from cellmesh.coordinator.runs import keys, marker, probes
from cellmesh.coordinator.runs.archives import blob_names
from cellmesh.coordinator.runs.blobs import PROBE, STRANGERS, MeshBlobs
from cellmesh.coordinator.runs.cold import history
from cellmesh.coordinator.runs.cold.kinds import TOMBSTONE
from cellmesh.coordinator.runs.cold.store import TieredStore
from cellmesh.coordinator.runs.segments import Trimmed
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.store.contract import Blobs, DeletePrefix, Modified, Put, Store, StoreError, Write, scan

FOLDERS = (
    "admin",
    "archive",
    "runs",
    "messages",
    "workflows",
    "files",
    "logs",
    "ledger",
    "cold",
    "marks",
    "handover",
    "probe",
)
"""With the earlier probes, by which a store that is restored from before the move knows its blobs."""
COPIES_AT_ONCE = 16


class Moved(Struct, frozen=True):
    copied: int
    lost: list[str]
    """Runs whose archives or old entries were found nowhere."""


async def move(
    store: TieredStore,
    sources: Sequence[Blobs],
    target: Blobs,
    *record: Write,
    accept_loss: bool,
    take_over: bool = False,
) -> Moved:
    """Copy what the sources hold, and make the target the mesh's. No cell may run. Safe to repeat.

    With `take_over` the target may be another store's, which loses it.
    """
    probe, owner = await store.get(PROBE), await marker.store_id(store)
    if probe is not None and not accept_loss:
        found = [await each.get(probe.value.decode()) for each in (*sources, target)]
        if all(each is None for each in found):
            raise StoreError(
                "the mesh's present blob store is not here, and nothing was changed: run this where it is, "
                "or name it with --from. If it is gone for good, give --accept-loss"
            )
    name = await (probes.write if take_over else probes.claim)(target, owner)
    try:
        copied = await _copy_all(sources, target, owner)
        moved = TieredStore(store.hot, MeshBlobs(store.hot, target))
        if not accept_loss and not await history.is_whole(moved.cold):
            raise StoreError(
                "some records of old runs were found nowhere, so the mesh keeps its blob store: add the "
                "place that has the folder `cold` with --from. If it is gone for good, give --accept-loss"
            )
        lost = await _lost(store.hot if await history.fault(moved.cold) else moved, target)
        if lost and not accept_loss:
            raise StoreError(
                f"the journals of runs were found nowhere ({len(lost):,}, such as {lost[0]}), so "
                "the mesh keeps its blob store. Look in the blob folder on each cell's own disk, also "
                "beneath a mount, and add it with --from. If they are gone for good, give --accept-loss"
            )
        if await target.get(name) is None:
            raise StoreError("the new blob store went away during the copy: check its mount, and repeat this")
    except StoreError:
        await target.delete(name)
        raise
    if take_over:
        await probes.evict(target, owner)
    await probes.adopt(target)
    writes = Put(PROBE, name.encode()), DeletePrefix(STRANGERS), DeletePrefix(OUTSIDERS), *record
    if await store.commit(writes, [Modified(PROBE, probe.modified if probe else 0)]) is None:
        raise StoreError("the mesh's blob store was changed during the copy: repeat this")
    await history.caught_up(moved.cold, accept_loss=accept_loss)
    return Moved(copied, lost)


async def _copy_all(sources: Sequence[Blobs], target: Blobs, owner: str | None) -> int:
    copied = 0
    for source in sources:
        names = [name for folder in FOLDERS async for name in source.names(folder)]
        names = [name for name in names if not probes.is_anothers(name, owner)]
        for start in range(0, len(names), COPIES_AT_ONCE):
            batch = names[start : start + COPIES_AT_ONCE]
            copied += sum(await asyncio.gather(*(_copy(name, source, target) for name in batch)))
    return copied


async def _copy(name: str, source: Blobs, target: Blobs) -> bool:
    data, there = await source.get(name), await target.get(name)
    if data is None or data == there or (there is not None and name.startswith("probe/")):
        return False
    if there is not None and not name.startswith(("marks/", "admin/", keys.HANDOVERS)):
        raise StoreError(
            f"the new blob store already has another {name}, so the mesh keeps its blob store: "
            "name an empty folder or prefix"
        )
    await target.put(name, data)
    if await target.get(name) != data:
        raise StoreError(f"{name} did not read back as it was written: check the new blob store")
    return True


async def _lost(store: Store, target: Blobs) -> list[str]:
    archived, blobs, lost = {name async for name in target.names("archive")}, MeshBlobs(store, target), []
    async for item in scan(store, prefix := keys.archived("")):
        try:
            names = blob_names(item)
            found = all([name in archived or await blobs.get(name) is not None for name in names])
        except Malformed:
            found = False
        if not found and item.value != TOMBSTONE:
            lost.append(item.key.removeprefix(prefix))
    async for item in scan(store, prefix := keys.trimmed("")):
        run = item.key.removeprefix(prefix)
        if await blobs.get(keys.blob(run, Trimmed.of(item).pack)) is None:
            lost.append(run)
    return lost
