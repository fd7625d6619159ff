"""The operations on schedules."""

from datetime import datetime
from enum import StrEnum
from types import NoneType
from typing import Annotated

from msgspec import Meta, Struct

from cellmesh.cell.client.operations import Operation
from cellmesh.cell.client.requests import CallerName, Request, Tag
from cellmesh.cell.client.views import Scope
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


class SaveSchedule(Request, frozen=True, kw_only=True):
    """Add a schedule, or replace the one of this name."""

    name: CallerName
    workflow: Annotated[Tag, Meta(description="Published. Each run uses the version of its day.")]
    cron: Annotated[Tag, Meta(description="Five fields, or six with the seconds first.")]
    timezone: Tag = "UTC"
    input: Annotated[Json, Meta(description="A template that sees `due`.")] = None
    overlap: Overlap = Overlap.SKIP
    catch_up: CatchUp = CatchUp.LAST


class ListSchedules(Request, frozen=True, kw_only=True):
    """List the tenant's schedules."""


class RemoveSchedule(Request, frozen=True, kw_only=True):
    """Remove a schedule. The runs that it has started go on."""

    name: CallerName


class Firing(Struct, frozen=True):
    """What came of a due time: a `run`, or the reason why it was `skipped`."""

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


_ALL = "/v1/schedules"

SCHEDULES = Operation("schedules", Scope.ADMIN, "GET", _ALL, ListSchedules, list[Schedule])
SAVE_SCHEDULE = Operation("save_schedule", Scope.ADMIN, "POST", _ALL, SaveSchedule, Schedule)
REMOVE_SCHEDULE = Operation("remove_schedule", Scope.ADMIN, "DELETE", _ALL, RemoveSchedule, NoneType)
