"""All the runs that one cell drives under one lease, and how it comes by them."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from cellmesh.coordinator.core.origin import Origin, Status
from cellmesh.coordinator.driver.appender import Appender, Fenced
from cellmesh.coordinator.driver.driver import Driver
from cellmesh.coordinator.driver.group_commit import GroupCommit
from cellmesh.coordinator.driver.lockstep import Lockstep
from cellmesh.coordinator.driver.ports import Dispatch
from cellmesh.coordinator.runs import (
    admission,
    data_keys,
    keys,
    mail,
    owners,
    snapshots,
    starts,
    summaries,
)
from cellmesh.coordinator.runs.loading import Damaged, Loaded, load
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.starts import NewRun
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import (
    Created,
    Delete,
    DeletePrefix,
    Modified,
    Put,
    StoreError,
)

MAX_RUNS = 10_000
"""Driven at once by one cell. Further ones wait in the store for this cell or another."""
RANK_SECONDS = 0.25
"""How much later than the cell before it each cell in the ranking tries to claim a run."""
LAST_RANK = 4
LOADS_AT_ONCE = 64
WAKE_EARLY = 2_000
"""Milliseconds before its deadline that a parked run is woken, so that its timer fires on time."""

log = logging.getLogger("cellmesh")


@dataclass(slots=True)
class OwnedRun:
    """A run that this cell drives, or is about to claim."""

    task: asyncio.Task[None] = field(init=False)
    driver: Driver | None = None
    again: bool = False
    """Something happened that a claim under way may have missed."""


class Coordinator:
    def __init__(
        self, storage: Storage, session: CellSession, dispatch: Dispatch, lockstep: Lockstep
    ) -> None:
        self.storage, self.session, self._dispatch = storage, session, dispatch
        self.owned_runs: dict[str, OwnedRun] = {}
        self.overflowed = False
        """A run was passed over for lack of room."""
        self._loads = asyncio.Semaphore(LOADS_AT_ONCE)
        self._lockstep = lockstep
        self._leaving = False
        self.sign_anew()

    def sign_anew(self) -> None:
        """With the session's identity. A run's signer changes only at a takeover, so each is handed over."""
        group = GroupCommit(self.storage, self.session, self._lockstep)
        self._appender = partial(Appender, self.storage, self.session, group)
        for owned_run in self.owned_runs.values():
            if owned_run.driver is not None:
                owned_run.driver.leave()

    async def begin(self, new: NewRun) -> bool:
        """Make a run, and drive it if this cell may. False if it exists already."""
        run = new.summary.id
        by_mail = new.substitutes or new.summary.place
        if by_mail or run in self.owned_runs or not self._has_room() or not self.session.fits(new.summary):
            return await starts.submit(self.storage, new)
        appender = self._appender(run, new.key, 0, None)
        made: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        appender.unless, appender.made = new.unless, lambda: _settle(made, True)
        owned_run = self.owned_runs[run] = OwnedRun(
            driver=self._driver(new.summary, Loaded.new(run, new.plan, new.start), appender)
        )
        owned_run.task = asyncio.create_task(self._make(new, owned_run))
        owned_run.task.add_done_callback(lambda _: _settle(made, False))
        # Short of success, the plain way tells a taken key from a lost lease or a full store.
        return await made or await starts.submit(self.storage, new)

    def consider(self, run: str) -> None:
        """Look at a run that may have mail, be due, or have lost its owner."""
        if (owned_run := self.owned_runs.get(run)) is not None:
            owned_run.again = True
            if owned_run.driver is not None:
                owned_run.driver.notify_mail()
        elif self._has_room():
            owned_run = self.owned_runs[run] = OwnedRun()
            owned_run.task = asyncio.create_task(self._adopt(run, owned_run))
        else:
            self.overflowed = True

    async def hand_over(self) -> None:
        """Give every run up in good order, so that peers need not wait for the lease to end."""
        self._leaving = True
        while self.owned_runs:
            for owned_run in self.owned_runs.values():
                if owned_run.driver is not None:
                    owned_run.driver.leave()
            await asyncio.wait([owned_run.task for owned_run in self.owned_runs.values()])

    def drop(self) -> Awaitable[object]:
        """Forget every run at once, as a cell must when its lease may have ended."""
        self._leaving = True
        tasks = [owned_run.task for owned_run in self.owned_runs.values()]
        for task in tasks:
            task.cancel()
        return asyncio.gather(*tasks, return_exceptions=True)

    def _has_room(self) -> bool:
        return not self._leaving and len(self.owned_runs) < MAX_RUNS

    def _driver(self, summary: Summary, loaded: Loaded, appender: Appender) -> Driver:
        if self.storage.has_moved_clock and not loaded.run.origin.moved_clock:
            raise Damaged("it is a real run, and the cell that took it has a test's clock: resume it")
        if self.storage.observer is not None:
            appender.observer = self.storage.observer(summary)
        driver = Driver(
            self.storage,
            self.session,
            self._dispatch,
            self._lockstep,
            self.begin,
            summary=summary,
            loaded=loaded,
            appender=appender,
        )
        if self._leaving:
            driver.leave()
        return driver

    async def _make(self, new: NewRun, owned_run: OwnedRun) -> None:
        try:
            if (driver := owned_run.driver) is not None:
                driver.begin(new.writes)
                await driver.drive()
        except Exception as error:
            if owned_run.driver is not None and owned_run.driver.appender.fence:
                await self._lose(new.summary.id, owned_run.driver.appender.fence, error)
        finally:
            self._release(new.summary.id, owned_run)

    async def _adopt(self, run: str, owned_run: OwnedRun) -> None:
        fence = 0
        try:
            if claimed := await retrying(lambda: self._claim(run, owned_run)):
                summary, fence = claimed

                async def restore() -> Driver:
                    async with self._loads:  # For one try: a run that waits for a blob holds up no other.
                        return await self._restore(summary, fence)

                owned_run.driver = await retrying(restore)
                owned_run.driver.notify_mail()
                await owned_run.driver.drive()
        except Exception as error:
            await self._lose(run, fence, error)
        finally:
            self._release(run, owned_run)

    def _release(self, run: str, owned_run: OwnedRun) -> None:
        del self.owned_runs[run]
        if owned_run.again and not self._leaving:
            self.consider(run)

    async def _claim(self, run: str, owned_run: OwnedRun) -> tuple[Summary, int] | None:
        store, owned, waited = self.storage.store, owners.ownership(run, self.session), False
        while not self._leaving and self.session.holds():
            owned_run.again = False
            if (owner := await store.get(keys.owner(run))) is not None:
                if not await owners.is_member(store, owner.value.decode()):
                    # Not overwritten: the next fence is the revision that creates the key anew.
                    await owners.delete(store, [owner])
                    continue
                mine = owner.value == owned.value  # An earlier try landed after all.
                found = await summaries.read(store, run) if mine else None
                return found and (found[0], owner.created)
            found = await summaries.read(store, run)
            if found is None or found[0].status.final:
                unchanged = Modified(keys.summary(run), found[1] if found else 0)
                await store.commit([DeletePrefix(keys.mailbox(run)), Delete(keys.live(run))], [unchanged])
                return None
            summary, revision = found
            if summary.place is not None and self.storage.keyring.holds(summary.level):
                await admission.release_if_cancelled(self.storage, run)
            rank = None if summary.hold or summary.place else self.session.rank(summary)
            if rank is None:
                return None
            if rank and not waited:
                waited = True
                await asyncio.sleep(RANK_SECONDS * min(rank, LAST_RANK))
                continue
            if not await self._wants_a_coordinator(summary):
                return None
            awake = replace(summary, due=None)
            writes = [owned, Put(keys.live(run), b""), *summaries.writes(summary, awake)]
            unchanged = Modified(keys.summary(run), revision)
            if fence := await store.commit(
                writes, [Created(owned.key, 0), unchanged, owners.lease_holds(self.session)]
            ):
                return awake, fence
            if not await owners.is_member(store, self.session.lease):
                return None
        return None

    async def _wants_a_coordinator(self, summary: Summary) -> bool:
        store = self.storage.store
        if summary.due is not None and summary.due <= self.storage.clock.now() + WAKE_EARLY:
            return True
        if await store.get(keys.live(summary.id)) is not None:
            return True
        return bool((await store.range(keys.mailbox(summary.id), limit=1)).items)

    async def _restore(self, summary: Summary, fence: int) -> Driver:
        storage, run = self.storage, summary.id
        if (loaded := await load(storage, run, await snapshots.read(storage, run))) is not None:
            key = await storage.run_key(run)  # First, since `sign_anew` may replace `_appender` meanwhile.
            appender = self._appender(run, key, fence, loaded.head)
            driver = self._driver(summary, loaded, appender)
            if appender.observer is not None:
                identity = self.session.identity
                await appender.observer.resumed(fence, loaded.snapshot.observed if loaded.snapshot else b"")
                if self._leaving or self.session.identity is not identity:
                    driver.leave()
            return driver
        mail_items, _ = await mail.read(storage, run)
        if (start := mail.first_entry(mail_items, summary, storage.clock.now())) is None:
            raise Damaged("it has no journal, and no start waits in its mailbox")
        mail_item = next(each for each in mail_items if each.record and each.record.kind is Kind.START)
        plan = storage.plans.of(Origin.of(start), start)
        labels = await data_keys.labels(storage.store, storage.keyring, summary)
        key, stored_key = data_keys.make(
            storage.keyring, replace(summary, need=plan.needs.coordinator), labels
        )
        driver = self._driver(summary, Loaded.new(run, plan, start), self._appender(run, key, fence, None))
        driver.begin([Delete(mail_item.key), stored_key])
        return driver

    async def _lose(self, run: str, fence: int, error: Exception) -> None:
        """A run that cannot go on is held alone, and the others are not disturbed."""
        if isinstance(error, Fenced):
            return
        store = self.storage.store
        if fence:  # What was read after the run had a new owner says nothing about it.
            owner = await retrying(lambda: owners.current(store, run))
            if owner is None or owner.created != fence:
                return
        if isinstance(error, Damaged | Malformed | StoreError):
            reason = str(error)
        else:  # Its message may hold a payload, so only its place is told.
            place = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"a fault in cellmesh: {type(error).__name__} in {place.name}, line {place.lineno}"
        log.error("run %s is held: %s", run, reason)
        if fence and (found := await retrying(lambda: summaries.read(store, run))):
            held = replace(found[0], status=Status.HELD, hold=reason)
            writes = [*summaries.writes(found[0], held), Delete(keys.owner(run)), Delete(keys.live(run))]
            ours = Created(keys.owner(run), fence), owners.lease_holds(self.session)
            await retrying(lambda: store.commit(writes, ours))


def _settle(made: asyncio.Future[bool], value: bool) -> None:
    if not made.done():
        made.set_result(value)
