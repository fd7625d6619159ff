"""Giving queued leaves their places in the ledger, and signing checkpoints.

One sequencer has the turn at a time. Each commit also swaps the head, and only a committed head is
signed, so no crash and no late sequencer can sign two histories.

One commit adds a whole page of leaves and lists them. Their keys then leave the queue in many commits at
once, and nothing is added or signed until they have.
"""

import asyncio
import time
from bisect import bisect
from contextlib import suppress
from functools import partial
from itertools import accumulate

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.ledger.tiles import (
    TILE_LEVELS,
    TILE_WIDTH,
    Head,
    Latest,
    pack_tile,
    read_head,
    read_tile,
    unpack_tile,
)
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.background import exhaust, led, repeatedly, turn, watched
from cellmesh.coordinator.runs.batches import Change, batches, commit_each, each, paced
from cellmesh.coordinator.runs.blobs import BLOBS_AT_ONCE
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.journal.certificates import Identity
from cellmesh.journal.checkpoints import sign_checkpoint
from cellmesh.journal.ledger import Frontier, LeafKind
from cellmesh.journal.store.contract import (
    Condition,
    Created,
    Delete,
    Item,
    LeaseEnded,
    Modified,
    Put,
    Store,
    StoreError,
    Unavailable,
    Write,
    scan,
)

SEQUENCERS = "sequencer/"
"""On their leases, the serving cells that have a ledger key."""
ROUND_SECONDS = 1.0
LEASE_SECONDS = 20.0
"""Of a process that is no cell. It takes a new lease for each turn."""
WAIT_SECONDS = 30.0
"""How long `checkpoint` waits while the ledger does not grow."""
POLL_SECONDS = 0.1
LEAVES_PER_PAGE = 2000
PAGE_BYTES = 400 * 1024
"""Of the leaves that one commit adds."""
_NONE_PLACING = Created(keys.LEDGER_PLACING, 0)


async def keep_sequencing(storage: Storage, session: CellSession, identity: Identity) -> None:
    """The job of every serving cell that has a ledger key."""
    waiting = partial(first_waiting, storage)
    with suppress(LeaseEnded):  # The cell is about to learn of it, and join again.
        listing = Put(f"{SEQUENCERS}{session.lease}", identity.certificate_bytes, session.lease)
        await retrying(lambda: storage.store.commit([listing]))

    async def portion() -> bool:
        if await waiting() is None:
            return False
        more = await sequence(storage, identity, session.lease)
        await move_full_tiles(storage)
        return more

    round_ = led(session, "ledger", waiting, partial(exhaust, portion))
    await repeatedly("the ledger", ROUND_SECONDS, watched(storage.store, keys.LEAVES, round_, waiting))


async def is_served(storage: Storage) -> bool:
    """Whether a live cell keeps adding to the ledger."""
    return bool((await storage.store.range(SEQUENCERS, limit=1)).items)


async def checkpoint(storage: Storage, identity: Identity | None) -> Latest:
    """A checkpoint over all that was queued before the call. Without a key, a cell must sign it."""
    store = storage.store
    began = (await store.range(keys.LEAVES, limit=1)).revision
    wanted, size, deadline = None, -1, 0.0
    while True:
        if wanted is None and not await _has_leaves_from(storage, began):
            wanted = (await read_head(store))[0].frontier.size
        head, revision = await read_head(store)
        if wanted is not None and (latest := head.covering(wanted, storage.trust)):
            return latest
        if head.frontier.size > size:
            size, deadline = head.frontier.size, time.monotonic() + WAIT_SECONDS
        elif time.monotonic() > deadline:
            raise StoreError(
                f"no cell has added to the ledger in {WAIT_SECONDS:.0f} s: "
                "run this in a home that has the ledger's key or root.key, or start a cell that has one"
            )
        if identity is not None:
            await _sequence_alone(storage, identity)
        if (await read_head(store))[1] == revision:
            await asyncio.sleep(POLL_SECONDS)


async def sequence(storage: Storage, identity: Identity, lease: int, leaves: int = LEAVES_PER_PAGE) -> bool:
    """Add at most so many and sign, if the turn is free. True if more are waiting. Raises `Untrusted`."""
    storage.trust.check(identity.certificate_bytes)
    store = storage.store
    async with turn(store, "ledger", lease) as ours:
        if ours is None:
            return False
        more = await _add(storage, ours, min(leaves, LEAVES_PER_PAGE))
        head, revision = await read_head(store)
        if not head.covering(head.frontier.size, storage.trust):
            size, certificate = head.frontier.size, identity.certificate_bytes
            latest = Latest(size, sign_checkpoint(identity, size, head.frontier.root), certificate)
            writes = [Put(keys.LEDGER_HEAD, msgspec.json.encode(replace(head, latest=latest)))]
            if head.latest is None or head.latest.certificate != certificate:
                writes.append(Put(keys.LEDGER_SIGNERS + identity.id.hex(), certificate))
            await store.commit(writes, [ours, Modified(keys.LEDGER_HEAD, revision), _NONE_PLACING])
    return more


