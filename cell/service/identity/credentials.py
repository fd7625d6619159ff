"""Secrets that stand for a person for a time: sign-in links, sessions, presence codes and presence keys.

Each is stored under its hash. It begins with the tags of its person and its caller, which are also its
folder in the store, so that a person's credentials are one range and a withdrawal is one delete.
It counts only as a grant that is signed.
"""

import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.cell.client.errors import Unproven
from cellmesh.cell.client.views import Caller, Person
from cellmesh.cell.service import grants
from cellmesh.cell.service.identity import directory
from cellmesh.cell.service.identity.directory import Listed
from cellmesh.coordinator.runs import clock, keys
from cellmesh.coordinator.runs.background import repeatedly
from cellmesh.coordinator.runs.session import CellSession
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.store.contract import (
    MAX_COMMIT_OPERATIONS,
    Created,
    Delete,
    DeletePrefix,
    Item,
    Modified,
    Put,
    Store,
    Write,
    scan,
)

CREDENTIALS = "pass/"
EXPIRIES = "lapse/"
"""An empty key for each credential, in order of expiry."""
MAX_HELD = 50
"""Credentials of one kind, person and caller. A further one revokes the one that expires first."""
SWEEP_SECONDS = 60.0
_TAG = 20
_SECRET = re.compile(
    rf"(?P<kind>cm[a-z])_(?P<whose>[0-9a-f]{{{_TAG}}})(?P<holder>[0-9a-f]{{{_TAG}}})\w{{64}}", re.A
)


class Kind(StrEnum):
    """Each value is the prefix of its secrets."""

    LINK = "cml"
    SESSION = "cmb"
    CODE = "cmc"
    KEY = "cmp"


