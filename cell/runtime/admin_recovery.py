"""Doing again, on a restored store, what admins did after its backup.

A record comes back in one commit with what it set. An erasure takes many, so its record comes last.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import msgspec

from cellmesh.cell.home import seals
from cellmesh.cell.service.definitions import EARLIER
from cellmesh.cell.service.identity.directory import RECERTIFIED
from cellmesh.cell.service.schedules import management as schedules
from cellmesh.coordinator.ledger import admin_log, changes, sequencer
from cellmesh.coordinator.lifecycle import admin_copies, erasure, retention_policy, revocations
from cellmesh.coordinator.lifecycle.admin_copies import Copy
from cellmesh.coordinator.lifecycle.archive_recovery import ADMIN_LEAF, Seal
from cellmesh.coordinator.runs import keys, marks, summaries, unrecovered
from cellmesh.coordinator.runs.archives import Gone
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import admin
from cellmesh.journal.admin import Act, AdminRecord
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import stable_hash
from cellmesh.journal.redaction import Choice, select
from cellmesh.journal.store.contract import (
    Condition,
    Created,
    Delete,
    Item,
    Modified,
    Put,
    StoreError,
    Unavailable,
    Write,
    scan,
)

_BESIDE = (revocations.REVOKED, EARLIER, RECERTIFIED)
"""All that a copy may write besides its record's own item."""


class _Lost(NamedTuple):
    key: str
    record: AdminRecord
    copy: Copy
    place: int | None
    """In the lost ledger, if the record counts only by that, since its signer has been revoked."""


