"""Making a new run, with or without a coordinator at hand."""

import os
from contextlib import suppress

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.fingerprints import canonical
from cellmesh.coordinator.core.origin import Origin, Status
from cellmesh.coordinator.plans import Plan
from cellmesh.coordinator.runs import (
    admission,
    admission_queues,
    attributes,
    data_keys,
    keys,
    mail,
    summaries,
)
from cellmesh.coordinator.runs.admission_queues import Queue
from cellmesh.coordinator.runs.data_keys import Labels
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import ANYWHERE, Summary
from cellmesh.dsl.values import Json
from cellmesh.executors.machine import EffectKind
from cellmesh.executors.service_call import Service
from cellmesh.journal.encoding import SALT_SIZE
from cellmesh.journal.encryption import DataKey, Keyring
from cellmesh.journal.records import Record
from cellmesh.journal.store.contract import Condition, Created, Put, StoreError, Write

WITHDRAWN = "withdrawn"
"""The `input` of a key that was cancelled before any start came with it."""
_DATABASE = f"{EffectKind.SERVICE}:{Service.DATA}"


class Keyed(msgspec.Struct, frozen=True):
    """What an idempotency key stands for."""

    run: str
    input: str
    """A fingerprint. Empty if the run's input is redacted."""

    @staticmethod
    def of(keyring: Keyring, run: Summary, given: Json) -> "Keyed":
        return Keyed(run.id, keyring.fingerprint(_hashed(run.id, canonical(given)), run.level))

    def is_for(self, keyring: Keyring, given: Json) -> bool:
        """A key of format 1 has the numbers as they were spelt."""
        return any(
            keyring.may_match(self.input, _hashed(self.run, each)) for each in (canonical(given), given)
        )


def _hashed(run: str, given: Json) -> str:
    return keys.tag(run, msgspec.json.encode(given, order="sorted"))


class NewRun(Struct, frozen=True):
    summary: Summary
    plan: Plan
    start: Record
    key: DataKey
    writes: list[Write]
    unless: list[Condition]
    """They fail if the run, or another with its key, exists."""
    substitutes: Record | None = None
    """Of a mocked run or a rerun. It is mailed with the start, so neither can be stored without the other."""
    direct_key: str | None = None
    """Of a caller's run: what its start key would be for a start made directly on the store."""


def prepare(
    storage: Storage,
    run: str,
    plan: Plan,
    origin: Origin,
    given: Json,
    time: int,
    *,
    key: str | None = None,
    root: str | None = None,
    first_run: str | None = None,
    notify_status: bool = False,
    notify_variables: tuple[str, ...] = (),
    substitutes: Record | None = None,
    after: tuple[Queue, ...] = (),
    traceparent: str | None = None,
    hops: int = 0,
) -> NewRun:
    """Raises `NotJson` for an input past the limit. It waits in queues `after`, then in its workflow's."""
    keyring = storage.keyring
    if storage.has_moved_clock:
        origin = msgspec.structs.replace(origin, moved_clock=True)
    queues = (
        ()
        if origin.mock and not origin.moved_clock
        else (*after, *admission_queues.of_workflow(keyring, origin.tenant, plan.workflow, given))
    )
    labels, need = Labels(origin.label, origin.correlation), plan.needs.coordinator
    summary = Summary(
        format=origin.format,
        id=run,
        workflow=origin.workflow,
        status=Status.WAITING if queues else Status.RUNNING,
        started=time,
        tenant=origin.tenant,
        caller=origin.caller,
        initiator=origin.initiator,
        rerun_by=origin.rerun_by,
        indexes=labels.indexes(keyring, origin.tenant, keyring.nearest(need.clearance)),
        notify_status=notify_status,
        notify_variables=notify_variables,
        start_key=None
        if key is None
        else keys.start_key(keyring, origin.tenant, origin.caller, origin.workflow, key),
        key_index=None if key is None else summaries.key_index(keyring, origin.tenant, key),
        parent=origin.parent.run if origin.parent else None,
        root=root,
        queues=queues,
        place=admission_queues.place(queues[0], run) if queues else None,
        traceparent=traceparent,
        hops=hops,
        need=ANYWHERE if need == ANYWHERE else need,
        offers=() if origin.mock else plan.offers,
        mock=origin.is_test,
        rerun_of=None if origin.rerun is None else origin.rerun.run,
        first_run=first_run,
    )
    data_key, stored_key = data_keys.make(keyring, summary, labels)
    writes: list[Write] = [stored_key]
    if root is None and _DATABASE in plan.offers:
        writes.append(data_keys.new_family_key(run))
    if plan.workflow.attributes:
        first = attributes.computed(plan.workflow, {"input": given})
        summary, stored_attributes = attributes.stored(keyring, summary, first)
        writes.append(stored_attributes)
    writes += summaries.writes(None, summary)
    if not queues:
        writes.append(Put(keys.live(run), b""))
    unless: list[Condition] = [Created(keys.summary(run), 0)]
    if summary.start_key is not None:
        writes.append(Put(summary.start_key, msgspec.json.encode(Keyed.of(keyring, summary, given))))
        unless.append(Created(summary.start_key, 0))
    origin = msgspec.structs.replace(origin, start_key=summary.start_key)
    start = origin.start(plan.workflow, given, time, os.urandom(SALT_SIZE))
    direct_key = None
    if key is not None and origin.caller is not None:
        direct_key = keys.start_key(keyring, origin.tenant, None, origin.workflow, key)
    return NewRun(summary, plan, start, data_key, writes, unless, substitutes, direct_key)


async def submit(storage: Storage, new: NewRun, *more: Record) -> bool:
    """Leave the run for any eligible cell, its start waiting as mail. False if it exists already."""
    records = enumerate(filter(None, (new.start, new.substitutes, *more)))
    mail_items = [
        await mail.delivery(storage, new.summary.id, record, str(place), new.summary)
        for place, record in records
    ]
    if (waits_at := new.summary.place) is not None:
        for index in range(len(mail_items) - len(more)):
            mail_items[index] = Put(
                f"{admission_queues.queued_start(new.summary.id)}{index}", mail_items[index].value
            )
    if await storage.store.commit([*new.writes, *mail_items], new.unless) is None:
        return False
    if waits_at is not None:
        with suppress(StoreError):  # Only a short cut: any cell admits from a queue that is marked.
            await admission.admit_next(storage.store, admission_queues.name_of(waits_at))
    return True
