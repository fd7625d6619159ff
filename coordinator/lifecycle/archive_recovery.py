"""Taking back the runs that were archived after the backup from which a store was restored.

A run comes back in one commit, and what goes before that commit is safe to repeat.
"""

import os
from bisect import bisect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec import ValidationError
from msgspec.structs import replace

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import ChildNews, MessageDetail
from cellmesh.coordinator.core.migration.move import target
from cellmesh.coordinator.core.origin import Origin, Status
from cellmesh.coordinator.lifecycle import attachments, tidying
from cellmesh.coordinator.plans import Plan
from cellmesh.coordinator.runs import (
    admission_queues,
    attempt_logs,
    attributes,
    clock,
    data_keys,
    holds,
    keys,
    mail,
    rerun_index,
    summaries,
    unrecovered,
    volumes,
)
from cellmesh.coordinator.runs.archives import NAME, Archive, Gone, head_name, volume_of
from cellmesh.coordinator.runs.batches import Change, commit_each, get_each
from cellmesh.coordinator.runs.data_keys import Labels
from cellmesh.coordinator.runs.starts import Keyed
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.values import decode
from cellmesh.executors.details import ChildDetail, InboxWait
from cellmesh.executors.machine import Declined
from cellmesh.journal import entries, revocations
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import SALT_SIZE, Malformed, digest
from cellmesh.journal.encryption import Locked
from cellmesh.journal.ledger import LeafKind, leaf
from cellmesh.journal.reader import Entry, Invalid, Reader
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import (
    Delete,
    DeletePrefix,
    Modified,
    Put,
    StoreError,
    Unavailable,
    Untouched,
    Write,
    scan,
)

ADMIN_LEAF = "admin"
"""In a `Seal`, in place of a run."""


class Seal(NamedTuple):
    """A seal or admin record that the ledger had before a revocation, by the root's word."""

    run: str
    place: int
    entry: bytes


@dataclass(slots=True)
class RecoveredArchives:
    recovered: list[str] = field(default_factory=list)
    """Runs that ended after the backup."""
    detached: dict[str, str] = field(default_factory=dict)
    """Of those, each child that its restored parent has no entry for, with that parent."""
    refused: dict[str, str] = field(default_factory=dict)
    """By name, why an archive was left alone."""
    left: set[str] = field(default_factory=set)
    """Runs that wait for a process of a higher level."""


