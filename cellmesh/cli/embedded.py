"""The cell inside `run` and `resume`, and seeing its runs through."""

import asyncio
import shlex
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import typer

from cellmesh.cell.client.errors import Conflict, Invalid
from cellmesh.cell.client.views import Run
from cellmesh.cell.config import Config
from cellmesh.cell.home.connect import connected, store_address
from cellmesh.cell.runtime.cell import Cell, embedded_identity
from cellmesh.cell.runtime.upkeep import kept_up
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.telemetry.tracing import traced
from cellmesh.cell.worker import members
from cellmesh.cell.worker.skills import Skills
from cellmesh.cli import output, reports
from cellmesh.cli.equipment import Equipment
from cellmesh.cli.errors import Exit
from cellmesh.cli.interrupts import Interrupts
from cellmesh.cli.options import Place
from cellmesh.cli.progress import Display, Follower
from cellmesh.coordinator.runs import clock, summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.machine import EffectKind
from cellmesh.placement.ladder import Candidate

IDLE_SECONDS = 0.1


class Session:
    """Follows runs until each has ended or cannot go on, or a signal comes."""

    def __init__(self, cell: Cell, place: Place, equipment: Equipment, as_json: bool) -> None:
        self.cell, self.mesh = cell, LocalClient(cell.storage, cell)
        self._place, self._equipment, self._as_json = place, equipment, as_json
        self._display = Display()
        self._followers: dict[str, Follower] = {}
        self._unfinished: dict[str, Run] = {}
        self._has_models = False
        self._began = time.monotonic()
        self.interrupts = Interrupts(self._on_exit)
        self.status = 0

    async def cells(self) -> list[Candidate]:
        """This one, then those that it can send steps to."""
        storage = self.cell.storage
        live = await members.live(storage.store, storage.trust)
        return [self.cell.member.candidate(storage.trust), *(cell for member, cell in live if member.url)]

    async def add(self, run: Run, *, new: bool) -> None:
        if run.status.final:
            self._report(run, " earlier")
            return
        self._unfinished[run.id] = run
        follower = Follower(self.cell.storage, self.mesh, run.id, self._display, self._place.flags())
        self._followers[run.id] = follower
        if not new:
            await follower.skip_history()
        output.note(f"run {run.id} {'started' if new else 'resumed'}: {run.workflow}")

    def give_up(self, run: Run, reason: str) -> None:
        output.note(f"cellmesh: run {run.id} cannot go on: {reason}")
        if self._as_json:
            output.emit(reports.summary(run) | {"error": reason})
        self.status = Exit.WRONG

    async def finish(self) -> None:
        offers = (offer for cell in await self.cells() for offer in cell.offers)
        self._has_models = any(offer.startswith(f"{EffectKind.MODEL}:") for offer in offers)
        work = [asyncio.create_task(self._see_through(run)) for run in self._followers]
        everything = asyncio.gather(*work)
        signalled = asyncio.create_task(self.interrupts.received.wait())
        try:
            either: list[asyncio.Future[Any]] = [everything, signalled]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if everything.done():
                everything.result()
        finally:
            for task in (signalled, *work):
                task.cancel()
            await asyncio.gather(everything, *work, return_exceptions=True)
            self._display.close()
        if self.cell.storage.has_moved_clock:  # Nothing could go on from the time that it has reached.
            while self._unfinished:
                run = await self.mesh.cancel(self._unfinished.popitem()[0])
                output.note(f"run {run.id} was a test, so it is cancelled")

    async def _see_through(self, run: str) -> None:
        follower = self._followers[run]
        ending, following = asyncio.create_task(self.mesh.wait(run)), asyncio.create_task(follower.follow())
        obstacles = [following]
        replies = [asyncio.create_task(follower.show_replies())] if self._has_models else []
        if isinstance(moved := self.cell.storage.clock, clock.MovedClock):
            obstacles.append(asyncio.create_task(self._skip_time(moved, run)))
        try:
            await asyncio.wait([ending, *obstacles], return_when=asyncio.FIRST_COMPLETED)
            if ending.done() and not ending.exception():
                await asyncio.gather(*replies)
        finally:
            for task in (ending, *obstacles, *replies):
                task.cancel()
        if ending.done():
            await follower.catch_up()
            self._report(ending.result(), f" in {time.monotonic() - self._began:.2f} s")
        else:
            reason = next(task for task in obstacles if task.done()).result()
            await follower.catch_up()
            self.give_up(await self.mesh.get(run), reason)
            if self.cell.storage.has_moved_clock:
                return
        del self._unfinished[run]

    async def _skip_time(self, moved: clock.MovedClock, run: str) -> str:
        """Until it is cancelled, or the clock can go no further. Then it gives the reason."""
        from cellmesh.cell.runtime.timekeeper import Timekeeper

        async def ended() -> bool:
            found = await summaries.read(self.cell.storage.store, run)
            return found is None or found[0].status.final

        timekeeper = Timekeeper(self.cell, moved)
        try:
            while True:
                await timekeeper.skip_until(ended)
                await asyncio.sleep(IDLE_SECONDS)  # An answer may come from another terminal.
        except Invalid as limit:
            return str(limit)

    def _report(self, run: Run, remark: str) -> None:
        # The moving line must not be drawn over the output.
        self._display.hide()
        reports.result(run, self._as_json, remark)
        if reports.is_bad(run):
            self.status = max(self.status, Exit.BAD)

    def _on_exit(self) -> None:
        self._display.close()
        if runs := list(self._unfinished.values()):
            words = [*(run.id for run in runs), *self._equipment.flags(), *self._place.flags()]
            command = shlex.join(["cellmesh", "resume", *words])
            output.note("", "Interrupted. Completed steps are kept. To go on:", f"  {command}")
            for run in runs if self._as_json else ():
                output.emit(reports.summary(run) | {"resume": command})


@asynccontextmanager
async def session(
    place: Place,
    equipment: Equipment,
    settings: Config,
    skills: Skills,
    as_json: bool,
    *,
    skip_time: bool = False,
) -> AsyncIterator[Session]:
    """On the way out it sees through the runs that were added, and exits with the worst status."""
    home = place.home
    identity = embedded_identity(home, settings)
    async with connected(home, settings) as storage, traced(storage, identity.name):
        if skip_time:
            await _require_alone(storage, store_address(home, settings))
            storage.clock, storage.unmocked = clock.MovedClock(clock.now()), (EffectKind.SKILL,)
        async with (
            Cell(home, settings, storage, identity, skills, adopt=False).running() as cell,
            nullcontext() if skip_time else kept_up(cell, home, lambda: not opened.interrupts.status),
        ):
            opened = Session(cell, place, equipment, as_json)
            yield opened
            await opened.finish()
    if opened.interrupts.status:
        opened.interrupts.report_exit()
    if status := opened.interrupts.status or opened.status:
        raise typer.Exit(status)


async def _require_alone(storage: Storage, store: str) -> None:
    """Other cells would take the run's steps and children, and go by the real time."""
    if "://" in store or await members.live(storage.store, storage.trust):
        raise Conflict(
            "--skip-time needs a mesh to itself, and other cells use this one: "
            "give --home a new folder, and no store"
        )
