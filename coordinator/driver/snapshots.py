"""Snapshots: a run's state at some entry, so that loading it need not replay the entries up to there.

A snapshot is a cache. One that is missing, damaged, of another version or not believed means a replay, and
the auditor never reads one. A large one is in the blob store, under one of two names that are used in turn,
so that the one which the store names is never being written.
"""

import logging
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.driver import keys
from cellmesh.coordinator.driver.appends import Appender
from cellmesh.coordinator.driver.storage import Storage
from cellmesh.journal.certificates import Certificate, Identity, Purpose, Trust, Untrusted
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.encoding import digest
from cellmesh.journal.entries import Head
from cellmesh.journal.keys import Label, signed_by
from cellmesh.journal.store.contract import Delete, Put, StoreError, Write

EVERY = 64
"""The fewest entries between two snapshots of a run that goes on."""
WHEN_PARKING = 12
"""Fewer entries than this are replayed about as quickly as a snapshot is read."""

log = logging.getLogger("cellmesh")


class _Body(Struct, frozen=True):
    run: str
    head: Head
    coordinator: str
    latest: int
    """The latest time in its coordinator's entries."""
    revocations: int
    """How many its coordinator knew. A later one may withdraw the key of an entry that it stands for."""
    state: bytes


class _Signed(Struct, frozen=True):
    body: bytes
    signature: bytes
    certificate: bytes


@dataclass(frozen=True, slots=True)
class Snapshot:
    head: Head
    coordinator: str
    latest: int
    state: bytes
    signer: Certificate
    slot: int
    """Which name it has in the blob store, if it is there."""


async def read(storage: Storage, run: str) -> Snapshot | None:
    """The run's snapshot, if a cell of the mesh signed it. It may still not fit the journal."""
    if (item := await storage.store.get(keys.snapshot(run))) is None:
        return None
    data, slot = item.value, 0
    try:
        if data in (b"0", b"1"):
            slot = int(data)
            data = await storage.blobs.get(keys.snapshot_blob(run, slot)) or b""
        return opened(storage.trust, run, data, slot)
    except (ValueError, Untrusted, StoreError):
        return None


def opened(trust: Trust, run: str, data: bytes, slot: int) -> Snapshot | None:
    signed = msgspec.msgpack.decode(data, type=_Signed)
    signer = trust.check(signed.certificate)
    if not signed_by(signer.public, Label.SNAPSHOT, digest(signed.body), signed.signature):
        return None
    body = msgspec.msgpack.decode(signed.body, type=_Body)
    if body.run != run or body.revocations < len(trust.revocations):
        return None
    if signer.objection(Purpose.CELL, body.coordinator, body.latest):
        return None
    return Snapshot(body.head, body.coordinator, body.latest, body.state, signer, slot)


class Snapshots:
    """Decides when a run's next snapshot is due.

    It waits for as many bytes of journal as the last snapshot had, and for more entries if much is under
    way. So all snapshots together cost no more than the journal, however large the state is.
    """

    def __init__(
        self, storage: Storage, identity: Identity, appender: Appender, last: Snapshot | None, tail_bytes: int
    ) -> None:
        self._storage, self._identity, self._appender = storage, identity, appender
        self._seq, self._slot = (-1, 0) if last is None else (last.head.seq, last.slot)
        self._due_bytes = (0 if last is None else len(last.state)) - tail_bytes
        self._may_exist = appender.chain.seq >= 0

    def is_due(self, run: Run, parking: bool = False) -> bool:
        appender, fewest = self._appender, WHEN_PARKING if parking else EVERY + 2 * run.size
        return appender.chain.seq - self._seq >= fewest and appender.appended > max(self._due_bytes, 0)

    async def take(self, run: Run) -> list[Write]:
        """The write that stores one, which must land with the entries so far or after them."""
        chain, identity = self._appender.chain, self._identity
        state, revocations = run.save(), len(self._storage.trust.revocations)
        body = msgspec.msgpack.encode(
            _Body(run.id, chain.head, identity.name, chain.latest, revocations, state)
        )
        signature = identity.key.sign(Label.SNAPSHOT, digest(body))
        data = msgspec.msgpack.encode(_Signed(body, signature, identity.certificate_bytes))
        self._seq, self._due_bytes = chain.seq, self._appender.appended + len(state)
        chain.repeat_objects()
        if len(data) > SPILL_SIZE:
            try:
                await self._storage.blobs.put(keys.snapshot_blob(run.id, 1 - self._slot), data)
            except StoreError as error:
                log.info("run %s goes on without a new snapshot: %s", run.id, error)
                return []
            self._slot = 1 - self._slot
            data = b"%d" % self._slot
        self._may_exist = True
        return [Put(keys.snapshot(run.id), data)]

    def removal(self, run: str) -> list[Write]:
        """For the commit of the seal. One in the blob store goes with the run's other blobs."""
        return [Delete(keys.snapshot(run))] if self._may_exist else []
