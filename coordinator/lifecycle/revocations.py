"""Revocations in the store, and keeping a live mesh's trust up to date with them."""

import logging
from contextlib import aclosing

from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import SIGNATURE_SIZE, Malformed, digest
from cellmesh.journal.records import Signed
from cellmesh.journal.store.contract import Item, Put, Store, Write, scan

REVOKED = "revoked/"

log = logging.getLogger("cellmesh")


async def publish(storage: Storage, signed: Signed, *record: Write) -> None:
    storage.trust.revoke(signed)
    data = b"".join(signed)
    await storage.store.commit([Put(REVOKED + digest(data).hex(), data), *record])


async def load(store: Store, trust: Trust) -> None:
    async for item in scan(store, REVOKED):
        _learn(trust, item)


async def follow(storage: Storage, session: CellSession) -> None:
    """Raises `Untrusted` once the cell's own key is revoked: nothing that it signed would count."""
    async with aclosing(storage.store.watch(REVOKED)) as watch:
        async for changes in watch:
            for item in changes.items.values():
                if item is not None:
                    _learn(storage.trust, item)
            storage.trust.check(session.identity.certificate_bytes)


def _learn(trust: Trust, item: Item) -> None:
    try:
        trust.revoke((item.value[:-SIGNATURE_SIZE], item.value[-SIGNATURE_SIZE:]))
    except (Malformed, Untrusted) as error:
        log.warning("%s in the store is ignored: %s", item.key, error)
