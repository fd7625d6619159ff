"""Snapshots: a run's state at some entry, so that loading it need not replay the entries up to there.

A snapshot is a cache. One that is missing, damaged, of another version or not believed means a replay, and
the auditor never reads one. A large one is in the blob store, under one of two names that are used in turn,
and the store holds the number of that name and the blob's hash.
"""

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Identity, Purpose, Trust, Untrusted
from cellmesh.journal.compression import compress, decompress
from cellmesh.journal.encoding import HASH_SIZE, SIGNATURE_SIZE, digest
from cellmesh.journal.entries import Head
from cellmesh.journal.keys import Label, signed_by
from cellmesh.journal.store.contract import StoreError


class Snapshot(Struct, frozen=True):
    run: str
    head: Head
    coordinator: str
    certificate: bytes
    latest: int
    """The latest time in its coordinator's entries."""
    signers: list[bytes]
    """The certificates behind its entries, receipts and votes. It is believed only while they all are."""
    state: bytes
    observed: bytes
    """What the run's observer saved, if it had one."""
    slot: int
    """Which name it has in the blob store, if it is there."""

    def signed(self, identity: Identity) -> bytes:
        body = compress(msgspec.msgpack.encode(self))
        return identity.key.sign(Label.SNAPSHOT, digest(body)) + body


async def read(storage: Storage, run: str) -> Snapshot | None:
    """The run's snapshot, if a cell of the mesh signed it. It may still not fit the journal."""
    if (item := await storage.store.get(keys.snapshot(run))) is None:
        return None
    data = item.value
    try:
        if len(data) == 1 + HASH_SIZE:
            data = await storage.blobs.get(keys.snapshot_blob(run, data[0])) or b""
            if digest(data) != item.value[1:]:  # Damaged, or one that is not committed yet.
                return None
        return opened(storage.trust, run, (await storage.run_key(run)).decrypt(keys.snapshot(run), data))
    except (ValueError, Untrusted, StoreError):
        return None


def opened(trust: Trust, run: str, data: bytes) -> Snapshot | None:
    signature, body = data[:SIGNATURE_SIZE], data[SIGNATURE_SIZE:]
    found = msgspec.msgpack.decode(decompress(body), type=Snapshot)
    signer = trust.check(found.certificate)
    if not signed_by(signer.public, Label.SNAPSHOT, digest(body), signature):
        return None
    for certificate in found.signers:
        trust.check(certificate)
    if found.run != run or signer.objection(Purpose.CELL, found.coordinator, found.latest):
        return None
    return found
