"""Who coordinates a run, and which messages it has claimed.

An owner key names a cell's lease and counts only while that cell's member record exists. The record is on the
lease and is never made again, so all of a cell's runs lose their owner at one instant. Owner keys and claims
are not on the lease themselves: for each put on a lease, etcd checks the user's right to every key on it.
"""

from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.journal.store.contract import (
    MAX_COMMIT_OPERATIONS,
    Created,
    Delete,
    Item,
    Modified,
    Put,
    Store,
    scan,
)

MEMBERS = "member/"
CLAIMS = "claim/"
DELETES_AT_ONCE = MAX_COMMIT_OPERATIONS // 2
"""Each has a condition."""


def member_key(lease: int | str) -> str:
    return f"{MEMBERS}{lease}"


def ownership(run: str, session: CellSession) -> Put:
    return Put(keys.owner(run), str(session.lease).encode())


def lease_holds(session: CellSession) -> Created:
    """A condition of every commit that a cell makes as an owner, or to become one."""
    return Created(member_key(session.lease), session.joined)


async def is_member(store: Store, lease: int | str) -> bool:
    return await store.get(member_key(lease)) is not None


async def current(store: Store, run: str) -> Item | None:
    """The run's owner key, unless the lease that it names has ended."""
    owner = await store.get(keys.owner(run))
    return owner if owner is not None and await is_member(store, owner.value.decode()) else None


def claimant(run: str, fence: int) -> bytes:
    """The value of a claim on a message."""
    return f"{run} {fence}".encode()


async def is_in_force(store: Store, claim: Item) -> bool:
    """A claim holds for as long as appends under its fence do."""
    run = claim.value.decode().split()[0]
    owner = await current(store, run)
    return owner is not None and claim.value == claimant(run, owner.created)


async def sweep(store: Store) -> dict[str, bytes]:
    """Delete the owner keys and claims that no longer count. Gives the other owners, by run."""
    # Each is read before what it depends on, so that a new one is not taken for a stale one.
    claims = [item async for item in scan(store, CLAIMS)]
    owners = {item.key.removeprefix(keys.OWNERS): item async for item in scan(store, keys.OWNERS)}
    leases = sorted({item.value for item in owners.values()})
    ended = {lease for lease in leases if not await is_member(store, lease.decode())}
    live = {run: item for run, item in owners.items() if item.value not in ended}
    claimants = {claimant(run, item.created) for run, item in live.items()}
    stale = [item for item in owners.values() if item.value in ended]
    await delete(store, stale + [item for item in claims if item.value not in claimants])
    return {run: item.value for run, item in live.items()}


async def delete(store: Store, stale: list[Item]) -> None:
    """In batches. One in which a peer has changed a key is left for the next sweep, or for a takeover."""
    batches = (stale[at : at + DELETES_AT_ONCE] for at in range(0, len(stale), DELETES_AT_ONCE))
    for batch in batches:
        await store.commit(
            [Delete(item.key) for item in batch], [Modified(item.key, item.modified) for item in batch]
        )
