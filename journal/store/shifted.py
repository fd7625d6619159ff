"""A store that goes on from another's revisions, which journals and keys hold. No back end can skip ahead."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing
from functools import partial

from cellmesh.journal.store.contract import (
    Changes,
    Condition,
    Item,
    Lease,
    Page,
    Space,
    Store,
    Untouched,
    Write,
)

NEVER = 2**62
"""A revision that no key has."""


class ShiftedStore:
    """Each of its revisions is `base` above that of the store beneath."""

    def __init__(self, store: Store, base: int) -> None:
        self._store, self._base = store, base

    async def get(self, key: str) -> Item | None:
        return (item := await self._store.get(key)) and self._item(item)

    async def range(
        self, prefix: str, *, after: str | None = None, limit: int = 1000, reverse: bool = False
    ) -> Page:
        return self._page(await self._store.range(prefix, after=after, limit=limit, reverse=reverse))

    async def ranges(self, prefixes: Sequence[str], *, limit: int = 1) -> list[Page]:
        return list(map(self._page, await self._store.ranges(prefixes, limit=limit)))

    async def snapshot(self, prefixes: Sequence[str], *, after: str, limit: int) -> list[Page]:
        return list(map(self._page, await self._store.snapshot(prefixes, after=after, limit=limit)))

    def commit(self, writes: Sequence[Write], conditions: Sequence[Condition] = ()) -> Awaitable[int | None]:
        sent = asyncio.ensure_future(self._store.commit(writes, list(map(self._condition, conditions))))
        outcome: asyncio.Future[int | None] = sent.get_loop().create_future()
        sent.add_done_callback(partial(self._settle, outcome))
        return outcome

    async def watch(self, prefix: str) -> AsyncGenerator[Changes, None]:
        async with aclosing(self._store.watch(prefix)) as watch:
            async for seen in watch:
                yield Changes(
                    {key: item and self._item(item) for key, item in seen.items.items()}, seen.whole
                )

    async def grant(self, seconds: float) -> Lease:
        return _ShiftedLease(await self._store.grant(seconds), self._base)

    async def place(self) -> bytes:
        return await self._store.place()

    async def space(self) -> Space | None:
        return await self._store.space()

    async def forget_history(self) -> bool:
        return await self._store.forget_history()

    async def close(self) -> None:
        await self._store.close()

    def _settle(self, outcome: "asyncio.Future[int | None]", sent: "asyncio.Future[int | None]") -> None:
        if sent.cancelled():
            outcome.cancel()
        elif (error := sent.exception()) is not None and not outcome.done():
            outcome.set_exception(error)
        elif not outcome.done():
            outcome.set_result(None if (revision := sent.result()) is None else revision + self._base)

    def _item(self, item: Item) -> Item:
        return Item(item.key, item.value, item.created + self._base, item.modified + self._base)

    def _page(self, page: Page) -> Page:
        return Page(list(map(self._item, page.items)), page.revision + self._base, page.more)

    def _condition(self, condition: Condition) -> Condition:
        if isinstance(condition, Untouched):
            return Untouched(condition.prefix, max(condition.since - self._base, 0))
        return type(condition)(condition.key, _beneath(condition.revision, self._base))


class _ShiftedLease:
    def __init__(self, lease: Lease, base: int) -> None:
        self._lease, self._base, self.id = lease, base, lease.id

    def renew(self, key: str, value: bytes, modified: int) -> int | None:
        revision = self._lease.renew(key, value, _beneath(modified, self._base))
        return None if revision is None else revision + self._base

    async def revoke(self) -> None:
        await self._lease.revoke()


def _beneath(revision: int, base: int) -> int:
    """0 still stands for an absent key, and a revision of the earlier store for none of this one."""
    return revision - base if revision > base else NEVER if revision else 0
