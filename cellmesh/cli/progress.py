"""Following runs on standard error, at a cost and a length that do not grow with their pace."""

import asyncio
import math
import sys
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from itertools import islice
from typing import TYPE_CHECKING

import msgspec

from cellmesh.cell.client.errors import ClientError
from cellmesh.cell.client.replies import Piece
from cellmesh.cell.client.views import Step, StepState
from cellmesh.cli import output, reports
from cellmesh.cli.client import Client
from cellmesh.cli.replies import ReplyPrinter
from cellmesh.coordinator.audit.timeline import Timeline
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import AttemptDetail
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.runs import summaries
from cellmesh.coordinator.runs.storage import Storage, retrying
from cellmesh.journal import entries
from cellmesh.journal.encoding import SALT_SIZE, Malformed
from cellmesh.journal.entries import Body
from cellmesh.journal.records import Kind, Path, path_text
from cellmesh.journal.store.contract import StoreError

if TYPE_CHECKING:
    from rich.status import Status as Spinner

MAX_LINES = 50
"""Each of the steps that went well, failed attempts, waits and replies. Later ones are only counted."""
MAX_ERROR = 300
QUICKEST_SECONDS = 0.1
SLOWEST_SECONDS = 1.0
FIRST_TALLY_SECONDS = 2.0
"""Without a terminal. The pause between tallies doubles."""
LOOK_SHARE = 20
"""Learning what a run waits for replays its journal, so it gets one part in this many of the time."""


class _Failure(msgspec.Struct):
    error: str = ""


class Display:
    """What all the followed runs have done: lines, and under them on a terminal one line that moves."""

    def __init__(self) -> None:
        self.busy: dict[Timeline[Body], None] = {}
        """The timelines of the runs that have a step under way."""
        self._done = self._failed = self._waits = self._tallied = 0
        self._pause = FIRST_TALLY_SECONDS
        self._next_tally = time.monotonic() + self._pause
        self._terminal = sys.stderr.isatty()
        self._spinner: Spinner | None = None
        self._printer, self._replies = ReplyPrinter(sys.stderr, f"  {'reply':<8} ", " " * 11), 0

    def replying(self, piece: Piece) -> None:
        if piece.text and not piece.offset:
            self._replies += 1
            if self._replies == MAX_LINES + 1:
                self._note("  more replies follow: `cellmesh follow` shows them")
        if self._replies <= MAX_LINES or self._printer.has(piece):
            self.hide()
            self._printer.show(piece)

    def ended(self, body: Body) -> None:
        self._done += 1
        if self._done <= MAX_LINES:
            outcome = f": {body.outcome}" if body.outcome not in (None, "ok") else ""
            if substitute := details.read(body, AttemptDetail).substitute:
                outcome += f" ({substitute})"
            self._note(
                f"  {'done' if body.kind is Kind.COMPLETED else 'skipped':<8} {path_text(body.path)}{outcome}"
            )

    def failed(self, body: Body, error: str) -> None:
        self._failed += 1
        if self._failed <= MAX_LINES:
            attempt = f" (attempt {body.attempt})" if body.attempt > 1 else ""
            reason = error if len(error) <= MAX_ERROR else error[:MAX_ERROR] + "..."
            self._note(f"  {'failed':<8} {path_text(body.path)}{attempt}: {reason or body.outcome}")

    def waiting(self, lines: Sequence[str]) -> None:
        self._waits += 1
        if self._waits <= MAX_LINES:
            self._note(f"  {'waiting':<8} {lines[0]}", *(f"{'':<11}{line}" for line in lines[1:]))
        elif self._waits == MAX_LINES + 1:
            self._note("  more steps wait: `cellmesh show` lists them")

    def refresh(self) -> None:
        if self._printer.mid_line:
            return
        if self._terminal:
            self._spin()
        elif self._done > max(self._tallied, MAX_LINES) and time.monotonic() >= self._next_tally:
            self._tallied, self._pause = self._done, 2 * self._pause
            self._next_tally = time.monotonic() + self._pause
            self._note(f"  {self._tally()}")

    def hide(self) -> None:
        """Until the next refresh."""
        spinner, self._spinner = self._spinner, None
        if spinner is not None:
            spinner.stop()

    def close(self) -> None:
        self._terminal = False
        self.hide()
        self._printer.end_line()

    def _note(self, *lines: str) -> None:
        self._printer.end_line()
        output.note(*lines)

    def _tally(self) -> str:
        text = f"{output.count(self._done, 'step')} ended"
        if count := sum(len(timeline.running) for timeline in self.busy):
            names = ", ".join(islice((path_text(path) for each in self.busy for path in each.running), 3))
            text += f", {count:,} under way: {names}{', ...' if count > 3 else ''}"
        return output.printable(text)

    def _spin(self) -> None:
        from rich.console import Console
        from rich.text import Text

        text = Text(self._tally(), no_wrap=True, overflow="crop")
        if self._spinner is None:
            console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
            self._spinner = console.status(text, spinner="line", refresh_per_second=5)
            self._spinner.start()
        self._spinner.update(text)


