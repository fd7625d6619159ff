"""Grants: values that give access. One that does not count is taken to be absent.

A caller, person or remote counts by its last admin record. A token or a session has no record, and is itself
signed, with its key in the store, by the root or a cell. None reaches higher than its signer's clearance.
"""

import logging
from functools import lru_cache, partial
from typing import TypeVar

import msgspec

from cellmesh.cell.client.errors import Forbidden, Invalid
from cellmesh.coordinator.ledger import changes
from cellmesh.coordinator.ledger.changes import Recorded, Unrecorded
from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import signers
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import SIGNATURE_SIZE, Malformed, digest
from cellmesh.journal.keys import Label, signed_by
from cellmesh.journal.signers import Statement
from cellmesh.journal.store.contract import Item, Modified, scan

CACHED = 4096
"""Every call has a token or a session, and should not pay for a signature each time."""

T = TypeVar("T")
log = logging.getLogger("cellmesh")


class Grant(Statement, frozen=True, kw_only=True):
    key: str
    content: bytes


async def read(storage: Storage, key: str, shape: type[T]) -> tuple[Recorded[T] | None, Modified]:
    """With the condition that nobody has written the key since."""
    item = await storage.store.get(key)
    return await counted(storage, item, shape), Modified(key, item.modified if item else 0)


async def counted(storage: Storage, item: Item | None, shape: type[T]) -> Recorded[T] | None:
    return await changes.or_ignored(changes.checked(storage, item, partial(_decoded, shape)))


async def under(storage: Storage, prefix: str, shape: type[T]) -> list[Recorded[T]]:
    return await changes.counting(storage, scan(storage.store, prefix), partial(_decoded, shape))


def sign(storage: Storage, key: str, value: object) -> bytes:
    return storage.signer().sign(Label.GRANT, clock.now(), key=key, content=msgspec.json.encode(value))


def opened(trust: Trust, key: str, signed: bytes, shape: type[T]) -> Recorded[T] | None:
    try:
        grant = checked(trust, key, signed)
        return Recorded(msgspec.json.decode(grant.content, type=shape), grant.clearance)
    except (ValueError, Untrusted) as error:
        _warn(key, str(error))
        return None


def checked(trust: Trust, key: str, signed: bytes) -> Grant:
    """Raises `Malformed` or `Untrusted`."""
    grant = _parse(signed)
    if grant.key != key or not any(_is_signed(each, signed) for each in signers.candidates(trust, grant)):
        raise Untrusted("no certified key that stands has signed it")
    return grant


@lru_cache(CACHED)
def _parse(signed: bytes) -> Grant:
    try:
        return signers.parse(signed, Grant)
    except Malformed:
        raise Malformed("it is not signed") from None


def lowest(storage: Storage, *levels: str | None) -> str | None:
    """Of those that are given."""
    return min(filter(None, levels), key=storage.keyring.rank, default=None)


def allowed(storage: Storage, asked: str | None, old: str | None = None) -> str:
    """The level to grant. Only one that is `asked` for is above the `old`, which a lower key may have set."""
    levels, own = storage.trust.levels, storage.signer().clearance
    if asked is None:
        return lowest(storage, own, old) or own
    if asked not in levels:
        raise Invalid(f"clearance must be a level of this mesh: {', '.join(levels)}", "clearance")
    if levels.index(asked) > levels.index(own):
        raise Forbidden(
            f"this call can grant or publish nothing above {own!r}: use a caller and a cell that are "
            f"cleared for {asked!r}, or the root's home",
            "clearance",
        )
    return asked


async def _decoded(shape: type[T], item: Item) -> tuple[T, bytes]:
    try:
        return msgspec.json.decode(item.value, type=shape), digest(item.value)
    except ValueError:
        raise Unrecorded(f"{item.key} in the store is damaged: add it again") from None


@lru_cache(CACHED)
def _is_signed(public: bytes, signed: bytes) -> bool:
    return signed_by(public, Label.GRANT, signed[:-SIGNATURE_SIZE], signed[-SIGNATURE_SIZE:])


@lru_cache(CACHED)
def _warn(key: str, cause: str) -> None:
    log.warning("the grant %s is ignored: %s", key, cause)
