"""Managing a tenant's callers, people and definitions."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from cellmesh.cell.client import requests as q
from cellmesh.cell.client.documents import sources_of
from cellmesh.cell.client.errors import Conflict, NotFound
from cellmesh.cell.client.views import Caller, Credentials, Definition, Person, Scope
from cellmesh.cell.service.calls import Call, handles
from cellmesh.cell.service.identity import directory
from cellmesh.cell.service.identity.directory import Account, Listed
from cellmesh.cell.worker import members
from cellmesh.dsl.values import Json
from cellmesh.executors.details import Scheme
from cellmesh.journal.admin import Act
from cellmesh.journal.store.contract import Created, Delete, Modified, Put, scan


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
    return await call.definitions.publish(await call.definitions.given(request))


@handles
async def sources(call: Call, request: q.GetSources) -> list[str]:
    return list(sources_of(await call.definitions.named(request.name)))


@handles
async def publish_contract(call: Call, request: q.PublishContract) -> None:
    await call.definitions.publish_contract(request.name, request.terms)


@handles
async def contract(call: Call, request: q.GetContract) -> dict[str, Json]:
    if (terms := await call.definitions.contract(request.name)) is None:
        raise NotFound(f"no contract named {request.name!r} is published", "name")
    return dict(terms)


@handles
async def callers(call: Call, request: q.ListCallers) -> list[Caller]:
    items = scan(call.storage.store, directory.callers(call.tenant))
    found = [msgspec.json.decode(item.value, type=Account).caller async for item in items]
    return sorted(found, key=lambda caller: caller.name)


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
    )
    account, secret = Account.issue(caller)
    key = directory.caller_key(call.tenant, caller.name)
    writes = call.record(Act.ADD_CALLER, caller.name, caller, grant=Put(key, msgspec.json.encode(account)))
    if await call.storage.store.commit(writes, [Created(key, 0)]) is None:
        raise Conflict(f"there is a caller {caller.name!r} already: change it, or rotate its secret", "name")
    return Credentials(caller, secret)


@handles
async def change_caller(call: Call, request: q.ChangeCaller) -> Caller:
    changes = _given(request)
    changed = await _revise(
        call, Act.CHANGE_CALLER, request.name, lambda old: replace(old, caller=replace(old.caller, **changes))
    )
    return changed.caller


@handles
async def rotate_secret(call: Call, request: q.RotateSecret) -> Credentials:
    fresh, secret = Account.issue((await _account(call, request.name))[0].caller)
    changed = await _revise(
        call, Act.ROTATE_SECRET, request.name, lambda old: replace(fresh, caller=old.caller)
    )
    return Credentials(changed.caller, secret)


@handles
async def remove_caller(call: Call, request: q.RemoveCaller) -> None:
    await _account(call, request.name)
    await call.storage.store.commit(
        [
            Delete(directory.caller_key(call.tenant, request.name)),
            *call.record(Act.REMOVE_CALLER, request.name),
        ]
    )


@handles
async def people(call: Call, request: q.ListPeople) -> list[Person]:
    items = scan(call.storage.store, directory.people(call.tenant))
    found = [msgspec.json.decode(item.value, type=Listed).person async for item in items]
    return sorted(found, key=lambda person: person.name)


@handles
async def save_person(call: Call, request: q.SavePerson) -> Person:
    store, key = call.storage.store, directory.person_key(call.tenant, request.name)
    removed = directory.removed_key(call.tenant, request.name)
    while True:
        if (item := await store.get(key)) is not None:
            old = msgspec.json.decode(item.value, type=Listed)
        else:  # A removal took every role.
            old = Listed(1, Person(request.name), roles_set=await store.get(removed) is not None)
        person = replace(old.person, **_given(request))
        listed = Listed(1, person, old.blocks + person.blocked, old.roles_set or request.roles is not None)
        unchanged = Modified(key, item.modified if item else 0)
        act = Act.CHANGE_PERSON if item else Act.ADD_PERSON
        writes = call.record(act, person.name, person, grant=Put(key, msgspec.json.encode(listed)))
        if await store.commit([*writes, Delete(removed)], [unchanged]):
            return person


@handles
async def remove_person(call: Call, request: q.RemovePerson) -> None:
    if await directory.person(call.storage.store, call.tenant, request.name) is None:
        raise NotFound(
            f"there is no person {request.name!r}: `cellmesh admin people list` lists them", "name"
        )
    removed = Put(directory.removed_key(call.tenant, request.name), b"")
    await call.storage.store.commit(
        [
            Delete(directory.person_key(call.tenant, request.name)),
            removed,
            *call.record(Act.REMOVE_PERSON, request.name),
        ]
    )


def _given(request: q.ChangeCaller | q.SavePerson) -> dict[str, object]:
    return {name: value for name, value in msgspec.structs.asdict(request).items() if value is not None}


async def _account(call: Call, name: str) -> tuple[Account, int]:
    if (item := await call.storage.store.get(directory.caller_key(call.tenant, name))) is None:
        raise NotFound(f"there is no caller {name!r}: `cellmesh admin callers list` lists them", "name")
    return msgspec.json.decode(item.value, type=Account), item.modified


async def _revise(call: Call, act: Act, name: str, change: Callable[[Account], Account]) -> Account:
    key = directory.caller_key(call.tenant, name)
    while True:
        old, revision = await _account(call, name)
        new = change(old)
        writes = call.record(act, name, new.caller, grant=Put(key, msgspec.json.encode(new)))
        if await call.storage.store.commit(writes, [Modified(key, revision)]):
            return new
