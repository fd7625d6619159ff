"""Following the mesh's members: a link to each serving peer, for exactly as long as its lease lasts."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from cellmesh.cell.peers.link import Caller, Link
from cellmesh.cell.worker import members
from cellmesh.cell.worker.dispatcher import Dispatcher
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.journal.store.contract import Changes, Item, scan
from cellmesh.placement.ladder import Candidate

SEEK_SECONDS = 0.1


class Roster:
    def __init__(
        self, storage: Storage, caller: Caller, dispatcher: Dispatcher, reshuffled: Callable[[], None]
    ) -> None:
        """`reshuffled` is called when a cell has joined or left."""
        self._storage, self._caller, self._dispatcher = storage, caller, dispatcher
        self._reshuffled = reshuffled
        self._present: set[str] = set()
        self._links: dict[str, tuple[Link, Candidate]] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}

    def peers(self) -> list[Candidate]:
        """The other cells that take runs."""
        return [candidate for link, candidate in self._links.values() if not link.member.draining]

    async def load(self) -> None:
        """Before the first step is placed, so that it is not placed as if this cell were alone."""
        self._apply(
            Changes({item.key: item async for item in scan(self._storage.store, members.MEMBERS)}, True)
        )

    async def follow(self) -> None:
        async with (
            asyncio.TaskGroup() as group,
            aclosing(self._storage.store.watch(members.MEMBERS)) as watch,
        ):
            group.create_task(self._seek())
            self._tend(group)
            async for changes in watch:
                self._apply(changes)
                self._tend(group)

    def _tend(self, group: asyncio.TaskGroup) -> None:
        for key in self._links.keys() - self._serving.keys():
            self._serving[key] = group.create_task(self._links[key][0].serve())
        for key in self._serving.keys() - self._links.keys():
            self._serving.pop(key).cancel()
            group.create_task(self._caller.relay.clear(int(key.removeprefix(members.MEMBERS))))

    def _apply(self, changes: Changes) -> None:
        gone: dict[str, Item | None] = dict.fromkeys(self._present) if changes.whole else {}
        reshuffled = changes.whole
        for key, item in (gone | changes.items).items():
            reshuffled |= item is None or key not in self._present
            if item is not None:
                self._present.add(key)
                self._meet(item)
                continue
            self._present.discard(key)
            if key in self._links:
                link, _ = self._links.pop(key)
                del self._dispatcher.worker_handles[link.member.lease]
                link.lose()
        self._dispatcher.serve()
        if reshuffled:
            self._reshuffled()

    def _meet(self, item: Item) -> None:
        believed = members.believed([item], self._storage.trust)
        if not believed and item.key in self._links:  # Its certificate has expired, or was revoked.
            link = self._links[item.key][0]
            link.update(replace(link.member, draining=True))
            self._dispatcher.rankings.touch(link.member.lease)
        for lease, (member, candidate) in believed.items():
            if item.key in self._links:
                self._links[item.key][0].update(member)
                self._dispatcher.rankings.touch(lease)
            elif member.url is not None and lease != self._caller.lease:
                link = self._dispatcher.worker_handles[lease] = Link(self._caller, member, candidate)
                self._links[item.key] = link, candidate

    async def _seek(self) -> None:
        """An attempt's cell may be one that the watch has yet to show. Only the store can call it gone."""
        dispatcher = self._dispatcher
        while await dispatcher.seeking.wait():
            for lease in list(dispatcher.sought):
                ask = partial(self._storage.store.get, members.key(lease))
                if lease in dispatcher.worker_handles or await retrying(ask) is None:
                    dispatcher.settle(lease)
            if dispatcher.sought:
                await asyncio.sleep(SEEK_SECONDS)
            else:
                dispatcher.seeking.clear()
