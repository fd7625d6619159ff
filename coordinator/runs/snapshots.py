"""Snapshots: a run's state at some entry, so that loading it need not replay the entries up to there.

A snapshot is a cache. One that is missing, damaged, of another version or not believed means a replay, and
the auditor never reads one. A large one is in the blob store, under one of two names that are used in turn,
so that the one which the store names is never being written.
"""

from dataclasses import dataclass

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Certificate, Identity, Purpose, Trust, Untrusted
from cellmesh.journal.encoding import digest
from cellmesh.journal.entries import Head
from cellmesh.journal.keys import Label, signed_by
from cellmesh.journal.store.contract import StoreError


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
    found = msgspec.msgpack.decode(data, type=_Signed)
    signer = trust.check(found.certificate)
    if not signed_by(signer.public, Label.SNAPSHOT, digest(found.body), found.signature):
        return None
    body = msgspec.msgpack.decode(found.body, type=_Body)
    if body.run != run or body.revocations < len(trust.revocations):
        return None
    if signer.objection(Purpose.CELL, body.coordinator, body.latest):
        return None
    return Snapshot(body.head, body.coordinator, body.latest, body.state, signer, slot)


def signed(storage: Storage, identity: Identity, run: str, head: Head, latest: int, state: bytes) -> bytes:
    body = msgspec.msgpack.encode(
        _Body(run, head, identity.name, latest, len(storage.trust.revocations), state)
    )
    signature = identity.key.sign(Label.SNAPSHOT, digest(body))
    return msgspec.msgpack.encode(_Signed(body, signature, identity.certificate_bytes))
