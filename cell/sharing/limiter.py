"""Getting permits for the steps that this cell coordinates, and giving them back.

A step takes its permit before its slot. A limiter keeps its own part of the record in memory and writes all
of that part each time, so a commit whose outcome is unknown needs no undoing. One commit serves many steps.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from itertools import islice

from msgspec.structs import replace

from cellmesh.cell.sharing import declared, orphans, usage
from cellmesh.cell.sharing.fair_queue import FairQueue
from cellmesh.cell.sharing.peer_demand import MAX_LISTED_RUNS
from cellmesh.cell.sharing.usage import MAX_UNSTARTED, NO_LEASE, Calls, Holder, Usage, Waiter
from cellmesh.coordinator.driver.ports import Claimant
from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.executors.effects.config import Limit
from cellmesh.journal.store.contract import Modified, Put

INSPECT_SECONDS = 1.0
"""How often a cell whose steps wait looks for what other cells have left behind."""
INSPECT_FOR_OTHERS_SECONDS = 5.0
BATCHES_PER_PERIOD = 64
"""Calls that start within this part of a rate's period are recorded as one entry, at the time of the last."""


class Permit:
    """An attempt's place under a limit, from waiting for it until giving it back."""

    __slots__ = ("_limiter", "granted", "holder")

    def __init__(self, limiter: "Limiter", step: Claimant, granted: Callable[[], None]) -> None:
        self._limiter, self.granted = limiter, granted
        attempt = usage.attempt_id(step.run, step.path, step.attempt)
        self.holder = Holder(attempt, step.run, step.party, limiter.lease)

    def start(self) -> None:
        """The job is sent now, which is when it counts as a call."""
        self._limiter.start(self)

    def release(self) -> None:
        self._limiter.release(self)

    def abandon(self) -> None:
        """The run leaves this cell, and the step may go on running."""
        self._limiter.release(self, orphan=True)


class Limiter:
    def __init__(
        self, storage: Storage, lease: int, name: str, limit: Limit, activate: Callable[[], None]
    ) -> None:
        self._storage, self.lease, self._name, self.limit = storage, lease, name, limit
        self._activate = activate
        self.waiting: FairQueue[Permit] = FairQueue({})
        self._held: dict[Permit, None] = {}
        self._calls: list[Calls] = []
        self._batch_began = 0
        self._abandoned: set[Holder] = set()
        """Until the record has them."""
        self._findings = orphans.Findings()
        self._next_inspection = 0.0
        self._revision = 0
        self._in_doubt = False
        """A commit may still land. Only another commit rules that out."""
        self.due = asyncio.Event()

    def request(self, permit: Permit) -> None:
        self.waiting.add(permit.holder.party, permit)
        self._changed()

    def adopt(self, permit: Permit) -> None:
        permit.holder = replace(permit.holder, started=True)
        self._held[permit] = None
        self._changed()

    def start(self, permit: Permit) -> None:
        if permit not in self._held or permit.holder.started:
            return
        permit.holder = replace(permit.holder, started=True)
        if (rate := self.limit.rate) is not None:
            now = clock.now()
            if self._calls and 0 <= now - self._batch_began < rate.seconds * 1000 / BATCHES_PER_PERIOD:
                self._calls[-1] = Calls(now, self._calls[-1].count + 1, self.lease)
            else:
                self._batch_began = now
                self._calls.append(Calls(now, 1, self.lease))
        if self.limit.concurrency is None:
            del self._held[permit]
        self._changed()

    def release(self, permit: Permit, orphan: bool = False) -> None:
        if permit in self._held:
            del self._held[permit]
            if orphan:
                self._abandoned.add(replace(permit.holder, orphan=True))
            self._changed()
        elif self.waiting.remove(permit.holder.party, permit):
            self._changed()

    def lift(self) -> None:
        """No live cell declares the limit any more."""
        for permit in list(self.waiting):
            self.release(permit)
            permit.granted()

    async def serve(self) -> None:
        """Until this cell has nothing in the record."""
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self._watch())
            while self.due.is_set() or self.waiting or self._held or self._calls:
                self.due.clear()
                if (record := await retrying(self._update)) is None:
                    self.due.set()
                elif self.waiting or self._held or self._calls:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(self._quiet_seconds(record)):
                            await self.due.wait()
            watching.cancel()

    def _changed(self) -> None:
        self.due.set()
        self._activate()

    async def _watch(self) -> None:
        key = usage.key(self._name)
        async with aclosing(self._storage.store.watch(key)) as watch:
            async for changes in watch:
                item = changes.items.get(key)
                if self.waiting and (item is None or item.modified > self._revision):
                    self.due.set()

    async def _update(self) -> Usage | None:
        """The record as it now stands. None if another cell changed it first."""
        store, key = self._storage.store, usage.key(self._name)
        record, revision = await usage.read(store, self._name)
        if self.waiting and time.monotonic() >= self._next_inspection:
            self._findings = await orphans.inspect(self._storage, record, self.lease)
            self._next_inspection = time.monotonic() + INSPECT_SECONDS
        before, abandoned = usage.encode(record), set(self._abandoned)
        self._write_own_part(record)
        self._findings.apply(record)
        self._expire(record)
        record.grant(self.limit)
        won = self._take_grants(record)
        if (after := usage.encode(record)) != before or self._in_doubt:
            self._in_doubt = True
            if (written := await store.commit([Put(key, after)], [Modified(key, revision)])) is None:
                return None
            self._in_doubt, revision = False, written
        self._revision, self._findings = revision, orphans.Findings()
        self._abandoned -= abandoned
        for permit in won:
            if self.waiting.remove(permit.holder.party, permit):
                self.waiting.count_turn(permit.holder.party)
                self._held[permit] = None
                permit.granted()
        if won:  # Other runs may have moved to the front.
            self.due.set()
        return record

    def _write_own_part(self, record: Usage) -> None:
        others = {holder for holder in record.holders if holder.orphan or holder.lease != self.lease}
        record.holders = [*(others | self._abandoned), *(permit.holder for permit in self._held)]
        front, waiters = self.waiting.front(MAX_LISTED_RUNS), []
        for waiter in record.waiters:
            if waiter.lease == self.lease:
                waiter.steps = min(front.pop(waiter.party, 0), MAX_UNSTARTED)
                waiter.granted = min(waiter.granted, waiter.steps)
            if waiter.steps:
                waiters.append(waiter)
        newcomers = [Waiter(party, self.lease, min(steps, MAX_UNSTARTED)) for party, steps in front.items()]
        record.waiters = waiters + newcomers

    def _expire(self, record: Usage) -> None:
        now = clock.now()
        self._calls = [calls for calls in self._calls if now < self._expiry(calls)]
        record.calls = self._calls + [
            calls
            for calls in record.calls
            if calls.lease != self.lease and (calls.lease != NO_LEASE or now < self._expiry(calls))
        ]

    def _take_grants(self, record: Usage) -> list[Permit]:
        won: list[Permit] = []
        for waiter in record.waiters:
            if waiter.lease == self.lease:
                won += islice(self.waiting.items(waiter.party), waiter.granted)
                waiter.steps, waiter.granted = waiter.steps - waiter.granted, 0
        record.holders += [permit.holder for permit in won]
        record.waiters = [waiter for waiter in record.waiters if waiter.steps]
        return won

    def _expiry(self, calls: Calls) -> float:
        return 0 if self.limit.rate is None else calls.last + self.limit.rate.seconds * 1000

    def _quiet_seconds(self, record: Usage) -> float:
        """Until a period ends or an inspection is due. The wall clock may jump, so never long."""
        ours = [calls for calls in record.calls if calls.lease in (self.lease, NO_LEASE)]
        seconds = [(self._expiry(calls) - clock.now() + 1) / 1000 for calls in ours]
        return min([*seconds, self._next_inspection - time.monotonic() if self.waiting else 60])


