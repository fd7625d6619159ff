"""What format 1 kept in the store and the blob store, and what each thing becomes.

A conversion gives the writes that replace one item, and leaves the item's old blobs where they are. Format 1
used plain hashes where there are now keyed hashes of those, so a name can be mapped without its text.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client.views import Definition
from cellmesh.cell.service import definitions
from cellmesh.cell.service.schedules import management as schedules
from cellmesh.cell.upgrade.grants import Conversion, Format1Grants
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.plans import Plan
from cellmesh.coordinator.runs import (
    admission_queues,
    approvers,
    data_keys,
    envelopes,
    inboxes,
    keys,
    notices,
    remote_links,
    rerun_index,
    starts,
    summaries,
)
from cellmesh.coordinator.runs.data_keys import Labels
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import By, Summary
from cellmesh.dsl.load import DocumentError, restore
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal import entries
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import HASH_SIZE, Malformed, digest
from cellmesh.journal.encryption import MAGIC, DataKey, Envelope
from cellmesh.journal.pieces import Journal
from cellmesh.journal.reader import Invalid, Reader
from cellmesh.journal.segments import unpack_format_1
from cellmesh.journal.store.contract import Delete, Item, Put, StoreError, Write, scan

KEPT_RUNS = 1024
_RUN_BLOB = re.compile(r"runs/(?P<run>\w+)/(?P<address>[0-9a-f]{64})")
_BUNDLE = re.compile(r"archive/\w+/(?P<run>\w+)-(?P<address>[0-9a-f]{64})")
_CLEAR_BLOB = re.compile(r"messages/\w{32}-\w{16}|workflows/\w{64}|parcel/.*")


class _Archived(Struct, frozen=True):
    bundle: bytes


class _Message(Struct, frozen=True):
    id: str
    time: int
    body: msgspec.Raw = msgspec.Raw(b"null")
    blob: str | None = None
    cause: dict[str, str] = {}


class _Waiter(Struct, frozen=True):
    match: str | None = None


class _Workflow(Struct, frozen=True):
    definition: Definition
    sources: tuple[str, ...] | None


class Format1:
    """A conversion raises `ValueError` or `Malformed` for an item that is damaged."""

    def __init__(self, storage: Storage, lost: Callable[[str], None]) -> None:
        """`lost` is told of each blob that is missing, and may raise."""
        self._storage, self._store, self._keyring, self._lost = storage, storage.store, storage.keyring, lost
        self._highest, self._grants = storage.trust.levels[-1], Format1Grants(storage)
        self._steps = lru_cache(KEPT_RUNS)(lambda run: asyncio.ensure_future(self._sending_levels(run)))
        self._key = lru_cache(KEPT_RUNS)(lambda run: asyncio.ensure_future(self._read_key(run)))

    def conversions(self) -> dict[str, Conversion]:
        """By prefix, in the order in which they must be made."""
        return {
            keys.RUNS: self._summary,
            "journal/": self._segment,
            "archived/": self._archived,
            keys.MAIL: self._mail,
            "shelf/": self._mail,
            keys.START_KEYS: self._start_key,
            keys.INBOXES: self._message,
            keys.SENT: self._sent,
            keys.WAITERS: self._waiter,
            definitions.WORKFLOWS: self._workflow,
            schedules.SCHEDULES: self._schedule,
            definitions.CONTRACTS: self._contract,
            notices.QUEUES: self._notice,
            remote_links.LINKS: self._link,
            # What still counts of the queues was written anew with each summary.
            admission_queues.WAITING: _drop,
            admission_queues.SLOTS: _drop,
            admission_queues.CHANGED: _drop,
            "full/": _drop,
            **self._grants.conversions(),
        }

    async def unlist_damaged(self) -> None:
        """Nothing but its summary tells which indexes a run is in."""
        store = self._store
        damaged = {item.key async for item in scan(store, keys.RUNS) if item.value.startswith(MAGIC)}
        if damaged:
            async for entry in scan(store, summaries.INDEXES):
                if keys.summary(summaries.backwards(entry.key.rpartition("/")[2])) in damaged:
                    await store.commit([Delete(entry.key)])

    async def index_reruns(self) -> None:
        """A rerun was known only by its own summary."""
        store, first = self._store, dict[str, str]()
        families: dict[str, list[Summary]] = defaultdict(list)
        async for item in scan(store, keys.RUNS):
            if item.value.startswith(MAGIC) or b'"rerun_of"' not in item.value:
                continue
            if (rerun := summaries.decode(item.value)).rerun_of is not None and rerun.parent is None:
                first[rerun.id] = first.get(rerun.rerun_of, rerun.rerun_of)
                families[first[rerun.id]].append(rerun)
                if await store.get(keys.summary(rerun.rerun_of)):
                    await store.commit([Put(keys.reruns(rerun.rerun_of) + rerun.id, b"")])
        for members in families.values():
            for earlier, later in pairwise(members):
                if link := await rerun_index.supersede(store, earlier.id, later):
                    await store.commit(link)

    async def blobs(self) -> AsyncIterator[str]:
        """Those for `clear_away`, once every item is converted."""
        for folder in ("archive", "runs", inboxes.FOLDER, definitions.FOLDER, "parcel"):
            async for name in self._storage.blobs.names(folder):
                yield name

    async def clear_away(self, name: str) -> None:
        """Delete a blob if it is in clear. One that is the only copy of something is encrypted first."""
        blobs = self._storage.blobs
        if found := _BUNDLE.fullmatch(name):
            await self._spare_bundle(name, found["run"], bytes.fromhex(found["address"]))
        elif found := _RUN_BLOB.fullmatch(name):
            if digest(await blobs.get(name) or b"").hex() == found["address"]:
                await blobs.delete(name)
        elif _CLEAR_BLOB.fullmatch(name):
            await blobs.delete(name)

    async def _summary(self, item: Item) -> list[Write]:
        keyring = self._keyring
        old, labels = (
            msgspec.json.decode(item.value, type=Summary),
            msgspec.json.decode(item.value, type=Labels),
        )
        run, tenant = old.id, old.tenant
        plain = (By.LABEL, labels.label), (By.CORRELATION, labels.correlation)
        indexed = replace(
            old, indexes=tuple(summaries.index(tenant, by, text) for by, text in plain if text is not None)
        )
        of_schedule = keys.tag("schedule", tenant, (labels.label or "").removeprefix("schedule:"))
        names = {q.name: q.name if q.name == of_schedule else keyring.tag(q.name) for q in old.queues}
        new = replace(
            old,
            indexes=labels.indexes(keyring, tenant, old.level),
            start_key=old.start_key and self._mapped(old.start_key),
            queues=tuple(replace(queue, name=names[queue.name]) for queue in old.queues),
            asks=tuple(
                sorted(tag if tag == approvers.MANY else approvers.keyed(keyring, tag) for tag in old.asks)
            ),
        )
        writes: list[Write] = [data_keys.make(keyring, new, labels)[1]]
        for before, after in names.items():
            if await self._store.get(admission_queues.slots(before) + run):
                writes.append(Put(admission_queues.slots(after) + run, b""))
        if old.place is not None:
            after = names[before := admission_queues.name_of(old.place)]
            new = replace(new, place=(place := old.place.replace(before, after)))
            writes += [Put(place, b""), Put(admission_queues.CHANGED + after, b"")]
        changes = summaries.writes(
            replace(indexed, start_key=None), replace(indexed, indexes=new.indexes, asks=new.asks)
        )
        writes += [each for each in changes if _is_index(each)]
        return [*writes, Put(item.key, msgspec.json.encode(new))]

    async def _segment(self, item: Item) -> list[Write]:
        run = item.key.split("/")[1]
        key = await self._key(run)
        signed, objects, spilled = unpack_format_1(item.value)
        for address in spilled:
            if (data := await self._blob(keys.blob(run, address))) is not None:
                objects[address] = data
        packed = await self._storage.packer(run, key).pack(signed, objects)
        return [Put(item.key, key.encrypt(item.key, packed))]

    async def _archived(self, item: Item) -> list[Write]:
        run, address = item.key.split("/")[1], msgspec.json.decode(item.value, type=_Archived).bundle
        if (data := await self._blob(f"archive/{run[:5]}/{run}-{address.hex()}")) is None:
            return [Put(item.key, item.value)]
        return [await self._storage.archives.write_whole(read_bundle(data)[0], await self._level(run))]

    async def _spare_bundle(self, name: str, run: str, address: bytes) -> None:
        """If the store was restored, one that it does not name may be what `recover` needs."""
        storage = self._storage
        record, queued = await self._store.get(keys.archived(run)), await self._store.get(keys.sealed(run))
        if record is not None and record.value.startswith(MAGIC):
            await storage.archives.prune(run)
        else:
            record = None
        if (queued is None or address not in queued.value) and (data := await storage.blobs.get(name)):
            with suppress(Malformed):
                journal, own = read_bundle(data)[0], await self._redacted(run)
                if own is None or len(journal.redacted) > own:
                    level: str | None = self._highest
                    with suppress(Malformed, Invalid, Untrusted, DocumentError, ValueError):
                        level = self._plan(journal).needs.coordinator.clearance
                    await storage.archives.write_whole(journal, level, record)
        await storage.blobs.delete(name)

    async def _redacted(self, run: str) -> int | None:
        """How many of a sealed run's payloads are. None if the mesh has no whole copy of it."""
        with suppress(StoreError, Malformed):
            if (found := await summaries.read(self._store, run)) and found[0].status.final:
                counts = [len(piece.redacted) async for piece in self._storage.pieces(run)]
                return sum(counts) if counts else None
        return None

    def _plan(self, journal: Journal) -> Plan:
        trust = self._storage.trust.for_run_sealed_at(-1)
        reader = Reader(trust, journal.run, journal.objects, allow_redacted=True)
        start = next(iter(reader.entries(journal.entries))).record
        return self._storage.plans.of(Origin.of(start), start)

    async def _mail(self, item: Item) -> list[Write]:
        run, data = item.key.split("/")[1], item.value
        if len(data) == HASH_SIZE:
            ended = await self._store.get(keys.archived(run))  # Its blobs went with its entries.
            data = b"" if ended else await self._blob(keys.blob(run, data)) or b""
        if data:
            level = await self._level(run)
            data = await envelopes.write(self._storage, level, keys.mailbox(run), data, keys.blob_folder(run))
        return [Put(item.key, data)]

    async def _start_key(self, item: Item) -> list[Write]:
        keyed = msgspec.json.decode(item.value, type=starts.Keyed)
        if keyed.input != starts.WITHDRAWN:
            keyed = replace(keyed, input=self._keyring.fingerprint(keyed.input, await self._level(keyed.run)))
        return [Delete(item.key), Put(self._mapped(item.key), msgspec.json.encode(keyed))]

    async def _message(self, item: Item) -> list[Write]:
        """It had no level, and gets that of the step that sent it."""
        old = msgspec.json.decode(item.value, type=_Message)
        if (body := await self._blob(old.blob) if old.blob else old.body) is None:
            return [Delete(item.key)]
        place, _, name = self._mapped(item.key).rpartition("-")
        key, level = f"{place}-{self._keyring.tag(name)}", await self._step_level(old.cause)
        data = msgspec.json.encode(inboxes.Message(old.id, old.time, msgspec.Raw(body), old.cause))
        value = await envelopes.write(self._storage, level, key, data, inboxes.FOLDER)
        sent = await self._store.get(keys.SENT + name)
        receipt = await self._sent(sent, envelopes.blob_of(key, value)) if sent else []
        return [Delete(item.key), Put(key, value), *receipt]

    async def _sent(self, item: Item, blob: str | None = None) -> list[Write]:
        old = msgspec.json.decode(item.value, type=inboxes.Sent)
        new = replace(
            old, body=self._keyring.fingerprint(old.body, await self._sender_level(old.run)), blob=blob
        )
        return [Delete(item.key), Put(self._mapped(item.key), msgspec.json.encode(new))]

    async def _waiter(self, item: Item) -> list[Write]:
        key, value = self._mapped(item.key), b""
        if (match := msgspec.json.decode(item.value, type=_Waiter).match) is not None:
            waiter = inboxes.Waiter(match, msgspec.json.decode(item.value).get("names", {}))
            value = self._keyring.encrypt(
                await self._level(key.split("/")[2]), key, msgspec.json.encode(waiter)
            )
        return [Delete(item.key), Put(key, value)]

    async def _workflow(self, item: Item) -> list[Write]:
        old = msgspec.json.decode(item.value, type=_Workflow)
        if (texts := old.sources) is None:
            if (data := await self._blob(f"{definitions.FOLDER}/{old.definition.digest}")) is None:
                return [Delete(item.key)]
            texts = msgspec.json.decode(data, type=tuple[str, ...])
        level: str | None = self._highest
        with suppress(DocumentError):
            sources = {digest(text.encode()): text.encode() for text in texts}
            workflow = restore(bytes.fromhex(old.definition.digest), sources, NODE_TYPES, 1)
            level = definitions.level_of(self._keyring, workflow)
        data = msgspec.json.encode(replace(old, sources=texts))
        name, detail = old.definition.name, {"digest": old.definition.digest, "version": 1}
        return [
            Put(item.key, await envelopes.write(self._storage, level, item.key, data, definitions.FOLDER)),
            *await self._grants.adopted(item.key, data, name, detail, level),
        ]

    async def _schedule(self, item: Item) -> list[Write]:
        """At the level of its workflow. Without one it cannot start a run until it is saved again."""
        old, level = msgspec.json.decode(item.value, type=schedules.Stored), self._highest
        key = f"{definitions.WORKFLOWS}{keys.tag(old.tenant)}/{keys.tag(old.schedule.workflow)}"
        if (workflow := await self._store.get(key)) is not None:
            level = self._keyring.names[Envelope.decode(workflow.value, key).rank]
        new, schedule = replace(old, level=level), old.schedule
        detail = {"workflow": schedule.workflow, "cron": schedule.cron, "timezone": schedule.timezone}
        record = await self._grants.adopted(item.key, new.content, schedule.name, detail, level, old.tenant)
        return [*schedules.writes(self._keyring, item.key, old, new), *record]

    async def _contract(self, item: Item) -> list[Write]:
        """Its name was stored only as a hash."""
        name, detail = item.key.rpartition("/")[2], {"digest": digest(item.value).hex()}
        record = await self._grants.adopted(item.key, item.value, name, detail)
        return [Put(item.key, self._keyring.encrypt(None, item.key, item.value)), *record]

    async def _notice(self, item: Item) -> list[Write]:
        queued = msgspec.json.decode(item.value, type=notices.Queued)
        return [queued.write(self._keyring, await self._level(queued.standing.run), item.key)]

    async def _link(self, item: Item) -> list[Write]:
        link = msgspec.json.decode(item.value, type=remote_links.Link)
        level = await self._level(link.parent)
        values = link.values and self._keyring.fingerprint(link.values, level)
        return remote_links.keep(replace(link, values=values, level=level))

    async def _read_key(self, run: str) -> DataKey:
        if await self._store.get(keys.data_key(run)) is None:
            raise Malformed(f"the run {run} has no summary")
        return await self._storage.run_key(run)

    def _mapped(self, key: str) -> str:
        """With its second part, a plain hash, keyed."""
        kind, tag, *rest = key.split("/")
        return "/".join((kind, self._keyring.tag(tag), *rest))

    async def _level(self, run: str) -> str | None:
        """The highest for a run that is gone or damaged."""
        item = await self._store.get(keys.summary(run))
        if item is None or item.value.startswith(MAGIC):
            return self._highest
        return summaries.decode(item.value).level

    async def _sender_level(self, run: str | None) -> str | None:
        return None if run is None else await self._level(run)

    async def _step_level(self, cause: dict[str, str]) -> str | None:
        """That of its run, if the journal does not tell."""
        if (run := cause.get("run")) is not None and cause.get("step") in (steps := await self._steps(run)):
            return steps[cause["step"]]
        return await self._sender_level(run)

    async def _sending_levels(self, run: str) -> dict[str, str | None]:
        """By effect key. A compensation is left out, since it may be a child's."""
        found: dict[str, str | None] = {}
        with suppress(StoreError, Malformed, Invalid, Untrusted, DocumentError):
            if (journal := await self._storage.journal(run)) is not None:
                plan, levels = self._plan(journal), defaultdict(list)
                for node in plan.workflow.by_address.values():
                    if node.type == "service_call" and node.id != "compensate":
                        levels[node.id].append(plan.needs.step(node, None).clearance)
                for path in {entries.decode(data).path for data, _ in journal.entries}:
                    if path and path[-1][0] in levels:
                        found[f"{run}-{keys.tag(path)}"] = max(levels[path[-1][0]], key=self._keyring.rank)
        return found

    async def _blob(self, name: str) -> bytes | None:
        if (data := await self._storage.blobs.get(name)) is None:
            self._lost(f"{name} is not in the blob store")
        return data


async def _drop(item: Item) -> list[Write]:
    return [Delete(item.key)]


def _is_index(write: Write) -> bool:
    return isinstance(write, Put | Delete) and write.key.startswith((summaries.INDEXES, "ask/"))
