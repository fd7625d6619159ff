"""The operations around signing in: who is calling, an admin's link, and a caller's presence key."""

from operator import attrgetter

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import NotFound, Unproven
from cellmesh.cell.client.views import Me, Presence, PresenceKey, Scope, SignInLink
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.identity import credentials, directory, proofs
from cellmesh.cell.service.identity.credentials import Kind
from cellmesh.cell.worker import members
from cellmesh.executors.details import Scheme
from cellmesh.journal.admin import Act

CODE_SECONDS = 120
LINK_PATH = "/signin/link"


@handles
async def me(call: Call, request: q.GetMe) -> Me:
    caller, visitor, person = call.caller, call.visitor, call.person
    return Me(
        tenant=call.tenant,
        caller=None if caller is None or visitor is not None else caller.name,
        scopes=tuple(Scope) if caller is None else caller.scopes,
        person=None if person is None else person.name,
        roles=() if person is None else person.roles,
        proof=None if person is None else person.scheme,
        csrf=None if visitor is None else visitor.csrf,
        takes_names=caller is None or proofs.takes_names(caller),
    )


@handles
async def sign_in_link(call: Call, request: q.MakeSignInLink) -> SignInLink:
    if await directory.person(call.storage, call.tenant, request.name) is None:
        raise NotFound(f"there is no person {request.name!r}: `cellmesh admin people add` adds one", "name")
    record = call.record(Act.SIGN_IN_LINK, request.name, {"seconds": request.seconds})
    code = await credentials.issue(
        call.storage, Kind.LINK, call.tenant, request.name, request.seconds, admin_record=record
    )
    cells = sorted(
        (member for member, _ in await members.live(call.storage.store, call.storage.trust)),
        key=attrgetter("name"),
    )
    origins = [cell.sign_in_url for cell in cells]
    if call.serving is None:  # A caller over HTTP knows a better address than the one that peers use.
        origins += [cell.url for cell in cells if not cell.draining]
    path, origin = f"{LINK_PATH}?code={code}", next(filter(None, origins), None)
    return SignInLink(path, request.seconds, origin and origin.rstrip("/") + path)


@handles
async def redeem(call: Call, request: q.RedeemPresence) -> PresenceKey:
    proofs.granted(call.caller, Scheme.PRESENCE)
    held = await credentials.find(call.storage, request.code, Kind.CODE, call.tenant, call.caller)
    if held is not None:
        seconds = held.record.key_seconds
        if key := await credentials.exchange(call.storage, held, Kind.KEY, seconds):
            return PresenceKey(held.person.name, seconds, key)
    raise Unproven(
        f"the code is used, older than {CODE_SECONDS} s, or not for this caller: "
        "send the person to /presence again",
        "code",
    )


@handles
async def status(call: Call, request: q.GetPresence) -> Presence:
    proofs.granted(call.caller, Scheme.PRESENCE)
    held = await proofs.presence_key(call.storage, call.tenant, call.caller, request.key, "key")
    return Presence(held.person.name, held.record.seconds_left)
