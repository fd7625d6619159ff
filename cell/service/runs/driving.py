"""Starting, changing and stopping runs."""

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import ClientError, Conflict, Invalid, Overloaded
from cellmesh.cell.client.migration import Migrate
from cellmesh.cell.client.people import Proof
from cellmesh.cell.client.views import Run, Scope, Sent
from cellmesh.cell.service.calls import Call, handles, require
from cellmesh.cell.service.identity import proofs
from cellmesh.cell.service.runs import arguments, reading, two_person, views
from cellmesh.cell.service.runs.requirements import checked_input
from cellmesh.cell.worker import members
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.core.run import MovedOn
from cellmesh.coordinator.core.substitutes import table_record
from cellmesh.coordinator.runs import (
    admission_queues,
    files,
    holds,
    inboxes,
    keys,
    mail,
    posting,
    queue_limit,
    room,
    starts,
)
from cellmesh.coordinator.runs.loading import Damaged
from cellmesh.coordinator.runs.marks import RESTORED, read_restore
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json, NotJson, encode
from cellmesh.executors.details import Scheme
from cellmesh.journal.admin import Act
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Created, Full, Unavailable

START_SECONDS = 15.0


@handles
async def start(call: Call, request: q.Start) -> Run:
    workflow = await workflow_of(call, request)
    try:
        return await _start(call, request, workflow)
    except (Invalid, Conflict) as refusal:
        if refusal.field in ("input", "key") and (first := await _repeated(call, request, workflow)):
            return await reading.brief(call, first)
        raise


async def _repeated(call: Call, request: q.Start, workflow: Workflow) -> Summary | None:
    """The run of this very start, if only a later version's `inputs` make it look new or wrong."""
    if request.key is None:
        return None
    storage = call.storage
    for caller in dict.fromkeys([None if call.caller is None else call.caller.name, None]):
        key = keys.start_key(storage.keyring, call.tenant, caller, workflow.name, request.key)
        if item := await storage.store.get(key):
            break
    else:
        return None
    keyed = msgspec.json.decode(item.value, type=starts.Keyed)
    with suppress(ClientError, Damaged, Malformed):
        call.may_serve(first := await call.summary(keyed.run))
        was = (await posting.load_state(storage, first.id)).run.first_workflow
        is_alike = first.rerun_of is None and first.mock == (request.mock is not None)
        if is_alike and keyed.is_for(storage.keyring, checked_input(was, request.input)):
            if call.cell is not None:
                call.cell.want(first.id)
            return first
    return None


async def _start(call: Call, request: q.Start, workflow: Workflow) -> Run:
    if request.mock is None:
        await two_person.check_initiator(call, workflow, anonymous=request.anonymous)
    origin = Origin(
        workflow=workflow.name,
        digest=workflow.digest,
        tenant=call.tenant,
        caller=None if call.caller is None else call.caller.name,
        initiator=None if call.person is None else call.person.name,
        rerun_by=tuple(dict.fromkeys([await _asserted(call, name) for name in request.rerun_by])),
        published=request.workflow is not None,
        label=request.label,
        correlation=request.correlation,
        mock=request.mock is not None,
    )
    plan = call.storage.plans.of(origin, workflow)
    if plan.faults:
        raise Invalid("; ".join(plan.faults), "workflow")
    given, now = checked_input(workflow, request.input), call.now()
    table = None if request.mock is None else await _mocked(call, request.mock, workflow, now)
    try:
        new = starts.prepare(
            call.storage,
            call.storage.clock.run_id(now),
            plan,
            origin,
            given,
            now,
            key=request.key,
            traceparent=request.traceparent,
            hops=request.hops,
            notify_status=request.notify_status,
            notify_variables=tuple(request.notify_variables),
            substitutes=table,
        )
    except NotJson as error:
        raise Invalid(f"input: {error}", "input") from None
    return await begin(call, new, given)


async def _asserted(call: Call, name: str) -> str:
    person = await proofs.prove(call.storage, call.tenant, call.caller, Proof(Scheme.ASSERTED, name))
    return name if person is None else person.name


