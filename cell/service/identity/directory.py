"""A tenant's callers and people, as the store keeps them."""

import hashlib
import secrets
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client.views import Caller, Person
from cellmesh.cell.service import grants
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.coordinator.ledger import admin_log, changes
from cellmesh.coordinator.ledger.admin_log import Effects
from cellmesh.coordinator.ledger.changes import Recorded
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.keys import CALLERS, PEOPLE
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.details import Scheme
from cellmesh.journal.admin import Act
from cellmesh.journal.certificates import Certificate
from cellmesh.journal.store.contract import Modified, Put, Store

RECERTIFIED = "recertified/"


class Account(Struct, frozen=True):
    format: Literal[1]
    caller: Caller
    secret: bytes
    """Its hash. The secret is 256 random bits, so a slow hash would add nothing."""
    token_key: bytes
    """Signs its tokens, which therefore end with the account or its secret."""

    @staticmethod
    def issue(caller: Caller) -> tuple["Account", str]:
        secret = f"cms_{secrets.token_urlsafe(32)}"
        return Account(1, caller, hashed(secret), secrets.token_bytes(32)), secret


class Listed(Struct, frozen=True):
    format: Literal[1]
    person: Person
    blocks: int = 0
    """How often they were blocked. Sessions and keys from before a block do not outlast it."""
    roles_set: bool = True
    """Until an admin sets their roles, a signed vote has those of its certificate."""


class Recertified(Struct, frozen=True):
    """A person was enrolled again with fewer roles. Their older certificates prove only the roles kept."""

    format: Literal[1]
    not_before: int
    """Of the new certificate."""
    roles: tuple[str, ...]


class Visitor(Caller, frozen=True, kw_only=True):
    """A person who is signed in at the mesh, and calls it with no program in between."""

    person: Person
    csrf: str


def visitor(tenant: str, person: Person, csrf: str) -> Visitor:
    """No caller's name has a colon, so the runs that a person starts are no program's."""
    name = f"person:{person.name}"
    return Visitor(
        name=name,
        tenant=tenant,
        client_id=f"{name}@{tenant}",
        scopes=person.scopes,
        proofs=(Scheme.SIGNATURE,),
        identity_scheme="none",
        clearance=person.clearance,
        person=person,
        csrf=csrf,
    )


def hashed(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def client_id(tenant: str, name: str) -> str:
    """The tenant is part of a caller's identity, so nothing can move it to another."""
    return name if tenant == DEFAULT_TENANT else f"{name}@{tenant}"


def callers(tenant: str) -> str:
    return f"{CALLERS}{keys.tag(tenant)}/"


def caller_key(tenant: str, name: str) -> str:
    return callers(tenant) + keys.tag(name)


def people(tenant: str) -> str:
    return f"{PEOPLE}{keys.tag(tenant)}/"


def person_key(tenant: str, name: str) -> str:
    return people(tenant) + keys.tag(name)


def recertified_key(name: str) -> str:
    """A certificate is the whole mesh's, not a tenant's."""
    return RECERTIFIED + keys.tag(name)


async def recertify(storage: Storage, certificate: Certificate) -> None:
    key, kept = recertified_key(certificate.name), Recertified(1, certificate.not_before, certificate.roles)
    detail = {"purpose": certificate.purpose, "roles": certificate.roles}
    record = admin_log.record(
        storage, Act.WITHDRAW_ROLES, certificate.name, detail, effects=Effects(keys=[key])
    )
    await storage.store.commit([Put(key, msgspec.json.encode(kept)), *record])


async def certified_roles(store: Store, certificate: Certificate) -> tuple[str, ...]:
    """Those of its roles that no later certificate has taken away."""
    item = await store.get(recertified_key(certificate.name))
    later = item and msgspec.json.decode(item.value, type=Recertified)
    if not later or later.not_before < certificate.not_before:
        return certificate.roles
    return tuple(role for role in certificate.roles if role in later.roles)


async def account(storage: Storage, client: str) -> Account | None:
    if not client.isprintable():
        return None
    name, _, tenant = client.partition("@")
    return (await read_account(storage, tenant or DEFAULT_TENANT, name))[0]


async def read_account(storage: Storage, tenant: str, name: str) -> tuple[Account | None, Modified]:
    found, unchanged = await grants.read(storage, caller_key(tenant, name), Account)
    return None if found is None else _account(storage, found), unchanged


async def all_callers(storage: Storage, tenant: str) -> list[Caller]:
    found = [_account(storage, each).caller for each in await grants.under(storage, callers(tenant), Account)]
    return sorted(found, key=lambda caller: caller.name)


async def read_listed(storage: Storage, tenant: str, name: str) -> tuple[Listed | None, Modified]:
    found, unchanged = await grants.read(storage, person_key(tenant, name), Listed)
    return None if found is None else as_granted(storage, found), unchanged


async def listed(storage: Storage, tenant: str, name: str) -> Listed | None:
    return (await read_listed(storage, tenant, name))[0]


async def person(storage: Storage, tenant: str, name: str) -> Person | None:
    found = await listed(storage, tenant, name)
    return None if found is None else found.person


async def all_people(storage: Storage, tenant: str) -> list[Person]:
    found = [as_granted(storage, each).person for each in await grants.under(storage, people(tenant), Listed)]
    return sorted(found, key=lambda person: person.name)


async def has_known(storage: Storage, tenant: str, name: str) -> bool:
    """Also someone who was removed, or whose grant is ignored."""
    key = person_key(tenant, name)
    return await changes.has_any(storage, key) or await storage.store.get(key) is not None


def as_granted(storage: Storage, found: Recorded[Listed]) -> Listed:
    level = grants.lowest(storage, found.value.person.clearance, found.clearance)
    return replace(found.value, person=replace(found.value.person, clearance=level))


def _account(storage: Storage, found: Recorded[Account]) -> Account:
    level = grants.lowest(storage, found.value.caller.clearance, found.clearance)
    return replace(found.value, caller=replace(found.value.caller, clearance=level))
