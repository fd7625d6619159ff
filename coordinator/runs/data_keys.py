"""A run's data key, and the labels that are stored with it. It encrypts the run's segments and snapshots.

Whoever writes a run's first entry makes the key. One that came with a mailed start is replaced then, since
its maker need not be cleared for the run. A redaction replaces it too: a rotation carries every stored key
forward, and this one would still open the erased payloads in a backup.
"""

import asyncio
import os
from contextlib import suppress

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.summaries import By, Summary
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import DataKey, Envelope, Keyring
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, Store


class Labels(Struct, frozen=True, omit_defaults=True):
    """Users' data by which a run is found."""

    label: str | None = None
    correlation: str | None = None

    def indexes(self, keyring: Keyring, tenant: str, level: str | None) -> tuple[str, ...]:
        """Under the index key of a level. A writer uses the highest that it holds, up to the run's."""
        found = (By.LABEL, self.label), (By.CORRELATION, self.correlation)
        return tuple(
            summaries.keyed_index(keyring, level, tenant, by, value)
            for by, value in found
            if value is not None
        )


def make(keyring: Keyring, run: Summary, labels: Labels) -> tuple[DataKey, Put]:
    """A new key, and the write that stores it."""
    key = keyring.new_key(run.level, _owner(run))
    return key, Put(keys.data_key(run.id), key.envelope(msgspec.json.encode(labels)))


def opened(keyring: Keyring, run: Summary, item: Item) -> tuple[DataKey, Labels]:
    envelope = Envelope.decode(item.value, item.key)
    key = keyring.unwrap(envelope.wrapped, _owner(run))
    return key, msgspec.json.decode(key.opened(envelope), type=Labels)


async def read(store: Store, keyring: Keyring, run: str) -> DataKey:
    """Raises `Locked` or `Malformed`."""
    found, item = await asyncio.gather(summaries.read(store, run), store.get(keys.data_key(run)))
    if found is None or item is None:
        raise Malformed(f"the data key of the run {run} is not in the store")
    return opened(keyring, found[0], item)[0]


def new_family_key(root: str) -> Put:
    """For the start of a run, so that each backup which has the run has this too.

    It goes when the run is archived, and when any run of the family is redacted.
    """
    return Put(keys.family_key(root), os.urandom(32))


def family_key_removal(run: Summary, *, redacted: bool = False) -> list[Delete]:
    """For a run that leaves the store. Any root may have one, since a child's first use makes it too."""
    return [Delete(keys.family_key(run.root or run.id))] if redacted or run.root is None else []


async def labels(store: Store, keyring: Keyring, run: Summary) -> Labels:
    """Raises `Locked` or `Malformed`."""
    item = await store.get(keys.data_key(run.id)) if run.indexes else None
    return Labels() if item is None else opened(keyring, run, item)[1]


async def replacement(store: Store, keyring: Keyring, run: Summary) -> tuple[Put, Modified]:
    """A new key with the same labels. The run's segments must leave the store in the same commit."""
    item, kept = await store.get(name := keys.data_key(run.id)), Labels()
    if item is not None:
        with suppress(Malformed):
            kept = opened(keyring, run, item)[1]
    return make(keyring, run, kept)[1], Modified(name, item.modified if item else 0)


def _owner(run: Summary) -> str:
    return f"the key of the run {run.id} of {run.tenant!r}"
