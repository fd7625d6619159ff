"""Managing a tenant's remotes."""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from cellmesh.cell.client import remotes as wire
from cellmesh.cell.client.errors import Conflict, Invalid, NotFound
from cellmesh.cell.client.remotes import Remote, Saved
from cellmesh.cell.client.views import Definition
from cellmesh.cell.service import grants
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.remotes import records as records
from cellmesh.cell.service.remotes.records import Kept
from cellmesh.coordinator.runs import remote_links
from cellmesh.coordinator.runs.remote_links import Refusal, Silent, Want
from cellmesh.executors.subgraph import DEFAULT_REMOTE, Subgraph
from cellmesh.journal.admin import Act
from cellmesh.journal.store.contract import Modified, Unavailable, scan

MAX_REMOTES = 1000
"""Of one tenant."""
_REACH = ("url", "client_id", "secret")
"""Which mesh it is, and who we are there."""


@handles
async def remotes(call: Call, request: wire.ListRemotes) -> list[Remote]:
    return await records.listed(call.storage, call.tenant)


@handles
async def save(call: Call, request: wire.SaveRemote) -> Saved:
    key = records.key(call.tenant, request.name)
    _check(call, request)
    revision = None
    while revision is None:
        old, unchanged = await records.read(call.storage, key)
        kept = records.capped(
            call.storage, await _changed(call, old, request), call.storage.signer().clearance
        )
        detail = msgspec.structs.asdict(kept.remote) | {"default": request.default}
        revision = await call.grant(Act.SAVE_REMOTE, request.name, detail, unchanged, kept)
    if request.default is not None:
        await _mark(call, request.name, request.default)
    warning = None
    try:
        if not kept.remote.disabled:
            kept = await _handshake(call, kept, revision)
    except (Refusal, Silent) as cause:
        warning = (
            f"the remote {request.name!r} is saved, but the handshake failed: {cause}. Save it again to retry"
        )
    default = (await records.marked(call.storage, call.tenant))[0] == request.name
    return Saved(replace(kept.remote, default=default), warning)


@handles
async def remove(call: Call, request: wire.RemoveRemote) -> None:
    name = request.name
    while True:
        unchanged = await _require(call, name)
        if user := await _user(call, name):
            raise Conflict(f"the remote {name!r} cannot be removed, since {user}: disable it instead", "name")
        await _mark(call, name, False)
        if await call.grant(Act.REMOVE_REMOTE, name, None, unchanged, None):
            return


@handles
async def workflows(call: Call, request: wire.ListRemoteWorkflows) -> list[Definition]:
    storage, tenant = call.storage, call.tenant
    try:
        name = await records.resolve(storage, tenant, request.name)
        await _require(call, name)
        return await _gateway(call).workflows(tenant, await records.usable(storage, tenant, name))
    except Refusal as cause:
        raise Conflict(f"the remote {request.name!r} cannot be asked: {cause}", "name") from None
    except Silent as cause:
        raise Unavailable(f"the remote {request.name!r} cannot be asked: {cause}") from None


async def _mark(call: Call, name: str, default: bool) -> None:
    while True:
        mark, unchanged = await records.marked(call.storage, call.tenant)
        if (mark == name) == default:
            return
        if await call.grant(Act.MARK_REMOTE, name, {"default": default}, unchanged, name if default else ""):
            return


async def _require(call: Call, name: str) -> Modified:
    found, unchanged = await records.read(call.storage, records.key(call.tenant, name))
    if found is None:
        raise NotFound(f"there is no remote {name!r}: `cellmesh admin remotes list` lists them", "name")
    return unchanged


def _gateway(call: Call) -> records.RemoteGateway:
    if call.gateway is None:
        raise Refusal("this client has no cell's config, and so no secret")
    return call.gateway


def _check(call: Call, request: wire.SaveRemote) -> None:
    if request.name == DEFAULT_REMOTE:
        raise Invalid(
            f"in a document `{DEFAULT_REMOTE}` means the default remote: choose another name", "name"
        )
    wire.check_addresses(request, call.plain_hosts)
    grants.allowed(call.storage, request.clearance)
    if not all(text.isprintable() for pair in (request.topology or {}).items() for text in pair):
        raise Invalid("topology must be printable text", "topology")


async def _changed(call: Call, old: Kept | None, request: wire.SaveRemote) -> Kept:
    fields = msgspec.structs.asdict(request)
    given = {name: value for name, value in fields.items() if value is not None and name != "default"}
    if old is None:
        if missing := next((field for field in _REACH if field not in given), None):
            raise Invalid(f"there is no remote {request.name!r} yet, and a new one needs {missing}", missing)
        if len(await records.listed(call.storage, call.tenant)) >= MAX_REMOTES:
            raise Conflict(f"the tenant has {MAX_REMOTES:,} remotes, which is the limit: remove one", "name")
        return Kept(1, call.tenant, Remote(**given))
    remote = replace(old.remote, **given)
    if all(getattr(remote, field) == getattr(old.remote, field) for field in _REACH):
        return replace(old, remote=remote)
    return Kept(1, call.tenant, replace(remote, partner=None))


async def _handshake(call: Call, kept: Kept, revision: int) -> Kept:
    terms = await _gateway(call).handshake(call.tenant, kept.remote)
    if cause := wire.mismatch(terms.partner.oldest_wire, terms.partner.wire):
        raise Refusal(cause)
    shaken = Kept(1, call.tenant, replace(kept.remote, partner=terms.partner), terms.notice_secret)
    unchanged = Modified(records.key(call.tenant, kept.remote.name), revision)
    if not await call.grant(Act.HANDSHAKE, kept.remote.name, terms.partner, unchanged, shaken):
        raise Refusal("the remote was changed meanwhile")
    return shaken


async def _user(call: Call, name: str) -> str | None:
    """What still needs the remote."""
    store, names = call.storage.store, {name}
    with suppress(Refusal):
        if await records.resolve(call.storage, call.tenant, DEFAULT_REMOTE) == name:
            names.add(DEFAULT_REMOTE)
    for definition in await call.definitions.listed():
        family = (await call.definitions.named(definition.name)).family().values()
        settings = (node.settings for member in family for node in member.by_address.values())
        if any(isinstance(each, Subgraph) and each.remote in names for each in settings):
            return f"the workflow {definition.name!r} names it"
    async for item in scan(store, remote_links.LINKS):
        link = remote_links.decode(item.value)
        if (link.tenant, link.remote) == (call.tenant, name) and link.want is not Want.ORPHAN:
            return "a run waits for a child there"
    return None