class AdminRecovery:
    """Any number of processes may do this at once, and each step is safe to repeat."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._store = storage, storage.store
        self._lost: list[_Lost] = []
        self._unset: dict[str, tuple[int, str]] = {}
        """By key, the serial and name of the last record that this process took, if it lacks its value."""
        self._unlisted: set[str] = set()
        """By any of the records, since the first that names a run takes the label that leads to its index."""
        self._is_listed = False
        self.seals: list[Seal] = []
        """What the lost ledger had at its latest revocation. Of two for one run, the later counts."""
        self.taken: list[str] = []
        """The ids of the records that came back."""
        self.refused: dict[str, str] = {}

    async def load(self, kept: Iterable[Seal] = ()) -> None:
        """Find the records that the store lacks, and learn the revocations among them.

        `kept` are the seals that this process's home vouches for.
        """
        storage, found = self._storage, []
        dealt_with = {
            level: await marks.admin_generation(self._store, level) for level in storage.keyring.held
        }
        async for key in admin_copies.lacking(storage):
            with self._refusing(key):
                record = admin.parse((copy := await admin_copies.read(storage, key)).record)
                # A change that an earlier recovery did not find is not to be slipped in at a later one.
                if not admin_copies.item_of(record) or copy.generation >= dealt_with.get(copy.level, 0):
                    found.append(_Lost(key, record, copy, None))
                    for name, value in copy.values.items():
                        if name.startswith(revocations.REVOKED):
                            revocations.learn(storage.trust, name, value)
        if storage.trust.revocations:  # Only now is it known which roots may have signed the list.
            self.seals = [*await seals.shared(storage, self.refused), *kept]
        places = {seal.entry: seal.place for seal in self.seals if seal.run == ADMIN_LEAF} if found else {}
        for lost in sorted(found, key=lambda lost: (lost.record.order, lost.record.id)):
            with self._refusing(lost.key):
                try:
                    admin.checked(storage.trust, signed := lost.copy.record)
                except Untrusted:
                    lost = lost._replace(place=places.get(admin.hash_of(signed)))
                    admin.checked(storage.trust.for_run_sealed_at(lost.place), signed)
                self._lost.append(lost)
                self._unlisted.update(lost.copy.effects.unlisted)
        self._is_listed = True

    async def take_vouched(self, before: int | None) -> None:
        """The records of revoked keys that the lost ledger had before this place, or with None at any.

        Their new leaves must come before their revocations too.
        """
        due = [it for it in self._lost if it.place is not None and (before is None or it.place < before)]
        for lost in due:
            with self._refusing(lost.key):
                await self._take(lost)
        if due and (identity := self._storage.ledger_key()) is not None:
            await sequencer.checkpoint(self._storage, identity)  # A long queue would put them last.

    async def finish(self, generation: int) -> None:
        """Once the archived runs are back, since an erasure goes on from there."""
        erasures = [lost for lost in self._lost if lost.record.act in (Act.ERASE, Act.REDACT)]
        for lost in self._lost:
            if lost.record.act not in (Act.ERASE, Act.REDACT):
                with self._refusing(lost.key):
                    await self._take(lost)
        if erasures:
            inboxes = {stable_hash(item.value): item async for item in scan(self._store, keys.INBOXES)}
            for lost in erasures:
                with self._refusing(lost.key):
                    await self._erase(lost, inboxes)
                    await self._take(lost)
            await self._store.forget_history()
        for key, (serial, name) in self._unset.items():
            if await admin_copies.last_serial(self._storage, key) <= serial:  # Or another took a later one.
                self.refused[name] = "the blob store lacks what it set: repeat it"
        await self._withdraw_stale_grants()
        if self._is_listed:
            await marks.note_admin_generation(self._store, self._storage.keyring.held, generation)

    async def _take(self, lost: _Lost) -> None:
        storage, copy, folder = self._storage, lost.copy, lost.key.removesuffix(lost.record.id)
        while await self._store.get(lost.key) is None:
            writes = admin_log.writes(storage, copy.record, copy.level, folder, effects=None)
            writes += [Put(key, value) for key, value in copy.values.items() if key.startswith(_BESIDE)]
            conditions: list[Condition] = [Created(lost.key, 0)]
            if item := admin_copies.item_of(lost.record):
                old = await self._store.get(key := item[0])
                conditions.append(Modified(key, old.modified if old else 0))
                if item[1] > await admin_copies.last_serial(storage, key):
                    writes += await self._setting(lost.record, *item, old)
            if await self._store.commit(writes, conditions):
                self.taken.append(lost.record.id)

    async def _setting(self, record: AdminRecord, key: str, serial: int, old: Item | None) -> list[Write]:
        """Whoever reads the item checks it against its record, as ever."""
        storage, value = self._storage, None
        is_removal = record.change is not None and record.change.content is None
        self._unset[key] = serial, f"`{record.act}` of {record.subject!r}"
        if not is_removal:
            with suppress(Malformed):
                value = await admin_copies.value(storage, key, serial)
            if value is None:  # As a rule, a later record has replaced it.
                return []
        del self._unset[key]
        if key.startswith(schedules.SCHEDULES):
            return schedules.replacing(storage.keyring, key, old.value if old else None, value)
        return [Delete(key) if value is None else Put(key, value)]

    async def _erase(self, lost: _Lost, inboxes: dict[bytes, Item]) -> None:
        """The journals have come back redacted from the archive. This is for what was beside them."""
        storage, record, effects = self._storage, lost.record, lost.copy.effects
        is_whole = record.act is Act.ERASE and not record.detail.get("copies")
        runs = msgspec.convert(record.detail.get("runs"), list[str])
        for message in filter(None, map(inboxes.get, effects.messages)):
            await erasure.drop_message(storage, message)
        if is_whole:
            for message in [message async for message in erasure.sent_by(storage, runs)]:
                await erasure.drop_message(storage, message)
            await erasure.forget_messages(storage, runs)
            await erasure.drop_waiters(storage, runs)
        left = []
        for run in runs:
            try:
                if await unrecovered.has(self._store, storage.keyring, run):
                    raise StoreError("the first cell that is cleared for it will do that")
                if found := await summaries.read(self._store, run):
                    await self._erase_run(found[0], is_whole, effects)
            except Unavailable:
                raise
            except (StoreError, Malformed) as error:
                left.append(f"the run {run} is not erased again: {error}")
        if left:
            raise StoreError(left[0] + f" (and {len(left) - 1:,} more)" * (len(left) > 1))

    async def _erase_run(self, run: summaries.Summary, is_whole: bool, effects: admin_log.Effects) -> None:
        storage = self._storage
        if not run.status.final:
            raise StoreError("its end is not in the archive. Cancel and release it, then erase it")
        await erasure.drop_notice_variables(storage, run)
        await erasure.note_traced_entries(
            storage, run.id, erasure.entries_in(effects.traced.get(run.id, b""))
        )
        with suppress(Gone):  # Retention has deleted it since, and will again.
            if not is_whole:
                first = await storage.first_piece(run.id)
                if first is not None and next(first.bodies())[1] is not None:
                    return
            elif not await (await retention_policy.stored(storage))[0].hold_on(self._store, run):
                everything = await select(partial(storage.pieces, run.id), Choice(everything=True))
                await erasure.redact(storage, everything)
        await erasure.drop_labels(storage, run.id, unlists=run.id in self._unlisted)
        if is_whole:
            await erasure.drop_records(storage, run)
            if effects.unlists:
                await erasure.unlist(storage, run.id)

    async def _withdraw_stale_grants(self) -> None:
        """Those of which this process or its home has seen a later change, which may have been a removal."""
        for key, serial in list(self._storage.last_changes.items()):
            if key.startswith(keys.GRANTS) and (item := await self._store.get(key)) is not None:
                is_stale = await changes.last_serial(self._storage, key) < serial
                if is_stale and await self._store.commit([Delete(key)], [Modified(key, item.modified)]):
                    self.refused[await changes.named(self._storage, key)] = (
                        "its last change has no copy in the blob store, so it was removed: add it again if "
                        "it is yours"
                    )

    @contextmanager
    def _refusing(self, key: str) -> Iterator[None]:
        try:
            yield
        except Unavailable:
            raise
        except (StoreError, Malformed, Untrusted, msgspec.DecodeError) as error:
            self.refused[f"the admin record {key.rpartition('/')[2]}"] = str(error)
