"""The operations that act on many runs."""

from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from cellmesh.cell.client.operations import Many, OrText, Request, operation
from cellmesh.cell.client.requests import MAX_PAGE, Cursor, Filtered, NodeName, RunId, Tag
from cellmesh.cell.client.views import Scope
from cellmesh.dsl.values import Json

MAX_BATCH = 50


class Verb(StrEnum):
    """The operations on one run that can be done in bulk."""

    CANCEL = "cancel"
    PAUSE = "pause"
    RESUME = "resume"
    RERUN = "rerun"
    MIGRATE = "migrate"
    RESOLVE = "resolve"
    SIGNAL = "signal"


class Outcome(Struct, frozen=True):
    """What came of an operation for one `run`.

    It was `done`, and gave `answers`; or it was refused with an `error`; or the run had no need of it.
    In a dry run, `done` marks a run that the job has seen to already.
    """

    run: str
    done: bool = False
    answers: tuple[Json, ...] = ()
    error: str | None = None
    field: str | None = None
    """The argument that the error is about."""
    needs: tuple[str, ...] = ()
    """In a dry run, a name for each thing that would be done to the run, such as each incident."""


class Batch(Struct, frozen=True):
    """Only a null `cursor` means that there are no more runs."""

    outcomes: list[Outcome]
    cursor: str | None = None


@operation("bulk", Scope.READ, "POST /v1/bulk")
class Bulk(Filtered[Batch], frozen=True, kw_only=True):
    """Do the operation `verb`, with its scope, to the next 50 runs that pass the filters and need it.

    Until a call ends the job, a repeat does nothing twice. The call that gives no `cursor` ends it, unless
    it says `keep_open`.
    """

    verb: OrText[Verb]
    arguments: Annotated[Json, Meta(description="The operation's own fields, without `run`.")] = None
    dry_run: Annotated[bool, Meta(description=f"Only list the runs, up to {MAX_PAGE:,} at a time.")] = False
    runs: Annotated[Many[RunId], Meta(max_length=MAX_BATCH, description="Only these.")] | None = None
    counted: Annotated[
        dict[RunId, Many[str]] | None,
        Meta(description="By run, its `needs` from a dry run. What it has come to need since is left alone."),
    ] = None
    keep_open: bool = False
    cursor: Cursor | None = None


@operation("signal_all", Scope.DRIVE, "POST /v1/signals")
class SignalAll(Request[list[Outcome]], frozen=True, kw_only=True):
    """Signal each live run with this `correlation` that waits for a signal, and get what came of each.

    `message`, `node`, `outcome` and `context` are as in `signal`. A repeat with the same `id` reaches no run
    twice. Raises `NotFound` if no such run is live, or `Conflict` if none takes the signal.
    """

    correlation: Tag
    message: Json = None
    node: NodeName | None = None
    outcome: Tag | None = None
    context: Json = None
    id: Tag | None = None


class Selection(Struct, frozen=True):
    """The ids of the `runs` that need an operation, newest first.

    `earlier` are those that are left alone because the same job saw to them before it was interrupted.
    `needs` has what was counted in each run, such as its incidents.
    """

    request: Bulk
    runs: list[str]
    earlier: list[str]
    needs: dict[str, tuple[str, ...]] = {}


Caller = Callable[[Bulk], Awaitable[Batch]]


async def select(call: Caller, request: Bulk) -> Selection:
    found, cursor = Selection(request, [], []), None
    while True:
        batch = await call(replace(request, dry_run=True, cursor=cursor))
        for each in batch.outcomes:
            (found.earlier if each.done else found.runs).append(each.run)
            found.needs[each.run] = each.needs
        if (cursor := batch.cursor) is None:
            return found


async def apply(
    call: Caller, selection: Selection, progress: Callable[[Outcome], object] | None
) -> list[Outcome]:
    request, runs = selection.request, selection.runs
    outcomes: list[Outcome] = []
    for first in range(0, len(runs), MAX_BATCH):
        part = runs[first : first + MAX_BATCH]
        counted = {run: selection.needs[run] for run in part if run in selection.needs}
        batch = await call(replace(request, runs=part, counted=counted, keep_open=True))
        outcomes += batch.outcomes
        if progress is not None:
            for outcome in batch.outcomes:
                progress(outcome)
    await call(replace(request, runs=()))  # Only now, since the answer to any earlier call may be lost.
    return outcomes
