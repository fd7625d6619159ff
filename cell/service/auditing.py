"""One tenant's share of the mesh's record: its admin log, and its export."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from msgspec.structs import asdict

from cellmesh.cell.client.admin_log import AdminEntry, AdminLog, ExportTenant, GetAdminLog
from cellmesh.cell.client.errors import Conflict, Misplaced
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.identity import directory
from cellmesh.cell.service.runs.exports import large_export
from cellmesh.cell.service.runs.views import moment
from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.ledger.export import MeshExport, Withheld
from cellmesh.coordinator.ledger.export_pins import pinned
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.journal import admin
from cellmesh.journal.admin import Act, AdminRecord
from cellmesh.journal.certificates import Purpose, Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.encryption import Locked
from cellmesh.journal.ledger import LeafKind, read_leaf
from cellmesh.journal.periods import Part, framed
from cellmesh.journal.store.contract import Item, StoreError, Unavailable, scan

MAX_EXAMINED = 2000
"""Records that one page looks at."""
PAGE = 200


@handles
async def admin_log(call: Call, request: GetAdminLog) -> AdminLog:
    found: list[AdminEntry] = []
    examined, unread, last = 0, 0, None
    async for item in _newest_first(call, request):
        if len(found) == request.limit or examined == MAX_EXAMINED:
            return AdminLog(found, last, unread)
        examined, last = examined + 1, _id(item)
        try:
            record = admin.parse(signed := call.storage.keyring.decrypt(item.key, item.value))
            if _passes(record, request) and await _is_told(call, record):
                found.append(await _entry(call, record, signed))
        except (Locked, ValueError, OverflowError):
            unread += 1
    return AdminLog(found, None, unread)


async def _newest_first(call: Call, request: GetAdminLog) -> AsyncIterator[Item]:
    """Of the tenant and of the whole mesh."""
    folders = [keys.admin_records(tenant) for tenant in (call.tenant, None)]
    before = min(request.cursor or "~", _first_id(request.until) or "~")
    oldest, store = _first_id(request.since), call.storage.store
    while True:
        pages = await asyncio.gather(
            *(store.range(each, after=each + before, limit=PAGE, reverse=True) for each in folders)
        )
        known = max((_id(page.items[-1]) for page in pages if page.more), default="")
        for item in sorted((item for page in pages for item in page.items), key=_id, reverse=True):
            if _id(item) >= max(known, oldest):
                yield item
        if (before := known) <= oldest:
            return


def _passes(record: AdminRecord, request: GetAdminLog) -> bool:
    return (
        request.act in (None, record.act)
        and request.subject in (None, record.subject)
        and (request.actor is None or request.actor in (record.by, record.caller, record.user))
    )


async def _is_told(call: Call, record: AdminRecord) -> bool:
    """Of the mesh's own records, a caller gets neither its addresses nor other tenants' people."""
    if record.tenant is not None or call.caller is None:
        return True
    if record.detail.get("purpose") == Purpose.PERSON:
        return await directory.has_known(call.storage, call.tenant, record.subject)
    return record.act not in (Act.MOVE_BLOBS, Act.MOVE_STORE)


async def _entry(call: Call, record: AdminRecord, signed: bytes) -> AdminEntry:
    placed = await call.storage.store.get(keys.admin_placed(record.id))
    leaf, problem = None if placed is None else int(placed.value), None
    try:
        admin.checked(call.storage.trust.for_run_sealed_at(leaf), signed)
    except Untrusted as error:
        problem = str(error)
    fields: dict[str, Any] = asdict(record) | {"time": moment(record.time), "leaf": leaf}
    del fields["change"]
    return AdminEntry(**fields, who=record.who, problem=problem)


@handles
async def export_tenant(call: Call, request: ExportTenant) -> AsyncGenerator[bytes, None]:
    await anext(chunks := _export(call))
    return chunks


async def _export(call: Call) -> AsyncGenerator[bytes, None]:
    """It first yields nothing, so that a refusal comes before any answer."""
    with large_export(call):
        async with pinned(call.storage.store) as require_pinned:
            try:
                export = await MeshExport.open(call.storage, call.storage.ledger_key())
            except Unavailable:
                raise
            except StoreError as error:
                raise Conflict(f"the ledger cannot be signed: {error}") from None
            runs = await _others_runs(call, export)
            try:
                withheld = Withheld(runs, await _others_records(call))
            except Locked:
                raise Misplaced(
                    "the tenant has published a workflow above the clearance of this call, and an export "
                    "needs its admin records: use an auditor and a cell cleared for all of the tenant's "
                    "workflows"
                ) from None
            yield b""
            async for chunk in export.head(withheld):
                yield chunk
            async for item in scan(call.storage.store, keys.RUNS):
                run = _summary(item)
                if run is not None and run.tenant == call.tenant and not call.withheld(run):
                    async for chunk in _bundle(call, export, item):
                        yield chunk
            await require_pinned()
        yield framed(Part.END)


async def _bundle(call: Call, export: MeshExport, item: Item) -> AsyncIterator[bytes]:
    """A damaged run is left out if that is known in time, and the audit finds it missing."""
    begun, served = False, set[str]()
    try:
        async for chunk in export.bundle(item, runs := set[str]()):
            for run in runs - served:  # A child may have started since the runs were looked at.
                call.may_serve(await call.summary(run))
                served.add(run)
            begun = True
            yield chunk
    except (StoreError, Malformed) as error:
        if begun or isinstance(error, Unavailable):
            raise


async def _others_runs(call: Call, export: MeshExport) -> set[str]:
    """Only those that are known to be another tenant's. One that is gone without a word is shown."""
    others = set()
    async for item in scan(call.storage.store, keys.RUNS):
        if (run := _summary(item)) is not None and run.tenant == call.tenant:
            call.may_serve(run)
        elif run is not None:
            others.add(run.id)
    async for leaves in export.tree.leaves():
        for leaf in (read_leaf(data) for data in leaves if LeafKind.REMOVAL.encode() in data):
            if leaf.kind is LeafKind.REMOVAL and leaf.tenant != call.tenant:
                others.add(leaf.run)
    return others


async def _others_records(call: Call) -> set[str]:
    others, own = set(), (keys.admin_records(call.tenant), keys.admin_records(None))
    async for item in scan(call.storage.store, keys.ADMIN):
        with suppress(Malformed):
            if not item.key.startswith(own) or not await _is_told(
                call, admin.parse(call.storage.keyring.decrypt(item.key, item.value))
            ):
                others.add(item.key)
    return others


def _summary(item: Item) -> summaries.Summary | None:
    with suppress(StoreError):
        return summaries.decode(item.value)
    return None


def _id(item: Item) -> str:
    return item.key.rpartition("/")[2]


def _first_id(time: datetime | None) -> str:
    return "" if time is None else first_id_at(round(time.timestamp() * 1000))
