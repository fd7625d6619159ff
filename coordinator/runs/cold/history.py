"""Earlier roots: deleting the blocks that only they need, and mending a store that has gone back to one.

Replaced blocks stay for a day, so that a backup can be taken meanwhile, unless an erasure cannot wait. A root
is copied to the blob store before any block is deleted for its sake, and a restored store goes on from there.
"""

from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from cellmesh.coordinator.runs import clock, keys
from cellmesh.coordinator.runs.batches import batches, limited
from cellmesh.coordinator.runs.cold import kinds
from cellmesh.coordinator.runs.cold.tier import ColdTier, Root, Version
from cellmesh.coordinator.runs.cold.trees import (
    BLOCKS_AT_ONCE,
    SHARDS,
    Edit,
    Entry,
    Missing,
    Ref,
    Writer,
    generation_of,
)
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Cipher
from cellmesh.journal.store.contract import Item, Put

STEP = "cold/step"
"""Written with each new generation, and so unchanged for as long as that is the store's."""
REMOVED = "cold/removed/"
"""Cold records of what the ledger says about deleted runs, for a store that is restored from before that."""
GRACE = 24 * 60 * 60 * 1000
EDITS_AT_ONCE = 20_000


async def advance(tier: ColdTier, base: Root, new: Root) -> int | None:
    """Make these trees the next generation. None if another has followed `base` already."""
    generation = max(base.generation + 1, new.generation + 1, clock.now())
    while (now := await tier.current()).root.generation == base.generation:
        new = replace(new, generation=generation, horizon=max(new.horizon, now.root.horizon))
        if revision := await tier.swap(now, new, Put(STEP, b"")):
            return revision
    return None


async def caught_up(tier: ColdTier, *, accept_loss: bool = False) -> Version:
    """The current root, once any restore of the store has been dealt with.

    With `accept_loss` the blob store may be an older copy, or lack blocks. What is in those is given up.
    """
    while (root := (await tier.current()).root).folder:
        copies = await _copies(tier, root)
        version = await tier.current()  # After the listing, or a root that is merely new would look restored.
        root = version.root
        if max(copies, default=0) <= root.generation and not (accept_loss and await missing(tier, root)):
            return version
        await _mend(tier, root, copies, accept_loss)
    return tier.known


async def _mend(tier: ColdTier, own: Root, copies: list[int], accept_loss: bool) -> None:
    for generation in sorted({*copies, own.generation}, reverse=True):
        root = own if generation == own.generation else await _copy(tier, own, generation)
        if root is not None and not await missing(tier, root):
            break
        if generation == own.generation and not accept_loss:
            raise Missing(
                "the records of old runs are incomplete in the blob store: put back its folder "
                f"{own.folder}. If that is gone for good, use `cellmesh blobs move --accept-loss`"
            )
    else:
        writer = Writer(tier.trees(own), own.generation)
        root = own.with_tops([await writer.without_lost(top) for top in own.tops])
    writer = Writer(tier.trees(own), max(root.generation, own.generation))
    tops = [await _as_of(writer, top, own.generation) for top in root.tops]
    for generation in copies:
        if generation > root.generation:  # No later root will descend from it.
            await tier.blobs.delete(_copy_name(own, generation))
    await advance(tier, own, root.with_tops(tops))


async def _as_of(writer: Writer, top: Ref | None, generation: int) -> Ref | None:
    """Take out what has moved since. The restored store has it, or recovery takes it back from the archive.

    What was erased or replaced since stays so. A run that retention has deleted comes back as a bare
    summary, so that it is deleted again, and the restored ledger says so too.
    """

    async def edits(old: Ref | None) -> AsyncIterator[Edit]:
        async for ref in writer.trees.refs(old, generation):
            for entry in () if ref.height else await writer.trees.fetch(ref):
                if entry.first >= generation:
                    yield entry.key, None
                elif entry.last >= generation:  # Its revisions are ahead of the store's.
                    key = entry.key
                    if key.startswith(REMOVED):
                        yield key, None
                        key = keys.summary(key.removeprefix(REMOVED))
                    yield key, replace(entry, key=key, created=1, modified=1)

    async for some in batches(edits(top), EDITS_AT_ONCE):
        top = await writer.apply(top, sorted(dict(some).items()))
    return top


