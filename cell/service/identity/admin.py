"""Managing a tenant's callers, people and definitions."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.documents import sources_of
from cellmesh.cell.client.errors import Conflict, NotFound
from cellmesh.cell.client.views import Caller, Credentials, Definition, Person, Scope
from cellmesh.cell.service import grants
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.identity import directory
from cellmesh.cell.service.identity.directory import Account, Listed
from cellmesh.cell.worker import members
from cellmesh.dsl.values import Json
from cellmesh.executors.details import Scheme
from cellmesh.journal.admin import Act
from cellmesh.journal.store.contract import Modified


@handles
async def definitions(call: Call, request: q.ListDefinitions) -> list[Definition]:
    listed, trust = await call.definitions.listed(), call.storage.trust
    if request.all:
        return listed
    live = await members.live(call.storage.store, trust)
    # Only a serving cell takes the steps of another's runs.
    cells = [cell for member, cell in live if member.url or call.cell is None]
    cells += [] if call.cell is None else [call.cell.member.candidate(trust)]
    return [each for each in listed if await call.definitions.can_run(each, cells)]


@handles
async def publish(call: Call, request: q.Publish) -> Definition:
    return await call.definitions.publish(await call.definitions.given(request), call.record)


@handles
async def sources(call: Call, request: q.GetSources) -> list[str]:
    return list(sources_of(await call.definitions.named(request.name)))


@handles
async def publish_contract(call: Call, request: q.PublishContract) -> None:
    await call.definitions.publish_contract(request.name, request.terms, call.record)


@handles
async def contract(call: Call, request: q.GetContract) -> dict[str, Json]:
    if (terms := await call.definitions.contract(request.name)) is None:
        raise NotFound(f"no contract named {request.name!r} is published", "name")
    return dict(terms)


@handles
async def callers(call: Call, request: q.ListCallers) -> list[Caller]:
    return await directory.all_callers(call.storage, call.tenant)


@handles
async def add_caller(call: Call, request: q.AddCaller) -> Credentials:
    caller = Caller(
        name=request.name,
        tenant=call.tenant,
        client_id=directory.client_id(call.tenant, request.name),
        scopes=tuple(map(Scope, request.scopes)),
        proofs=tuple(map(Scheme, request.proofs)),
        identity_scheme=request.identity_scheme,
        presence_return=request.presence_return,
        presence_seconds=request.presence_seconds or 0,
        consent=request.consent,
        clearance=grants.allowed(call.storage, request.clearance),
    )
    account, secret = Account.issue(caller)
    old, unchanged = await directory.read_account(call.storage, call.tenant, caller.name)
    if old or not await call.grant(Act.ADD_CALLER, caller.name, caller, unchanged, account):
        raise Conflict(f"there is a caller {caller.name!r} already: change it, or rotate its secret", "name")
    return Credentials(caller, secret)


@handles
async def change_caller(call: Call, request: q.ChangeCaller) -> Caller:
    def change(old: Account) -> Account:
        level = grants.allowed(call.storage, request.clearance, old.caller.clearance)
        return replace(old, caller=replace(old.caller, **_given(request) | {"clearance": level}))

    return await _revise(call, Act.CHANGE_CALLER, request.name, change)


@handles
async def rotate_secret(call: Call, request: q.RotateSecret) -> Credentials:
    fresh, secret = Account.issue((await _account(call, request.name))[0].caller)

    def change(old: Account) -> Account:
        level = grants.allowed(call.storage, None, old.caller.clearance)
        return replace(fresh, caller=replace(old.caller, clearance=level))

    return Credentials(await _revise(call, Act.ROTATE_SECRET, request.name, change), secret)


@handles
async def remove_caller(call: Call, request: q.RemoveCaller) -> None:
    while True:
        _, unchanged = await _account(call, request.name)
        if await call.grant(Act.REMOVE_CALLER, request.name, None, unchanged, None):
            return


@handles
async def people(call: Call, request: q.ListPeople) -> list[Person]:
    return await directory.all_people(call.storage, call.tenant)


@handles
async def save_person(call: Call, request: q.SavePerson) -> Person:
    storage, name = call.storage, request.name
    while True:
        found, unchanged = await directory.read_listed(storage, call.tenant, name)
        # A removal took every role.
        old = found or Listed(
            1, Person(name), roles_set=await directory.has_known(storage, call.tenant, name)
        )
        level = grants.allowed(storage, request.clearance, old.person.clearance)
        person = replace(old.person, **_given(request) | {"clearance": level})
        listed = Listed(1, person, old.blocks + person.blocked, old.roles_set or request.roles is not None)
        if await call.grant(Act.CHANGE_PERSON if found else Act.ADD_PERSON, name, person, unchanged, listed):
            return person


@handles
async def remove_person(call: Call, request: q.RemovePerson) -> None:
    while True:
        found, unchanged = await directory.read_listed(call.storage, call.tenant, request.name)
        if found is None:
            raise NotFound(
                f"there is no person {request.name!r}: `cellmesh admin people list` lists them", "name"
            )
        if await call.grant(Act.REMOVE_PERSON, request.name, None, unchanged, None):
            return


def _given(request: q.ChangeCaller | q.SavePerson) -> dict[str, object]:
    return {name: value for name, value in msgspec.structs.asdict(request).items() if value is not None}


async def _account(call: Call, name: str) -> tuple[Account, Modified]:
    found, unchanged = await directory.read_account(call.storage, call.tenant, name)
    if found is None:
        raise NotFound(f"there is no caller {name!r}: `cellmesh admin callers list` lists them", "name")
    return found, unchanged


async def _revise(call: Call, act: Act, name: str, change: Callable[[Account], Account]) -> Caller:
    while True:
        old, unchanged = await _account(call, name)
        new = change(old)
        if await call.grant(act, new.caller.name, new.caller, unchanged, new):
            return new.caller
