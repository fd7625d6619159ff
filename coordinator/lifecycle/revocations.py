"""Revocations in the store, and keeping a live mesh's trust up to date with them."""

import logging
from contextlib import aclosing

from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import SIGNATURE_SIZE, Malformed, digest
from cellmesh.journal.records import Signed
from cellmesh.journal.store.contract import Put, Store, Write, scan

REVOKED = "revoked/"

log = logging.getLogger("cellmesh")


def key_of(signed: Signed) -> str:
    return REVOKED + digest(b"".join(signed)).hex()


async def publish(storage: Storage, signed: Signed, *record: Write) -> None:
    storage.trust.revoke(signed)
    await storage.store.commit([Put(key_of(signed), b"".join(signed)), *record])


async def load(store: Store, trust: Trust) -> None:
    async for item in scan(store, REVOKED):
        learn(trust, item.key, item.value)


async def follow(storage: Storage) -> None:
    async with aclosing(storage.store.watch(REVOKED)) as watch:
        async for changes in watch:
            for item in changes.items.values():
                if item is not None:
                    learn(storage.trust, item.key, item.value)
            storage.keyring.notify()


def learn(trust: Trust, key: str, value: bytes) -> None:
    try:
        trust.revoke((value[:-SIGNATURE_SIZE], value[-SIGNATURE_SIZE:]))
    except (Malformed, Untrusted) as error:
        log.warning("%s in the store is ignored: %s", key, error)
