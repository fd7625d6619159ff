"""Erasing an ended run, and what the store keeps beside its journal. Each function is safe to repeat."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection

import msgspec
from msgspec.structs import astuple, replace

from cellmesh.coordinator.lifecycle import archive, attachments, tidying
from cellmesh.coordinator.runs import admission_queues, data_keys, envelopes, keys, notices, owners, summaries
from cellmesh.coordinator.runs.backoff import backoff
from cellmesh.coordinator.runs.data_keys import Labels
from cellmesh.coordinator.runs.inboxes import Sent
from cellmesh.coordinator.runs.starts import Keyed
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.redaction import Selection
from cellmesh.journal.store.contract import Condition, Delete, DeletePrefix, Item, Modified, Put, Write, scan

HISTORY_STAYS = "etcd's history has the erased values until it is compacted, which is left to you."
_TRACED = b"traced"


def _name(message: Item) -> str:
    return message.key.rpartition("-")[2]


async def sent_by(storage: Storage, runs: Collection[str]) -> AsyncIterator[Item]:
    """The messages of these runs that no step has taken."""
    names = {item.key.removeprefix(keys.SENT) async for item, sent in _sent(storage) if sent.run in runs}
    if names:
        async for item in scan(storage.store, keys.INBOXES):
            if _name(item) in names:
                yield item


async def drop_message(storage: Storage, message: Item) -> bool:
    """False if a run has taken it. Its id stays known, so a repeated send does not bring it back."""
    store, pauses, claim_key = storage.store, backoff(), owners.CLAIMS + message.key
    while await store.get(message.key) is not None:
        claim, known = await store.get(claim_key), await store.get(keys.SENT + _name(message))
        if claim is not None and await owners.is_in_force(store, claim):
            await asyncio.sleep(next(pauses))
            continue
        writes: list[Write] = [Delete(message.key), Delete(claim_key)]
        if known is not None:
            sent = replace(msgspec.json.decode(known.value, type=Sent), body="")
            writes.append(Put(known.key, msgspec.json.encode(sent)))
        unclaimed = Modified(claim_key, claim.modified if claim else 0)
        if await store.commit(writes, [unclaimed, Modified(message.key, message.modified)]):
            if blob := envelopes.blob_of(message.key, message.value):
                await storage.blobs.delete(blob)
            return True
        message = await store.get(message.key) or message
    return False


async def forget_messages(storage: Storage, runs: Collection[str]) -> None:
    """Delete the ids of what these runs sent, and any blob that a crash left behind its message."""
    store = storage.store
    began = (await store.range(keys.SENT, limit=1)).revision
    untaken = {_name(item) async for item in scan(store, keys.INBOXES)}
    async for item, sent in _sent(storage):
        theirs, name = sent.run in runs, item.key.removeprefix(keys.SENT)
        if (theirs or sent.blob) and item.created <= began and name not in untaken:
            if sent.blob:
                await storage.blobs.delete(sent.blob)
            bare = Put(item.key, msgspec.json.encode(replace(sent, blob=None)))
            await store.commit([Delete(item.key) if theirs else bare], [Modified(item.key, item.modified)])


async def _sent(storage: Storage) -> AsyncIterator[tuple[Item, Sent]]:
    async for item in scan(storage.store, keys.SENT):
        yield item, msgspec.json.decode(item.value, type=Sent)


async def redact(storage: Storage, selection: Selection, *attached: attachments.Erasure) -> None:
    """`attached` is what goes with it, if that has been worked out already."""
    for each in attached or [await attachments.chosen(storage, selection)]:
        await attachments.erase(storage, each)
    for run in selection.runs:
        if run not in selection.entries:  # An earlier try may have died between the two halves of a rewrite.
            await tidying.tidy(storage, run)
    for run in reversed(selection.entries):  # The first go last, since a repeat traces copies from them.
        if found := await summaries.read(storage.store, run):
            await drop_notice_variables(storage, found[0])
        await archive.rewrite(storage, run, selection.applied)


async def drop_labels(
    storage: Storage, run: str, chosen: Callable[[str], bool] = bool, *, unlists: bool = False
) -> None:
    """The copy of its label and correlation key that is stored with its data key. Then rewrite the run.

    The run stays in their indexes, by which an erasure finds it, unless its label goes and `unlists` is set.
    """
    store = storage.store
    while (found := await summaries.read(store, run)) and (item := await store.get(keys.data_key(run))):
        key, labels = data_keys.opened(storage.keyring, found[0], item)
        kept = Labels(*(text if text and not chosen(text) else None for text in astuple(labels)))
        if kept == labels:
            return
        if await store.get(keys.archived(run)):  # No segment needs the key, and no rewrite may follow.
            bare = data_keys.make(storage.keyring, found[0], kept)[1]
        else:
            bare = Put(item.key, key.envelope(msgspec.json.encode(kept)))
        writes: list[Write] = [bare]
        if unlists and labels.label and not kept.label:
            label, keyring = Labels(labels.label), storage.keyring
            gone = {each for level in keyring.held for each in label.indexes(keyring, found[0].tenant, level)}
            indexes = tuple(each for each in found[0].indexes if each not in gone)
            writes += summaries.writes(found[0], replace(found[0], indexes=indexes))
        await store.commit(writes, [Modified(item.key, item.modified), Modified(keys.summary(run), found[1])])


async def drop_notice_variables(storage: Storage, run: Summary) -> None:
    """Those of an unsent notice are copies of payloads. Its receiver asks for what it leaves out."""
    store, keyring = storage.store, storage.keyring
    while run.told and (notice := await store.get(notices.queued_key(run))):
        queued = notices.Queued.read(keyring, notice)
        bare = replace(queued, standing=replace(queued.standing, variables=None))
        write = bare.write(keyring, run.level, notice.key)
        if await store.commit([write], [Modified(notice.key, notice.modified)]):
            return


async def drop_records(storage: Storage, run: Summary) -> None:
    """Its start key, mail that it never read, and the variables in an unsent notice."""
    store = storage.store
    await drop_notice_variables(storage, run)
    while True:
        writes: list[Write] = [
            DeletePrefix(keys.mailbox(run.id)),
            DeletePrefix(admission_queues.queued_start(run.id)),
        ]
        keyed = await store.get(run.start_key) if run.start_key else None
        if keyed is not None and msgspec.json.decode(keyed.value, type=Keyed).run == run.id:
            writes.append(Delete(keyed.key))
        as_read: list[Condition] = [Modified(keyed.key, keyed.modified)] if keyed else []
        if await store.commit(writes, as_read):
            return


async def drop_waiters(storage: Storage, runs: Collection[str]) -> None:
    """A waiter holds the values that its `match` reads."""
    async for item in scan(storage.store, keys.WAITERS):
        if item.key.split("/")[2] in runs:
            await storage.store.commit([Delete(item.key)])


async def note_traced(storage: Storage, run: str, holder: str) -> None:
    """That `holder` has lost its copies from the run. A repeat would find nothing left to trace from."""
    store = storage.store
    while (summary := await store.get(keys.summary(run))) is not None:  # The key goes with the run.
        note = Put(keys.takers(run) + holder, _TRACED)
        if await store.commit([note], [Modified(summary.key, summary.modified)]):
            return


async def untraced_holders(storage: Storage, run: Summary) -> set[str]:
    """Its parent and the takers of its messages, but for those that have lost their copies."""
    noted = {
        item.key.rpartition("/")[2]: item.value async for item in scan(storage.store, keys.takers(run.id))
    }
    return {holder for holder in (run.parent, *noted) if holder and noted.get(holder) != _TRACED}


async def has_traced_holder(storage: Storage, run: str) -> bool:
    """If so, it was erased as a customer's."""
    return _TRACED in [item.value async for item in scan(storage.store, keys.takers(run))]


