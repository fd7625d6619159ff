"""A cell from joining the mesh until its lease ends. Nothing that it holds outlives the lease."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias

from cellmesh.cell.config import Config
from cellmesh.cell.peers.direct import Direct
from cellmesh.cell.peers.link import Caller
from cellmesh.cell.peers.relay import StoreRelay
from cellmesh.cell.peers.roster import Roster
from cellmesh.cell.peers.server import PeerServer
from cellmesh.cell.recording.recorder import Recorder
from cellmesh.cell.runtime import access
from cellmesh.cell.runtime.membership import Membership
from cellmesh.cell.sharing.limiter import Limits
from cellmesh.cell.worker.dispatcher import Dispatcher
from cellmesh.cell.worker.handles import LocalHandle
from cellmesh.cell.worker.skills import Skills
from cellmesh.cell.worker.worker import Worker
from cellmesh.coordinator.driver.coordinator import Coordinator
from cellmesh.coordinator.driver.lockstep import Lockstep
from cellmesh.coordinator.driver.scanner import RunScanner
from cellmesh.coordinator.lifecycle import revocations
from cellmesh.coordinator.runs import attestations, keys
from cellmesh.coordinator.runs.remote_links import Remotes
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.executors.machine import EffectKind
from cellmesh.executors.ports import Provider
from cellmesh.journal.certificates import Identity, Untrusted
from cellmesh.journal.store.contract import StoreError
from cellmesh.placement.access import permits
from cellmesh.placement.ladder import Candidate, first_failed

HAND_OVER_SECONDS = 5.0
ANNOUNCE_SECONDS = 0.5
LINGER_SECONDS = 0.25
"""A draining cell stays at least this long, for a job that was placed on it just before."""
TASK_PAUSE_SECONDS = 5.0

BackgroundTask: TypeAlias = Callable[[Storage, CellSession], Awaitable[None]]

log = logging.getLogger("cellmesh")


class LeaseSession:
    """The driver's `CellSession`."""

    def __init__(
        self,
        storage: Storage,
        identity: Identity,
        config: Config,
        membership: Membership,
        providers: Mapping[EffectKind, Provider],
        skills: Skills,
        secrets: Mapping[str, str],
        wants: Callable[[Summary], bool | None],
        remotes: Remotes,
        home: Path,
    ) -> None:
        self._storage, self._config, self._wants = storage, config, wants
        self.identity, self.membership, self.remotes = identity, membership, remotes
        member = membership.member
        self._serving = member.url is not None
        self.lease, self.joined, self.holds = member.lease, membership.joined, membership.holds
        self.candidate = member.candidate(storage.trust)
        # A serving cell's own log holds no payloads, unless a person is watching it at a terminal.
        echo = not self._serving or os.isatty(2)
        recorder = Recorder(storage, identity.name, self.lease, self.joined, home, secrets, echo)
        lockstep = Lockstep()
        self.worker = Worker(
            identity.name,
            member.slots,
            providers,
            secrets,
            self.holds,
            recorder,
            member.access,
            skills,
            lockstep,
        )
        if skills.pool is not None:
            membership.publish_deadline(skills.pool.lease_until)
        own = LocalHandle(member, self.candidate, self.worker)
        self.dispatcher = Dispatcher(own, storage.trust.levels, Limits(storage, self.lease))
        self.worker.freed = partial(self.dispatcher.freed, lockstep)
        membership.busy = lambda: self.worker.busy
        self.coordinator = Coordinator(storage, self, self.dispatcher, lockstep)
        self.scanner = RunScanner(self.coordinator)
        self.peer_server = PeerServer(storage, self, self.candidate, self.worker, self.dispatcher)
        self._direct = Direct(config)
        self._relay = StoreRelay(storage, self.lease, self.peer_server.answer if self._serving else None)
        self._caller = Caller(
            identity,
            storage.trust,
            self.lease,
            self.holds,
            self._direct,
            self._relay,
            self.dispatcher.changed,
            self.dispatcher.demand,
        )
        self.roster = Roster(storage, self._caller, self.dispatcher, self.scanner.sweep_soon)

    def fits(self, run: Summary) -> bool:
        return first_failed(run.need, self.candidate, self._storage.trust.levels) is None

    def leads(self, job: str) -> bool:
        ours = keys.tag(job, self.candidate.name)
        return all(keys.tag(job, cell.name) <= ours for cell in self.roster.peers())

    def rank(self, run: Summary) -> int | None:
        """By rendezvous hashing among the cells that may coordinate the run."""
        levels = self._storage.trust.levels
        wanted = self._wants(run)
        if wanted is False or not self.fits(run):
            return None
        if wanted:
            return 0
        peers = self.roster.peers()
        equipped = all(self._can_place(offer, run.tenant, (self.candidate, *peers)) for offer in run.offers)
        if not self._serving:
            return len(peers) if equipped else None
        ours = keys.tag(run.id, self.candidate.name)
        ahead = sum(
            keys.tag(run.id, cell.name) > ours for cell in peers if not first_failed(run.need, cell, levels)
        )
        # What the mesh lacks, an embedded cell may have: it gets its chance first.
        return ahead if equipped else ahead + 1

    def _can_place(self, offer: str, tenant: str, cells: Sequence[Candidate]) -> bool:
        """A step that no known cell allows is placed too, to be refused."""
        holders = [cell for cell in cells if cell.has(offer)]
        if not holders or any(permits(cell.access, offer, tenant, None) for cell in holders):
            return bool(holders)
        known = self.dispatcher.rankings.known
        return not any(cell.has(offer) and permits(cell.access, offer, tenant, None) for cell in known)

    async def serve(self, background_tasks: Sequence[BackgroundTask]) -> None:
        """Until the lease is lost or the task is cancelled. Then every run and attempt is dropped."""
        try:
            async with asyncio.TaskGroup() as group:
                work = [self.roster.follow(), self.scanner.watch(), self._relay.watch()]
                work += [self.peer_server.keep_sweeping(), *map(self.perform, background_tasks)]
                work += [
                    self.worker.recorder.keep_sweeping(),
                    revocations.follow(self._storage),
                    attestations.follow(self._storage),
                    access.follow(self._storage, self.dispatcher),
                    self.dispatcher.limits.serve(),
                ]
                tasks = [group.create_task(each) for each in work]
                await self.membership.lost.wait()
                for task in tasks:
                    task.cancel()
        except* (StoreError, Untrusted) as errors:  # No outage, but a refused password or a revoked key.
            raise _first(errors) from None
        finally:
            dropped = self.coordinator.drop()
            self.worker.abandon_all()
            await dropped
            await self.worker.close()
            await self._direct.close()
            await self.membership.leave()

    async def take_identity(self, identity: Identity) -> None:
        """The lease stays, and with it every attempt. Peers go by the member record, so that comes first."""
        self.peer_server.answer_as(identity)
        await self.membership.publish_certificate(identity.certificate_bytes)
        self.identity = self._caller.identity = identity
        self.coordinator.sign_anew()

    async def drain(self) -> None:
        """Give up every run. A serving cell then stays until the receipts of its steps are journalled."""
        deadline = asyncio.get_running_loop().time() + self._config.drain_seconds
        if self._serving:
            self.dispatcher.closed = True
            self.membership.drain()
            with suppress(TimeoutError):
                async with asyncio.timeout(ANNOUNCE_SECONDS):
                    await self.membership.announced.wait()
            if not self.roster.peers():  # Nobody else could journal what the running steps return.
                await self._linger(deadline, self._has_steps)
        with suppress(TimeoutError):
            async with asyncio.timeout(HAND_OVER_SECONDS):
                await self.coordinator.hand_over()
        if self._serving:
            await self._linger(deadline, lambda: bool(self.worker.attempts and self.roster.peers()))
            if left := len(self.worker.attempts):
                log.warning("steps given up, which their runs will count as lost: %d", left)

    def _has_steps(self) -> bool:
        return bool(self.worker.attempts) or any(
            worker_handle.given for worker_handle in self.dispatcher.worker_handles.values()
        )

    async def _linger(self, deadline: float, busy: Callable[[], bool]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await asyncio.sleep(LINGER_SECONDS)
                while busy() and self.holds():
                    await self.peer_server.sweep()
                    await asyncio.sleep(LINGER_SECONDS)

    async def perform(self, task: BackgroundTask) -> None:
        """Begin it again whenever it raises."""
        while True:
            try:
                return await task(self._storage, self)
            except Exception as error:
                # Any other message may hold a payload.
                cause = str(error) if isinstance(error, StoreError) else type(error).__name__
                name = getattr(getattr(task, "func", task), "__name__", "a background task")
                log.error("%s failed and will begin again: %s", name, cause)
                await asyncio.sleep(TASK_PAUSE_SECONDS)


def _first(errors: BaseException) -> BaseException:
    while isinstance(errors, BaseExceptionGroup):
        errors = errors.exceptions[0]
    return errors
