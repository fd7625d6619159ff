"""The operations on schedules."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from cellmesh.cell.client.operations import OrText, Request, operation
from cellmesh.cell.client.requests import CallerName, Moment, Tag
from cellmesh.cell.client.views import Run, Scope
from cellmesh.dsl.values import Json


class Overlap(StrEnum):
    """What a due time does while an earlier run of its schedule has not ended."""

    SKIP = "skip"
    QUEUE = "queue"
    ALLOW = "allow"


class CatchUp(StrEnum):
    """Which due times still start a run, of those that passed while no cell was up."""

    NONE = "none"
    LAST = "last"
    ALL = "all"


class Firing(Struct, frozen=True):
    """What came of a due time: a `run`, or why it was `skipped`. One that had a run before has both."""

    due: datetime
    run: str | None = None
    skipped: str | None = None


class Schedule(Struct, frozen=True, kw_only=True):
    """A workflow that the mesh starts by the clock."""

    name: str
    workflow: str
    cron: str
    timezone: str
    input: Json
    overlap: Overlap
    catch_up: CatchUp
    next: datetime | None
    last: Firing | None = None
    paused: bool = False


class Backfilled(Struct, frozen=True):
    """What came of some due times, oldest first. Unless `rest` is null, go on with it as `since`."""

    firings: list[Firing]
    rest: datetime | None


@operation("save_schedule", Scope.ADMIN, "POST /v1/schedules")
class SaveSchedule(Request[Schedule], frozen=True):
    """Add or replace the schedule `name`, and get it. Raises `NotFound` if `workflow` is not published.

    It is due by `cron` in a `timezone`, and `input` is a template that sees `due`. `overlap` and `catch_up`
    say what becomes of a due time while an earlier run goes on, or while no cell is up.
    """

    name: CallerName
    workflow: Annotated[Tag, Meta(description="Published. Each run uses the version of its day.")]
    cron: Annotated[Tag, Meta(description="Five fields, or six with the seconds first.")]
    timezone: Tag = "UTC"
    input: Annotated[Json, Meta(description="A template that sees `due`.")] = None
    overlap: OrText[Overlap] = Overlap.SKIP
    catch_up: OrText[CatchUp] = CatchUp.LAST


@operation("schedules", Scope.ADMIN, "GET /v1/schedules")
class ListSchedules(Request[list[Schedule]], frozen=True):
    """List the tenant's schedules."""


@operation("remove_schedule", Scope.ADMIN, "DELETE /v1/schedules")
class RemoveSchedule(Request[None], frozen=True):
    """Remove the schedule `name`. The runs that it has started go on. Raises `NotFound`."""

    name: CallerName


@operation("pause_schedule", Scope.ADMIN, "POST /v1/schedules/{name}/pause")
class PauseSchedule(Request[Schedule], frozen=True):
    """Let the schedule `name` start no runs until it is resumed, and get it. Raises `NotFound`."""

    name: CallerName


@operation("resume_schedule", Scope.ADMIN, "POST /v1/schedules/{name}/resume")
class ResumeSchedule(Request[Schedule], frozen=True):
    """Let the schedule `name` go on from its next due time, and get it. Raises `NotFound`."""

    name: CallerName


@operation("trigger_schedule", Scope.ADMIN, "POST /v1/schedules/{name}/trigger")
class TriggerSchedule(Request[Run], frozen=True):
    """Start a run of the schedule `name` that is due now, and get it. The same `key` gives the same run.

    Raises `NotFound`.
    """

    name: CallerName
    key: Tag | None = None


@operation("backfill_schedule", Scope.ADMIN, "POST /v1/schedules/{name}/backfill")
class BackfillSchedule(Request[Backfilled], frozen=True, kw_only=True):
    """Start a run for each time from `since`, and before `until`, that was due and has had no run."""

    name: CallerName
    since: Moment
    until: Annotated[Moment, Meta(description="Default: now.")] | None = None
    dry_run: bool = False
