"""A tenant's schedules: how they are stored, and the operations that manage them."""

from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from cellmesh.cell.client import schedules as wire
from cellmesh.cell.client.errors import Conflict, Invalid, NotFound, TooLarge
from cellmesh.cell.client.schedules import Schedule
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.runs import arguments
from cellmesh.cell.service.runs.driving import checked_input
from cellmesh.coordinator.runs import clock, keys
from cellmesh.dsl.expr import ExpressionError, Template, Timestamp
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json, encode
from cellmesh.journal.store.contract import Delete, Modified, Put, Store, StoreError, Write, scan

MAX_SCHEDULES = 1000
"""Of one tenant."""
MAX_INPUT_BYTES = 32 * 1024
AGENDA = "agenda/"
"""The next due time of every schedule, in order. The value is the schedule's key."""


class Stored(Struct, frozen=True):
    format: Literal[1]
    tenant: str
    schedule: Schedule


def seconds(moment: datetime) -> int:
    return int(moment.timestamp())


def moment(due: int) -> datetime:
    return datetime.fromtimestamp(due, UTC)


async def read(store: Store, key: str) -> tuple[Stored | None, Modified]:
    """With the condition that nobody has changed it since."""
    item = await store.get(key)
    return _decode(item.value) if item else None, Modified(key, item.modified if item else 0)


def writes(key: str, old: Stored | None, new: Stored | None) -> list[Write]:
    changes: list[Write] = [Delete(key) if new is None else Put(key, msgspec.json.encode(new))]
    before, after = old.schedule.next if old else None, new.schedule.next if new else None
    if before != after:
        if before is not None:
            changes.append(Delete(f"{AGENDA}{seconds(before):012d}/{key}"))
        if after is not None:
            changes.append(Put(f"{AGENDA}{seconds(after):012d}/{key}", key.encode()))
    return changes


def input_at(template: Json, due: int, workflow: Workflow) -> Json:
    """Raises `Invalid`."""
    try:
        given = Template(template).render({"due": Timestamp.from_millis(due * 1000)})
    except ExpressionError as error:
        raise Invalid(f"input: {error}", "input") from None
    return checked_input(workflow, given)


async def skip_to(store: Store, now: int) -> None:
    """After a restore. The times since the backup may have had their runs, so none is caught up on."""
    from cellmesh.cell.service.schedules.cron import Cron

    for key in [item.value.decode() async for item in scan(store, AGENDA)]:
        old, unchanged = await read(store, key)
        if old is not None and old.schedule.next is not None and seconds(old.schedule.next) <= now:
            due = Cron(old.schedule.cron, old.schedule.timezone).after(now)
            last = wire.Firing(old.schedule.next, skipped="the store was restored from a backup")
            moved = replace(old.schedule, next=None if due is None else moment(due), last=last)
            await store.commit(writes(key, old, replace(old, schedule=moved)), [unchanged])


@handles
async def schedules(call: Call, request: wire.ListSchedules) -> list[Schedule]:
    return [_decode(item.value).schedule async for item in scan(call.storage.store, _prefix(call.tenant))]


@handles
async def save(call: Call, request: wire.SaveSchedule) -> Schedule:
    from cellmesh.cell.service.schedules.cron import Cron

    cron, now = Cron(request.cron, request.timezone), clock.now() // 1000
    if (due := cron.after(now)) is None:
        raise Invalid(f"cron {request.cron!r} is never due: check its day and month", "cron")
    if (size := len(encode(request.input))) > MAX_INPUT_BYTES:
        raise TooLarge(f"the input is {size:,} bytes, past the limit of {MAX_INPUT_BYTES:,}", "input")
    workflow = await call.definitions.named(request.workflow)
    await arguments.check(call, workflow, input_at(request.input, due, workflow))
    store, key = call.storage.store, _prefix(call.tenant) + request.name
    while True:
        old, unchanged = await read(store, key)
        upcoming, last = (old.schedule.next, old.schedule.last) if old else (moment(due), None)
        if old is None:
            await _check_room(store, call.tenant)
        elif (old.schedule.cron, old.schedule.timezone) != (request.cron, request.timezone):
            # The cell that fired last may have a clock that is ahead of this one.
            later = cron.after(now if last is None else max(now, seconds(last.due)))
            upcoming = None if later is None else moment(later)
        schedule = Schedule(**asdict(request), next=upcoming, last=last)
        if await store.commit(writes(key, old, Stored(1, call.tenant, schedule)), [unchanged]):
            return schedule


@handles
async def remove(call: Call, request: wire.RemoveSchedule) -> None:
    store, key = call.storage.store, _prefix(call.tenant) + request.name
    while True:
        old, unchanged = await read(store, key)
        if old is None:
            raise NotFound(
                f"there is no schedule {request.name!r}: `cellmesh admin schedules list` lists them", "name"
            )
        if await store.commit(writes(key, old, None), [unchanged]):
            return


async def _check_room(store: Store, tenant: str) -> None:
    if len([None async for _ in scan(store, _prefix(tenant))]) >= MAX_SCHEDULES:
        raise Conflict(f"the tenant has reached {MAX_SCHEDULES:,} schedules: remove one first", "name")


def _prefix(tenant: str) -> str:
    return f"schedule/{keys.tag(tenant)}/"


def _decode(data: bytes) -> Stored:
    try:
        return msgspec.json.decode(data, type=Stored)
    except ValueError as error:
        raise StoreError(f"a schedule is damaged, or from a newer cellmesh: {error}") from None
