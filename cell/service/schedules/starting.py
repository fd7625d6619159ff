"""The run of a schedule for one time, whether the clock or an admin asks for it.

Its start key names the schedule and the time, so whoever comes second finds the first one's run.
"""

import msgspec

from cellmesh.cell.client.errors import Conflict
from cellmesh.cell.client.schedules import Overlap
from cellmesh.cell.service.definitions import Definitions, level_of
from cellmesh.cell.service.schedules.management import Stored, input_at, moment
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.runs import admission_queues, keys, starts, summaries
from cellmesh.coordinator.runs.admission_queues import Queue
from cellmesh.coordinator.runs.starts import Keyed, NewRun
from cellmesh.coordinator.runs.storage import Storage

HAS_RUN = "it has a run already"
MAX_NUDGE = 100
"""Milliseconds by which a start may be put later. A queue goes by ids, which have no order within one."""


def label(stored: Stored) -> str:
    return f"schedule:{stored.schedule.name}"


def correlation(due: int) -> str:
    return f"{moment(due):%Y-%m-%dT%H:%M:%SZ}"


def key_at(stored: Stored, due: int) -> str:
    return f"{label(stored)}:{correlation(due)}"


def queue(stored: Stored) -> Queue:
    return Queue(keys.tag("schedule", stored.tenant, stored.schedule.name), 1)


def backfill_queue(stored: Stored) -> Queue:
    """It lets one run at a time into the schedule's own, so a backfill of any size leaves room there."""
    return Queue(keys.tag("backfill", stored.tenant, stored.schedule.name), 1)


async def queued(storage: Storage, stored: Stored, most: int) -> int:
    return len((await storage.store.range(admission_queues.waiting(queue(stored).name), limit=most)).items)


async def run_with(storage: Storage, stored: Stored, key: str) -> str | None:
    """The index of keys lasts as long as the run, which the start key does not."""
    store, keyring, tenant = storage.store, storage.keyring, stored.tenant
    index = summaries.key_index(keyring, tenant, key) + summaries.partition(None)
    if items := (await store.range(index, limit=1)).items:
        return summaries.backwards(items[0].key.removeprefix(index))
    item = await store.get(keys.start_key(keyring, tenant, None, stored.schedule.workflow, key))
    return None if item is None else msgspec.json.decode(item.value, type=Keyed).run


async def prepare(
    storage: Storage,
    definitions: Definitions,
    stored: Stored,
    due: int,
    key: str,
    after: str = "",
    *,
    backfill: bool = False,
) -> NewRun:
    """It is queued behind the run `after`. The workflow may have been published anew since the schedule was
    saved, so this raises `ClientError`, `DocumentError` or `NotJson`."""
    schedule, keyring, clock = stored.schedule, storage.keyring, storage.clock
    workflow = await definitions.named(schedule.workflow)
    if (rank := keyring.rank(level_of(keyring, workflow))) < keyring.rank(stored.level):
        raise Conflict(
            f"{workflow.name} now takes its input at the level {keyring.names[rank]!r}, below "
            "the level that the schedule was saved at: save the schedule again"
        )
    origin = Origin(
        workflow=workflow.name,
        digest=workflow.digest,
        tenant=stored.tenant,
        published=True,
        label=label(stored),
        correlation=correlation(due) if key == key_at(stored, due) else "triggered",
    )
    now = began = clock.now()
    while (run := clock.run_id(now)) < after and now < began + MAX_NUDGE:
        now += 1
    queues = (backfill_queue(stored), queue(stored)) if backfill else (queue(stored),)
    return starts.prepare(
        storage,
        run,
        storage.plans.of(origin, workflow),
        origin,
        input_at(schedule.input, due, schedule.timezone, workflow),
        now,
        key=key,
        after=() if schedule.overlap is Overlap.ALLOW else queues,
    )
