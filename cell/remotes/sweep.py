"""Following children on other meshes while their parents are parked."""

import asyncio
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from cellmesh.cell.remotes.gateway import Gateway
from cellmesh.coordinator.core.remote_children import Parting
from cellmesh.coordinator.runs import clock, mail, remote_links, summaries
from cellmesh.coordinator.runs.background import repeatedly, watched
from cellmesh.coordinator.runs.remote_links import Absent, Link, Silent, Standing, Want
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.records import Record
from cellmesh.journal.store.contract import Item, Modified, StoreError, Unavailable, Write

LINKS_PER_SWEEP = 500
CALLS_AT_ONCE = 16
"""To one remote, once it has answered in this sweep."""
MAX_HURRIED = 10_000
ORPHAN_POLLS = 10
"""An orphan's cancel is tried this many times more seldom than a child is polled,"""
ORPHAN_TIME = 24 * 3600 * 1000
"""and for this many milliseconds."""

T = TypeVar("T")


class Sweep:
    """Every cell sweeps. A link says when it was last polled, so they share the work and count it once."""

    def __init__(self, storage: Storage, gateway: Gateway) -> None:
        self._storage, self._gateway = storage, gateway
        self._cursor: str | None = None
        self._hurried: set[str] = set()
        self._stirred = asyncio.Event()

    async def keep_following(self, storage: Storage, session: CellSession) -> None:
        async with asyncio.TaskGroup() as group:
            pause = self._gateway.poll_seconds / 2
            sweep = watched(storage.store, remote_links.LINKS, lambda: self.sweep(session))
            group.create_task(repeatedly("polling remotes", pause, sweep))
            group.create_task(repeatedly("polling remotes", 0, lambda: self._sweep_hurried(session)))

    async def sweep(self, session: CellSession) -> None:
        page = await self._storage.store.range(remote_links.LINKS, after=self._cursor, limit=LINKS_PER_SWEEP)
        self._cursor = page.items[-1].key if page.more else None
        await self._visit_all(session, page.items)

    async def hear(self, tenant: str, remote: str, standing: Standing) -> None:
        """Take a notice. An ending, or variables that it leaves out, are then asked for at once."""
        while found := await remote_links.find(self._storage.store, tenant, remote, standing.run):
            old, revision = found
            if old.want not in (Want.FOLLOW, Want.CANCEL) or standing.sequence <= old.sequence:
                return
            link, records = old.hearing(self._storage.keyring, self._storage.clock.now(), standing)
            if ask := standing.status.final or link.sequence < standing.sequence:
                link = replace(link, polled=0)
            if await self._settle(link, revision, remote_links.keep(link), records):
                if ask and len(self._hurried) < MAX_HURRIED:
                    self._hurried.add(link.id)
                    self._stirred.set()
                return

    async def _sweep_hurried(self, session: CellSession) -> None:
        await self._stirred.wait()
        self._stirred.clear()
        launches, self._hurried = self._hurried, set()
        items = [await self._storage.store.get(remote_links.key(launch)) for launch in launches]
        await self._visit_all(session, filter(None, items))

    async def _visit_all(self, session: CellSession, items: Iterable[Item]) -> None:
        """A record that cannot be read is reported, and keeps no other child waiting."""
        by_remote: dict[tuple[str, str], list[tuple[Link, int]]] = defaultdict(list)
        damage = None
        for item in items:
            try:
                if link := await self._due(session, remote_links.decode(item.value)):
                    by_remote[link.tenant, link.remote].append((link, item.modified))
            except Unavailable:
                raise
            except StoreError as error:
                damage = error
        await _together(self._visit_remote(group) for group in by_remote.values())
        if damage is not None:
            raise damage

    async def _due(self, session: CellSession, link: Link) -> Link | None:
        """A child's output and variables pass only through a cell that may coordinate its parent."""
        now, pause = clock.now(), self._gateway.poll_seconds * 1000
        if abs(now - link.polled) < pause * (ORPHAN_POLLS if link.want is Want.ORPHAN else 1):
            return None
        if link.want is Want.ORPHAN:
            return link
        parent = await summaries.read(self._storage.store, link.parent)
        if parent is None or parent[0].status.final:
            return remote_links.wanting(link, Want.ORPHAN, now)
        ours = link.want in (Want.FOLLOW, Want.CANCEL) and session.rank(parent[0]) is not None
        return link if ours else None

    async def _visit_remote(self, due: list[tuple[Link, int]]) -> None:
        """One call finds a remote silent. Its other children count that silence without a call."""
        silence = await self._visit(*due[0], None)
        for first in range(1, len(due), CALLS_AT_ONCE):
            batch = due[first : first + CALLS_AT_ONCE]
            silence = next(filter(None, await _together(self._visit(*each, silence) for each in batch)), None)

    async def _visit(self, link: Link, revision: int, silence: Silent | None) -> Silent | None:
        """Gives the silence, if it is that of the whole remote."""
        link = replace(link, polled=clock.now())
        if silence is None:
            try:
                await self._call(replace(link, silences=0), revision)
                return None
            except Silent as error:
                silence = error
        await self._count(replace(link, silences=link.silences + 1), revision, str(silence))
        return None if isinstance(silence, Absent) else silence

    async def _call(self, link: Link, revision: int) -> None:
        run = link.remote_run
        if link.want is not Want.FOLLOW:
            run = await self._gateway.withdraw(link) or run
        if link.want is Want.ORPHAN:
            await self._settle(link, revision, remote_links.drop(link))
        elif run is None:
            never = link.parted(
                self._storage.clock.now(), Parting.UNSTARTED, "it was stopped before the remote began it"
            )
            await self._settle(link, revision, remote_links.drop(link), [never])
        else:
            standing = await self._gateway.standing(link, run)
            link, records = link.hearing(self._storage.keyring, self._storage.clock.now(), standing)
            if standing.seal is None:
                await self._settle(link, revision, remote_links.keep(link), records)
            else:
                await self._settle(
                    link,
                    revision,
                    remote_links.drop(link),
                    [*records, link.ended(self._storage.clock.now(), standing)],
                )

    async def _count(self, link: Link, revision: int, cause: str) -> None:
        now, run_time = clock.now(), self._storage.clock.now()
        if link.want is Want.ORPHAN:
            await self._settle(
                link,
                revision,
                (remote_links.drop if now - link.since > ORPHAN_TIME else remote_links.keep)(link),
            )
        elif link.silences < self._gateway.silences:
            await self._settle(link, revision, remote_links.keep(link))
        elif link.want is Want.FOLLOW:
            held = remote_links.wanting(link, Want.HOLD, now)
            await self._settle(link, revision, remote_links.keep(held), [link.silent(run_time, cause)])
        else:
            orphan = remote_links.wanting(link, Want.ORPHAN, now)
            await self._settle(
                link, revision, remote_links.keep(orphan), [link.parted(run_time, Parting.UNREACHABLE, cause)]
            )

    async def _settle(
        self, link: Link, revision: int, writes: list[Write], records: Sequence[Record] = ()
    ) -> bool:
        """The mail and the link change together, and not at all if someone else changed the link first."""
        names = (f"{link.id}-{revision}-{place}" for place in range(len(records)))
        mail_items = [
            await mail.delivery(self._storage, link.parent, record, next(names)) for record in records
        ]
        unchanged = Modified(remote_links.key(link.id), revision)
        return await self._storage.store.commit([*writes, *mail_items], [unchanged]) is not None


async def _together(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """None is left running when one fails, and its error is raised as itself."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
