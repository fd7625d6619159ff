"""Store values of any size. A large one is a blob, whose name and key are in its envelope."""

import os

from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.encryption import Envelope


async def write(storage: Storage, level: str | None, owner: str, data: bytes, folder: str) -> bytes:
    """The value to store. Its blob, if it needs one, is durable in the folder by then."""
    key = storage.keyring.new_key(level, owner)
    if len(data) <= SPILL_SIZE:
        return key.envelope(data)
    name = f"{folder}/{os.urandom(16).hex()}"
    await storage.blobs.put(name, key.encrypt(name, data))
    return key.envelope(b"", name.encode())


def blob_of(owner: str, value: bytes) -> str | None:
    return Envelope.decode(value, owner).clear.decode(errors="replace") or None


async def read(storage: Storage, owner: str, value: bytes) -> bytes | None:
    """None if its blob is gone. Raises `Locked` or `Malformed`."""
    envelope = Envelope.decode(value, owner)
    key = storage.keyring.unwrap(envelope.wrapped, owner)
    data = key.opened(envelope)
    if not envelope.clear:
        return data
    spilled = await storage.blobs.get(name := envelope.clear.decode())
    return None if spilled is None else key.decrypt(name, spilled)
