"""Grants: stored values that give access, such as callers, people, sessions and remotes.

Each is signed, with its key in the store, by the root or a cell. One that no such key signed counts as
absent, and one that is signed reaches no higher than its signer's clearance.
"""

import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, TypeVar

import msgspec

from cellmesh.cell.client.errors import Forbidden, Invalid
from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import signers
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import SIGNATURE_SIZE, Malformed
from cellmesh.journal.keys import Label, signed_by
from cellmesh.journal.signers import Statement
from cellmesh.journal.store.contract import Modified, Put, scan

CACHED = 4096
"""Every call reads its caller's grant, and should not pay for a signature each time."""

T = TypeVar("T")
log = logging.getLogger("cellmesh")


class Grant(Statement, frozen=True, kw_only=True):
    key: str
    content: bytes


@dataclass(frozen=True, slots=True)
class Granted(Generic[T]):
    value: T
    clearance: str


def write(storage: Storage, key: str, value: object, clearance: str | None = None) -> Put:
    """It reaches as high as the signer does, or up to a lower `clearance`."""
    signer = storage.up_to(clearance).signer()
    return Put(key, signer.sign(Label.GRANT, clock.now(), key=key, content=msgspec.json.encode(value)))


def opened(trust: Trust, key: str, signed: bytes, shape: type[T]) -> Granted[T] | None:
    try:
        grant = checked(trust, key, signed)
        return Granted(msgspec.json.decode(grant.content, type=shape), grant.clearance)
    except (ValueError, Untrusted) as error:
        _warn(key, str(error))
        return None


async def read(storage: Storage, key: str, shape: type[T]) -> tuple[Granted[T] | None, Modified]:
    """With the condition that nobody has written the key since."""
    if (item := await storage.store.get(key)) is None:
        return None, Modified(key, 0)
    return opened(storage.trust, key, item.value, shape), Modified(key, item.modified)


async def under(storage: Storage, prefix: str, shape: type[T]) -> AsyncIterator[Granted[T]]:
    async for item in scan(storage.store, prefix):
        if (found := opened(storage.trust, item.key, item.value, shape)) is not None:
            yield found


def checked(trust: Trust, key: str, signed: bytes) -> Grant:
    """Raises `Malformed` or `Untrusted`."""
    grant = parse(signed)
    if grant.key != key or not any(_is_signed(each, signed) for each in signers.candidates(trust, grant)):
        raise Untrusted("no certified key that stands has signed it")
    return grant


@lru_cache(CACHED)
def parse(signed: bytes) -> Grant:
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


@lru_cache(CACHED)
def _is_signed(public: bytes, signed: bytes) -> bool:
    return signed_by(public, Label.GRANT, signed[:-SIGNATURE_SIZE], signed[-SIGNATURE_SIZE:])


@lru_cache(CACHED)
def _warn(key: str, cause: str) -> None:
    log.warning("the grant %s is ignored: %s", key, cause)
