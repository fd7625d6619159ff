"""Watches. One reading of the log serves them all, at a cost that follows the changes alone."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from operator import itemgetter

from msgspec import json

from cellmesh.journal.store.contract import Changes, Item, Unavailable
from cellmesh.journal.store.sqlite.reads import Reader
from cellmesh.journal.store.sqlite.writes import Logged

MAX_UNREAD_KEYS = 10_000
"""A watcher that falls further behind gets the whole prefix again."""
RETRY_SECONDS = 0.1
BEGINNING = 3


class Watcher:
    def __init__(self) -> None:
        self.unread: set[str] = set()
        self.whole = True
        self.woken = asyncio.Event()

    def start_over(self) -> None:
        self.unread.clear()
        self.whole = True
        self.woken.set()


class Watches:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._watchers: dict[str, set[Watcher]] = {}
        self._prefix_lengths: Counter[int] = Counter()
        self._beginnings: tuple[str, ...] = ()
        """Of every prefix that was ever watched. They are few, and most keys have none of them."""
        self._seen = 0

    async def follow(self, prefix: str) -> AsyncGenerator[Changes, None]:
        if not self._watchers:
            self._seen = self._reader.revision()
        watcher = Watcher()
        self._watchers.setdefault(prefix, set()).add(watcher)
        self._prefix_lengths[len(prefix)] += 1
        if not prefix.startswith(self._beginnings):
            self._beginnings += (prefix[:BEGINNING],)
        try:
            while True:
                try:
                    changes = self._read(prefix, watcher)
                except Unavailable:
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                yield changes
                await watcher.woken.wait()
        finally:
            self._prefix_lengths -= Counter([len(prefix)])
            self._watchers[prefix].remove(watcher)
            if not self._watchers[prefix]:
                del self._watchers[prefix]

    def committed(self, logged: Logged) -> None:
        """Hear of this process's own commit, which spares a read unless another's came before it."""
        if logged.revision == self._seen + 1 and logged.keys:
            self._seen = logged.revision
            self._mark(logged.keys)
        else:
            self.catch_up()

    def catch_up(self) -> None:
        if not self._watchers:
            return
        for revision, keys in self._reader.rows("SELECT * FROM log WHERE revision > ?", self._seen):
            if revision > self._seen + 1:
                self.start_over()
            self._seen = revision
            self._mark(json.decode(keys, type=list[str]))

    def start_over(self) -> None:
        for watchers in self._watchers.values():
            for watcher in watchers:
                watcher.start_over()

    def _mark(self, keys: list[str]) -> None:
        if not (keys := [key for key in keys if key.startswith(self._beginnings)]):
            return
        for length in self._prefix_lengths:
            if self._watchers.keys().isdisjoint(map(itemgetter(slice(length)), keys)):
                continue
            for key in keys:
                for watcher in self._watchers.get(key[:length], ()):
                    watcher.unread.add(key)
                    watcher.woken.set()
                    if len(watcher.unread) > MAX_UNREAD_KEYS:
                        watcher.start_over()

    def _read(self, prefix: str, watcher: Watcher) -> Changes:
        items: dict[str, Item | None]
        # The log is read in the same snapshot as the values, so that no commit is seen in part.
        with self._reader.snapshot():
            self.catch_up()
            if watcher.whole:
                items = {item.key: item for item in self._reader.everything(prefix)}
            else:
                items = {key: self._reader.get(key) for key in sorted(watcher.unread)}
        changes = Changes(items, watcher.whole)
        watcher.unread.clear()
        watcher.whole = False
        watcher.woken.clear()
        return changes