class Limits:
    """A limiter for each limit that this cell's steps have met."""

    def __init__(self, storage: Storage, lease: int) -> None:
        self._storage, self._lease = storage, lease
        self.declared: dict[str, Limit] = {}
        self._limiters: dict[str, Limiter] = {}
        self._activated = asyncio.Event()

    def declare(self, cells: Iterable[Mapping[str, Limit]]) -> None:
        """The cells that this one can give steps to have changed."""
        self.declared = declared.strictest(cells)
        for name, limiter in list(self._limiters.items()):
            if name not in self.declared:
                limiter.lift()
            elif limiter.limit != self.declared[name]:
                limiter.limit = self.declared[name]
                limiter.due.set()

    def covers(self, step: Claimant) -> bool:
        return declared.name_of(step.effect) in self.declared

    def waiting(self) -> int:
        return sum(len(limiter.waiting) for limiter in self._limiters.values())

    def request(self, step: Claimant, granted: Callable[[], None]) -> Permit:
        """For a step that a limit `covers`. `granted` is called later, once the store has its permit."""
        limiter = self._limiter(step)
        limiter.request(permit := Permit(limiter, step, granted))
        return permit

    def adopt(self, step: Claimant) -> Permit | None:
        """Take over the permit of a step that an earlier coordinator started."""
        if not self.covers(step) or (limiter := self._limiter(step)).limit.concurrency is None:
            return None
        limiter.adopt(permit := Permit(limiter, step, lambda: None))
        return permit

    async def serve(self) -> None:
        tasks: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            if len(self._storage.keyring.held) > 1:
                group.create_task(self._free_orphans())
            while await self._activated.wait():
                self._activated.clear()
                for name, limiter in self._limiters.items():
                    if limiter.due.is_set() and (name not in tasks or tasks[name].done()):
                        tasks[name] = group.create_task(limiter.serve())
                        tasks[name].add_done_callback(lambda _: self._activated.set())

    async def _free_orphans(self) -> None:
        while True:
            await asyncio.sleep(INSPECT_FOR_OTHERS_SECONDS)
            for name in list(self.declared):
                await retrying(partial(orphans.free_for_others, self._storage, name, self._lease))

    def _limiter(self, step: Claimant) -> Limiter:
        name = declared.name_of(step.effect) or ""
        if name not in self._limiters:
            limit = self.declared[name]
            self._limiters[name] = Limiter(self._storage, self._lease, name, limit, self._activated.set)
        return self._limiters[name]
