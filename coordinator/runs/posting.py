"""Sending a run a vote, a signal, a cancel or an operator's action, and learning whether it counted.

The mailbox puts them in one order. Where the run has a coordinator, its journal gives the answer. Where
it has none, the next one is bound to read the mailbox first and in that order, so the sender can work the
answer out with the same core. Either way nothing is acknowledged that may still lose a race.
"""

import asyncio
import os
from contextlib import nullcontext, suppress

from msgspec import field
from msgspec.structs import replace

from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.core.requests import ChildRequest, WaitRequest
from cellmesh.coordinator.core.run import MovedOn, Run
from cellmesh.coordinator.core.waits import Expired
from cellmesh.coordinator.runs import mail, owners, snapshots, summaries
from cellmesh.coordinator.runs.backoff import backoff
from cellmesh.coordinator.runs.loading import Damaged, Loaded, load
from cellmesh.coordinator.runs.snapshots import Snapshot
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.machine import Declined
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import SALT_SIZE, Malformed
from cellmesh.journal.proofs import BadProof, check_proof, needs_proof
from cellmesh.journal.records import Record

FIRST_PAUSE = 0.005
LONGEST_PAUSE = 0.1


class ProjectedRun(Loaded, frozen=True):
    """A run as it will be once its coordinator has read the mail that waits for it."""

    declined: dict[bytes | None, Declined] = field(default_factory=dict)
    """By salt, the waiting mail that will not count."""


async def load_state(storage: Storage, run: str) -> ProjectedRun:
    return await _load_state(storage, run, await snapshots.read(storage, run))


async def _load_state(
    storage: Storage, run: str, snapshot: Snapshot | None, queued: list[mail.MailItem] | None = None
) -> ProjectedRun:
    """The snapshot must be older than any mail that is asked about, or it could hide its delivery."""
    mail_items = [*(queued or ()), *(await mail.read(storage, run))[0]]
    records = [mail_item.record for mail_item in mail_items if mail_item.record is not None]
    loaded = await load(storage, run, snapshot)
    if loaded is None:
        found = await summaries.read(storage.store, run)
        start = mail.first_entry(mail_items, found[0] if found else None, storage.clock.now())
        if start is None and queued is None:
            return await _load_state(storage, run, None, await mail.queued_start(storage, run))
        if start is None:
            raise Damaged("it has no journal, and no start waits in its mailbox")
        plan = storage.plans.of(Origin.of(start), start)
        loaded = Loaded.new(run, plan, start)
    declined = {}
    await _rest(loaded.run)
    for record in loaded.run.zone_changes():
        loaded.run.apply(record)
    for record in records:
        if record.kind in mail.KINDS and (record.salt is None or record.salt not in loaded.delivered):
            try:
                await offer(storage, loaded, record)
                loaded.delivered.add(record.salt)
            except Declined as refusal:
                declined[record.salt] = refusal
    if loaded.run.is_unbegun:
        loaded.run.apply(loaded.run.continuation(storage.clock.now()))
        await _rest(loaded.run)
    return ProjectedRun(
        loaded.run,
        loaded.head,
        loaded.coordinator,
        loaded.delivered,
        loaded.snapshot,
        declined=declined,
    )


async def post(storage: Storage, projected: ProjectedRun, record: Record) -> ProjectedRun:
    """The run, once the record is sure to be journalled. Raises `Declined`. It changes `projected`."""
    run, store = projected.run.id, storage.store
    record = replace(record, payload=record.payload or b"null", salt=record.salt or os.urandom(SALT_SIZE))
    step = projected.run.request_at(record.path)
    deadline = step.deadline if isinstance(step, WaitRequest) else None
    # A refusal may rest on a timer that has not fired or a start that is still queued. Only mail settles it.
    head = projected.head
    is_forecast = not head.sealed and (head.seq < 0 or mail.due_before(projected.run, record))
    with suppress(Declined) if is_forecast else nullcontext():
        await offer(storage, projected, record)
    mail_item = await mail.delivery(storage, run, record)
    await store.commit([mail_item])
    pauses = backoff(FIRST_PAUSE, LONGEST_PAUSE)
    while await store.get(mail_item.key) is not None and await owners.current(store, run) is not None:
        await asyncio.sleep(next(pauses))
    projected = await _load_state(storage, run, projected.snapshot)
    if record.salt in projected.delivered:
        return projected
    if record.salt in projected.declined:
        raise projected.declined[record.salt]
    try:
        await offer(storage, projected, record)
    except MovedOn:
        if deadline is not None and deadline <= storage.clock.now():
            raise Expired("the wait has timed out") from None
        raise
    raise MovedOn("the run's coordinator did not accept it")


async def pass_down(storage: Storage, run: Run) -> None:
    """Send the runs below one the orders that its next coordinator will. That is safe to repeat."""
    for step in run.requests():
        if isinstance(step, ChildRequest) and (order := run.order_for(step, storage.clock.now())):
            found = await summaries.read(storage.store, step.detail.run)
            if found is not None and not (child := found[0]).status.final:
                await storage.store.commit([await mail.delivery(storage, child.id, order, summary=child)])
                if storage.keyring.holds(child.level):
                    with suppress(Damaged, Malformed):  # It is held for that, and sends them once it loads.
                        await pass_down(storage, (await load_state(storage, child.id)).run)


async def offer(storage: Storage, loaded: Loaded, record: Record) -> None:
    """What a coordinator does with an item of its mailbox. Raises `Declined`, and stores nothing."""
    run = loaded.run
    waited_for = run.request_at(record.path)
    expired = False
    while timer := mail.due_before(run, record):
        expired |= waited_for is not None and timer.path in (record.path, ())
        run.apply(timer)
        await _rest(run)
    try:
        _check_proof(storage, loaded, record)
        run.apply(record)
    except MovedOn:
        if expired:
            raise Expired("the wait has timed out") from None
        raise
    await _rest(run)


def _check_proof(storage: Storage, loaded: Loaded, record: Record) -> None:
    if record.proof is None and not needs_proof(record, ""):
        return
    intent = loaded.head.intents.get(record.path)
    if intent is None or intent.attempt != record.attempt:
        raise MovedOn(f"the step is not waiting for this {record.kind} entry")
    try:
        check_proof(storage.trust, loaded.run.id, intent.hash, record)
    except (BadProof, Untrusted) as error:
        raise Declined(f"the {record.kind} is not proven: {error}") from None


async def _rest(run: Run) -> None:
    while run.advance():
        await asyncio.sleep(0)