async def begin(call: Call, new: starts.NewRun, given: Json, reused: Collection[str] = ()) -> Run:
    """`reused` are the ids of the nodes whose results a rerun keeps."""
    # Runs that were started directly on the store belong to every caller of the tenant, and so do their keys.
    if new.direct_key is not None and call.owns(replace(new.summary, caller=None)):
        new = replace(new, unless=[*new.unless, Created(new.direct_key, 0)])
    else:
        new = replace(new, direct_key=None)
    try:
        async with asyncio.timeout(START_SECONDS):
            await _refuse_after_restore(call, new)
            await _require_arguments(call, new, given, reused)
            await _require_room(call, new)
            made = await (starts.submit(call.storage, new) if call.cell is None else call.cell.begin(new))
            if made:
                await files.hold_named(call.storage, new)
    except TimeoutError:
        raise Unavailable(
            "the store does not answer. The run may yet start: give a key to repeat safely"
        ) from None
    if made and new.summary.place is not None:
        return await reading.brief(call, await call.summary(new.summary.id))
    return await reading.brief(call, new.summary if made else await _first(call, new, given))


async def _earlier(call: Call, new: starts.NewRun) -> starts.Keyed | None:
    """What the key of this start already stands for. The caller's own use of it comes first."""
    for key in filter(None, (new.summary.start_key, new.direct_key)):
        if item := await call.storage.store.get(key):
            return msgspec.json.decode(item.value, type=starts.Keyed)
    return None


async def _refuse_after_restore(call: Call, new: starts.NewRun) -> None:
    """A restored store may have forgotten that this very start was made. One that it knows is no risk."""
    if call.serving is None and call.storage.marks.noticed:
        if not await _earlier(call, new):
            raise Conflict(
                "nothing was started: the store was restored from a backup, and may have forgotten an "
                "earlier run of this work. Check whether it was done. If not, repeat the command or open "
                "the mesh again"
            )
    elif new.summary.start_key and not (await read_restore(call.storage.store))[0].recovered:
        raise Unavailable(
            "the store was restored from a backup, and its start keys are not back yet: "
            "repeat this once a cell has started, or `cellmesh recover` has ended"
        )


async def _require_arguments(call: Call, new: starts.NewRun, given: Json, reused: Collection[str]) -> None:
    """A repeat of an earlier start gives that run, even if the skills have changed since."""
    run = new.summary
    try:
        if not (run.mock and Origin.of(new.start).mock):
            await arguments.check(call, new.plan.workflow, given, reused)
    except Invalid:
        if not await _earlier(call, new):
            raise


async def _require_room(call: Call, new: starts.NewRun) -> None:
    """A repeat of an earlier start needs none."""
    store, run = call.storage.store, new.summary
    try:
        await room.require(store, "runs")
    except Full:
        if not await _earlier(call, new):
            raise
    for queue in run.queues:
        is_full = await queue_limit.is_full(store, admission_queues.waiting(queue.name), run.id)
        if is_full and not await _earlier(call, new):
            raise Overloaded(
                f"{queue_limit.MAX_WAITING:,} runs of {run.workflow} wait in this queue, which is the limit: "
                "start it again once the queue has moved"
            )


@handles
async def cancel(call: Call, request: q.Cancel) -> Run:
    summary = await call.summary(request.run)
    if not summary.status.final and not call.storage.keyring.holds(summary.level):
        record = Record(Kind.CANCEL, call.now(), detail=actor(call))
        await call.storage.store.commit([await mail.delivery(call.storage, request.run, record)])
    else:
        await _order(call, summary, Kind.CANCEL)
    summary = await call.summary(request.run)
    if call.caller is not None and Scope.READ not in call.caller.scopes:
        return await views.run_view(call, summary)
    return await reading.whole(call, summary)


@handles
async def set_variable(call: Call, request: q.SetVariable) -> None:
    await call.summary(request.run)
    projected = await posting.load_state(call.storage, request.run)
    values = encode({request.name: request.value})
    await posting.post(
        call.storage, projected, Record(Kind.VARIABLE, call.now(), detail=actor(call), payload=values)
    )


