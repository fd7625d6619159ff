"""Keeping retention from deleting runs while the mesh is exported.

An export's checkpoint is from its start, so it would lack the leaf that excuses a later removal. One key
lists the exports under way, and a run is deleted only on the condition that this key is absent.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import msgspec
from msgspec import Struct

from cellmesh.coordinator.runs import clock
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, Store, StoreError, Unavailable

PINS = "exporting"
PUT_OFF = "put-off/"
"""By part of the sweep, when an export first stopped it. The key goes when that part is done."""
UNPINNED = Modified(PINS, 0)
RENEW_SECONDS = 60.0
LAPSE_MINUTES = 10
"""After an export that was killed."""
MAX_HOURS = 24
"""For which exports put a sweep off, whether or not there are breaks between them."""
_MINUTE = 60_000


class _Pins(Struct, frozen=True):
    renewed: dict[str, int]
    """By export."""


@asynccontextmanager
async def pinned(store: Store) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Gives a check for the export's end, which raises `Unavailable` if retention has not waited for it."""
    export = os.urandom(8).hex()
    created = await _note(store, export, is_under_way=True)

    async def check() -> None:
        if (item := await store.get(PINS)) is None or item.created != created:
            raise Unavailable(
                f"retention no longer waited for this export, which stalled for {LAPSE_MINUTES} minutes or "
                f"met a sweep that exports had put off for {MAX_HOURS} hours: export again"
            )

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(StoreError):
                await check()  # An export that is bound to fail keeps nothing waiting.
                await _note(store, export, is_under_way=True)

    renewing = asyncio.create_task(keep_renewing())
    try:
        yield check
    finally:
        renewing.cancel()
        with suppress(StoreError):  # It lapses by itself.
            await _note(store, export, is_under_way=False)


async def must_wait(store: Store, part: str) -> bool:
    """For a sweep that is about to delete runs. The exports that it need not wait for will fail."""
    if (item := await store.get(PINS)) is None:
        return False
    if _current(item).renewed:
        if (since := await store.get(PUT_OFF + part)) is None:
            await store.commit([Put(PUT_OFF + part, str(clock.now()).encode())])
        if since is None or clock.now() - int(since.value) <= MAX_HOURS * 60 * _MINUTE:
            return True
    return await store.commit([Delete(PINS)], [Modified(PINS, item.modified)]) is None


async def _note(store: Store, export: str, *, is_under_way: bool) -> int:
    """Gives the revision that created the key."""
    while True:
        pins = _current(item := await store.get(PINS))
        pins.renewed.pop(export, None)
        if is_under_way:
            pins.renewed[export] = clock.now()
        write = Put(PINS, msgspec.json.encode(pins)) if pins.renewed else Delete(PINS)
        if revision := await store.commit([write], [Modified(PINS, item.modified if item else 0)]):
            return item.created if item else revision


def _current(item: Item | None) -> _Pins:
    """Without those that have lapsed."""
    now = clock.now()
    with suppress(ValueError):
        pins = msgspec.json.decode(item.value if item else b"", type=_Pins)
        return _Pins({name: at for name, at in pins.renewed.items() if now - at < LAPSE_MINUTES * _MINUTE})
    return _Pins({})
