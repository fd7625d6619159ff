"""What admins set (callers, people, remotes, workflows, contracts and schedules), checked against the log.

The record of an act names the item that it changes, and the hash of what it leaves there. The store lists
each item's records in order, and an item counts only if the last of them has its hash. So to put back an
older value, a writer must take a record off that list. Serving cells remember it all the same, and an export
leaves it out, so that an audit finds it dropped.

A process forgets an item's records only if the revision of the item's stamp has gone down. No write can do
that to a key, so the store has been restored from a backup.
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
from cellmesh.journal.store.contract import Item, Modified, Page, StoreError, Untouched

CACHED = 4096
"""Every call reads its caller, and should not pay for a record and its signature each time."""
AT_ONCE = 64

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
    is_next = Untouched(keys.changes(key), (await _last(storage, key)).revision)
    serial = max(storage.last_changes.get(key, 0) + 1, clock.now())
    return Change(key, serial, content and digest(content)), is_next


async def has_any(storage: Storage, key: str) -> bool:
    return key in storage.last_changes or bool((await _last(storage, key)).items)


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
    if made.serial < storage.last_changes[key]:
        raise Untrusted(f"this process has seen a later admin record of {record.subject!r}")
    return signed


async def keep_following(storage: Storage, session: CellSession) -> None:
    async with aclosing(storage.store.watch(keys.CHANGES)) as watch:
        async for changes in watch:
            for name in changes.items:
                if not name.endswith(keys.STAMP):
                    _remember(storage, name)  # Also one that is deleted: it was there.
            for name, item in changes.items.items():
                key = name.removeprefix(keys.CHANGES).removesuffix(keys.STAMP)
                if name.endswith(keys.STAMP) and _has_gone_back(storage, key, item):
                    await _last(storage, key)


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
    store = storage.store
    while True:
        page = await store.range(keys.changes(key), limit=1, reverse=True)
        for entry in page.items:
            _remember(storage, entry.key)
        if not _has_gone_back(storage, key, stamp := await store.get(keys.stamp(key))) or stamp is None:
            return page
        # A member of etcd may answer a read with old data, but it judges a commit on the newest.
        seen = storage.stamps[key], storage.last_changes.get(key)
        if await store.commit((), [Modified(stamp.key, stamp.modified)]) is None:
            return page
        if seen == (storage.stamps[key], storage.last_changes.get(key)):
            log.warning("%s is as it was in the backup from which the store was restored", key)
            storage.stamps[key], storage.last_changes[key] = stamp.modified, 0


def _has_gone_back(storage: Storage, key: str, stamp: Item | None) -> bool:
    """If not, its revision is remembered."""
    if stamp is None:
        return False
    highest = storage.stamps[key] = max(storage.stamps.get(key, 0), stamp.modified)
    return stamp.modified < highest


def _remember(storage: Storage, entry: str) -> None:
    key, _, serial = entry.removeprefix(keys.CHANGES).rpartition("/")
    with suppress(ValueError):
        storage.last_changes[key] = max(storage.last_changes.get(key, 0), int(serial))


@lru_cache(CACHED)
def _warn(text: str) -> None:
    log.warning("%s", text)
