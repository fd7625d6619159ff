"""What admins set (callers, people, remotes, workflows, contracts and schedules), checked against the log.

The record of an act names the item that it changes, and the hash of what it leaves there. The store lists
each item's records in order, and an item counts only if the last of them has its hash. So to put back an
older value, a writer must take a record off that list. Serving cells remember it all the same, and an export
leaves it out, so that an audit finds it dropped.

A process forgets no record, not even after a restore, and its home remembers those of callers, people and
remotes. So whoever hides a record's copy in the blob store cannot bring an earlier grant back either.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import lru_cache
from typing import Generic, TypeVar

from msgspec import Struct

from cellmesh.coordinator.runs import clock, keys
from cellmesh.coordinator.runs.batches import batches, each
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Confirmed, Storage
from cellmesh.journal import admin, signers
from cellmesh.journal.admin import Change
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.encryption import Locked
from cellmesh.journal.store.contract import Item, Page, StoreError, Untouched

CACHED = 4096
"""Every call reads its caller, and should not pay for a record and its signature each time."""
AT_ONCE = 64
MAX_AHEAD = 24 * 60 * 60 * 1000
"""A home notes no serial from further in the future, or one false entry would lock a caller out for good."""

T = TypeVar("T")
Opener = Callable[[Item], Awaitable[tuple[T, bytes]]]
"""Gives an item's value, and the hash of as much of it as an admin sets."""

log = logging.getLogger("cellmesh")


class Unrecorded(StoreError):
    """An item is not as the last act of administration left it."""


class Recorded(Struct, Generic[T], frozen=True):
    value: T
    clearance: str
    """How high the act that set it could reach."""


async def change(storage: Storage, key: str, content: bytes | None) -> tuple[Change, Untouched]:
    """The next of an item, with the condition that no other comes first, such as an add and a removal.

    It goes by the clock where it can, so that it also follows the changes that a restore has lost.
    """
    await storage.marks.require_recovered()
    is_next = Untouched(keys.changes(key), (await _last(storage, key)).revision)
    serial = max(storage.last_changes.get(key, 0) + 1, clock.now())
    return Change(key, serial, content and digest(content)), is_next


async def has_any(storage: Storage, key: str) -> bool:
    return key in storage.last_changes or bool((await _last(storage, key)).items)


async def last_serial(storage: Storage, key: str) -> int:
    """As the store has it. 0 if it has none."""
    return max((_serial(entry.key) for entry in (await _last(storage, key)).items), default=0)


async def named(storage: Storage, key: str) -> str:
    """For a message: its kind and name, or else its key."""
    for entry in (await _last(storage, key)).items:
        with suppress(Locked, Malformed):
            if item := await storage.store.get(entry.value.decode(errors="replace")):
                record = admin.parse(storage.keyring.decrypt(item.key, item.value))
                return f"the {key.partition('/')[0]} {record.subject!r} of the tenant {record.tenant!r}"
    return key


async def checked(storage: Storage, item: Item | None, opener: Opener[T]) -> Recorded[T] | None:
    """None for an item that is absent. Raises `Unrecorded` or `Locked`."""
    while item is not None:
        value, content = await opener(item)
        try:
            return Recorded(value, (await _confirm(storage, item, content)).statement.clearance)
        except (Malformed, Untrusted) as error:
            if (again := await storage.store.get(item.key)) == item:
                raise Unrecorded(
                    f"{item.key} in the store does not count, since {error}. Find out who wrote to the "
                    "store, then add, publish or save it again"
                ) from None
            item = again  # An admin has changed it between the two reads.
    return None


async def counting(storage: Storage, items: AsyncIterator[Item], opener: Opener[T]) -> list[Recorded[T]]:
    """For a list: those that count, and that this process is cleared for."""

    async def counted(item: Item) -> Recorded[T] | None:
        with suppress(Locked):
            return await or_ignored(checked(storage, item, opener))
        return None

    return [one async for batch in batches(items, AT_ONCE) for one in await each(counted, batch) if one]


async def or_ignored(reading: Awaitable[T]) -> T | None:
    try:
        return await reading
    except Unrecorded as error:
        _warn(str(error))
        return None


async def last_record(storage: Storage, key: str) -> bytes:
    """Of an item, with its signature unchecked. Raises `Malformed`, `Untrusted` or `Locked`."""
    if (entry := next(iter((await _last(storage, key)).items), None)) is None:
        raise Untrusted("no admin record has set it")
    if (item := await storage.store.get(entry.value.decode(errors="replace"))) is None:
        raise Untrusted("its last admin record is gone")
    record = admin.parse(signed := storage.keyring.decrypt(item.key, item.value))
    if (made := record.change) is None or keys.change(made.key, made.serial) != entry.key:
        raise Untrusted("the admin record that is listed last for it is another's")
    if made.serial < storage.last_changes.get(key, 0):
        raise Untrusted(f"this process has seen a later admin record of {record.subject!r}")
    return signed


async def keep_following(storage: Storage, session: CellSession) -> None:
    async with aclosing(storage.store.watch(keys.CHANGES)) as watch:
        async for changes in watch:
            for name in changes.items:
                remember(storage, name)  # Also one that is deleted: it was there.


def remember(storage: Storage, entry: str) -> None:
    """Given the key of an entry in an item's list."""
    key, serial = entry.removeprefix(keys.CHANGES).rpartition("/")[0], _serial(entry)
    if serial > storage.last_changes.get(key, 0):
        storage.last_changes[key] = serial
        if key.startswith(keys.GRANTS) and serial < clock.now() + MAX_AHEAD:
            storage.marks.copies.note_change(key, serial)


async def _confirm(storage: Storage, item: Item, content: bytes) -> Confirmed:
    known, trust = storage.confirmed.pop(item.key, None), storage.trust
    with suppress(Untrusted):  # The root may have signed in place of a key that it has revoked.
        if (
            known is not None
            and known.modified == item.modified
            and known.change == Change(item.key, storage.last_changes[item.key], content)
            and known.signer in signers.candidates(trust, known.statement)
        ):
            storage.confirmed[item.key] = known
            return known
    record = admin.parse(signed := await last_record(storage, item.key))
    if (made := record.change) is None or made.content != content:
        raise Untrusted(f"it is not what its last admin record set for {record.subject!r}")
    known = storage.confirmed[item.key] = Confirmed(item.modified, made, *admin.signer_of(trust, signed))
    if len(storage.confirmed) > CACHED:
        del storage.confirmed[next(iter(storage.confirmed))]
    return known


async def _last(storage: Storage, key: str) -> Page:
    page = await storage.store.range(keys.changes(key), limit=1, reverse=True)
    for entry in page.items:
        remember(storage, entry.key)
    return page


def _serial(entry: str) -> int:
    with suppress(ValueError):
        return int(entry.rpartition("/")[2])
    return 0


@lru_cache(CACHED)
def _warn(text: str) -> None:
    log.warning("%s", text)
