"""Reading one run: as it stands, as it ends, and its journal."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import Conflict
from cellmesh.cell.client.views import Entry, Run
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.identity.roles import with_unheld_roles
from cellmesh.cell.service.runs import queued, views
from cellmesh.cell.service.runs.absent_files import with_absent_files
from cellmesh.cell.service.runs.heartbeats import with_heartbeats
from cellmesh.cell.service.runs.higher_messages import with_higher_messages
from cellmesh.cell.sharing import reasons
from cellmesh.cell.worker import members
from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.core.requests import ChildRequest, RemoteChildRequest
from cellmesh.coordinator.runs import keys, posting, remote_links, rerun_index, snapshots, summaries
from cellmesh.coordinator.runs.loading import Damaged, Loaded
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.dsl.values import Json
from cellmesh.executors.details import ChildStatus
from cellmesh.journal import entries, private_details
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.records import Kind, Signed
from cellmesh.journal.store.contract import Changes

MAX_PASSING = 100
"""Children, at any depth, that one view loads to find the status which they pass up in turn."""
_GRAVITY = (Status.WAITING, Status.RUNNING, Status.PAUSED, Status.HELD)


@handles
async def get(call: Call, request: q.GetRun) -> Run:
    return await in_full(call, await call.summary(request.run))


async def in_full(call: Call, summary: Summary) -> Run:
    run = await whole(call, summary)
    if summary.status.final and summary.parent is None:
        run = replace(run, reruns=tuple(await rerun_index.reruns_of(call.storage.store, summary)))
    remark = summary.told and await call.storage.store.get(keys.undelivered(run.id))
    return replace(run, undelivered=remark.value.decode()) if remark else run


@handles
async def wait(call: Call, request: q.Wait) -> Run:
    run, deadline = request.run, asyncio.get_running_loop().time() + request.timeout
    owned_run = None if call.cell is None else call.cell.owned_run(run)
    if owned_run is not None and (driver := owned_run.driver) is not None and call.sees(driver.summary):
        await asyncio.wait([owned_run.task], timeout=request.timeout)
        if driver.sealed:
            return await views.run_view(call, driver.summary, driver.run.ending)
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            if not (await retrying(lambda: call.summary(run))).status.final:
                await _until_ended(call, run)
    return await retrying(lambda: get(call, q.GetRun(run=run)))


@handles
async def variables(call: Call, request: q.GetVariables) -> dict[str, Json]:
    call.may_serve(await call.summary(request.run))
    return dict((await posting.load_state(call.storage, request.run)).run.variables)


@handles
async def journal(call: Call, request: q.GetJournal) -> AsyncGenerator[Entry, None]:
    reading = Reading(call, await call.summary(request.run))
    return (seen.entry async for seen in reading.stored())


async def brief(call: Call, summary: Summary) -> Run:
    """With its ending, if it has one, and no steps."""
    ended = summary.status.final and not call.withheld(summary)
    return await views.run_view(call, summary, await call.storage.ending(summary.id) if ended else None)


async def whole(call: Call, summary: Summary) -> Run:
    if summary.status.final or call.withheld(summary):
        return await brief(call, summary)
    storage = call.storage
    try:
        projected = await posting.load_state(storage, summary.id)
    except (Damaged, Malformed) as error:
        return await views.run_view(call, replace(summary, hold=summary.hold or str(error)))
    if summary.place is not None:
        return await views.run_view(
            call, summary, None, [await queued.waiting_step(call, summary, summary.place, projected)]
        )
    live = await members.live(storage.store, storage.trust)
    cells = [cell for _, cell in live]
    limited = await reasons.of_run(storage.store, projected.run, [member.limits for member, _ in live])
    status = summary.status
    if status is not Status.HELD and projected.run.paused != (status is Status.PAUSED):
        # No coordinator has read that mail yet.
        status = Status.PAUSED if projected.run.paused else Status.RUNNING
    status, children = await _with_children(call, status, projected, set())
    steps = views.steps_of(projected, cells, storage.trust.levels, children, call.drives(summary), limited)
    steps = await with_absent_files(
        storage.store, projected.run, summary.offers, [member for member, _ in live], steps
    )
    steps = await with_heartbeats(storage, summary.id, await with_higher_messages(storage, projected, steps))
    now = replace(
        summary,
        status=status,
        ending=projected.run.verdict,
        workflow=projected.run.workflow.name,
        migrations=projected.run.migrations,
    )
    run = await views.run_view(call, now, None, await with_unheld_roles(storage, summary.tenant, steps))
    tolerated, count = projected.run.tolerated
    return replace(run, tolerated=tolerated, tolerated_count=count, usage=projected.run.usage)


async def _with_children(
    call: Call, status: Status, run: Loaded, visited: set[str]
) -> tuple[Status, dict[str, Status]]:
    """The run's status once its children have passed theirs up, and the statuses that its steps show."""
    shown = {}
    for step in list(run.run.requests())[: views.MAX_STEPS]:
        if not isinstance(step, ChildRequest | RemoteChildRequest):
            continue
        how = step.detail.child_status
        if how == ChildStatus.IGNORE or (child := await _status_of(call, step, visited)) is None:
            continue
        shown[step.detail.run] = child
        if how == ChildStatus.PASS and not child.final:
            status = max(status, child, key=_GRAVITY.index)
    return status, shown


