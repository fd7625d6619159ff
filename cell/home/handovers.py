"""New level keys on their way to those who have earlier ones, the root included.

The store carries them. The blob store has a copy, since it is wrapped to the new keys, and outlasts a restore
of the store from before them.
"""

from cellmesh.cell.home.folder import Home
from cellmesh.cell.worker import members
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Trust
from cellmesh.journal.keys import Key
from cellmesh.journal.levels import Levels
from cellmesh.journal.store.contract import Blobs, Put, Store, scan

_NEWS = Put(f"{keys.LEVELS}-handed-over", b"")
"""One watch on the levels then tells every holder of its handovers too."""


async def give(home: Home, store: Store, trust: Trust) -> None:
    """Only the root's home has any to give."""
    if (grant := home.level_keys()) is not None:
        # Once retired keys are destroyed, a holder may need the earlier handover to open the next.
        oldest = {key.rank: key.id.hex() for key in reversed(grant.keys)}
        since = keys.tag(sorted(oldest.values()))
        for public, rank in home.holders(trust).items():
            handover = grant.up_to(rank).handover(public)
            await store.commit([Put(f"{keys.HANDOVERS}{public.hex()}/{since}", handover)])
        await store.commit([_NEWS])


async def sent_to(store: Store, holder: Key) -> list[bytes]:
    return [item.value async for item in scan(store, keys.HANDOVERS + holder.public.hex())]


async def copy(storage: Storage, signed_levels: bytes) -> None:
    folder = _folder(storage.keyring.levels)
    async for item in scan(storage.store, keys.HANDOVERS):
        await storage.blobs.deposit(f"{folder}/{item.key.replace('/', '_')}", item.value)
    await storage.blobs.deposit(f"{folder}/{keys.LEVELS}", signed_levels)


async def copied_levels(blobs: Blobs, earlier: Levels) -> bytes | None:
    """As the root signed them at the latest rotation, and unchecked."""
    return await blobs.get(f"{_folder(earlier)}/{keys.LEVELS}")


async def bring_back(blobs: Blobs, store: Store, levels: Levels) -> None:
    async for name in blobs.names(_folder(levels)):
        key = name.rpartition("/")[2].replace("_", "/")
        if key.startswith(keys.HANDOVERS) and (handover := await blobs.get(name)) is not None:
            await store.commit([Put(key, handover)])
    await store.commit([_NEWS])


async def unready(store: Store, trust: Trust, levels: Levels, *, in_use: bool = False) -> list[str]:
    """The live cells that lack one of these keys, or with `in_use` do not encrypt to them yet."""
    ids = [level.id.hex() for level in levels.levels]
    return sorted(
        {
            member.name
            for member, cell in await members.live(store, trust)
            if not member.level_keys.issuperset(ids[: trust.levels.index(cell.clearance) + 1])
            or (in_use and member.level_generation < levels.generation)
        }
    )


def _folder(levels: Levels) -> str:
    return keys.HANDOVERS + levels.series.hex()
