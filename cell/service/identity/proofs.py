"""From what a call says about a person to who that is. Every proof is checked here."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client.errors import Invalid, ProofExpired, Unproven
from cellmesh.cell.client.people import Proof
from cellmesh.cell.client.remotes import Partner
from cellmesh.cell.client.requests import ACCOUNT
from cellmesh.cell.client.views import Caller, Person
from cellmesh.cell.service.identity import credentials, directory
from cellmesh.cell.service.identity.directory import Visitor
from cellmesh.coordinator.core import details
from cellmesh.coordinator.runs import clock, summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.details import Scheme, VoteDetail
from cellmesh.executors.machine import Declined
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.proofs import BadProof, check_proof, decode_record
from cellmesh.journal.records import Kind, Record

NO_SCHEME = "none"

IdentityScheme: TypeAlias = Callable[[str, str], str | Awaitable[str | None] | None]
"""From a tenant and the name that a caller gave, to the name of an account."""
S = TypeVar("S", bound=IdentityScheme)

_SCHEMES: dict[str, IdentityScheme] = {
    ACCOUNT: lambda tenant, name: name,
    NO_SCHEME: lambda tenant, name: None,
}


class Proven(Struct, frozen=True):
    name: str
    roles: tuple[str, ...]
    scheme: Scheme
    clearance: str | None = None


def identity_scheme(name: str) -> Callable[[S], S]:
    """Give a decorator that makes `function(tenant, name) -> account name or None` the scheme `name`.

    Use it in a module that every cell loads. Raises `ValueError` for the name of a built-in scheme.
    """
    if name in (ACCOUNT, NO_SCHEME):
        raise ValueError(f"the identity scheme {name!r} is built in: choose another name")

    def register(function: S) -> S:
        _SCHEMES[name] = function
        return function

    return register


async def _asserted(tenant: str, caller: Caller | None, name: str) -> str | None:
    if caller is None:
        return name
    found = _SCHEMES.get(caller.identity_scheme, _SCHEMES[NO_SCHEME])(tenant, name)
    return await found if inspect.isawaitable(found) else found


def takes_names(grant: Caller | Partner) -> bool:
    return Scheme.ASSERTED in grant.proofs and grant.identity_scheme != NO_SCHEME


def granted(caller: Caller | None, scheme: Scheme) -> None:
    if caller is not None and scheme not in caller.proofs:
        raise Unproven(
            f"the caller {caller.name!r} is not granted the proof `{scheme}`: ask an admin", "person"
        )


async def prove(storage: Storage, tenant: str, caller: Caller | None, proof: Proof | None) -> Proven | None:
    """Whom a call acts for. It notes in a presence proof how long the key has left."""
    if proof is None:
        signed_in = caller.person if isinstance(caller, Visitor) else None
        return (
            None
            if signed_in is None
            else Proven(signed_in.name, signed_in.roles, Scheme.PRESENCE, signed_in.clearance)
        )
    granted(caller, proof.scheme)
    if proof.scheme == Scheme.ASSERTED:
        person = await admitted(storage, tenant, caller, await _asserted(tenant, caller, proof.value))
    elif proof.scheme == Scheme.PRESENCE:
        held = await presence_key(storage, tenant, caller, proof.value, "person")
        person, key = held.person, held.record
        if key.expires - clock.now() < 1000 * key.key_seconds / 2:
            key = await credentials.extend(storage.store, held)
        proof.expires_in = key.seconds_left
    else:
        raise Unproven(f"a call cannot carry the proof `{proof.scheme}`: use asserted or presence", "person")
    return Proven(person.name, person.roles, proof.scheme, person.clearance)


async def presence_key(
    storage: Storage, tenant: str, caller: Caller | None, key: str, field: str
) -> credentials.Held:
    """Nothing is kept of a key that has ended, so it cannot be told from another caller's or a guess."""
    if not credentials.is_kind(key, credentials.Kind.KEY):
        raise Unproven("this is not a presence key: redeem the person's code for one", field)
    held = await credentials.find(storage, key, credentials.Kind.KEY, tenant, caller)
    if held is None:
        raise ProofExpired(
            "the presence key was withdrawn, has run out or is not this caller's: "
            "send the person to /presence again",
            field,
        )
    return held


async def admitted(
    storage: Storage, tenant: str, caller: Caller | None, name: str | None, certified: tuple[str, ...] = ()
) -> Person:
    """They have the `certified` roles unless an admin has set theirs.

    Whoever holds the store could add anyone, so in process a name that was never listed is admitted too.
    """
    if name is None:
        raise credentials.unadmitted()
    listed = await directory.listed(storage, tenant, name)
    if listed is None and caller is None and not await directory.has_known(storage, tenant, name):
        return Person(name, roles=certified)
    if listed is None or listed.person.blocked:
        raise credentials.unadmitted()
    return listed.person if listed.roles_set else replace(listed.person, roles=certified)


def opened(caller: Caller | None, signed: bytes, vote: str | None, now: int) -> Record:
    """A signed vote, not yet believed. Nothing but what was signed is kept, and the time is ours."""
    granted(caller, Scheme.SIGNATURE)
    try:
        record = decode_record(signed)
        scheme = details.read(record, VoteDetail).scheme if record.kind is Kind.VOTE else None
    except (Malformed, Declined) as error:
        raise Invalid(f"signed is not a signed vote: {error}", "signed") from None
    if scheme is not Scheme.SIGNATURE or record.outcome != vote:
        raise Invalid(f"signed is not a signed vote for {vote!r}", "signed")
    if record.payload is None or record.cell is not None or len(record.objects) != 1:
        raise Invalid("signed must hold a vote's remarks and the voter's certificate, and no more", "signed")
    return replace(record, time=now)


async def check_vote(
    storage: Storage, tenant: str, caller: Caller | None, run: str, intent: bytes, record: Record
) -> set[str]:
    """Gives the roles of the voter's certificate that they still have."""
    try:
        certificate = check_proof(storage.trust, run, intent, record)
    except (BadProof, Untrusted) as error:
        raise Unproven(f"the signed vote is refused: {error}", "signed") from None
    certified = await directory.certified_roles(storage.store, certificate)
    person = await admitted(storage, tenant, caller, certificate.name, certified)
    found, rank = await summaries.read(storage.store, run), storage.keyring.rank
    if found and person.clearance is not None and rank(person.clearance) < rank(level := found[0].level):
        raise Unproven(
            f"the run has the level {level!r}, and {person.name} is cleared only for {person.clearance!r}: "
            "ask a cleared admin",
            "signed",
        )
    return set(certified) & set(person.roles)