class ArchiveRecovery:
    """A cell joins only once it is done. `unchanged` fails once another process has done it."""

    def __init__(self, storage: Storage, *unchanged: Modified) -> None:
        self._storage, self._store, self._unchanged = storage, storage.store, unchanged
        self._notes: dict[str, list[Modified]] = defaultdict(list)
        """By run, what a process of a lower level has left. They go once any process has seen to the run."""
        self._unknown: dict[str, list[str]] = defaultdict(list)
        self._logs: dict[str, str] = {}
        """By run, the pack of its logs, or a volume with it, that the store does not name."""
        self._messages: dict[str, str] = {}
        self._children: dict[str, set[str]] = {}
        self._seals: dict[str, Seal] = {}
        self._result = RecoveredArchives()

    async def _search(self) -> None:
        async for name in self._storage.blobs.direct.names("archive"):
            if volume := volumes.id_in(name):
                await self._look_through(volume)
            elif (match := NAME.fullmatch(name)) and not match["part"]:
                await self._consider(match["run"], name)
        self._logs |= await attempt_logs.own_packs(self._storage)

    async def run(
        self,
        seals: Iterable[Seal] = (),
        make_way: Callable[[int | None], Awaitable[None]] | None = None,
        *,
        search: bool = True,
    ) -> RecoveredArchives:
        """`make_way` queues the other leaves that belong before a revocation's place, or with None any.

        A `search` is safe only while no cell works. Without one, it takes only what lower levels have left.
        """
        if search:
            await self._search()
        async for note, item in unrecovered.notes(self._store, self._storage.keyring):
            self._notes[note.run].append(Modified(item.key, item.modified))
            self._unknown.setdefault(note.run, note.archives)
            if note.logs is not None:
                self._logs.setdefault(note.run, note.logs)
        self._messages = {
            item.key.rpartition("-")[2]: item.key async for item in scan(self._store, keys.INBOXES)
        }
        self._seals = {seal.run: seal for seal in seals if seal.run in self._unknown}
        places = sorted(revocations.parse(body).place for body, _ in self._storage.trust.revocations)
        turns = {run: bisect(places, seal.place) for run, seal in self._seals.items()}
        # A seal from before a revocation goes first, so that its new leaf is before that place too.
        for turn, place in enumerate([*places, None]):
            if make_way is not None:
                await make_way(place)
            for run in sorted(run for run in self._unknown if turns.get(run, len(places)) == turn):
                await self._see_to(run)
        for run in self._logs.keys() - self._unknown:
            await self._follow_erased_logs(run)
        return self._result

    def _ours(self, run: str) -> list[Modified]:
        """They hold until another process has seen to the run."""
        return [*self._unchanged, *self._notes.get(run, ())]

    async def _see_to(self, run: str) -> None:
        for name in self._unknown[run]:
            await self._try(run, name)
        writes: list[Write] = [Delete(note.key) for note in self._notes.get(run, ())]
        if run in self._result.left:
            note = unrecovered.Note(run, self._unknown[run], self._logs.get(run))
            writes.append(note.write(self._storage.keyring))
        else:
            await self._follow_erased_logs(run)
        if writes:
            await self._store.commit(writes, self._ours(run))

    async def _try(self, run: str, name: str) -> None:
        try:
            while not await self._take(run, name) and await self._store.commit((), self._ours(run)):
                pass
        except Unavailable:
            raise
        except (StoreError, Malformed, Invalid, Untrusted, Declined, DocumentError, ValidationError) as error:
            if isinstance(error, Locked) and not self._storage.keyring.holds(self._storage.trust.levels[-1]):
                self._result.left.add(run)
            else:
                self._result.refused[f"{run} in {name}" if volumes.id_in(name) else name] = str(error)

    async def _follow_erased_logs(self, run: str) -> None:
        """A redaction may have taken only logs of a run, and so left no archive to find."""
        if (pack := self._logs.get(run)) is None or volumes.is_id(pack):
            return
        try:
            if (found := await summaries.read(self._store, run)) and found[0].status.final:
                await attempt_logs.restore(self._storage, run, pack, *self._ours(run))
                await self._storage.archives.volumes.discard([run])
        except Unavailable:
            raise
        except StoreError as error:
            self._result.refused[f"the logs of {run}"] = str(error)

    async def _look_through(self, volume: str) -> None:
        """Each member that the store does not name is noted as a copy, so that an erasure finds it."""
        store, name = self._store, volumes.blob_name(volume)
        try:
            owners = list(await self._storage.archives.volumes.read(volume) or ())
        except Unavailable:
            raise
        except StoreError as error:
            self._result.refused[name] = str(error)
            return
        changes = []
        for owner, record in zip(owners, await get_each(store, owners), strict=True):
            if record is not None and volume.encode() in record.value:
                continue
            copy = volumes.copies(run := volumes.run_of(owner)) + volume
            if (noted := await store.get(copy)) is not None and noted.value == volumes.DROPPED:
                continue
            as_read = Modified(copy, 0), Modified(owner, record.modified if record else 0)
            changes.append(Change([Put(copy, b"")], as_read))
            if owner == keys.archived(run):
                await self._consider(run, name)
            else:
                self._logs[run] = volume
        await commit_each(store, changes, *self._unchanged)

    async def _consider(self, run: str, name: str) -> None:
        if (record := await self._store.get(keys.archived(run))) is not None:
            with suppress(Malformed):
                if name == head_name(record):
                    return
        self._unknown[run].append(name)

    async def _take(self, run: str, name: str) -> bool:
        """False if the run has changed meanwhile, since cells of lower levels may be at work."""
        began = (await self._store.range(keys.sealed(run), limit=1)).revision
        found, queued = await summaries.read(self._store, run), await self._store.get(keys.sealed(run))
        if found is None and queued is not None:
            return True  # Retention has given it up.
        if (stored := await self._storage.archives.find(run, name)) is None:
            return True
        with suppress(Gone, Malformed):
            if (earlier := await self._storage.archives.open(run)) and stored.redacted <= earlier.redacted:
                return True
        old = found and found[0]
        was_sealed = old is not None and old.status.final
        # A seal that the store already has keeps its place in the ledger, whatever was revoked since.
        seal = None if was_sealed else self._seals.get(run)
        trust = self._storage.trust.for_run_sealed_at(-1 if was_sealed else seal.place if seal else None)
        read, files, begun = await self._read(stored, trust)
        if seal is not None and seal.entry != read[-1].hash:
            await self._read(stored, self._storage.trust)  # It has ended anew, so every revocation counts.
        tenant = Origin.of(read[0].record).tenant
        if logs := self._logs.get(run):
            await attempt_logs.restore(self._storage, run, logs, *self._ours(run))
        await attachments.recover_files(self._storage, run, tenant, files)
        known = old or await self._summary(run, Origin.of(read[0].record), read[0])
        writes = await self._archiving(stored, known, is_new=old is None)
        if not was_sealed:
            writes += await self._ending(known, old, read)
            if not begun:
                writes.append(Put(keys.leaf(run, LeafKind.START), leaf(run, Kind.START, read[0].hash)))
        as_read = Modified(keys.summary(run), found[1] if found else 0), Untouched(keys.journal(run), began)
        if not await self._store.commit(writes, [*self._ours(run), *as_read]):
            return False
        if not was_sealed:
            self._result.recovered.append(run)
            declared = self._plans(read)[-1].workflow.attributes
            if not stored.redacted and (declared or any(entry.kind is Kind.MIGRATE for entry in read)):
                await attributes.rebuild(self._storage, run)
        return True

    async def _archiving(self, stored: Archive, run: Summary, is_new: bool) -> list[Write]:
        """What the commit that archived or redacted it wrote."""
        writes = [stored.record, *tidying.leaving_the_store(run.id), Delete(keys.snapshot(run.id))]
        if volume := volumes.id_in(stored.name):
            writes.append(Delete(volumes.copies(run.id) + volume))
        with suppress(Malformed):
            if (replaced := volume_of(await self._store.get(keys.archived(run.id)))) != volume:
                writes += volumes.dropping(run.id, replaced)
        writes += data_keys.family_key_removal(run, redacted=bool(stored.redacted))
        if stored.redacted:
            if not is_new:
                writes.append((await data_keys.replacement(self._store, self._storage.keyring, run))[0])
            if run.status.final:
                writes += attributes.removal(run)
        return writes

    async def _read(self, stored: Archive, trust: Trust) -> tuple[list[Entry], set[str], bool]:
        """Check all of it. Gives the entries that matter here, its files, and whether the store had any."""
        segment = await anext(self._storage.segments.backward(stored.run), None)
        ours = segment and digest(segment.entries[-1][0])
        objects: dict[bytes, bytes] = {}
        reader, read, files = Reader(trust, stored.run, objects, allow_redacted=True), [], set[str]()
        continues = ours is None
        async for piece in stored.pieces():
            objects.update(piece.objects)
            files |= attachments.named(piece)
            for entry in reader.entries(piece.entries):
                continues = continues or entry.hash == ours
                if entry.kind in (Kind.START, Kind.MIGRATE, Kind.SEAL):
                    read.append(entry)
                elif entry.kind in (Kind.WAITING, Kind.MESSAGE):
                    read.append(replace(entry, record=replace(entry.record, payload=None)))
            objects.clear()
        if not reader.head.sealed:
            raise Malformed("it has no seal")
        if not continues:
            raise Malformed("it does not continue the entries that the store has")
        return read, files, ours is not None

    async def _ending(self, known: Summary, old: Summary | None, read: list[Entry]) -> list[Write]:
        """What the commit of its seal wrote."""
        run, origin, seal = known.id, Origin.of(read[0].record), read[-1]
        if origin.parent is not None and origin.parent.run in self._result.left:
            raise Locked("it comes back after its parent")
        for plan in self._plans(read)[1 + known.migrations :]:
            known = summaries.migrated(known, plan)
        ended = replace(
            known,
            status=Status(seal.outcome or ""),
            ended=seal.time,
            offers=(),
            asks=(),
            due=None,
            hold=None,
            place=None,
            attributes=None,
        )
        writes: list[Write] = [
            Put(keys.leaf(run, LeafKind.SEAL), leaf(run, Kind.SEAL, seal.hash)),
            Delete(keys.live(run)),
            Delete(keys.owner(run)),
            Delete(keys.attributes(run)),
            DeletePrefix(keys.mailbox(run)),
            DeletePrefix(admission_queues.queued_start(run)),
        ]
        if (parent := origin.parent) is not None and await self._is_unsealed(parent.run):
            if run in await self._started_by(parent.run):
                detail, payload = details.written(ChildNews(run=run, seal=seal.hash)), seal.record.payload
                news = Record(Kind.CHILD_ENDED, clock.now(), parent.path, parent.attempt, seal.outcome)
                news = replace(news, detail=detail, payload=payload, salt=os.urandom(SALT_SIZE))
                writes.append(await mail.delivery(self._storage, parent.run, news, f"{run}-2"))
            else:  # An export finds a child through its parent's journal, so this one must stand alone.
                ended = replace(ended, parent=None, root=None)
                self._result.detached[run] = parent.run
        await self._drop_taken_messages(origin.tenant, read)
        if old is None:
            writes += await self._beginning(ended, origin, read[0].record)
        return [*writes, *summaries.writes(old, ended)]

    def _plans(self, read: list[Entry]) -> list[Plan]:
        """Of its start, and of each migration."""
        plans = [self._storage.plans.of(Origin.of(read[0].record), read[0].record)]
        plans += (target(entry.record, plans[-1]) for entry in read if entry.kind is Kind.MIGRATE)
        return plans

    async def _beginning(self, run: Summary, origin: Origin, start: Record) -> list[Put]:
        """What the commit of its start wrote to keep the work from being done twice."""
        store, keyring = self._store, self._storage.keyring
        writes = [data_keys.make(keyring, run, Labels(origin.label, origin.correlation))[1]]
        if run.rerun_of and origin.parent is None and (earlier := await summaries.read(store, run.rerun_of)):
            writes += await rerun_index.supersede(store, await rerun_index.latest(store, earlier[0]), run)
        if run.start_key is not None:
            held = await store.get(run.start_key)
            other = "" if held is None else msgspec.json.decode(held.value, type=Keyed).run
            # A client may have repeated the start while this run waited for a cleared cell.
            repeat = await summaries.read(store, other) if other > run.id else None
            if other < run.id or await holds.hold(store, repeat, *self._ours(run.id)):
                keyed = (
                    Keyed(run.id, "")
                    if start.payload is None
                    else Keyed.of(keyring, run, decode(start.payload))
                )
                writes.append(Put(run.start_key, msgspec.json.encode(keyed)))
        return writes

    async def _summary(self, run: str, origin: Origin, start: Entry) -> Summary:
        parent = origin.parent.run if origin.parent else None
        above = await summaries.read(self._store, parent) if parent else None
        earlier = await summaries.read(self._store, origin.rerun.run) if origin.rerun and not parent else None
        need = self._storage.plans.of(origin, start.record).needs.coordinator
        return Summary(
            format=origin.format,
            id=run,
            workflow=origin.workflow,
            status=Status.RUNNING,
            started=start.time,
            tenant=origin.tenant,
            caller=origin.caller,
            initiator=origin.initiator,
            rerun_by=origin.rerun_by,
            indexes=Labels(origin.label, origin.correlation).indexes(
                self._storage.keyring, origin.tenant, need.clearance
            ),
            start_key=origin.start_key,
            mock=origin.is_test,
            rerun_of=origin.rerun.run if origin.rerun else None,
            first_run=earlier[0].earlier_first_run if earlier else None,
            parent=parent,
            root=(above and above[0].root) or parent,
            need=need,
        )

    async def _is_unsealed(self, run: str) -> bool:
        found = None if run in self._unknown else await summaries.read(self._store, run)
        return found is not None and not found[0].status.final

    async def _started_by(self, run: str) -> set[str]:
        if run not in self._children:
            bodies = [
                entries.decode(data)
                async for segment in self._storage.segments.forward(run)
                for data, _ in segment.entries
            ]
            self._children[run] = {
                details.read(body, ChildDetail).run for body in bodies if body.kind is Kind.CHILD
            }
        return self._children[run]

    async def _drop_taken_messages(self, tenant: str, read: list[Entry]) -> None:
        """The backup has them still in their inboxes, where a second run would take them."""
        agents = {}
        for entry in read:
            if entry.kind is Kind.WAITING:
                wait = details.read(entry, details.shape_of(entry))
                agents[entry.path] = wait.agent if isinstance(wait, InboxWait) else None
            elif entry.kind is Kind.MESSAGE and (id := details.read(entry, MessageDetail).id) is not None:
                name = keys.message(self._storage.keyring, tenant, agents.get(entry.path), id)
                if key := self._messages.pop(name, None):
                    await self._store.commit([Delete(key)])
