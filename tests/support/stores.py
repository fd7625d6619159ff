"""Looking at a store from a test."""

import asyncio

from cellmesh.journal.store.contract import scan


async def keys_under(store, prefix):
    return [item.key async for item in scan(store, prefix)]


class Mirror:
    """The values under a prefix, as a watch tells them."""

    def __init__(self, store, prefix):
        self.values = {}
        self.listings = 0
        self._watch = store.watch(prefix)

    async def __aenter__(self):
        await self._advance()
        return self

    async def __aexit__(self, *_):
        await self._watch.aclose()

    async def reaches(self, values):
        async with asyncio.timeout(30):
            while self.values != values:
                await self._advance()

    async def _advance(self):
        changes = await anext(self._watch)
        if changes.whole:
            self.listings += 1
            self.values = {}
        for key, item in changes.items.items():
            if item:
                self.values[key] = item.value
            else:
                self.values.pop(key, None)