async def first_waiting(storage: Storage) -> Item | Head | None:
    """A queued leaf, or else a head that lacks its checkpoint."""
    store = storage.store
    queue, (head, _) = await asyncio.gather(store.range(keys.LEAVES, limit=1), read_head(store))
    if queue.items:
        return queue.items[0]
    return None if head.covering(head.frontier.size, storage.trust) else head


async def _has_leaves_from(storage: Storage, revision: int) -> bool:
    async for item in scan(storage.store, keys.LEAVES):
        if item.created <= revision:
            return True
    return False


async def _sequence_alone(storage: Storage, identity: Identity) -> None:
    lease = await storage.store.grant(LEASE_SECONDS)
    try:
        with suppress(LeaseEnded):
            await sequence(storage, identity, lease.id)
    finally:
        with suppress(StoreError):  # It expires by itself.
            await lease.revoke()


async def _add(storage: Storage, ours: Condition, most: int) -> bool:
    """True if leaves were added and more are waiting."""
    store = storage.store
    head, revision = await read_head(store)
    if (unfinished := await store.get(keys.LEDGER_PLACING)) is not None:
        await _place(store, unfinished.value, unfinished.modified)
    page = await store.range(keys.LEAVES, limit=most)
    queue = sorted(page.items, key=lambda item: item.created)
    fitting = bisect(list(accumulate(len(item.value) for item in queue)), PAGE_BYTES)
    if not (added := queue[: max(fitting, 1)]):
        return False
    frontier, tiles = await _grow(storage, head.frontier, added)
    listed = msgspec.json.encode((head.frontier.size, [item.key for item in added]))
    grown = Put(keys.LEDGER_HEAD, msgspec.json.encode(replace(head, frontier=frontier)))
    writes = [*tiles, grown, Put(keys.LEDGER_PLACING, listed)]
    if (landed := await store.commit(writes, [ours, Modified(keys.LEDGER_HEAD, revision)])) is None:
        return False
    await _place(store, listed, landed)
    return page.more or len(added) < len(queue)


async def _place(store: Store, listed: bytes, revision: int) -> None:
    """Take the listed leaves off the queue, and note where the latest of each run is. Safe to repeat."""
    try:
        first, queued = msgspec.json.decode(listed, type=tuple[int, list[str]])
    except ValueError:
        raise StoreError(f"{keys.LEDGER_PLACING} is damaged: restore it from a backup") from None
    places: dict[str, Write] = {}
    async for index, leaf in paced(enumerate(queued, first)):
        key = keys.placed(run := leaf.split("/")[1])
        is_removal = leaf == keys.leaf(run, LeafKind.REMOVAL)
        places[key] = Delete(key) if is_removal else Put(key, str(index).encode())
    writes: list[Write] = [*places.values(), *map(Delete, queued)]
    unchanged = Modified(keys.LEDGER_PLACING, revision)
    await commit_each(store, [Change([write]) for write in writes], unchanged)
    await store.commit([Delete(keys.LEDGER_PLACING)], [unchanged])


async def _grow(storage: Storage, frontier: Frontier, queued: list[Item]) -> tuple[Frontier, list[Put]]:
    tiles: dict[tuple[int, int], list[bytes]] = {}
    async for item in paced(queued):
        frontier, completed = frontier.append(item.value)
        for (level, number), node in completed.items():
            if level % TILE_LEVELS == 0:
                index, before = divmod(number, TILE_WIDTH)
                tile = level // TILE_LEVELS, index
                if tile not in tiles:
                    tiles[tile] = await read_tile(storage, *tile, before) if before else []
                tiles[tile].append(node if level else item.value)
    return frontier, [Put(keys.tile(*tile), pack_tile(items)) for tile, items in tiles.items()]


async def move_full_tiles(storage: Storage) -> None:
    """They are committed and final, so whoever writes one writes the same bytes."""

    async def move(item: Item) -> None:
        await storage.blobs.deposit(item.key, item.value)
        await storage.store.commit([Delete(item.key)])

    full = (it async for it in scan(storage.store, keys.TILES) if len(unpack_tile(it.value)) == TILE_WIDTH)
    with suppress(Unavailable):  # They serve as well from the store, until a later turn.
        async for some in batches(full, BLOBS_AT_ONCE):
            if some and await storage.blobs.shared():
                await each(move, some)
