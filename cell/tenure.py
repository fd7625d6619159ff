"""A cell from joining the mesh until its lease ends. Nothing that it holds outlives the lease."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import aclosing

from cellmesh.cell.worker import members
from cellmesh.cell.worker.dispatcher import Dispatcher, OwnHand
from cellmesh.cell.worker.members import Member
from cellmesh.cell.worker.membership import Membership
from cellmesh.cell.worker.worker import Worker
from cellmesh.coordinator.driver import keys
from cellmesh.coordinator.driver.coordinator import Coordinator
from cellmesh.coordinator.driver.lookout import Lookout
from cellmesh.coordinator.driver.storage import Storage
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.executors.machine import EffectKind
from cellmesh.executors.ports import Provider
from cellmesh.journal.certificates import Identity
from cellmesh.journal.store.contract import Item
from cellmesh.placement.ladder import Candidate, first_failed


class Term:
    """The driver's `Tenure`."""

    def __init__(
        self,
        storage: Storage,
        identity: Identity,
        membership: Membership,
        providers: Mapping[EffectKind, Provider],
        secrets: Mapping[str, str],
        wants: Callable[[Summary], bool | None],
    ) -> None:
        self._storage, self._wants = storage, wants
        self.identity, self.membership = identity, membership
        member = membership.member
        self.lease, self.joined, self.holds = member.lease, membership.joined, membership.holds
        self.candidate = member.candidate(storage.trust)
        self.peers: dict[int, tuple[Member, Candidate]] = {}
        """The other cells that can be reached, by lease."""
        self.worker = Worker(identity.name, member.slots, providers, secrets)
        self.dispatcher = Dispatcher(OwnHand(member, self.candidate, self.worker), storage.trust.levels)
        self.worker.freed = self.dispatcher.serve
        membership.busy = lambda: self.worker.busy
        self.coordinator = Coordinator(storage, self, self.dispatcher)
        self.lookout = Lookout(self.coordinator)

    def fits(self, run: Summary) -> bool:
        return first_failed(run.need, self.candidate, self._storage.trust.levels) is None

    def rank(self, run: Summary) -> int | None:
        """By rendezvous hashing among the cells that may coordinate the run."""
        levels = self._storage.trust.levels
        wanted = self._wants(run)
        if wanted is False or not self.fits(run):
            return None
        if wanted:
            return 0
        peers = [cell for member, cell in self.peers.values() if not member.draining]
        equipped = all(any(cell.has(offer) for cell in (self.candidate, *peers)) for offer in run.offers)
        if self.membership.member.url is None:
            return len(peers) if equipped else None
        ours = keys.tag(run.id, self.candidate.name)
        ahead = sum(
            keys.tag(run.id, cell.name) > ours for cell in peers if not first_failed(run.need, cell, levels)
        )
        # What the mesh lacks, an embedded cell may have: it gets its chance first.
        return ahead if equipped else ahead + 1

    async def serve(self) -> None:
        """Until the lease is lost or the task is cancelled. Then every run and attempt is dropped."""
        try:
            async with asyncio.TaskGroup() as group:
                duties = [group.create_task(self._follow_members()), group.create_task(self.lookout.watch())]
                await self.membership.lost.wait()
                for duty in duties:
                    duty.cancel()
        finally:
            dropped = self.coordinator.drop()
            self.worker.abandon_all()
            await dropped
            await self.membership.leave()

    async def _follow_members(self) -> None:
        items: dict[str, Item] = {}
        async with aclosing(self._storage.store.watch(members.MEMBERS)) as watch:
            async for changes in watch:
                before = set(items)
                merged = changes.items if changes.whole else {**items, **changes.items}
                items = {key: item for key, item in merged.items() if item is not None}
                believed = members.believed(items.values(), self._storage.trust)
                self.peers = {
                    lease: each for lease, each in believed.items() if lease != self.lease and each[0].url
                }
                if changes.whole or before != set(items):
                    self.lookout.stir()
