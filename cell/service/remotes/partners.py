"""Serving a caller that is itself a mesh: its handshake, and its questions about its children."""

import base64
import hmac
import os
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client import remotes as wire
from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import Conflict, Forbidden, Invalid
from cellmesh.cell.client.remotes import Partner, Terms, Withdrawn
from cellmesh.cell.service import grants
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.identity import directory
from cellmesh.cell.service.identity.directory import Account
from cellmesh.cell.service.runs import driving
from cellmesh.coordinator.core.ids import run_id
from cellmesh.coordinator.runs import clock, keys, notices, snapshots, summaries
from cellmesh.coordinator.runs.loading import load
from cellmesh.coordinator.runs.remote_links import Standing
from cellmesh.coordinator.runs.starts import WITHDRAWN, Keyed
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.admin import Act
from cellmesh.journal.store.contract import Created, Put


class Announcement(Struct, frozen=True):
    format: Literal[1]
    issue: str
    """Names the account's secret, with which the announcement lapses."""
    notice_url: str | None
    form_url: str | None


async def listener(storage: Storage, tenant: str, caller: str) -> tuple[str, str] | None:
    """Where a caller's notices go, and the secret that signs them."""
    item = await storage.store.get(notices.announcement_key(tenant, caller))
    account = await directory.account(storage, directory.client_id(tenant, caller))
    if item is None or account is None:
        return None
    announced = msgspec.json.decode(item.value, type=Announcement)
    if announced.notice_url is None or announced.issue != _issue(account):
        return None
    return announced.notice_url, _notice_secret(account)


@handles
async def handshake(call: Call, request: wire.Handshake) -> Terms:
    if cause := wire.mismatch(request.oldest_wire, request.wire):
        raise Invalid(cause, "wire")
    wire.check_addresses(request, call.plain_hosts)
    storage, name = call.storage, "" if call.caller is None or call.visitor else call.caller.name
    while True:
        account, unchanged = await directory.read_account(storage, call.tenant, name)
        if account is None:
            raise Forbidden("only a caller with client credentials can do a handshake: connect with a URL")
        caller = account.caller
        announced = Announcement(1, _issue(account), request.notice_url, request.form_url)
        announcing = Put(notices.announcement_key(call.tenant, name), msgspec.json.encode(announced))
        if request.presence_url in (None, caller.presence_return):
            landed = await storage.store.commit([announcing], [unchanged])
        else:
            level = grants.allowed(storage, None, caller.clearance)
            caller = replace(caller, presence_return=request.presence_url, clearance=level)
            changed = replace(account, caller=caller)
            landed = await call.grant(Act.CHANGE_CALLER, name, caller, unchanged, changed, announcing)
        if landed:
            break
    partner = Partner(
        oldest_wire=wire.OLDEST_WIRE,
        wire=wire.WIRE,
        mesh=call.storage.trust.mesh,
        tenant=call.tenant,
        identity_scheme=caller.identity_scheme,
        proofs=caller.proofs,
    )
    return Terms(partner, _notice_secret(account))


@handles
async def standing(call: Call, request: wire.GetStanding) -> Standing:
    summary = await call.summary(request.run)
    brief = Standing(run=summary.id, status=summary.status, sequence=_sequence(summary))
    if not (summary.status.final or (summary.notify_variables and brief.sequence > request.after)):
        return brief
    call.may_serve(summary)
    if (
        loaded := await load(call.storage, summary.id, await snapshots.read(call.storage, summary.id))
    ) is None:
        raise Conflict(f"the journal of the run {summary.id} has been removed")
    variables = notices.chosen(summary, loaded.run.variables)
    if not summary.status.final or (ending := loaded.run.ending) is None:
        # Values that were read across a change belong to neither sequence.
        steady = _sequence(await call.summary(request.run)) == brief.sequence
        return replace(brief, variables=variables if steady else None)
    return replace(
        brief,
        variables=variables,
        mesh=call.storage.trust.mesh,
        seal=loaded.head.hash.hex(),
        output=ending.output,
        error=ending.error,
    )


@handles
async def withdraw(call: Call, request: wire.Withdraw) -> Withdrawn:
    store, caller = call.storage.store, None if call.caller is None else call.caller.name
    key = keys.start_key(call.storage.keyring, call.tenant, caller, request.workflow, request.key)
    while (item := await store.get(key)) is None:
        # It names a run that is never made, so that retention lets go of it as of any other key.
        spent = Keyed(run_id(clock.now(), os.urandom(10)), WITHDRAWN)
        await store.commit([Put(key, msgspec.json.encode(spent))], [Created(key, 0)])
    run = msgspec.json.decode(item.value, type=Keyed).run
    if await summaries.read(store, run) is None:
        return Withdrawn(None)
    await driving.cancel(call, q.Cancel(run=run))
    return Withdrawn(run)


def _sequence(summary: Summary) -> int:
    return 0 if summary.told is None else summary.told.sequence


def _notice_secret(account: Account) -> str:
    """Derived, so that a handshake whose answer is lost leaves the earlier secret good."""
    return "whsec_" + base64.b64encode(hmac.digest(account.token_key, b"\0notices", "sha256")).decode()


def _issue(account: Account) -> str:
    return keys.tag(account.secret)
