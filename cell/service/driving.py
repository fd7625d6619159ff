"""Starting, changing and stopping runs."""

import asyncio
import os
from contextlib import suppress

import msgspec

from cellmesh.cell.service import reading
from cellmesh.cell.service.calls import Call, handles, require
from cellmesh.cell.wire import operations as ops
from cellmesh.cell.wire import requests as q
from cellmesh.cell.wire.errors import Conflict, Invalid
from cellmesh.cell.wire.views import Run, Scope, Sent
from cellmesh.coordinator.core.ids import run_id
from cellmesh.coordinator.core.origin import Origin, Status
from cellmesh.coordinator.core.run import MovedOn
from cellmesh.coordinator.driver import clock, inboxes, keys, mail, posting, starts, summaries
from cellmesh.coordinator.driver.summaries import Summary
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json, NotJson, encode
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Modified, Unavailable

START_SECONDS = 15.0


@handles(ops.START)
async def start(call: Call, request: q.Start) -> Run:
    workflow = await _workflow(call, request)
    origin = Origin(
        workflow=workflow.name,
        digest=workflow.digest,
        tenant=call.tenant,
        caller=None if call.caller is None else call.caller.name,
        initiator=None if call.person is None else call.person.name,
        published=request.workflow is not None,
        label=request.label,
        correlation=request.correlation,
    )
    plan = call.storage.plans.of(origin, workflow)
    if plan.faults:
        raise Invalid("; ".join(plan.faults), "workflow")
    given, now = checked_input(workflow, request.input), clock.now()
    try:
        new = starts.prepare(
            run_id(now, os.urandom(10)),
            plan,
            origin,
            given,
            now,
            key=request.key,
            notify_status=request.notify_status,
            notify_variables=request.notify_variables,
        )
        async with asyncio.timeout(START_SECONDS):
            made = await (starts.submit(call.storage, new) if call.cell is None else call.cell.begin(new))
    except NotJson as error:
        raise Invalid(f"input: {error}", "input") from None
    except TimeoutError:
        raise Unavailable(
            "the store does not answer. The run may yet start: give a key to repeat safely"
        ) from None
    return await reading.brief(call, new.summary if made else await _first(call, new.summary, given))


@handles(ops.CANCEL)
async def cancel(call: Call, request: q.Cancel) -> Run:
    if not (await call.summary(request.run)).status.final:
        with suppress(MovedOn):
            outlook = await posting.foresee(call.storage, request.run)
            await posting.post(call.storage, outlook, Record(Kind.CANCEL, clock.now()))
    return await reading.whole(call, await call.summary(request.run))


@handles(ops.SET_VARIABLE)
async def set_variable(call: Call, request: q.SetVariable) -> None:
    await call.summary(request.run)
    outlook = await posting.foresee(call.storage, request.run)
    values = encode({request.name: request.value})
    await posting.post(
        call.storage, outlook, Record(Kind.VARIABLE, clock.now(), detail=by(call), payload=values)
    )


@handles(ops.SEND)
async def send(call: Call, request: q.Send) -> Sent:
    cause = {} if call.caller is None else {"caller": call.caller.name}
    name = request.id or os.urandom(12).hex()
    try:
        return Sent(
            await inboxes.send(call.storage, call.tenant, request.agent, name, request.message, cause)
        )
    except inboxes.Reused as error:
        raise Conflict(str(error), "id") from None


@handles(ops.RELEASE)
async def release(call: Call, request: q.Release) -> Run:
    run, store = request.run, call.storage.store
    await call.summary(run)
    if (found := await summaries.read(store, run)) and found[0].hold:
        freed = msgspec.structs.replace(found[0], status=Status.RUNNING, hold=None)
        writes = [*summaries.writes(found[0], freed), mail.call(run)]
        await store.commit(writes, [Modified(keys.summary(run), found[1])])
    if call.cell is not None:
        call.cell.want(run)
    return await reading.brief(call, await call.summary(run))


def by(call: Call) -> dict[str, str] | None:
    """Who acted, for the detail of an entry."""
    detail = {} if call.person is None else {"by": call.person.name}
    return detail | ({} if call.caller is None else {"caller": call.caller.name}) or None


def checked_input(workflow: Workflow, given: Json) -> Json:
    """With the schema's defaults applied."""
    given = {} if given is None else given
    if workflow.inputs is not None:
        given = workflow.inputs.with_defaults(given)
        if faults := workflow.inputs.faults(given):
            raise Invalid(f"the input does not fit {workflow.name}: {'; '.join(faults)}", "input")
    return given


async def _workflow(call: Call, request: q.Start) -> Workflow:
    if (request.workflow is None) == (request.document is None and request.sources is None):
        raise Invalid("give either `workflow`, a published name, or a `document`", "workflow")
    if request.workflow is not None:
        return await call.definitions.named(request.workflow)
    require(call.caller, Scope.ADMIN, "starting a document that is not published")
    return await call.definitions.given(request)


async def _first(call: Call, repeat: Summary, given: Json) -> Summary:
    """The run that an earlier start with this key made, or that this start made after all."""
    item = repeat.start_key and await call.storage.store.get(repeat.start_key)
    if not item:
        return await call.summary(repeat.id)
    keyed = msgspec.json.decode(item.value, type=starts.Keyed)
    if keyed.input != starts.fingerprint(keyed.run, given):
        raise Conflict(
            f"this key already started the run {keyed.run}, with other input: use a new key", "key"
        )
    if call.cell is not None:
        call.cell.want(keyed.run)
    return await call.summary(keyed.run)
