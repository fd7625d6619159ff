"""A run's durable mailbox: records that wait for its coordinator, or a bare call to look at the run."""

import os
from typing import assert_never

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.origin import Queued
from cellmesh.coordinator.core.requests import WaitRequest
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.runs import admission_queues, envelopes, keys, summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.proofs import decode_record, encode_record
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Put


def _comes_by_mail(kind: Kind) -> bool:
    match kind:
        case Kind.VOTE | Kind.MESSAGE | Kind.OPERATOR | Kind.CANCEL | Kind.PAUSE | Kind.RESUME:
            return True
        case Kind.VARIABLE | Kind.CHILD_ENDED | Kind.WAITING | Kind.SUBSTITUTES | Kind.MIGRATE:
            return True
        case Kind.INTENT | Kind.EXECUTING | Kind.COMPLETED | Kind.FAILED | Kind.SKIPPED | Kind.FAULTED:
            return False
        case Kind.START | Kind.TIMER | Kind.CHILD | Kind.HELD | Kind.TAKEOVER | Kind.SEAL | Kind.ZONE:
            return False
        case _:
            assert_never(kind)


KINDS = frozenset(filter(_comes_by_mail, Kind))
"""What may come by mail, after the start."""
_ORDERS = Kind.CANCEL, Kind.VARIABLE, Kind.PAUSE


class MailItem(Struct, frozen=True):
    key: str
    record: Record | None
    """None for a bare call."""


def call(run: str) -> Put:
    return Put(keys.mailbox(run) + os.urandom(8).hex(), b"")


async def delivery(
    storage: Storage, run: str, record: Record, name: str | None = None, summary: Summary | None = None
) -> Put:
    """The write that delivers a record, encrypted to the run's level. The sender need not be cleared for it.

    Items of one commit are read in the order of their names.
    """
    if summary is None and (found := await summaries.read(storage.store, run)):
        summary = found[0]
    level = storage.trust.levels[-1] if summary is None else summary.level
    value = await envelopes.write(
        storage, level, keys.mailbox(run), encode_record(record), keys.blob_folder(run)
    )
    return Put(keys.mailbox(run) + (name or os.urandom(8).hex()), value)


async def read(storage: Storage, run: str) -> tuple[list[MailItem], int]:
    """Every item in the order of arrival, and a revision up to which none is missing."""
    prefix = keys.mailbox(run)
    page = first = await storage.store.range(prefix)
    items = list(page.items)
    while page.more:
        page = await storage.store.range(prefix, after=items[-1].key)
        items += page.items
    # What comes with the start is named by one digit. It goes first, however long the run was queued.
    items = sorted(
        (item for item in items if item.created <= first.revision),
        key=lambda item: (len(item.key) > len(prefix) + 1, item.created),
    )
    return [MailItem(item.key, await _opened(storage, run, item.value)) for item in items], first.revision


async def queued_start(storage: Storage, run: str) -> list[MailItem]:
    """The start of a run that waits in an admission queue."""
    page = await storage.store.range(admission_queues.queued_start(run))
    return [MailItem(item.key, await _opened(storage, run, item.value)) for item in page.items]


def first_entry(mail_items: list[MailItem], summary: Summary | None, now: int) -> Record | None:
    """The start among them as it is journalled, which says if others go before the run's first step."""
    records = [each.record for each in mail_items if each.record is not None]
    if (start := next((record for record in records if record.kind is Kind.START), None)) is None:
        return None
    if summary and summary.queues and any(record.kind in _ORDERS for record in records):
        # What was acknowledged ahead of a cancel must be journalled, also if the graph has to begin for it.
        first = next((each for each in records if each.kind is Kind.CANCEL or _needs_graph(each)), start)
        queued = Queued.CANCEL if first.kind is Kind.CANCEL else Queued.ORDERS
        start = replace(start, detail={**(start.detail or {}), "queued": queued.value})
    return replace(start, time=now)


def _needs_graph(record: Record) -> bool:
    return bool(record.path) or record.kind is Kind.MIGRATE


async def _opened(storage: Storage, run: str, value: bytes) -> Record | None:
    if not value:
        return None
    if (data := await envelopes.read(storage, keys.mailbox(run), value)) is not None:
        return decode_record(data)
    if await storage.store.get(keys.archived(run)) is not None:
        return None  # The run has ended meanwhile, and its blobs went with its entries.
    raise Malformed(str(storage.blobs.lacks(envelopes.blob_of(keys.mailbox(run), value) or run)))


def due_before(run: Run, record: Record) -> Record | None:
    """A timer that fell due before the record was sent, and so goes first however late both are seen.

    It also goes before a queued result and an inbox's last look, since the answer to the record's
    sender assumed that it had fired. Only an order or a variable for the whole run leaves the inbox its look.
    """
    if run.is_unbegun and _needs_graph(record):
        return run.continuation(record.time)
    if (timer := run.first_timer()) is None or timer.deadline > record.time:
        return None
    if timer.kind is TimerKind.TIMEOUT and not _needs_graph(record):
        waiting = run.request_at(timer.path)
        if isinstance(waiting, WaitRequest) and waiting.subscription is not None:
            return None
    return timer.record(record.time)
