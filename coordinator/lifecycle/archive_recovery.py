"""Taking back the runs that were archived after the backup from which a store was restored.

A run comes back in one commit, and what goes before that commit is safe to repeat.
"""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec
from msgspec import ValidationError
from msgspec.structs import replace

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import ChildNews, MessageDetail
from cellmesh.coordinator.core.origin import Origin, Status
from cellmesh.coordinator.lifecycle import attachments
from cellmesh.coordinator.runs import admission_queues, clock, data_keys, keys, mail, rerun_index, summaries
from cellmesh.coordinator.runs.data_keys import Labels
from cellmesh.coordinator.runs.starts import Keyed
from cellmesh.coordinator.runs.storage import Archived, Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.values import decode
from cellmesh.executors.details import ChildDetail, InboxWait
from cellmesh.executors.machine import Declined
from cellmesh.journal import entries
from cellmesh.journal.bundles import Journal, read_bundle
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import HASH_SIZE, SALT_SIZE, Malformed, digest
from cellmesh.journal.encryption import Locked
from cellmesh.journal.ledger import LeafKind, leaf
from cellmesh.journal.reader import Entry, Invalid, Reader
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Delete, DeletePrefix, Modified, Put, Write, scan

BUNDLE = re.compile(r"archive/\w{5}/(?P<run>\w{26})-(?P<address>[0-9a-f]{64})")


@dataclass(slots=True)
class RecoveredArchives:
    recovered: list[str] = field(default_factory=list)
    """Runs that ended after the backup."""
    detached: dict[str, str] = field(default_factory=dict)
    """Of those, each child that its restored parent has no entry for, with that parent."""
    refused: dict[str, str] = field(default_factory=dict)
    """By name, why a bundle was left alone."""


class ArchiveRecovery:
    """Cells wait until it is done. `unchanged` fails once another process has done it."""

    def __init__(self, storage: Storage, *unchanged: Modified) -> None:
        self._storage, self._store, self._unchanged = storage, storage.store, unchanged
        self._unknown: dict[str, list[bytes]] = defaultdict(list)
        self._messages: dict[str, str] = {}
        self._children: dict[str, set[str]] = {}
        self._result = RecoveredArchives()

    async def run(self) -> RecoveredArchives:
        async for name in self._storage.blobs.direct.names("archive"):
            if match := BUNDLE.fullmatch(name):
                run, address = match["run"], bytes.fromhex(match["address"])
                if address != await self._named(run) and address not in await self._doomed(run):
                    self._unknown[run].append(address)
        self._messages = {
            item.key.rpartition("-")[2]: item.key async for item in scan(self._store, keys.INBOXES)
        }
        for run, addresses in sorted(self._unknown.items()):
            for address in addresses:
                try:
                    await self._take(run, address)
                except (
                    Malformed,
                    Invalid,
                    Untrusted,
                    Declined,
                    DocumentError,
                    ValidationError,
                    Locked,
                ) as error:
                    self._result.refused[keys.bundle(run, address)] = str(error)
        return self._result

    async def _named(self, run: str) -> bytes | None:
        record = await self._store.get(keys.archived(run))
        return None if record is None else Archived.decode(record.value).bundle

    async def _doomed(self, run: str) -> list[bytes]:
        """Bundles that a redaction or a removal had given up, and not yet deleted."""
        queued = await self._store.get(keys.sealed(run))
        data = b"" if queued is None else queued.value
        return [data[start : start + HASH_SIZE] for start in range(0, len(data), HASH_SIZE)]

    async def _bundle(self, run: str, address: bytes) -> Journal | None:
        if (data := await self._storage.blobs.get(keys.bundle(run, address))) is None:
            return None
        if digest(data) != address:
            raise Malformed("it has been changed or damaged")
        return read_bundle(self._storage.keyring.decrypt(keys.archived(run), data))[0]

    async def _take(self, run: str, address: bytes) -> None:
        if (journal := await self._bundle(run, address)) is None:
            return
        doomed = await self._doomed(run)
        if (named := await self._named(run)) and (earlier := await self._bundle(run, named)):
            if not journal.redacted > earlier.redacted:
                return
            doomed.append(named)
        found = await summaries.read(self._store, run)
        old = found and found[0]
        was_sealed = old is not None and old.status.final
        # A seal that the store already has keeps its place in the ledger, whatever was revoked since.
        trust = self._storage.trust.for_run_sealed_at(-1 if was_sealed else None)
        reader = Reader(trust, run, journal.objects, allow_redacted=True)
        read = list(reader.entries(journal.entries))
        if not reader.head.sealed:
            raise Malformed("it has no seal")
        begun = await self._continues(journal)
        await attachments.recover(self._storage, journal)
        writes: list[Write] = [
            Put(keys.archived(run), msgspec.json.encode(Archived(1, address))),
            DeletePrefix(keys.journal(run)),
            Delete(keys.trimmed(run)),
            Delete(keys.snapshot(run)),
            Put(keys.sealed(run), b"".join(doomed)),
        ]
        if not was_sealed:
            writes += await self._ending(run, old, read)
            if not begun:
                writes.append(Put(keys.leaf(run, LeafKind.START), leaf(run, Kind.START, read[0].hash)))
        if await self._store.commit(writes, self._unchanged) and not was_sealed:
            self._result.recovered.append(run)

    async def _continues(self, journal: Journal) -> bool:
        """Whether the store has entries of the run. Raises `Malformed` if the bundle has others."""
        if (segment := await anext(self._storage.segments.backward(journal.run), None)) is None:
            return False
        last = segment.entries[-1][0]
        seq = entries.decode(last).seq
        if seq >= len(journal.entries) or journal.entries[seq][0] != last:
            raise Malformed("it does not continue the entries that the store has")
        return True

    async def _ending(self, run: str, old: Summary | None, read: list[Entry]) -> list[Write]:
        """What the commit of its seal wrote."""
        origin, seal = Origin.of(read[0].record), read[-1]
        ended = replace(
            old or await self._summary(run, origin, read[0]),
            status=Status(seal.outcome or ""),
            ended=seal.time,
            offers=(),
            asks=(),
            due=None,
            hold=None,
            place=None,
        )
        writes: list[Write] = [
            Put(keys.leaf(run, LeafKind.SEAL), leaf(run, Kind.SEAL, seal.hash)),
            Delete(keys.live(run)),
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

    async def _beginning(self, run: Summary, origin: Origin, start: Record) -> list[Put]:
        """What the commit of its start wrote to keep the work from being done twice."""
        store, keyring = self._store, self._storage.keyring
        writes = [data_keys.make(keyring, run, Labels(origin.label, origin.correlation))[1]]
        if run.rerun_of and origin.parent is None and (earlier := await summaries.read(store, run.rerun_of)):
            writes += await rerun_index.supersede(store, await rerun_index.latest(store, earlier[0]), run)
        if run.start_key is not None:
            held = await store.get(run.start_key)
            if held is None or msgspec.json.decode(held.value, type=Keyed).run < run.id:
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
