"""A tenant's schedules: how they are stored, and the operations that manage them."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from cellmesh.cell.client import schedules as wire
from cellmesh.cell.client.errors import Conflict, Invalid, NotFound, TooLarge
from cellmesh.cell.client.schedules import Schedule
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.definitions import level_of
from cellmesh.cell.service.runs import arguments
from cellmesh.cell.service.runs.driving import checked_input
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.expr import ExpressionError, Template, Timestamp
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json, encode
from cellmesh.journal.admin import Act
from cellmesh.journal.encryption import Keyring, Locked
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, Store, StoreError, Write, scan

MAX_SCHEDULES = 1000
"""Of one tenant."""
MAX_INPUT_BYTES = 32 * 1024
MAX_REASON = 1000
AGENDA = "agenda/"
"""The next due time of every schedule, in order. The value is the schedule's key."""
SKIPPED_TO = "agenda-skipped-to"
"""When the store was last restored. It is kept apart, since its writer may not be cleared for a schedule."""


class Stored(Struct, frozen=True):
    """In an envelope at `level`."""

    format: Literal[1]
    tenant: str
    schedule: Schedule
    level: str | None = None
    """That of the workflow's input when the schedule was saved."""
    created: int = 0


def seconds(moment: datetime) -> int:
    return int(moment.timestamp())


def moment(due: int) -> datetime:
    return datetime.fromtimestamp(due, UTC)


async def read(storage: Storage, key: str) -> tuple[Stored | None, Modified]:
    """With the condition that nobody has changed it since. Raises `Locked`."""
    item = await storage.store.get(key)
    return _decode(storage.keyring, item) if item else None, Modified(key, item.modified if item else 0)


def writes(keyring: Keyring, key: str, old: Stored | None, new: Stored | None) -> list[Write]:
    changes: list[Write] = [
        Delete(key) if new is None else Put(key, keyring.encrypt(new.level, key, msgspec.json.encode(new)))
    ]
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
    await store.commit([Put(SKIPPED_TO, b"%d" % now)])


@handles
async def schedules(call: Call, request: wire.ListSchedules) -> list[Schedule]:
    """Without those that this process is not cleared for."""
    found = []
    async for item in scan(call.storage.store, _prefix(call.tenant)):
        with suppress(Locked):
            found.append(_decode(call.storage.keyring, item).schedule)
    return found


@handles
async def save(call: Call, request: wire.SaveSchedule) -> Schedule:
    from cellmesh.cell.service.schedules.cron import Cron

    cron, now = Cron(request.cron, request.timezone), call.now() // 1000
    if (due := cron.after(now)) is None:
        raise Invalid(f"cron {request.cron!r} is never due: check its day and month", "cron")
    if (size := len(encode(request.input))) > MAX_INPUT_BYTES:
        raise TooLarge(f"the input is {size:,} bytes, past the limit of {MAX_INPUT_BYTES:,}", "input")
    workflow = await call.definitions.named(request.workflow)
    await arguments.check(call, workflow, input_at(request.input, due, workflow))
    store, keyring, key = call.storage.store, call.storage.keyring, _prefix(call.tenant) + request.name
    while True:
        old, unchanged = await read(call.storage, key)
        schedule = Schedule(**asdict(request), next=moment(due))
        if old is None:
            await _check_room(store, call.tenant)
        else:
            was = old.schedule
            schedule = replace(schedule, next=was.next, last=was.last, paused=was.paused)
            if (was.cron, was.timezone) != (request.cron, request.timezone):
                schedule = _from_now(schedule, now)
        new = Stored(
            1, call.tenant, schedule, level_of(keyring, workflow), old.created if old else now * 1000
        )
        # Its input is users' data, of which a record may keep nothing.
        detail = {name: value for name, value in asdict(request).items() if name not in ("name", "input")}
        detail["input_changed"] = old is not None and old.schedule.input != request.input
        record = call.record(Act.SAVE_SCHEDULE, request.name, detail, level=new.level)
        if await store.commit([*writes(keyring, key, old, new), *record], [unchanged]):
            return schedule


@handles
async def remove(call: Call, request: wire.RemoveSchedule) -> None:
    while True:
        old, unchanged = await named(call, request.name)
        record = call.record(Act.REMOVE_SCHEDULE, request.name, level=old.level)
        if await call.storage.store.commit(
            [*writes(call.storage.keyring, unchanged.key, old, None), *record], [unchanged]
        ):
            return


@handles
async def pause(call: Call, request: wire.PauseSchedule) -> Schedule:
    return await _switch(call, request.name, paused=True)


@handles
async def resume(call: Call, request: wire.ResumeSchedule) -> Schedule:
    return await _switch(call, request.name, paused=False)


async def named(call: Call, name: str) -> tuple[Stored, Modified]:
    stored, unchanged = await read(call.storage, _prefix(call.tenant) + name)
    if stored is None:
        raise NotFound(f"there is no schedule {name!r}: `cellmesh admin schedules list` lists them", "name")
    return stored, unchanged


async def _switch(call: Call, name: str, *, paused: bool) -> Schedule:
    storage = call.storage
    while True:
        old, unchanged = await named(call, name)
        if old.schedule.paused == paused:
            return old.schedule
        new = replace(
            old, schedule=_from_now(replace(old.schedule, paused=paused), storage.clock.now() // 1000)
        )
        record = call.record(Act.PAUSE_SCHEDULE if paused else Act.RESUME_SCHEDULE, name, level=old.level)
        if await storage.store.commit(
            [*writes(storage.keyring, unchanged.key, old, new), *record], [unchanged]
        ):
            return new.schedule


def _from_now(schedule: Schedule, now: int) -> Schedule:
    """The cell that fired last may have a clock that is ahead of this one."""
    from cellmesh.cell.service.schedules.cron import Cron

    after = now if schedule.last is None else max(now, seconds(schedule.last.due))
    due = None if schedule.paused else Cron(schedule.cron, schedule.timezone).after(after)
    return replace(schedule, next=None if due is None else moment(due))


async def _check_room(store: Store, tenant: str) -> None:
    if len([None async for _ in scan(store, _prefix(tenant))]) >= MAX_SCHEDULES:
        raise Conflict(f"the tenant has reached {MAX_SCHEDULES:,} schedules: remove one first", "name")


def _prefix(tenant: str) -> str:
    return f"schedule/{keys.tag(tenant)}/"


def _decode(keyring: Keyring, item: Item) -> Stored:
    try:
        return msgspec.json.decode(keyring.decrypt(item.key, item.value), type=Stored)
    except ValueError as error:
        raise StoreError(f"a schedule is damaged, or from a newer cellmesh: {error}") from None