async def _status_of(call: Call, step: ChildRequest | RemoteChildRequest, visited: set[str]) -> Status | None:
    if isinstance(step, RemoteChildRequest):
        link = await remote_links.read(call.storage.store, step.detail.run)
        return link and link[0].status
    if not (found := await summaries.read(call.storage.store, step.detail.run)):
        return None
    child = found[0].status
    if child is Status.WAITING and len(visited) < MAX_PASSING and not call.withheld(found[0]):
        visited.add(step.detail.run)
        with suppress(Damaged, Malformed):
            child, _ = await _with_children(
                call, child, await posting.load_state(call.storage, step.detail.run), visited
            )
    return child


async def _until_ended(call: Call, run: str) -> None:
    async with aclosing(call.storage.store.watch(keys.summary(run))) as watch:
        async for changes in watch:
            item = changes.items.get(keys.summary(run))
            if item is None or summaries.decode(item.value).status.final:
                return


class Seen(Struct, frozen=True, gc=False):
    entry: Entry
    body: bytes
    payload: bytes | None
    """With its salt. None if it is erased."""


class Reading:
    """One pass over a journal, which gives each entry once however often it is read."""

    def __init__(self, call: Call, summary: Summary) -> None:
        call.may_serve(summary)
        self._call, self._summary, self._opener = call, summary, call.storage.segments.opener(summary.id)
        self._seq, self._coordinator, self._sealed = -1, "", False

    async def stored(self) -> AsyncGenerator[Seen, None]:
        try:
            async for piece in self._call.storage.pieces(self._summary.id, self._seq + 1):
                for entry in self._new(piece.entries, piece.objects):
                    yield entry
        except Malformed as error:
            raise Conflict(f"the journal cannot be read: {error}") from None

    async def followed(self, after: int) -> AsyncGenerator[Seen, None]:
        """Up to the seal."""
        call, run = self._call, self._summary.id
        if after >= 0:
            await self._skip_to(after)
        async with aclosing(call.storage.store.watch(keys.journal(run))) as watch:
            async for changes in watch:
                async for seen in self._changed(changes):
                    if seen.entry.seq > after:
                        yield seen
                if self._sealed:
                    break

    async def _skip_to(self, after: int) -> None:
        """Begin at the latest commit up to that entry whose coordinator is known."""
        storage, run = self._call.storage, self._summary.id
        snapshot = await snapshots.read(storage, run)
        with suppress(Malformed):  # Archived meanwhile, or damaged, which the reading will tell.
            async for segment in storage.segments.backward(run, after + 1):
                first = entries.decode(segment.entries[0][0])
                known = snapshot.coordinator if snapshot and snapshot.head.epoch == first.epoch else None
                if coordinator := first.coordinator or known:
                    self._seq, self._coordinator = first.seq - 1, coordinator
                    return

    async def _changed(self, changes: Changes) -> AsyncGenerator[Seen, None]:
        """From the watch as far as it goes on without a gap. Segments that are gone are in the blob store."""
        run = self._summary.id
        while item := changes.items.get(keys.segment(run, self._seq + 1)):
            try:
                segment = await self._opener.segment(self._seq + 1, item.value)
            except Malformed:  # Redacted meanwhile, or damaged, which the reading will tell.
                break
            if segment.spilled:  # Part of an entry's detail may be with a payload in the blob store.
                break
            for entry in self._new(segment.entries, segment.objects):
                yield entry
        if changes.whole or max(changes.items, default="") > keys.segment(run, self._seq):
            async for entry in self.stored():
                yield entry

    def _new(self, signed: list[Signed], objects: Mapping[bytes, bytes]) -> list[Seen]:
        new = []
        for data, _ in signed:
            body = entries.decode(data)
            if body.seq > self._seq:
                self._seq, self._sealed = body.seq, body.kind is Kind.SEAL
                self._coordinator = body.coordinator or self._coordinator
                salted = objects.get(body.payload_hash or b"")
                if salted and body.kind in private_details.FIELDS:
                    body = replace(body, detail=private_details.split(body.kind, body.detail, salted)[0])
                told = self._call.told_of_initiators(self._summary)
                new.append(Seen(views.entry_view(body, self._coordinator, told), data, salted))
        return new
