"""Encrypting what a service keeps of a run outside the store, where erasure cannot reach it.

A record is under a key of the run, which its erasure destroys. A restore of the store can lose that key, so
the record has a spare one, under the key of the run's family. A backup has the sources of both, so all of it
is also under the lowest level's key, which a rotation destroys.
"""

import asyncio
import os
from contextlib import suppress

from msgspec import msgpack

from cellmesh.coordinator.runs import data_keys, keys, summaries
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Cipher, Keyring, Locked, stable_hash
from cellmesh.journal.store.contract import Created, Item, Modified, Store


class OutsideCipher:
    def __init__(self, store: Store, keyring: Keyring, run: str, own: Cipher, family: Cipher) -> None:
        self._store, self._keyring, self._run, self._own, self._family = store, keyring, run, own, family

    def encrypt(self, name: str, data: bytes) -> bytes:
        parts = self._run, self._family.encrypt(name, self._own.secret), self._own.encrypt(name, data)
        return self._keyring.encrypt(None, name, msgpack.encode(parts))

    async def decrypt(self, name: str, data: bytes) -> bytes:
        """Also another run's record, since a rerun may inherit an effect key. Raises `Malformed`."""
        try:
            record = self._keyring.decrypt(name, data)
        except Locked as error:
            raise Malformed(str(error)) from None
        run, spare, encrypted = msgpack.decode(record, type=tuple[str, bytes, bytes])
        with suppress(Malformed):
            return Cipher(self._family.decrypt(name, spare)).decrypt(name, encrypted)
        source = await retrying(lambda: self._store.get(keys.data_key(run)))
        return _derived(self._keyring, source).decrypt(name, encrypted)


async def cipher(store: Store, keyring: Keyring, run: str) -> OutsideCipher:
    own, found = await asyncio.gather(store.get(keys.data_key(run)), summaries.read(store, run))
    root = (found and found[0].root) or run
    if (shared := await store.get(name := keys.family_key(root))) is None:
        if (top := await summaries.read(store, root)) and not top[0].status.final:
            as_read = Created(name, 0), Modified(keys.summary(root), top[1])
            await store.commit([data_keys.new_family_key(root)], as_read)
        shared = await store.get(name)
    return OutsideCipher(store, keyring, run, _derived(keyring, own), _derived(keyring, shared))


def _derived(keyring: Keyring, source: Item | None) -> Cipher:
    """Every cell can derive it while its source stays, and nobody afterwards.

    A cell may run a step without being cleared for the run, so it does not come from the data key itself.
    """
    seed = stable_hash(source.value) if source else os.urandom(32)
    return Cipher(bytes.fromhex(keyring.tag(seed.hex())))
