"""An `execute` on the built-in database takes effect once: its result is committed with it, for a repeat.

Erasure cannot reach that file. So all that comes from a run's data, even the hash of the parameters, is kept
under a key that the run's erasure destroys.
"""

import hashlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from cellmesh.dsl.values import Json, decode, encode
from cellmesh.executors.effects.services.calls import canonical
from cellmesh.executors.effects.services.rows import Statement
from cellmesh.executors.ports import Cipher, Context, Host, Uncertain
from cellmesh.journal.encoding import Malformed

HASH_BYTES = 16


class Record(NamedTuple):
    """Where and how a statement's result is to be kept."""

    key: bytes
    cipher: Cipher
    params: bytes
    """Their hash."""

    def holding(self, result: Json) -> bytes:
        return self.cipher.encrypt(self.key.hex(), self.params + encode(result))


async def once(
    execute: Callable[[Record], Awaitable[Json | bytes]], statement: Statement, context: Context, host: Host
) -> Json:
    """`execute` gives the result, or does nothing and gives the bytes that are under the key already."""
    key, params = _hash([context.effect_key, statement.sql]), _hash(statement.params)
    cipher = await host.cipher(context.run)
    while isinstance(found := await execute(Record(key, cipher, params)), bytes):
        try:
            kept = await cipher.decrypt(key.hex(), found)
        except Malformed:
            raise Uncertain(
                "the statement took effect before and is not run again, but its result went when the run "
                "that ran it was erased or deleted, with a restore of the store, or with a retired level "
                "key: check the database"
            ) from None
        if kept.startswith(params):
            return decode(kept[HASH_BYTES:])
        key = _hash(key.hex())  # After a restore of the store, the same step may ask for something else.
    return found


def _hash(value: Json) -> bytes:
    return hashlib.sha256(canonical(value)).digest()[:HASH_BYTES]
