"""A store in memory that behaves as etcd does. Each process reaches it through a wire that may fail."""

import asyncio
from bisect import bisect_left, bisect_right, insort
from itertools import count

from cellmesh.journal.store.contract import (
    MAX_COMMIT_BYTES,
    Changes,
    Created,
    DeletePrefix,
    Item,
    LeaseEnded,
    Page,
    Put,
    Space,
    StoreError,
    Unavailable,
    Untouched,
)
from cellmesh.journal.store.groups import Waiting

PAGE_BYTES = 4 * 1024 * 1024
REWATCH_SECONDS = 0.1


class Database:
    def __init__(self):
        self.items = {}
        self.revision = 1
        self.deadlines = {}
        """Of the leases that have not ended."""
        self.holders = {}
        """By lease, who asked for it."""
        self.feeds = {}
        self.observer = lambda writer, writes: None
        """Is shown each commit whose conditions hold, just before it is applied."""
        self.largest_page = 1000
        self.share = 0
        """Of its quota, in hundredths, that it claims to use."""
        self._keys = []
        self._leased = {}
        self._lease_ids = count(1)
        self._loop = asyncio.get_running_loop()

    def under(self, prefix):
        keys = self._keys
        return keys[bisect_left(keys, prefix) : bisect_right(keys, prefix + "\U0010ffff")]

    def page(self, prefix, after, limit, reverse):
        keys = self.under(prefix)
        if after is not None:
            keys = keys[: bisect_left(keys, after)] if reverse else keys[bisect_right(keys, after) :]
        items, size = [], 0
        for key in reversed(keys) if reverse else keys:
            items.append(self.items[key])
            size += len(items[-1].value)
            if len(items) == min(limit, self.largest_page) or size > PAGE_BYTES:
                break
        return Page(items, self.revision, len(items) < len(keys))

    def apply(self, writer, group):
        """As in etcd, every condition is judged before the first write, and the group has one revision."""
        holding = [all(map(self._holds, member.conditions)) for member in group]
        self.revision += 1
        return [
            self._write(writer, member.writes) if holds else None
            for member, holds in zip(group, holding, strict=True)
        ]

    def grant(self, holder, seconds):
        lease = next(self._lease_ids)
        self.holders[lease], self.deadlines[lease] = holder, self._loop.time() + seconds
        self._expire(lease)
        return lease

    def renew(self, lease, seconds, key, value, modified):
        if lease not in self.deadlines:
            return None
        self.deadlines[lease] = self._loop.time() + seconds
        item = self.items.get(key)
        if (item.modified if item else 0) == modified:
            self.revision += 1
            self._set(key, value, lease)
            return self.revision
        return item.modified if item and (self._leased.get(key), item.value) == (lease, value) else None

    def revoke(self, lease):
        if self.deadlines.pop(lease, None) is not None:
            self.revision += 1
            for key in [key for key, its in self._leased.items() if its == lease]:
                self._set(key, None)

    def compact(self):
        """Every watch loses its place, and has to list again."""
        for feed in self.feeds:
            feed.lose_place()

    def _expire(self, lease):
        if (deadline := self.deadlines.get(lease, 0)) > self._loop.time():
            self._loop.call_at(deadline, self._expire, lease)
        else:
            self.revoke(lease)

    def _holds(self, condition):
        if isinstance(condition, Untouched):
            return all(self.items[key].modified <= condition.since for key in self.under(condition.prefix))
        if (item := self.items.get(condition.key)) is None:
            return condition.revision == 0
        return condition.revision == (item.created if isinstance(condition, Created) else item.modified)

    def _write(self, writer, writes):
        if any(isinstance(each, Put) and each.lease and each.lease not in self.deadlines for each in writes):
            return LeaseEnded("the simulated store has no such lease")
        self.observer(writer, writes)
        for write in writes:
            if isinstance(write, Put):
                self._set(write.key, write.value, write.lease)
            else:
                for key in self.under(write.prefix) if isinstance(write, DeletePrefix) else [write.key]:
                    self._set(key, None)
        return self.revision

    def _set(self, key, value, lease=0):
        old, item = self.items.get(key), None
        self._leased.pop(key, None)
        if value is not None:
            item = self.items[key] = Item(key, value, old.created if old else self.revision, self.revision)
            if old is None:
                insort(self._keys, key)
            if lease:
                self._leased[key] = lease
        elif old is None:
            return
        else:
            del self.items[key], self._keys[bisect_left(self._keys, key)]
        for feed in self.feeds:
            if key.startswith(feed.prefix):
                feed.changed[key] = item
                feed.news.set()