@handles
async def send(call: Call, request: q.Send) -> Sent:
    cause = {} if call.caller is None else {"caller": call.caller.name}
    name = request.id or os.urandom(12).hex()
    if (level := request.clearance) not in (None, *(levels := call.storage.trust.levels)):
        raise Invalid(f"{level!r} is not a level of this mesh: use one of {', '.join(levels)}", "clearance")
    await room.require(call.storage.store, "messages")
    try:
        return Sent(
            await inboxes.send(call.storage, call.tenant, request.agent, name, request.message, cause, level)
        )
    except inboxes.Reused as error:
        raise Conflict(str(error), "id") from None
    except inboxes.InboxFull as error:
        raise Overloaded(str(error), "agent") from None


@handles
async def pause(call: Call, request: q.Pause) -> Run:
    await _order(call, await call.summary(request.run), Kind.PAUSE)
    return await reading.whole(call, await call.summary(request.run))


@handles
async def release(call: Call, request: q.Release) -> Run:
    run, store = request.run, call.storage.store
    summary = await call.summary(run)
    if summary.hold == RESTORED and call.serving is None and call.storage.marks.noticed:
        # A program that resumes its runs as it starts knows nothing of the restore.
        raise Conflict(f"run {run} stays held: {RESTORED}", "run")
    if not request.keep_paused:
        with suppress(Damaged, Malformed):
            await _order(call, summary, Kind.RESUME)
    if await holds.held(store, run):
        await holds.release(store, [run], lambda each: call.record(Act.RELEASE_RUN, each.id))
    if call.cell is not None:
        call.cell.want(run)
    return await reading.whole(call, await call.summary(run))


async def _order(call: Call, run: Summary, kind: Kind) -> None:
    """A run that has ended, or is as it is asked to be, is left so."""
    if run.status.final:
        return
    storage = call.storage
    projected = await posting.load_state(storage, run.id)
    with suppress(MovedOn):
        projected = await posting.post(storage, projected, Record(kind, call.now(), detail=actor(call)))
    # With no coordinator about to tell them, a child could be taken up before its parent, and run steps.
    if run.hold or not await members.live(storage.store, storage.trust):
        await posting.pass_down(storage, projected.run)


async def _mocked(call: Call, file: q.MockFile, workflow: Workflow, now: int) -> Record:
    from cellmesh.coordinator.mocks import mock_table

    require(call.caller, Scope.ADMIN, "starting a mocked run")
    try:
        table = await asyncio.to_thread(mock_table, file.text, file.name, workflow, call.storage.unmocked)
        return table_record(table, now)
    except (DocumentError, NotJson) as error:
        raise Invalid(str(error), "mock") from None


def by(call: Call) -> dict[str, str] | None:
    """Who acted, for the detail of an entry."""
    detail = {} if call.person is None else {"by": call.person.name}
    return detail | ({} if call.caller is None else {"caller": call.caller.name}) or None


def actor(call: Call) -> dict[str, str] | None:
    """As `by`, or else the user of a process that holds the store."""
    return by(call) or ({"user": user} if (user := call.actor.user) else None)


async def workflow_of(call: Call, request: q.Start | q.Rerun | Migrate) -> Workflow:
    if (request.workflow is None) == (request.document is None and request.sources is None):
        raise Invalid("give either `workflow`, a published name, or a `document`", "workflow")
    if request.workflow is not None:
        return await call.definitions.named(request.workflow, or_file=call.caller is None)
    require(call.caller, Scope.ADMIN, "starting a document that is not published")
    return await call.definitions.given(q.OfDocument(document=request.document, sources=request.sources))


async def _first(call: Call, new: starts.NewRun, given: Json) -> Summary:
    """The run that an earlier start with this key made, or that this start made after all."""
    repeat, keyed = new.summary, await _earlier(call, new)
    if keyed is None:
        return await call.summary(repeat.id)
    if keyed.input == starts.WITHDRAWN:
        raise Conflict("this key was withdrawn before it started a run: use a new key", "key")
    if not keyed.is_for(call.storage.keyring, given):
        raise Conflict(
            f"this key already started the run {keyed.run}, with other input: use a new key", "key"
        )
    first = await call.summary(keyed.run)
    if (first.mock, first.rerun_of) != (repeat.mock, repeat.rerun_of):
        kind = "a mocked run" if first.mock else "a rerun" if first.rerun_of else "a plain run"
        raise Conflict(f"this key already started {keyed.run}, {kind}: use a new key", "key")
    if call.cell is not None:
        call.cell.want(keyed.run)
    return first
