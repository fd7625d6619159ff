"""A tenant's schedules: how they are stored, and the operations that manage them."""

import os
from datetime import UTC, datetime
from functools import partial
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
from cellmesh.cell.service.runs.requirements import checked_input
from cellmesh.coordinator.ledger import changes
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.expr import ExpressionError, Template, Timestamp
from cellmesh.dsl.expr.time import SECOND
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.scope import unevaluated
from cellmesh.dsl.values import Json, encode
from cellmesh.journal.admin import Act
from cellmesh.journal.encoding import SALT_SIZE, digest
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.store.contract import Delete, Item, Modified, Put, Store, StoreError, Write, scan

MAX_SCHEDULES = 1000
"""Of one tenant."""
MAX_INPUT_BYTES = 32 * 1024
MAX_REASON = 1000
SCHEDULES = "schedule/"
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
    salt: bytes = msgspec.field(default_factory=lambda: os.urandom(SALT_SIZE))
    """So that the hash in its admin records confirms no guess at its input."""

    @property
    def content(self) -> bytes:
        """All but what changes when it is due."""
        return msgspec.json.encode(replace(self, schedule=replace(self.schedule, next=None, last=None)))


def seconds(moment: datetime) -> int:
    return int(moment.timestamp())


def moment(due: int) -> datetime:
    return datetime.fromtimestamp(due, UTC)


async def read(storage: Storage, key: str) -> tuple[Stored | None, Modified]:
    """With the condition that nobody has changed it since. Raises `Locked` or `Unrecorded`."""
    item = await storage.store.get(key)
    found = await changes.checked(storage, item, partial(_opened, storage.keyring))
    return found.value if found else None, Modified(key, item.modified if item else 0)


def writes(keyring: Keyring, key: str, old: Stored | None, new: Stored | None) -> list[Write]:
    made: list[Write] = [
        Delete(key) if new is None else Put(key, keyring.encrypt(new.level, key, msgspec.json.encode(new)))
    ]
    before, after = old.schedule.next if old else None, new.schedule.next if new else None
    if before != after:
        if before is not None:
            made.append(Delete(f"{AGENDA}{seconds(before):012d}/{key}"))
        if after is not None:
            made.append(Put(f"{AGENDA}{seconds(after):012d}/{key}", key.encode()))
    return made


def replacing(keyring: Keyring, key: str, old: bytes | None, new: bytes | None) -> list[Write]:
    """As `writes`, from the values as they are stored."""
    before, after = (None if value is None else _decoded(keyring, key, value) for value in (old, new))
    return writes(keyring, key, before, after)


def input_at(template: Json, due: int, zone: str, workflow: Workflow) -> Json:
    """Raises `Invalid`."""
    try:
        given = Template(template).render({"due": Timestamp(due * SECOND, zone)})
    except ExpressionError as error:
        raise Invalid(f"input: {error}", "input") from None
    return checked_input(workflow, given)


async def skip_to(store: Store, now: int) -> None:
    """After a restore. The times since the backup may have had their runs, so none is caught up on."""
    await store.commit([Put(SKIPPED_TO, b"%d" % now)])


@handles
async def schedules(call: Call, request: wire.ListSchedules) -> list[Schedule]:
    """Without those that this process is not cleared for."""
    storage = call.storage
    items = scan(storage.store, _prefix(call.tenant))
    found = await changes.counting(storage, items, partial(_opened, storage.keyring))
    return [each.value.schedule for each in found]


@handles
async def save(call: Call, request: wire.SaveSchedule) -> Schedule:
    from cellmesh.cell.service.schedules.cron import Cron

    cron, now = Cron(request.cron, request.timezone), call.now() // 1000
    if (due := cron.after(now)) is None:
        raise Invalid(f"cron {request.cron!r} is never due: check its day and month", "cron")
    if (size := len(encode(request.input))) > MAX_INPUT_BYTES:
        raise TooLarge(f"the input is {size:,} bytes, past the limit of {MAX_INPUT_BYTES:,}", "input")
    for slip in unevaluated(request.input, (), ["due"]):
        raise Invalid(f"input: {slip.message}: {slip.hint}", "input")
    workflow = await call.definitions.named(request.workflow)
    await arguments.check(call, workflow, input_at(request.input, due, request.timezone, workflow))
    store, keyring, key = call.storage.store, call.storage.keyring, _prefix(call.tenant) + request.name
    while True:
        old, unchanged = await _to_replace(call.storage, key)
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
        if await _commit(call, Act.SAVE_SCHEDULE, detail, unchanged, old, new):
            return schedule


@handles
async def remove(call: Call, request: wire.RemoveSchedule) -> None:
    while True:
        old, unchanged = await _to_replace(call.storage, _prefix(call.tenant) + request.name)
        if old is None:
            raise _missing(request.name)
        if await _commit(call, Act.REMOVE_SCHEDULE, None, unchanged, old, None):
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
        raise _missing(name)
    return stored, unchanged


def _missing(name: str) -> NotFound:
    return NotFound(f"there is no schedule {name!r}: `cellmesh admin schedules list` lists them", "name")


async def _to_replace(storage: Storage, key: str) -> tuple[Stored | None, Modified]:
    """Whether or not it counts, since saving or removing it is the repair."""
    item = await storage.store.get(key)
    if item is None:
        return None, Modified(key, 0)
    return (await _opened(storage.keyring, item))[0], Modified(key, item.modified)


async def _commit(
    call: Call, act: Act, detail: object, unchanged: Modified, old: Stored | None, new: Stored | None
) -> bool:
    storage, key, level = call.storage, unchanged.key, next(each.level for each in (new, old) if each)
    change, is_next = await changes.change(storage, key, new.content if new else None)
    record = call.record(act, key.rpartition("/")[2], detail, level=level, change=change)
    made = [*writes(storage.keyring, key, old, new), *record]
    return bool(await storage.store.commit(made, [unchanged, is_next]))


async def _switch(call: Call, name: str, *, paused: bool) -> Schedule:
    storage = call.storage
    while True:
        old, unchanged = await named(call, name)
        if old.schedule.paused == paused:
            return old.schedule
        new = replace(
            old, schedule=_from_now(replace(old.schedule, paused=paused), storage.clock.now() // 1000)
        )
        if await _commit(
            call, Act.PAUSE_SCHEDULE if paused else Act.RESUME_SCHEDULE, None, unchanged, old, new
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
    return f"{SCHEDULES}{keys.tag(tenant)}/"


async def _opened(keyring: Keyring, item: Item) -> tuple[Stored, bytes]:
    return (stored := _decoded(keyring, item.key, item.value)), digest(stored.content)


def _decoded(keyring: Keyring, key: str, value: bytes) -> Stored:
    try:
        return msgspec.json.decode(keyring.decrypt(key, value), type=Stored)
    except ValueError as error:
        raise StoreError(f"a schedule is damaged, or from a newer cellmesh: {error}") from None