async def removal(writer: Writer, root: Root, run: str) -> Entry | None:
    """What stays of a run whose summary is being deleted, if that is cold."""
    key = keys.summary(run)
    for entry in await writer.trees.read(root.records, key, key + "\0", 1):
        if (was := kinds.summary_in(Item(key, entry.value, 0, 0))) is not None:
            bare = Summary(
                format=was.format,
                id=run,
                workflow=was.workflow,
                status=was.status,
                started=was.started,
                ended=was.ended,
                tenant=was.tenant,
                caller=was.caller,  # Or every caller of the tenant would see it after a restore.
            )
            return replace(entry, key=REMOVED + run, value=msgspec.json.encode(bare), last=writer.generation)
    return None


async def missing(tier: ColdTier, root: Root) -> str | None:
    """Says which block of the root the blob store lacks, if any."""
    try:
        for shard in SHARDS if root.folder else ():
            needed = await _needed(tier, root, shard)
            async for name in tier.blobs.direct.names(f"{root.folder}/{shard}"):
                needed.discard(name)
            if needed:
                return str(tier.trees(root).lacks(min(needed)))
    except Missing as error:
        return str(error)
    return None


async def fault(tier: ColdTier) -> str | None:
    """As `missing`, of the current root, which may be replaced meanwhile."""
    while cause := await missing(tier, root := (await tier.current()).root):
        if (await tier.current()).root.generation == root.generation:
            return cause
    return None


async def is_whole(tier: ColdTier) -> bool:
    """Whether `caught_up` would lose nothing."""
    own = (await tier.current()).root
    newer = [each for each in await _copies(tier, own) if each > own.generation] if own.folder else []
    roots = [own, *[await _copy(tier, own, generation) for generation in newer]]
    return any([not await missing(tier, root) for root in roots if root is not None])


async def tidy(tier: ColdTier) -> None:
    """Delete the blocks that no root of the last day needs."""
    if (root := (await caught_up(tier)).root).folder:
        copies = await _copies(tier, root)
        if root.generation not in copies:
            await publish(tier, root)
        old = [each for each in copies if each <= min(clock.now() - GRACE, root.generation)]
        if old and (base := await _copy(tier, root, max(old))) is not None:
            with suppress(Missing):  # An erasure has deleted more already.
                await sweep(tier, base)


async def publish(tier: ColdTier, root: Root) -> None:
    name = _copy_name(root, root.generation)
    await tier.blobs.place(name, Cipher(root.secret).encrypt(name, msgspec.json.encode(root)))
    if await _copy(tier, root, root.generation) is None:  # Another process's copy does as well.
        raise tier.trees(root).lacks(name)


async def sweep(tier: ColdTier, root: Root) -> None:
    """Delete what neither this published root needs, nor any after it. Also what failed writers have left."""
    for generation in await _copies(tier, root):
        if generation < root.generation:
            await tier.blobs.delete(_copy_name(root, generation))
    for shard in SHARDS:
        needed = await _needed(tier, root, shard)
        names = tier.blobs.direct.names(f"{root.folder}/{shard}")
        dead = [name async for name in names if name not in needed and generation_of(name) < root.generation]
        await limited(tier.blobs.delete, dead, BLOCKS_AT_ONCE)


async def _needed(tier: ColdTier, root: Root, shard: str) -> set[str]:
    trees = tier.trees(root)
    return {
        f"{root.folder}/{ref.name}"
        for top in root.tops
        async for ref in trees.refs(top)
        if ref.name[0] == shard
    }


async def _copies(tier: ColdTier, root: Root) -> list[int]:
    return [generation_of(name) async for name in tier.blobs.direct.names(f"{root.folder}/roots")]


async def _copy(tier: ColdTier, own: Root, generation: int) -> Root | None:
    if (data := await tier.blobs.get(name := _copy_name(own, generation))) is not None:
        with suppress(Malformed):
            return msgspec.json.decode(Cipher(own.secret).decrypt(name, data), type=Root)
    return None


def _copy_name(root: Root, generation: int) -> str:
    return f"{root.folder}/roots/{generation}"