async def note_traced_entries(storage: Storage, run: str, seqs: Collection[int]) -> bytes:
    """That their copies have gone with them, so no later erasure need trace from them. Gives the bitmap."""
    store, key = storage.store, keys.traced(run)
    while seqs and (summary := await store.get(keys.summary(run))) is not None:
        known = await store.get(key)
        bitmap = bytearray(known.value if known else b"").ljust(max(seqs) // 8 + 1, b"\0")
        for seq in seqs:
            bitmap[seq // 8] |= 1 << seq % 8
        as_read = [Modified(summary.key, summary.modified), Modified(key, known.modified if known else 0)]
        if await store.commit([Put(key, bytes(bitmap))], as_read):
            return bytes(bitmap)
    return b""


async def traced_entries(storage: Storage, run: str) -> set[int]:
    return entries_in(known.value) if (known := await storage.store.get(keys.traced(run))) else set()


def entries_in(bitmap: bytes) -> set[int]:
    return {seq for seq in range(len(bitmap) * 8) if bitmap[seq // 8] >> seq % 8 & 1}


async def unlist(storage: Storage, run: str) -> None:
    """Take it out of the indexes of labels. No later erasure finds it then, so this comes last."""
    while (found := await summaries.read(storage.store, run)) and (found[0].indexes or found[0].start_key):
        writes = summaries.writes(found[0], replace(found[0], indexes=(), start_key=None, key_index=None))
        await storage.store.commit(writes, [Modified(keys.summary(run), found[1])])