class Credential(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: Literal[1]
    kind: Kind
    tenant: str
    person: str
    caller: str | None = None
    standing: tuple[int, int, int]
    """When the person was added, how often blocked, and when the caller was added. A change revokes it."""
    issued: int
    expires: int
    key_seconds: int = 0
    """The life of a presence key, which its code hands on to it."""
    grant: bytes = b""
    """Itself as it was issued, signed. A cell of any level renews a key, and so leaves this as it is."""

    @property
    def seconds_left(self) -> int:
        return max(self.expires - clock.now(), 0) // 1000


class Held(Struct, frozen=True):
    """A credential that is valid now."""

    item: Item
    record: Credential
    person: Person
    """With the credential's clearance, if that is lower than theirs."""


def unadmitted() -> Unproven:
    return Unproven("this person is unknown or blocked: an admin can check `cellmesh admin people`", "person")


def is_kind(secret: str, kind: Kind) -> bool:
    return _key(secret, kind) is not None


async def issue(
    storage: Storage,
    kind: Kind,
    tenant: str,
    name: str,
    seconds: int,
    *,
    caller: str | None = None,
    key_seconds: int = 0,
    admin_record: Sequence[Write] = (),
) -> str:
    """Raises `Unproven` for a person who is unknown or blocked."""
    person, standing = await _standing(storage, tenant, name, caller)
    if person is None or person.blocked:
        raise unadmitted()
    now = clock.now()
    record = Credential(
        format=1,
        kind=kind,
        tenant=tenant,
        person=name,
        caller=caller,
        standing=standing,
        issued=now,
        expires=now + 1000 * seconds,
        key_seconds=key_seconds,
    )
    secret, writes = await _made(storage, record)
    await storage.store.commit([*writes, *admin_record])
    return secret


async def exchange(storage: Storage, held: Held, kind: Kind, seconds: int) -> str | None:
    """Use a credential up for one of another kind. None if it was used or withdrawn meanwhile."""
    now = clock.now()
    secret, writes = await _made(
        storage.up_to(held.person.clearance),
        replace(held.record, kind=kind, issued=now, expires=now + 1000 * seconds),
    )
    spent = await storage.store.commit(
        [*writes, *_removal(held.item)], [Modified(held.item.key, held.item.modified)]
    )
    return None if spent is None else secret


async def find(
    storage: Storage, secret: str, kind: Kind, tenant: str | None = None, caller: Caller | None = None
) -> Held | None:
    """None for one that is unknown, used, withdrawn, past its time, or not of this tenant and caller.

    Raises `Unproven` if its person has been removed or is blocked.
    """
    key = _key(secret, kind)
    if key is None or (item := await storage.store.get(key)) is None:
        return None
    return await _held(storage, item, tenant, caller)


async def extend(store: Store, held: Held) -> Credential:
    """The condition keeps this from bringing back a key that was withdrawn meanwhile."""
    item, old = held.item, held.record
    new = replace(old, expires=clock.now() + 1000 * old.key_seconds)
    writes = [*_entry(item.key, new), Delete(_expiry_key(item.key, _decode(item)))]
    return new if await store.commit(writes, [Modified(item.key, item.modified)]) else old


async def end(store: Store, held: Held) -> None:
    await store.commit(_removal(held.item))


async def lent(storage: Storage, tenant: str, name: str) -> AsyncIterator[Credential]:
    """The good codes and keys with which callers can act for a person."""
    async for item in scan(storage.store, f"{CREDENTIALS}{_tag(tenant, name)}/"):
        if _decode(item).caller is not None and (held := await _held(storage, item)) is not None:
            yield held.record


async def withdraw(store: Store, tenant: str, name: str, caller: str) -> None:
    await store.commit([DeletePrefix(f"{CREDENTIALS}{_tag(tenant, name)}/{_tag(caller)}/")])


async def sweep(store: Store) -> None:
    """Cells may sweep at once. A key that is extended meanwhile loses its lapse, which fails the commit."""
    while True:
        page, now = await store.range(EXPIRIES, limit=MAX_COMMIT_OPERATIONS // 3), clock.now()
        ends = [(item, item.key.split("/", 2)) for item in page.items]
        due = [(item, key) for item, (_, expires, key) in ends if int(expires) <= now]
        writes = [Delete(name) for item, key in due for name in (item.key, key)]
        if not due or not await store.commit(writes, [Created(item.key, item.created) for item, _ in due]):
            return


async def keep_sweeping(storage: Storage, session: CellSession) -> None:
    await repeatedly("the sweep of expired sessions and keys", SWEEP_SECONDS, lambda: sweep(storage.store))


async def moved(storage: Storage, created: Callable[[str], Awaitable[int]]) -> AsyncIterator[Put]:
    """The valid ones, for a copy of the store in which their people and callers were `created` anew."""
    async for item in scan(storage.store, CREDENTIALS):
        with suppress(Unproven):
            if (held := await _held(storage, item)) is not None:
                tenant, caller = held.record.tenant, held.record.caller
                standing = (
                    await created(directory.person_key(tenant, held.record.person)),
                    held.record.standing[1],
                    0 if caller is None else await created(directory.caller_key(tenant, caller)),
                )
                record = replace(held.record, standing=standing)
                grant = signed(storage.up_to(held.person.clearance), item.key, record).grant
                yield Put(item.key, msgspec.json.encode(replace(_decode(item), grant=grant)))


def signed(storage: Storage, key: str, record: Credential) -> Credential:
    return replace(record, grant=grants.sign(storage, key, replace(record, grant=b"")))


async def _held(
    storage: Storage, item: Item, tenant: str | None = None, caller: Caller | None = None
) -> Held | None:
    stored = _decode(item)
    if (found := grants.opened(storage.trust, item.key, stored.grant, Credential)) is None:
        return None
    record = replace(found.value, grant=stored.grant)
    if tenant not in (None, record.tenant) or (caller is not None and caller.name != record.caller):
        return None
    if record.kind is Kind.KEY:
        renewed = replace(record, expires=stored.expires, key_seconds=stored.key_seconds)
        record = await _with_callers_lifetime(storage, renewed)
    if record.expires <= clock.now():
        return None
    person, standing = await _standing(storage, record.tenant, record.person, record.caller)
    if person is None or person.blocked:
        raise unadmitted()
    person = replace(person, clearance=grants.lowest(storage, person.clearance, found.clearance))
    return Held(item, record, person) if standing == record.standing else None


async def _with_callers_lifetime(storage: Storage, key: Credential) -> Credential:
    """A shorter one counts at once, from the key's last renewal. A longer one counts from the next."""
    account = await directory.account(storage, directory.client_id(key.tenant, key.caller or ""))
    if account is None or not (seconds := account.caller.presence_seconds):
        return key
    return replace(key, key_seconds=seconds, expires=key.expires - 1000 * max(key.key_seconds - seconds, 0))


async def _standing(
    storage: Storage, tenant: str, name: str, caller: str | None
) -> tuple[Person | None, tuple[int, int, int]]:
    store = storage.store
    item = await store.get(directory.person_key(tenant, name))
    if item is None or (found := await grants.counted(storage, item, Listed)) is None:
        return None, (0, 0, 0)
    listed = directory.as_granted(storage, found)
    account = None if caller is None else await store.get(directory.caller_key(tenant, caller))
    return listed.person, (item.created, listed.blocks, account.created if account else 0)


async def _made(storage: Storage, record: Credential) -> tuple[str, list[Write]]:
    whose, holder = _tag(record.tenant, record.person), _tag(record.caller)
    secret, folder = (
        f"{record.kind}_{whose}{holder}{secrets.token_hex(32)}",
        _folder(whose, holder, record.kind),
    )
    key = folder + directory.hashed(secret).hex()
    writes = _entry(key, signed(storage, key, record))
    others = sorted((await storage.store.range(folder)).items, key=lambda item: -_decode(item).expires)
    # Two at most, so that a surplus left by racing requests shrinks and the commit stays small.
    for item in others[MAX_HELD - 1 :][-2:]:
        writes += _removal(item)
    return secret, writes


def _tag(*names: str | None) -> str:
    return keys.tag(*names)[:_TAG]


def _folder(whose: str, holder: str, kind: Kind) -> str:
    return f"{CREDENTIALS}{whose}/{holder}/{kind}/"


def _key(secret: str, kind: Kind) -> str | None:
    if (parts := _SECRET.fullmatch(secret)) is None or parts["kind"] != kind:
        return None
    return _folder(parts["whose"], parts["holder"], kind) + directory.hashed(secret).hex()


def _expiry_key(key: str, record: Credential) -> str:
    return f"{EXPIRIES}{record.expires:016d}/{key}"


def _entry(key: str, record: Credential) -> list[Write]:
    return [Put(key, msgspec.json.encode(record)), Put(_expiry_key(key, record), b"")]


def _removal(item: Item) -> list[Write]:
    return [Delete(item.key), Delete(_expiry_key(item.key, _decode(item)))]


def _decode(item: Item) -> Credential:
    return msgspec.json.decode(item.value, type=Credential)