class _Feed:
    def __init__(self, database, prefix):
        self._database, self.prefix = database, prefix
        self.changed = {}
        self.news = asyncio.Event()
        self.lose_place()

    def lose_place(self):
        self._whole = True
        self.news.set()

    def take(self):
        database, items, whole = self._database, self.changed, self._whole
        self.changed, self._whole = {}, False
        self.news.clear()
        if whole:
            items = {key: database.items[key] for key in database.under(self.prefix)}
        return Changes(items, whole)


class SoundWire:
    """One that never fails and takes no time."""

    process = None

    async def ask(self, act, *, writes=False):
        await asyncio.sleep(0)
        return act()

    def ask_blocking(self, act, seconds):
        return act()


class Connection:
    """A `Store`."""

    def __init__(self, database, wire):
        self._database, self._wire = database, wire
        self._waiting = Waiting("the simulated store", lambda _, __, size: size <= MAX_COMMIT_BYTES)
        self._sender = None
        self._closed = False

    async def get(self, key):
        return await self._ask(lambda: self._database.items.get(key))

    async def range(self, prefix, *, after=None, limit=1000, reverse=False):
        return await self._ask(lambda: self._database.page(prefix, after, limit, reverse))

    async def ranges(self, prefixes, *, limit=1):
        return await self._ask(lambda: [self._database.page(each, None, limit, False) for each in prefixes])

    async def snapshot(self, prefixes, *, after, limit):
        page = self._database.page
        return await self._ask(lambda: [page(each, each + after, limit, False) for each in prefixes])

    def commit(self, writes, conditions=()):
        self._require_open()
        outcome = self._waiting.add(writes, conditions)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())
        return outcome

    async def watch(self, prefix):
        feed = _Feed(self._database, prefix)
        self._database.feeds[feed] = self
        try:
            while await feed.news.wait():
                try:
                    changes = await self._ask(feed.take)
                except Unavailable:
                    feed.lose_place()
                    await asyncio.sleep(REWATCH_SECONDS)
                else:
                    yield changes
        finally:
            del self._database.feeds[feed]

    async def place(self):
        return b"simulation %x" % id(self._database)

    async def space(self):
        return Space(self._database.share * 2**20, 100 * 2**20)

    async def grant(self, seconds):
        lease = await self._ask(lambda: self._database.grant(self._wire.process, seconds), writes=True)
        return _Lease(self._database, self._wire, lease, seconds)

    async def close(self):
        self._closed = True
        for feed, connection in self._database.feeds.items():
            if connection is self:
                feed.news.set()
        if self._sender is not None:
            await self._sender

    def _require_open(self):
        if self._closed:
            raise StoreError("the simulated store is closed")

    def _ask(self, act, writes=False):
        self._require_open()
        return self._wire.ask(act, writes=writes)

    async def _send_all(self):
        while group := self._waiting.take():
            try:
                outcomes = await self._wire.ask(
                    lambda group=group: self._database.apply(self._wire.process, group), writes=True
                )
            except Unavailable as error:
                group = group + self._waiting.take_doomed(error)
                outcomes = [error] * len(group)
            for member, outcome in zip(group, outcomes, strict=True):
                member.settle(outcome)


class _Lease:
    def __init__(self, database, wire, lease, seconds):
        self._database, self._wire, self.id, self._seconds = database, wire, lease, seconds

    def renew(self, key, value, modified):
        return self._wire.ask_blocking(
            lambda: self._database.renew(self.id, self._seconds, key, value, modified), self._seconds / 3
        )

    async def revoke(self):
        await self._wire.ask(lambda: self._database.revoke(self.id), writes=True)


class Blobs:
    address = "blobs"

    def __init__(self, files, wire):
        self._files, self._wire = files, wire

    async def inode(self, folder):
        return None

    async def put(self, name, data):
        await self._wire.ask(lambda: self._files.update({name: data}), writes=True)

    async def swap(self, name, old, new):
        def act():
            if is_unchanged := self._files.get(name) == old:
                self._files[name] = new
            return is_unchanged

        return await self._wire.ask(act, writes=True)

    async def get(self, name):
        return await self._wire.ask(lambda: self._files.get(name))

    async def delete(self, name):
        await self._wire.ask(lambda: self._files.pop(name, None), writes=True)

    async def delete_folder(self, folder):
        for name in [name async for name in self.names(folder)]:
            await self.delete(name)

    async def occupied(self, folders):
        return await self._wire.ask(
            lambda: {each for each in folders if any(name.startswith(each + "/") for name in self._files)}
        )

    async def names(self, folder):
        for name in await self._wire.ask(lambda: [n for n in self._files if n.startswith(folder + "/")]):
            yield name