class Follower:
    def __init__(
        self, storage: Storage, mesh: Client, run: str, display: Display, flags: Sequence[str]
    ) -> None:
        self._storage, self._mesh, self._run, self._display, self._flags = storage, mesh, run, display, flags
        self._next = 0
        self._timeline = Timeline[Body](rows=0)
        self._told: set[tuple[str, Path, int, str]] = set()
        self._saw_wait = self._changed = True
        self._next_look = 0.0
        self._last: float = math.inf
        """The entries after this one wait for the replies that come before them."""
        self._reading = asyncio.Lock()

    async def skip_history(self) -> None:
        if last := await anext(self._storage.segments.backward(self._run), None):
            self._next = entries.decode(last.entries[-1][0]).seq + 1

    async def follow(self) -> str:
        """Until it is cancelled, or the run needs what no live cell has. Then it gives the reason."""
        pause = QUICKEST_SECONDS
        while True:
            await asyncio.sleep(pause)
            moved = await retrying(self.catch_up)
            pause = QUICKEST_SECONDS if moved else min(1.5 * pause, SLOWEST_SECONDS)
            self._display.refresh()
            if time.monotonic() >= self._next_look and (reason := await retrying(self._look)):
                return reason

    async def show_replies(self) -> None:
        """Until the run has ended."""
        self._last = after = self._next - 1
        try:
            async with aclosing(self._mesh.follow(self._run, after=after, replies=True)) as events:
                async for event in events:
                    if event.entry is not None:
                        self._last = event.entry.seq
                    elif event.piece is not None:
                        if not event.piece.offset:
                            await self.catch_up()
                        self._display.replying(event.piece)
        except (ClientError, StoreError):
            pass  # Whoever waits for the run tells of that.
        finally:
            self._last = math.inf

    async def catch_up(self) -> bool:
        async with self._reading:
            before = self._next
            with suppress(Malformed):  # Archived meanwhile, or damaged, which the run's status will tell.
                async for segment in self._storage.segments.forward(self._run, before):
                    if self._next + len(segment.entries) - 1 > self._last:
                        break
                    for data, _ in segment.entries:
                        self._see(entries.decode(data), segment.objects)
                    self._next, self._changed = self._next + len(segment.entries), True
            return self._next != before

    def _see(self, body: Body, objects: dict[bytes, bytes]) -> None:
        display, timeline = self._display, self._timeline
        timeline.see(body)
        if timeline.running:
            display.busy[timeline] = None
        else:
            display.busy.pop(timeline, None)
        if body.kind in (Kind.COMPLETED, Kind.SKIPPED):
            display.ended(body)
        elif body.kind in (Kind.FAILED, Kind.FAULTED):
            salted = objects.get(body.output_hash or b"")
            display.failed(
                body, msgspec.json.decode(salted[SALT_SIZE:], type=_Failure).error if salted else ""
            )
        elif body.kind in (Kind.WAITING, Kind.HELD, Kind.CHILD):
            self._saw_wait = True

    async def _look(self) -> str | None:
        found = await summaries.read(self._storage.store, self._run)
        if found is None or found[0].hold:
            return found and found[0].hold
        idle = found[0].status in (Status.WAITING, Status.HELD, Status.PAUSED)
        if not (self._saw_wait or (idle and self._changed) or found[0].place):
            return None
        began = time.monotonic()
        waits = await reports.waits(self._mesh, await self._mesh.get(self._run))
        self._next_look = time.monotonic() + LOOK_SHARE * (time.monotonic() - began)
        # What a child waits for changes with no entry in this journal.
        self._saw_wait = any(step.state is StepState.CHILD for _, step in waits)
        self._changed = False
        return self._tell(waits, idle)

    def _tell(self, waits: Sequence[tuple[str, Step]], idle: bool) -> str | None:
        steps = {(run, step.path, step.attempt, step.state.value): (run, step) for run, step in waits}
        for key, (run, step) in steps.items():
            if step.state is StepState.UNPLACED and idle:
                return f"{step.node}: {step.why}"
            if key not in self._told and step.state is not StepState.CHILD:
                self._display.waiting(reports.describe(run, step, self._flags))
        self._told = set(steps)
        return None
